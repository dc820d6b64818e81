"""The sufficient statistics of outcomes, with and without weights."""

from typing import Any, NamedTuple, Self

import numpy as np

from kuji.analysis.numerics import IndexArray
from kuji.arrays import Floats

# The stored names of the columns of a `Summary`, in the order of the fields below.
OUTCOME_COLUMNS = ("count", "reward", "reward_squares")
WEIGHTED_COLUMNS = ("w_count", "w_reward", "ww_count", "ww_reward", "ww_squares")


class OutcomeSums(NamedTuple):
    """For each group of outcomes: their number, their sum and their sum of squares."""

    counts: Floats
    rewards: Floats
    reward_squares: Floats

    def select_rows(self, index: Any) -> Self:
        """Apply a NumPy index to each array."""
        return type(self)(*(sums[index] for sums in self))

    def find_rewarded_rows(self) -> IndexArray:
        """Return the indices of the nonzero rewards. They are usually few, so sums over them are faster."""
        return np.flatnonzero((self.rewards != 0) | (self.reward_squares != 0))

    def sum_over_axis(self, axis: int) -> Self:
        return type(self)(*(sums.sum(axis=axis) for sums in self))


class WeightedSums(NamedTuple):
    """Sums over outcomes, each with a weight w and a reward r."""

    weights: Floats  # Σ w
    weighted_rewards: Floats  # Σ w r
    squared_weights: Floats  # Σ w²
    squared_weight_rewards: Floats  # Σ w² r
    squared_weight_squares: Floats  # Σ w² r²

    @classmethod
    def from_outcomes(cls, outcomes: OutcomeSums, weight: Floats) -> Self:
        """Apply `weight` to each element of `outcomes`."""
        squared_weight = weight * weight
        return cls(
            weights=weight * outcomes.counts,
            weighted_rewards=weight * outcomes.rewards,
            squared_weights=squared_weight * outcomes.counts,
            squared_weight_rewards=squared_weight * outcomes.rewards,
            squared_weight_squares=squared_weight * outcomes.reward_squares,
        )

    def sum_over_axis(self, axis: int) -> Self:
        return type(self)(*(sums.sum(axis=axis) for sums in self))
