"""`Criterion`: what counts as better, and how much evidence a verdict needs."""

import math
from dataclasses import dataclass
from numbers import Real

from kuji.analysis.report.e_values import ALPHA, compute_log_e_threshold
from kuji.analysis.report.final_test import compute_winner_level
from kuji.errors import KujiError

_MIN_ALPHA, _MAX_ALPHA = 1e-9, 0.5


@dataclass(frozen=True)
class Criterion:
    """Thresholds apply to `Comparison.log_evidence`."""

    minimize: bool = False
    alpha: float = ALPHA
    is_final: bool = False
    audience_count: int = 1  # the number of verdicts that share `alpha`

    def __post_init__(self) -> None:
        if not (isinstance(self.alpha, Real) and _MIN_ALPHA <= self.alpha <= _MAX_ALPHA):
            raise KujiError(f"alpha must be a number from {_MIN_ALPHA:g} to {_MAX_ALPHA}, not {self.alpha!r}")
        for name, value in (("minimize", self.minimize), ("final", self.is_final)):
            if value not in (True, False):
                raise KujiError(f"{name} must be True or False, not {value!r}")

    @property
    def sign(self) -> int:
        """The factor that makes a better mean a larger one."""
        return -1 if self.minimize else 1

    def compute_winner_threshold(self, arm_count: int) -> float:
        """Return the log evidence that a winner needs against every rival."""
        if self.is_final:
            return -math.log(compute_winner_level(self.alpha, self.audience_count))
        return compute_log_e_threshold(arm_count, self.audience_count, self.alpha)

    def compute_elimination_threshold(self, arm_count: int) -> float:
        """Return the log evidence with which one rival rules an arm out."""
        pair_count = max(math.comb(arm_count, 2), 1) if self.is_final else 1
        return self.compute_winner_threshold(arm_count) + math.log(pair_count)
