"""`HoldoutSums`: the part of the report's aggregates that compares the policy with the holdout."""

from typing import Self

import numpy as np

from kuji.analysis.holdout import GroupSums, compute_holdout_weights, estimate_holdout_lift
from kuji.analysis.report import HoldoutLift
from kuji.arrays import Floats
from kuji.experiments.db.records import GroupedSums
from kuji.experiments.holdout import BUCKET_COUNT

_FLOAT_TYPE = np.dtype("<f8")
_COUNTS, _WEIGHTS, _REWARDS = range(3)  # the weighted values of each metric follow
_POLICY, _HOLDOUT = range(2)
_CANCELLATION_TOLERANCE = 1e-12  # a sum this small relative to its last term is rounding error


class HoldoutSums:
    """Sums by measure, group and bucket. The outcome index of the objective is 0, and the metrics follow."""

    def __init__(self, sums: Floats) -> None:
        self._sums = sums.reshape(-1, 2, BUCKET_COUNT)

    @classmethod
    def create(cls, metric_count: int) -> Self:
        return cls(np.zeros((_REWARDS + 1 + metric_count, 2, BUCKET_COUNT)))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(np.frombuffer(data, _FLOAT_TYPE).copy())

    def to_bytes(self) -> bytes:
        return self._sums.astype(_FLOAT_TYPE).tobytes()

    def add_sums(self, sums: GroupedSums, outcome_index: int) -> None:
        keys = sums.keys
        columns = np.array([keys.holdout_flags, keys.holdout_shares, keys.holdout_buckets], np.float64)
        is_enrolled = ~np.isnan(columns[0])
        flags, shares, buckets = columns[:, is_enrolled]
        weights, cells = compute_holdout_weights(flags, shares), (flags * BUCKET_COUNT + buckets).astype(int)
        counts, rewards = sums.outcome_sums[:2, is_enrolled]
        terms = {_COUNTS: counts, _WEIGHTS: weights * counts, _REWARDS + outcome_index: weights * rewards}
        for measure, values in terms.items():
            increments = np.bincount(cells, values, 2 * BUCKET_COUNT).reshape(2, BUCKET_COUNT)
            totals = self._sums[measure] + increments
            self._sums[measure] = totals * (abs(totals) > _CANCELLATION_TOLERANCE * abs(increments))

    def estimate_lift(self, outcome_index: int, *, is_binary: bool, alpha: float) -> HoldoutLift:
        weights, rewards = self._sums[_WEIGHTS], self._sums[_REWARDS + outcome_index]
        return estimate_holdout_lift(
            GroupSums(weights[_POLICY], rewards[_POLICY]),
            GroupSums(weights[_HOLDOUT], rewards[_HOLDOUT]),
            round(self._sums[_COUNTS, _HOLDOUT].sum()),
            is_binary=is_binary,
            alpha=alpha,
        )
