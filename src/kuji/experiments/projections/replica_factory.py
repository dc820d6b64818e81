"""`ReplicaFactory`: builds the kind of `Replica` that an experiment's model needs."""

import msgspec
import numpy as np

from kuji.experiments.settings import ItemHistoryRow
from kuji.experiments.transaction import Transaction
lazy from kuji.bandit.candidate_history import learn_item_rows
lazy from kuji.bandit.runtime import BanditRuntime
lazy from kuji.bandit.serialization import deserialize_runtime
lazy from kuji.experiments.contexts import encode_for_model
lazy from kuji.experiments.items import unpack_attributes
lazy from kuji.experiments.projections.aggregate_replica import AggregateReplica
lazy from kuji.experiments.projections.replica import Replica, ReplicaSnapshot
lazy from kuji.experiments.projections.sequential_replica import CandidateReplica, SequentialReplica


class ReplicaFactory:
    """The `ProjectionFactory` of replicas. The kind can change with the policy."""

    snapshot_kind = "model"

    def create(self, transaction: Transaction) -> Replica:
        runtime = BanditRuntime(transaction.experiment_state.apply_to_settings(transaction.settings).spec)
        if history := transaction.repository.read_history():
            _learn_history(runtime, history)
        return _create_replica(runtime)

    def from_bytes(self, data: bytes) -> Replica:
        snapshot = msgspec.msgpack.decode(data, type=ReplicaSnapshot)
        runtime, _ = deserialize_runtime(snapshot.archive, BanditRuntime, "the snapshot")
        replica = _create_replica(runtime)
        replica.restore_snapshot(snapshot)
        return replica


def _create_replica(runtime: BanditRuntime) -> Replica:
    if runtime.spec.has_candidates:
        return CandidateReplica(runtime)
    return SequentialReplica(runtime) if runtime.is_order_dependent else AggregateReplica(runtime)


def _learn_history(runtime: BanditRuntime, history: list[ItemHistoryRow]) -> None:
    if runtime.spec.has_candidates:
        read_items = runtime.candidate_reader.read_items
        items = {
            row.arm: read_items([row.item[0]], [unpack_attributes(row.item[1])], "item")
            for row in history
            if row.item
        }
        learn_item_rows(
            runtime,
            contexts=encode_for_model(runtime, [row.context for row in history]),
            items=(items[row.arm] for row in history),
            sums=((row.count, row.total, row.squares) for row in history),
        )
    else:
        runtime.learn_history(
            rows=encode_for_model(runtime, [row.context for row in history]),
            arms=np.array([row.arm for row in history]),
            counts=np.array([row.count for row in history], np.float64),
            totals=np.array([row.total for row in history], np.float64),
            squares=np.array([row.squares for row in history], np.float64),
        )
