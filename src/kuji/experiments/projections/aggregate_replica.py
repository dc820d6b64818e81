"""`AggregateReplica`: a model that learns from sums of outcomes, in any order."""

import math
from itertools import compress
from typing import Any, override

import numpy as np
from msgspec.structs import replace

from kuji.arrays import Floats
from kuji.bandit.learning_runtime import AggregateRows
from kuji.bandit.runtime import BanditRuntime
from kuji.bandit.slots import weigh_sums
from kuji.experiments.contexts import encode_for_model
from kuji.experiments.db.probabilities import count_eligible
from kuji.experiments.db.records import GroupedSums, GroupKeys, ModelReaderOptions, Partition, Position
from kuji.experiments.projections.replica import Replica, ReplicaSnapshot
from kuji.experiments.projections.snapshots import has_lost_precision
from kuji.experiments.transaction import Transaction
from kuji.policies import parse_policy

_MAX_DRIFT = 0.2  # the sum of `BanditRuntime.measure_correction_drift`


class AggregateReplica(Replica):
    """With a half-life, weights decay once an epoch. That is a number of decisions, so all replicas agree."""

    def __init__(self, runtime: BanditRuntime) -> None:
        super().__init__(runtime)
        self._epoch, self._epoch_size, self._drift = 0, runtime.decay_interval, 0.0
        self._reader_options = ModelReaderOptions(
            with_propensities=parse_policy(runtime.spec.policy).learns_from_even_split_only,
            with_provisional_rewards=runtime.uses_provisional_rewards,
            groups_by_reward=runtime.limits_amounts,
        )

    @override
    def restore_snapshot(self, snapshot: ReplicaSnapshot) -> None:
        super().restore_snapshot(snapshot)
        self._epoch, self._drift = snapshot.epoch, snapshot.drift

    @override
    def has_drifted(self) -> bool:
        return self._drift > _MAX_DRIFT

    @override
    def _build_snapshot(self) -> ReplicaSnapshot:
        return replace(super()._build_snapshot(), epoch=self._epoch, drift=self._drift)

    @override
    def _learn_until(self, transaction: Transaction, end: Position) -> None:
        if end == self.position:
            return
        options = self._reader_options
        if self.experiment_state.has_rankings:
            options = options._replace(with_slot_weights=True)
            self._learn_slot_visibilities(transaction, end)
        partition = Partition(*self.runtime.get_time_partition())
        for sums in transaction.repository.scans.read_model_sums(self.position, end, partition, options):
            self._apply_sums(sums)

    @override
    def _add_pending_decisions(self, keys: GroupKeys, increments: Floats) -> None:
        correction = GroupedSums(
            kind="correction",
            keys=keys,
            decision_counts=increments,
            pending_counts=increments,
            outcome_sums=np.zeros((3, len(increments))),
            provisional_sums=np.zeros((2, len(increments))),
            row_count=0,
        )
        self._apply_sums(correction)

    def _learn_slot_visibilities(self, transaction: Transaction, end: Position) -> None:
        """Sums cannot express the slots' outcomes, so read the rankings' rows."""
        items, start = transaction.repository.items, self.position
        for decision in items.iter_placed_decisions(
            start.last_decision_key, end.last_decision_key, is_ranked=True
        ):
            self._learn_slot_decision(decision)
        for page in items.iter_change_pages(start.last_change_number, end.last_change_number, is_ranked=True):
            for change in page:
                self._learn_slot_change(change)

    def _apply_sums(self, sums: GroupedSums) -> None:
        runtime, keys = self.runtime, sums.keys
        arms, outcome_sums, epochs = (
            np.array(keys.arms, np.int64),
            sums.outcome_sums,
            keys.buckets // self._epoch_size,
        )
        self.unsaved_row_count += sums.row_count
        self._is_fitted_exactly &= not outcome_sums.any()

        old_outcome_count = runtime.outcome_count
        runtime.add_counts(arms, sums.decision_counts, outcome_sums[0].sum())
        self._check_aggregation_due(old_outcome_count)
        is_correction = sums.kind == "correction" and (outcome_sums.any() or sums.pending_counts.any())
        if is_correction or sums.pending_counts.max() > 0:
            runtime.invalidate_probabilities()

        if keys.slot_weights:
            weights, is_binary = np.array(keys.slot_weights, np.float64), runtime.spec.is_binary
            counts, totals, squares = outcome_sums
            outcome_sums = np.array(weigh_sums(weights, counts, totals, squares, is_binary))
            totals, squares = sums.provisional_sums
            pending_sums = np.array(weigh_sums(weights, sums.pending_counts, totals, squares, is_binary))
            sums = sums._replace(pending_counts=pending_sums[0], provisional_sums=pending_sums[1:])
        if keys.probabilities:
            # Only the even split's decisions are learned, late rewards included, and advance the epoch.
            is_even = np.array(
                list(map(_is_even_split, keys.probabilities, keys.eligible_masks, strict=True))
            )
            outcome_sums, epochs = outcome_sums * is_even, epochs * is_even
        is_used = outcome_sums.any(axis=0) | (sums.pending_counts != 0) | sums.provisional_sums.any(axis=0)

        decay_factor = replaced_weight = 1.0
        if sums.kind != "pending" and runtime.half_life < math.inf:
            old_epoch = self._epoch
            if sums.kind == "closed":
                self._epoch = int(epochs.max(initial=old_epoch))
            decay_factor = float(self._compute_weights(old_epoch))
            outcome_sums = outcome_sums * self._compute_weights(epochs)
            self._drift *= decay_factor
            replaced_weight = float(self._compute_weights(epochs).max())

        rows = AggregateRows(
            contexts=encode_for_model(runtime, list(compress(keys.contexts, is_used))),
            arms=arms[is_used],
            times=keys.buckets[is_used],
            pending_counts=sums.pending_counts[is_used],
            outcome_sums=outcome_sums[:, is_used],
            provisional_sums=sums.provisional_sums[:, is_used],
        )
        runtime.apply_aggregates(rows, decay_factor)
        if sums.kind == "correction":
            self._drift += runtime.measure_correction_drift(outcome_sums)
            if has_lost_precision(sums.replaced_squares * replaced_weight, runtime.reward_squares):
                self._drift = math.inf

    def _compute_weights(self, epochs: Any) -> Any:
        """Return the current weight of outcomes from these epochs."""
        return self.runtime.compute_decay_factors(np.maximum(self._epoch - epochs, 0) * self._epoch_size)


def _is_even_split(probability: float, eligible_mask: bytes) -> bool:
    return probability < 1 and math.isclose(probability * count_eligible(eligible_mask), 1)
