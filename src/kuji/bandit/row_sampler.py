"""`RowSampler`: `BanditRuntime.sample_decisions` for one row, without the fixed cost of NumPy's calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kuji.arrays import Flags, Floats
from kuji.engine.dispatcher import SAMPLE_BATCH, Dispatcher


class SampledRow(NamedTuple):
    arm: int
    probability: float
    is_eligible: Flags  # the same object until the eligible arms change
    distribution: Floats | None  # for each eligible arm, until the next call; None if there are too many


class RowSampler:
    """Its arrays stay assigned to the dispatcher's batch, because every other user restores them."""

    def __init__(
        self, dispatcher: Dispatcher, dispatch: Callable[[int, int, float], Any], max_distribution_size: int
    ) -> None:
        self._dispatch, self._arms, batch = dispatch, dispatcher.learner.arms, dispatcher.batch
        batch.contexts = self._contexts = np.zeros((1, len(dispatcher.context)))
        batch.distributions = self._distributions = np.zeros((1, max_distribution_size))
        batch.arms, batch.eligible_counts = np.zeros((2, 1), np.int64)
        batch.probabilities = np.zeros(1)
        # A memoryview gives a Python number faster than an array does.
        self._arm, self._probability = batch.arms.data, batch.probabilities.data
        self._eligible_count = self._arms.get_view("eligible_count").data
        self._eligibility_key: tuple[int, bytes] | None = None

    def sample_row(self, rows: Floats | None) -> SampledRow | None:
        """Decide for the only row of `rows`, if there is a context. Return None if no arm is eligible."""
        if not (eligible_count := self._eligible_count[0]):
            return None
        eligible_arms = self._arms.eligible_arms
        if (key := (eligible_count, eligible_arms.tobytes())) != self._eligibility_key:
            self._eligibility_key, self._is_eligible = key, np.zeros(len(eligible_arms), bool)
            self._is_eligible[eligible_arms[:eligible_count]] = True
            has_distribution = eligible_count <= self._distributions.shape[1]
            self._distribution = self._distributions[0, :eligible_count] if has_distribution else None
        if rows is not None:
            self._contexts[:] = rows
        self._dispatch(SAMPLE_BATCH, 0, 1.0)
        return SampledRow(self._arm[0], self._probability[0], self._is_eligible, self._distribution)
