"""Score intervals, which keep their coverage when a few rows with large weights dominate the variance."""

import math
from dataclasses import dataclass
from typing import NamedTuple

Z_95 = 1.959963984540054
Z_MISMATCH = 5.0  # a valid log exceeds it with a probability of about one in a million
MIN_EFFECTIVE_SIZE = 10
RELATIVE_TOLERANCE = 0.025  # for discrepancies that rounded probabilities can cause


@dataclass(frozen=True)
class Estimate:
    """A row of the result of `evaluate`. The fields' names are its columns."""

    estimator: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    effective_rows: float | None = None
    reason: str | None = None
    note: str | None = None


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def include_interval(self, other: Interval) -> Interval:
        """Extend the ends to those of `other`. The value is unchanged."""
        return Interval(self.value, min(self.low, other.low), max(self.high, other.high))

    def clip_to_unit_range(self) -> Interval:
        """Clip the ends to [0, 1]. The interval still contains an IPS value outside that range."""
        low = min(max(self.low, 0.0), 1.0, self.value)
        high = max(min(self.high, 1.0), 0.0, self.value)
        return Interval(self.value, low, high)


def compute_margin_of_error(variance: float, influence: float, z_score: float = Z_95) -> float:
    """Return the margin of error of an estimate that one more outcome would change by `influence`.

    A log that lacks such outcomes by chance also understates its variance. If the true value is d away, the
    variance is greater by d · influence, so this solves d² = z² (variance + d · influence), as Wilson does.
    """
    center = z_score**2 * max(influence, 0.0) / 2
    return center + math.sqrt(center**2 + z_score**2 * max(variance, 0.0))
