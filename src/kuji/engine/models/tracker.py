"""Corrects a stationary regression's predictions for change over time, and for provisional rewards."""

from typing import Self

from kuji.arrays import Floats
from kuji.engine.algebra import fill_vector
from kuji.engine.arms import Arms
from kuji.engine.jit import compiled, math, noinline
from kuji.engine.models.change_points import ChangePoints
from kuji.engine.models.model import NO_TIME
from kuji.engine.models.pending_evidence import PendingEvidence
from kuji.engine.models.regression import Regression
from kuji.engine.models.shared_level import PRIOR_PRECISION, SharedLevel
from kuji.engine.models.timeline import COUNT, PENDING_COUNT, PROVISIONAL_TOTAL, TOTAL, Timeline
from kuji.engine.state import State, array, stored_as

# The rows of `Tracker.corrections`, which are in units of a score.
_SHIFT, _VARIANCE, _PENDING_SHIFT, _PENDING_VARIANCE, _PENDING_RATIO, _MATURE_COUNT, _CORRECTION_COUNT = (
    range(7)
)
# The rows of `Tracker.monitors`, which decide when new outcomes require an update.
_MEAN, _SLOPE, _PRECISION, _RISE, _FALL, _STALENESS, _STALENESS_RATE, _MONITOR_COUNT = range(8)

_CHANGE_VARIANCE = 0.16  # of a change's size, relative to the rate over all arms
_TYPICAL_BONUS = 3.0  # in deviations; a variance is converted to log odds so that this quantile is kept
_MIN_RELATIVE_SCALE, _MAX_RELATIVE_SCALE = 0.25, 4.0
_MONITORED_CHANGE, _ALARM_THRESHOLD = 0.3, 5.0  # of the CUSUM test
_MAX_STALENESS = 0.3  # the fraction by which new outcomes would reduce the added variance
_PROVISIONAL_GROWTH = 0.02
_MIX_ROWS_PER_OUTCOME = 16  # an update's cost is amortised over this many


@compiled
def _compute_log_odds(rate: float) -> float:
    rate = min(max(rate, 1e-9), 1 - 1e-9)
    return math.log(rate / (1 - rate))


class Tracker(State):
    """An effect is a relative change in an arm's rate. For amounts, `unit` is the score of an effect of 1.

    `update_corrections` depends only on the sums and the fit, so all processes that have the same agree.
    """

    timeline: Timeline
    change_points: ChangePoints
    pending_evidence: PendingEvidence
    detects_changes: bool
    corrections: Floats = array(_CORRECTION_COUNT, "arms", stored_as="tracker.corrections")
    monitors: Floats = array(_MONITOR_COUNT, "arms", stored_as="tracker.monitors")
    provisional_total: float = stored_as("tracker.provisional_total")
    provisional_squares: float = stored_as("tracker.provisional_squares")
    unseen_clicks: float = stored_as("tracker.unseen_clicks")  # provisional, since the last update
    unseen_count: float = stored_as("tracker.unseen_count")  # outcomes and clicks, since the last update
    is_due: bool = stored_as("tracker.due")
    is_active: bool = stored_as("tracker.active")  # whether any correction is not zero
    has_new_corrections: bool = False  # until the rule has discarded the probabilities that predate them
    variance_ratios: Floats = array(
        "arms", fill=1, scratch=True
    )  # stationary over present, as last predicted

    @classmethod
    def create_empty(cls, arm_count: int, field_count: int, *, detects_changes: bool) -> Self:
        timeline = Timeline.create_empty(arm_count, field_count)
        tracker = cls(
            timeline=timeline,
            change_points=ChangePoints(level=SharedLevel()),
            pending_evidence=PendingEvidence(),
            detects_changes=detects_changes,
        )
        return tracker.resize(intervals=len(timeline.starts))

    def add_outcomes(self, model: Regression, arm: int, count: float, total: float) -> None:
        timeline, monitors = self.timeline, self.monitors
        if timeline.current == NO_TIME:
            return
        timeline.add_decisions(model, COUNT, arm, count)
        timeline.sums[timeline.current, TOTAL, arm] += total
        score = (total - count * monitors[_MEAN, arm]) * monitors[_SLOPE, arm]
        drift = count * monitors[_PRECISION, arm] * _MONITORED_CHANGE / 2
        monitors[_RISE, arm] = rise = max(monitors[_RISE, arm] + score - drift, 0.0)
        monitors[_FALL, arm] = fall = max(monitors[_FALL, arm] - score - drift, 0.0)
        monitors[_STALENESS, arm] += count * monitors[_STALENESS_RATE, arm]
        self.unseen_count += abs(count) + 1e-9
        self.is_due |= max(rise, fall) * _MONITORED_CHANGE > _ALARM_THRESHOLD
        self.is_due |= monitors[_STALENESS, arm] > _MAX_STALENESS

    def add_pending_count(self, model: Regression, arm: int, count: float) -> None:
        if self.timeline.current != NO_TIME:
            self.timeline.add_decisions(model, PENDING_COUNT, arm, count)

    @noinline
    def add_provisional_rewards(self, model: Regression, arm: int, total: float, squares: float) -> None:
        if self.timeline.current == NO_TIME:
            return
        self.timeline.sums[self.timeline.current, PROVISIONAL_TOTAL, arm] += total
        self.provisional_total += total
        self.provisional_squares += squares
        clicks = total**2 / max(abs(squares), 1e-300)
        self.unseen_clicks += clicks
        self.unseen_count += clicks * _MIX_ROWS_PER_OUTCOME
        all_clicks = self.provisional_total**2 / max(self.provisional_squares, 1e-300)
        all_clicks += model.rewards.count / model.rewards.get_outcomes_per_click()
        self.is_due |= self.unseen_clicks > _PROVISIONAL_GROWTH * all_clicks

    def request_update(self) -> None:
        self.is_due, self.unseen_count = True, 1e18

    def needs_update(self) -> bool:
        return self.is_due and self.unseen_count * _MIX_ROWS_PER_OUTCOME >= self.timeline.mix.row_count

    def get_mature_count(self, arm: int) -> float:
        """Return to how many outcomes the rewards of the arm's pending decisions are equivalent."""
        return float(self.corrections[_MATURE_COUNT, arm])

    def correct_predictions(self, model: Regression, arms: Arms) -> None:
        corrections, noise_variance = self.corrections, model.get_noise_scale() ** 2
        for index in range(arms.eligible_count if self.is_active else 0):
            arm = arms.eligible_arms[index]
            stationary_variance = model.deviations[arm] ** 2 * noise_variance
            variance = stationary_variance + corrections[_VARIANCE, arm]
            self.variance_ratios[arm] = stationary_variance / max(variance, 1e-300)
            model.scores[arm] += corrections[_SHIFT, arm]
            if corrections[_PENDING_VARIANCE, arm] > 0:
                # The evidence concerns the arm's mean effect, which may be only a part of the variance.
                part = min(variance, corrections[_PENDING_VARIANCE, arm])
                model.scores[arm] += (
                    corrections[_PENDING_SHIFT, arm] * part / corrections[_PENDING_VARIANCE, arm]
                )
                variance -= part * (1 - corrections[_PENDING_RATIO, arm])
            model.deviations[arm] = math.sqrt(variance / noise_variance)

    @noinline
    def update_corrections(self, model: Regression, unit: float) -> None:
        timeline = self.timeline
        self.is_due, self.unseen_clicks, self.unseen_count = False, 0.0, 0.0
        fill_vector(self.corrections.reshape(-1), 0.0)
        fill_vector(self.monitors.reshape(-1), 0.0)
        fill_vector(self.variance_ratios, 1.0)
        was_active = self.is_active
        tracks_changes = self.detects_changes and timeline.interval_count > 1 and model.rewards.squares > 0
        has_provisional = self.provisional_total > 0 and self.provisional_squares > 0
        self.is_active = tracks_changes or has_provisional
        self.has_new_corrections |= was_active or self.is_active
        if self.is_active:
            timeline.compute_means(model)
        if tracks_changes:
            self._write_residuals(model, unit)
            self.change_points.level.has_counts = model.rewards.is_binary and model.rewards.get_mean() < 0.5
            self.change_points.fit_shared_parts(timeline, model.rewards.get_outcomes_per_click())
            for arm in range(len(model.counts)):
                self._correct_for_change(model, unit, arm)
        if has_provisional:
            self._correct_for_provisional_rewards(model, unit)

    def _get_scales(self, model: Regression, unit: float, arm: int, mean: float) -> tuple[float, float]:
        """Return the reward that an effect of 1 adds to `mean`, and the variance of one reward."""
        rewards, overall_mean = model.rewards, model.rewards.get_mean()
        if rewards.is_binary:
            scale = max(mean * (1 - mean), _MIN_RELATIVE_SCALE * rewards.get_variance())
            return scale, scale
        ratio = (
            min(max(mean / overall_mean, _MIN_RELATIVE_SCALE), _MAX_RELATIVE_SCALE)
            if overall_mean > 0
            else 1.0
        )
        count = max(model.counts[arm], 1.0)
        variance = model.squares[arm] / count - (model.totals[arm] / count) ** 2
        return unit * ratio, max(variance, min(ratio, 1.0) * rewards.get_variance())

    @noinline
    def _write_residuals(self, model: Regression, unit: float) -> None:
        timeline, change_points = self.timeline, self.change_points
        for interval in range(timeline.interval_count):
            sums, surplus = timeline.sums[interval], 0.0
            for arm in range(len(model.counts)):
                surplus += sums[COUNT, arm] - sums[PENDING_COUNT, arm]
            for arm in range(len(model.counts)):
                residual, precision, count = 0.0, 0.0, sums[COUNT, arm]
                if count > 0.5 and surplus > 0:  # while most are pending, the others may be just the clicks
                    mean = timeline.means[interval, arm]
                    scale, variance = self._get_scales(model, unit, arm, mean)
                    residual, precision = (
                        (sums[TOTAL, arm] / count - mean) / scale,
                        count * scale**2 / variance,
                    )
                change_points.residuals[interval, arm] = residual
                change_points.precisions[interval, arm] = precision

    @noinline
    def _correct_for_change(self, model: Regression, unit: float, arm: int) -> None:
        timeline, change_points, overall_mean = self.timeline, self.change_points, model.rewards.get_mean()
        mean = (model.totals[arm] + overall_mean) / (max(model.counts[arm], 0.0) + 1)
        untimed_count, timed_count, expected_total = model.counts[arm], 1e-9, 1e-9 * mean
        for interval in range(timeline.interval_count):
            count = timeline.sums[interval, COUNT, arm]
            untimed_count -= count if change_points.precisions[interval, arm] > 0 else 0.0
            timed_count += count
            expected_total += count * timeline.means[interval, arm]
        mean = expected_total / timed_count if timed_count > 0.5 else mean
        scale, variance = self._get_scales(model, unit, arm, mean)
        overall_scale, precision = self._get_scales(model, unit, arm, overall_mean)[0], scale**2 / variance
        effect, added_variance = change_points.estimate_effect(
            arm,
            PRIOR_PRECISION + max(untimed_count, 0.0) * precision,
            _CHANGE_VARIANCE * (overall_scale / scale) ** 2,
        )
        shift, deviation = scale * effect, scale * math.sqrt(added_variance)
        level = change_points.get_present_level()
        self.monitors[_MEAN, arm] = mean + shift + scale * level
        self.monitors[_SLOPE, arm], self.monitors[_PRECISION, arm] = scale / variance, precision
        self.monitors[_STALENESS_RATE, arm] = precision * added_variance
        if model.rewards.is_binary:
            margin = min(max(deviation / 2, 1e-3 * scale), mean, 1 - mean)
            rate = min(max(mean + shift, margin), 1 - margin)
            shift = _compute_log_odds(rate) - _compute_log_odds(mean)
            deviation = math.log1p(_TYPICAL_BONUS * deviation / max(rate * (1 - rate), 1e-9)) / _TYPICAL_BONUS
        self.corrections[_SHIFT, arm], self.corrections[_VARIANCE, arm] = shift, deviation**2

    @noinline
    def _correct_for_provisional_rewards(self, model: Regression, unit: float) -> None:
        timeline, evidence, corrections = self.timeline, self.pending_evidence, self.corrections
        overall_mean = model.rewards.get_mean()
        for arm in range(len(model.counts)):
            change = math.exp(min(max(corrections[_SHIFT, arm] / unit, -5.0), 5.0))
            for interval in range(timeline.interval_count):
                count, rate = timeline.sums[interval, PENDING_COUNT, arm], 1.0
                if overall_mean > 0:
                    rate = max(timeline.means[interval, arm] / overall_mean, 0.01)
                evidence.exposures[interval, arm] = count * rate * change if count > 0.5 else 0.0
            precision = PRIOR_PRECISION
            if model.counts[arm] > 0.5 and model.rewards.squares > 0:
                scale, variance = self._get_scales(model, unit, arm, model.totals[arm] / model.counts[arm])
                precision += model.counts[arm] * scale**2 / variance
            evidence.prior_variances[arm] = 1 / precision + corrections[_VARIANCE, arm] / unit**2
        evidence.fit_effects(timeline, self.provisional_squares / self.provisional_total)
        for arm in range(len(model.counts)):
            corrections[_PENDING_SHIFT, arm] = unit * evidence.effects[arm]
            corrections[_PENDING_VARIANCE, arm] = unit**2 * evidence.prior_variances[arm]
            corrections[_PENDING_RATIO, arm] = 1 / (
                1 + evidence.prior_variances[arm] * evidence.precisions[arm]
            )
            corrections[_MATURE_COUNT, arm] = evidence.mature_counts[arm]
