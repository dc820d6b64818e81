"""What the rewards of pending decisions say about the arms. docs/auto.md explains it."""

from kuji.arrays import Floats
from kuji.engine.algebra import fill_vector
from kuji.engine.jit import math, noinline
from kuji.engine.models.timeline import PENDING_COUNT, PROVISIONAL_TOTAL, Timeline
from kuji.engine.state import State, array

_ITERATIONS = 8
_MIN_TOTAL = 1e-6  # in clicks


class PendingEvidence(State):
    """Compares arms only among decisions of one interval, which have had the same time to be rewarded.

    An arm's provisional clicks are Poisson, with the mean exposure · maturity · exp(effect). The maturity of
    each interval is free, so an interval without clicks, or with one arm, is no evidence.
    """

    exposures: Floats = array("intervals", "arms", scratch=True)
    maturities: Floats = array("intervals", scratch=True)
    prior_variances: Floats = array("arms", scratch=True)
    effects: Floats = array("arms", scratch=True)
    ratios: Floats = array("arms", scratch=True)  # exp(effect)
    gradients: Floats = array("arms", scratch=True)
    curvatures: Floats = array("arms", scratch=True)
    precisions: Floats = array("arms", scratch=True)
    mature_counts: Floats = array("arms", scratch=True)  # the outcomes to which the evidence is equivalent

    @noinline
    def fit_effects(self, timeline: Timeline, click_size: float) -> None:
        """Write `effects`, `precisions` and `mature_counts`, given `exposures` and `prior_variances`."""
        fill_vector(self.effects, 0.0)
        fill_vector(self.ratios, 1.0)
        for _ in range(_ITERATIONS):
            typical_maturity = self._fit_maturities(timeline, click_size)
            self._sum_derivatives(timeline, click_size, typical_maturity)
            for arm in range(len(self.effects)):
                variance = self.prior_variances[arm]
                step = (variance * self.gradients[arm] - self.effects[arm]) / (
                    1 + variance * self.curvatures[arm]
                )
                self.effects[arm] += min(max(step, -1.0), 1.0)
                self.ratios[arm] = math.exp(self.effects[arm])

    def _fit_maturities(self, timeline: Timeline, click_size: float) -> float:
        """Return their mean over the clicks."""
        all_clicks, weighted_sum = _MIN_TOTAL, 0.0
        for interval in range(timeline.interval_count):
            clicks, exposure = 0.0, 0.0
            for arm in range(len(self.effects)):
                if self.exposures[interval, arm] > 0:
                    clicks += max(timeline.sums[interval, PROVISIONAL_TOTAL, arm], 0.0) / click_size
                    exposure += self.exposures[interval, arm] * self.ratios[arm]
            self.maturities[interval] = clicks / exposure if clicks > _MIN_TOTAL else 0.0
            all_clicks += clicks
            weighted_sum += clicks * self.maturities[interval]
        return weighted_sum / all_clicks

    def _sum_derivatives(self, timeline: Timeline, click_size: float, typical_maturity: float) -> None:
        for vector in (self.gradients, self.curvatures, self.precisions, self.mature_counts):
            fill_vector(vector, 0.0)
        for interval in range(timeline.interval_count):
            maturity, exposure = self.maturities[interval], 0.0
            if maturity == 0:
                continue
            for arm in range(len(self.effects)):
                exposure += self.exposures[interval, arm] * self.ratios[arm]
            # An arm whose rewards come sooner leads most in young intervals, so those count for less.
            weight = min(maturity / typical_maturity, 1.0)
            for arm in range(len(self.effects)):
                if self.exposures[interval, arm] > 0:
                    arm_exposure = self.exposures[interval, arm] * self.ratios[arm]
                    clicks = max(timeline.sums[interval, PROVISIONAL_TOTAL, arm], 0.0) / click_size
                    contrast = weight * min(2 * (1 - arm_exposure / exposure), 1.0)
                    self.gradients[arm] += weight * (clicks - maturity * arm_exposure)
                    self.curvatures[arm] += weight * maturity * arm_exposure
                    self.precisions[arm] += contrast * maturity * arm_exposure
                    self.mature_counts[arm] += weight * timeline.sums[interval, PENDING_COUNT, arm]
