"""Each arm's present effect, given that it may have changed. docs/auto.md explains it."""

from kuji.arrays import Floats
from kuji.engine.jit import math, noinline
from kuji.engine.models.shared_level import SharedLevel
from kuji.engine.models.timeline import Timeline
from kuji.engine.state import State, array

# The prior number of changes among all arms, for each unit of ln(clicks + `_TIME_SCALE_CLICKS`).
_CHANGE_RATE, _TIME_SCALE_CLICKS = 0.025, 1_000.0
_REPEAT_RATE = 0.3  # likewise for one arm, counted from its last change
_DECLINE_RATE = 0.2  # for each unit by which the log of a shared level falls below its earlier minimum
_ACCEPTANCE_ODDS = 10.0  # at which a change is accepted, and a later one is sought
_MIN_SHARING_PROBABILITY = 1e-6
_MAX_LOG_EVIDENCE = 100.0


class ChangePoints(State):
    """Averages over the interval of an arm's last change. Effects are relative to the stationary fit."""

    level: SharedLevel
    residuals: Floats = array("intervals", "arms", scratch=True)
    precisions: Floats = array("intervals", "arms", scratch=True)
    ends: Floats = array("intervals", scratch=True)
    hazards: Floats = array("intervals", scratch=True)  # the prior odds of a change at an interval's start
    # These are for one arm, with or without the shared level.
    arm_hazards: Floats = array("intervals", scratch=True)
    arm_precisions: Floats = array("intervals", scratch=True)
    weighted_residuals: Floats = array("intervals", scratch=True)
    interval_count: int = 0
    time_scale: float = 0.0

    def fit_shared_parts(self, timeline: Timeline, outcomes_per_click: float) -> None:
        """Call this once `residuals` and `precisions` are written."""
        self.level.fit_level(timeline, self.residuals, self.precisions)
        self.interval_count, self.time_scale = (
            timeline.interval_count,
            _TIME_SCALE_CLICKS * outcomes_per_click,
        )
        rate = _CHANGE_RATE / self.residuals.shape[1]
        for interval in range(self.interval_count):
            self.ends[interval] = end = timeline.get_end(interval)
            self.hazards[interval] = rate * (end - timeline.starts[interval]) / (end + self.time_scale)

    @noinline
    def estimate_effect(
        self, arm: int, prior_precision: float, change_variance: float
    ) -> tuple[float, float]:
        """Return the arm's present effect, and by how much its variance exceeds the stationary one."""
        precision, weighted_sum = 0.0, 0.0
        for interval in range(self.interval_count):
            precision += self.precisions[interval, arm]
            weighted_sum += self.precisions[interval, arm] * self.residuals[interval, arm]
        # This prior gives the stationary fit if there is no level and no change.
        prior_mean, prior_variance = -weighted_sum / prior_precision, 1 / prior_precision
        self._load_arm(arm, False)
        mean, variance = self._follow_changes(prior_mean, prior_variance, change_variance)
        probability = self.level.sharing_probability
        if probability > _MIN_SHARING_PROBABILITY:
            self._load_arm(arm, True)
            shared_mean, shared_variance = self._follow_changes(prior_mean, prior_variance, change_variance)
            # The two hypotheses agree on the present rate of an arm that has recent data.
            gap = shared_mean + self.level.get_level(self.interval_count - 1) - mean
            mean += probability * (shared_mean - mean)
            variance += probability * (shared_variance - variance + (1 - probability) * gap**2)
        return mean, max(variance - 1 / (prior_precision + precision), 0.0)

    def get_present_level(self) -> float:
        probability = self.level.sharing_probability
        return probability * self.level.get_level(self.interval_count - 1) if probability else 0.0

    @noinline
    def _load_arm(self, arm: int, is_level_shared: bool) -> None:
        for interval in range(self.interval_count):
            residual, precision = self.residuals[interval, arm], self.precisions[interval, arm]
            self.arm_hazards[interval] = self.hazards[interval]
            if is_level_shared:
                residual, precision = self.level.remove_level(interval, residual, precision)
                self.arm_hazards[interval] += _DECLINE_RATE * self.level.declines[interval]
            self.arm_precisions[interval], self.weighted_residuals[interval] = precision, precision * residual

    @noinline
    def _follow_changes(self, mean: float, variance: float, change_variance: float) -> tuple[float, float]:
        """Return the posterior of the loaded arm's present effect, given the prior of its first."""
        start = 0
        while start >= 0:
            mean, variance, start = self._average_over_changes(start, mean, variance, change_variance)
        return mean, variance

    def _get_hazard(self, last_change: int, interval: int) -> float:
        """An arm that has changed is likely to change again soon, as when a broken link is repaired."""
        if last_change == 0:
            return float(self.arm_hazards[interval])
        if interval == last_change:
            return 0.0
        length, elapsed = (
            self.ends[interval] - self.ends[interval - 1],
            self.ends[interval] - self.ends[last_change - 1],
        )
        return float(self.arm_hazards[interval] + _REPEAT_RATE * length / (elapsed + self.time_scale))

    def _average_over_changes(
        self, start: int, prior_mean: float, prior_variance: float, change_variance: float
    ) -> tuple[float, float, int]:
        """Allow at most one change from the interval `start` on, and return the posterior and -1.

        If a change is accepted, return instead the prior after the likeliest one, and its interval.
        """
        later_precision, later_sum, last = 0.0, 0.0, self.interval_count - 1
        for interval in range(start, self.interval_count):
            later_precision += self.arm_precisions[interval]
            later_sum += self.weighted_residuals[interval]
        precision, weighted_sum = 1 / prior_variance, prior_mean / prior_variance
        mean = (weighted_sum + later_sum) / (precision + later_precision)
        if start > 0:  # the next change may be as large as the last
            change_variance = max(change_variance, (mean - prior_mean) ** 2)
        total_odds, first_moment, second_moment, hazard = 1.0, 0.0, 1 / (precision + later_precision), 0.0
        best_evidence, best_mean, best_variance, best_interval = 0.0, 0.0, 0.0, -1
        for interval in range(start, self.interval_count):
            hazard += self._get_hazard(start, interval)
            if self.arm_precisions[interval] == 0 and interval < last:
                continue  # a change here has the same likelihood as one in the next interval
            earlier_mean, narrow = weighted_sum / precision, 1 / precision
            error, wide = later_sum - later_precision * earlier_mean, narrow + change_variance
            narrow_ratio, wide_ratio = 1 + narrow * later_precision, 1 + wide * later_precision
            # Counts are skewed, so a large relative change is weaker evidence than for a normal.
            skew = 1 + abs(error) / (2 * later_precision + 1e-9)
            variance = wide / wide_ratio
            evidence = error**2 * (variance - narrow / narrow_ratio) / (2 * skew)
            odds = hazard * math.sqrt(narrow_ratio / wide_ratio) * math.exp(min(evidence, _MAX_LOG_EVIDENCE))
            difference = earlier_mean + variance * error - mean
            total_odds += odds
            first_moment += odds * difference
            second_moment += odds * (difference**2 + variance)
            if evidence > best_evidence and hazard > 0:
                best_evidence, best_mean, best_variance, best_interval = (
                    evidence,
                    earlier_mean,
                    wide,
                    interval,
                )
            hazard = 0.0
            precision += self.arm_precisions[interval]
            weighted_sum += self.weighted_residuals[interval]
            later_precision = max(later_precision - self.arm_precisions[interval], 0.0)
            later_sum -= self.weighted_residuals[interval]
        if total_odds > _ACCEPTANCE_ODDS and best_interval > start:
            return best_mean, best_variance, best_interval
        shift = first_moment / total_odds
        return mean + shift, second_moment / total_odds - shift**2, -1
