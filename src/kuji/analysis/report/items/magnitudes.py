"""Rewards as the non-negative magnitudes that multiplicative models need."""

from typing import NamedTuple, Self

import numpy as np

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report.items.log import ItemLog
from kuji.analysis.report.sums import OutcomeSums
from kuji.arrays import Floats


class RewardScale(NamedTuple):
    """Maps rewards to the non-negative magnitudes that the model needs: sign · reward + offset."""

    sign: int
    offset: float

    @classmethod
    def from_outcomes(cls, outcomes: OutcomeSums) -> Self:
        means = divide_or_zero(outcomes.rewards, outcomes.counts)
        return cls(-1, 0.0) if means.max() <= 0 > means.min() else cls(1, max(-float(means.min()), 0.0))

    def to_magnitudes(self, outcomes: OutcomeSums) -> OutcomeSums:
        counts, rewards, squares = outcomes
        squares = np.where(np.isnan(squares), divide_or_zero(rewards**2, counts), squares)
        return OutcomeSums(
            counts,
            np.maximum(self.sign * rewards + self.offset * counts, 0),
            squares + self.offset * (2 * rewards + self.offset * counts),
        )

    def to_rewards(self, magnitudes: Floats) -> Floats:
        return self.sign * (magnitudes - self.offset)


def compute_residuals(log: ItemLog, magnitudes: OutcomeSums) -> tuple[Floats, Floats]:
    """Return for each row its slot's mean, and the sum of its outcomes' squared distances from that."""
    counts, rewards, squares = magnitudes
    slots = log.slots.indices
    means = divide_or_zero(np.bincount(slots, rewards), np.bincount(slots, counts))[slots]
    return means, np.maximum(squares - means * (2 * rewards - counts * means), 0)
