"""Replicas of a model that depends on the order of outcomes, for declared arms and for candidates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import override

import numpy as np
from msgspec.structs import replace

from kuji.arrays import Floats
from kuji.bandit.runtime import BanditRuntime
from kuji.bandit.slots import Placement
from kuji.experiments.db.records import UNLISTED_ARM, GroupKeys, Position
from kuji.experiments.projections.replica import Replica, ReplicaSnapshot
from kuji.experiments.projections.sequence import SequenceState, SequentialLearner
from kuji.experiments.settings import ExperimentState
from kuji.experiments.transaction import Transaction
from kuji.features.candidates import Candidates

_MAX_SHARED_BACKLOG = 500  # decisions
_ROW_COST = 4  # of learning one outcome, in log rows that the database sums


class SequentialReplica(Replica):
    """It trains with a `SequentialLearner`."""

    def __init__(self, runtime: BanditRuntime) -> None:
        super().__init__(runtime)
        self._learner = SequentialLearner(runtime, SequenceState())

    @override
    def restore_snapshot(self, snapshot: ReplicaSnapshot) -> None:
        super().restore_snapshot(snapshot)
        self._learner.state = snapshot.sequence or SequenceState()

    @override
    def has_long_backlog(self, transaction: Transaction) -> bool:
        if transaction.head.decision_count - self.runtime.outcome_count <= _MAX_SHARED_BACKLOG:
            return False
        last_closed_key = transaction.get_end_position(self.position).last_closed_key
        keys = self._learner.state.watermark, self._learner.predict_watermark(transaction, last_closed_key)
        return transaction.repository.has_more_decisions_than(_MAX_SHARED_BACKLOG, *keys)

    @override
    def _build_snapshot(self) -> ReplicaSnapshot:
        return replace(super()._build_snapshot(), sequence=self._learner.state)

    @override
    def _learn_until(self, transaction: Transaction, end: Position) -> None:
        runtime, items, start = self.runtime, transaction.repository.items, self.position
        old_outcome_count = runtime.outcome_count
        counts: Counter[int] = Counter()
        for decision in items.iter_placed_decisions(
            start.last_decision_key, end.last_decision_key, is_ranked=False
        ):
            counts[decision.arm] += 1
            self._learn_slot_decision(decision)
        for page in items.iter_change_pages(
            start.last_change_number, end.last_change_number, is_ranked=False
        ):
            for change in page:
                if change.count_delta and change.kind != "erase":  # which still counts toward a cap
                    counts[change.arm] += change.count_delta
                self._learn_slot_change(change)
            self._learner.apply_changes(transaction, page)
        self._learner.finish_pass(transaction, end.last_closed_key)
        runtime.set_decision_number(transaction.head.decision_count)
        self.unsaved_row_count += int(abs(runtime.outcome_count - old_outcome_count)) * _ROW_COST
        self._check_aggregation_due(old_outcome_count)
        if counts:
            self._count_toward_caps(counts)

    @override
    def _add_pending_decisions(self, keys: GroupKeys, increments: Floats) -> None:
        self.runtime.add_counts(np.array(keys.arms, np.int64), increments, 0)

    def _count_toward_caps(self, counts: Mapping[int, int]) -> None:
        """`counts` has increments by the log's `arm`."""
        self.runtime.add_counts(np.array(list(counts)), np.array(list(counts.values()), np.float64), 0)


class CandidateReplica(SequentialReplica):
    """The runtime's arms are one request's candidates, so the counts toward caps are kept here."""

    def __init__(self, runtime: BanditRuntime) -> None:
        super().__init__(runtime)
        self._decision_counts: Counter[int] = Counter()  # by index in the state's arms

    @override
    def restore_snapshot(self, snapshot: ReplicaSnapshot) -> None:
        super().restore_snapshot(snapshot)
        self._decision_counts = Counter(snapshot.candidate_counts)

    @override
    def apply_experiment_state(self, state: ExperimentState) -> None:
        self.experiment_state = state

    @override
    def set_arms(
        self, eligible: Sequence[str] | None, candidates: Candidates | None, new_counts: Mapping[int, int]
    ) -> None:
        assert candidates is not None
        state, capacities = self.experiment_state, {}
        listed_indices = map(state.arm_indices.get, map(str, candidates.names)) if state.arms else ()
        for index, listed_index in enumerate(listed_indices):
            if listed_index is not None:
                arm = state.arms[listed_index]
                if not arm.is_live or arm.stop:
                    capacities[index] = 0
                elif arm.cap is not None:
                    count = self._decision_counts[listed_index] + new_counts.get(listed_index, 0)
                    capacities[index] = max(arm.cap - count, 0)
        self.runtime.set_candidates(candidates, eligible, capacities)

    @override
    def count_capped_decisions(self) -> dict[str, int]:
        arms = enumerate(self.experiment_state.arms)
        return {str(arm.name): self._decision_counts[index] for index, arm in arms if arm.cap is not None}

    @override
    def find_allowed_arm(self, name: str) -> int | None:
        state, names = self.experiment_state, list(map(str, self.runtime.arm_names))
        listed_index = state.arm_indices.get(name)
        if listed_index is not None and (
            not state.arms[listed_index].is_live or state.arms[listed_index].stop
        ):
            return None
        return index if name in names and self.runtime.is_allowed[index := names.index(name)] else None

    @override
    def record_decision(self, arm: int, placement: Placement | None) -> None:
        super().record_decision(arm, placement)
        if arm != UNLISTED_ARM:
            self._decision_counts[arm] += 1

    @override
    def _build_snapshot(self) -> ReplicaSnapshot:
        return replace(super()._build_snapshot(), candidate_counts=dict(self._decision_counts))

    @override
    def _add_pending_decisions(self, keys: GroupKeys, increments: Floats) -> None:
        """A candidate's decision counts only once `record_decision` gets it."""

    @override
    def _count_toward_caps(self, counts: Mapping[int, int]) -> None:
        self._decision_counts.update(counts)
        del self._decision_counts[UNLISTED_ARM]
