"""The movement over time that all arms may share, such as a daily cycle. docs/auto.md explains it."""

import numpy as np

from kuji.arrays import Flags, Floats
from kuji.engine.algebra import fill_vector
from kuji.engine.jit import math, noinline
from kuji.engine.models.timeline import Timeline
from kuji.engine.state import State, array

_MAJOR, _MINOR, _ALL = range(3)  # groups of arms; the first has about half of all data
_INITIAL_VARIANCE = 0.25
_MIN_WALK_VARIANCE, _WALK_VARIANCE_RATIO, _WALK_VARIANCE_COUNT = 0.02, 5.0, 6  # over the whole timeline
_MIN_LOG_EVIDENCE = 3.0  # for movement over none
_MAX_LOG_RATIO = 8.0  # of one arm in one interval
_BACKFITTING_STEPS = 2
_MIN_RELATIVE_LEVEL = 0.1
_SWITCH_RATE, _STEP_SWITCH_RATE = 0.03, 0.1  # over the whole timeline, and for each squared step
PRIOR_PRECISION = 5.0  # of an arm's effect


class SharedLevel(State):
    """Fits a random walk to the residuals of all arms, and tests whether they really move together.

    A residual is a relative change from the stationary fit, for each interval and arm.
    """

    sharing_probability: float = 0.0  # that the latest movement is shared; 0 if there is none
    paths: Floats = array(3, "intervals", scratch=True)  # by group
    path_variances: Floats = array(3, "intervals", scratch=True)
    observations: Floats = array(3, "intervals", scratch=True)
    observed_precisions: Floats = array(3, "intervals", scratch=True)
    step_lengths: Floats = array("intervals", scratch=True)  # as fractions of the timeline
    declines: Floats = array(
        "intervals", scratch=True
    )  # by how much the log level falls below its minimum so far
    log_ratios: Floats = array("intervals", scratch=True)
    offsets: Floats = array("arms", scratch=True)
    arm_precisions: Floats = array("arms", scratch=True)
    is_major: Flags = array("arms", dtype=np.bool_, scratch=True)
    interval_count: int = 0
    has_counts: bool = False  # whether the rewards are rare clicks

    @noinline
    def fit_level(self, timeline: Timeline, residuals: Floats, precisions: Floats) -> None:
        self.interval_count, self.sharing_probability = timeline.interval_count, 0.0
        for interval in range(1, self.interval_count):
            length = (timeline.get_end(interval) - timeline.starts[interval - 1]) / 2
            self.step_lengths[interval] = length / (timeline.clock + 1)
        fill_vector(self.offsets, 0.0)
        self._pool_residuals(_ALL, residuals, precisions)
        best_variance, best_evidence = 0.0, self._filter_path(_ALL, 0.0) + _MIN_LOG_EVIDENCE
        for index in range(_WALK_VARIANCE_COUNT):
            variance = _MIN_WALK_VARIANCE * _WALK_VARIANCE_RATIO**index
            evidence = self._filter_path(_ALL, variance)
            if evidence > best_evidence:
                best_variance, best_evidence = variance, evidence
        if best_variance == 0:
            return
        self._assign_groups(precisions)
        for group in (_MAJOR, _MINOR):
            self._pool_residuals(group, residuals, precisions)
            self._smooth_path(group, best_variance)
        self._smooth_path(_ALL, best_variance)
        for _ in range(_BACKFITTING_STEPS):
            self._fit_offsets(residuals, precisions)
            self._pool_residuals(_ALL, residuals, precisions)
            self._smooth_path(_ALL, best_variance)
        self._compute_declines()
        self._compute_log_ratios(residuals, precisions)
        self.sharing_probability = self._filter_sharing_probability()

    def get_level(self, interval: int) -> float:
        """Return the relative change of all arms, if it is shared."""
        return float(self.paths[_ALL, interval])

    def remove_level(self, interval: int, residual: float, precision: float) -> tuple[float, float]:
        """Return a residual and its precision, as they would be at the level 0."""
        level = self.get_level(interval)
        other_fraction = 1 - precision / max(self.observed_precisions[_ALL, interval], 1e-300)
        precision /= 1 + precision * self.path_variances[_ALL, interval] * other_fraction
        ratio = max(1 + level, _MIN_RELATIVE_LEVEL)
        # The variance of a count is proportional to its mean.
        return (residual - level) / ratio, precision * ratio * (1.0 if self.has_counts else min(ratio, 1.0))

    def _assign_groups(self, precisions: Floats) -> None:
        totals, first, remaining = self.arm_precisions, 0, 0.0
        fill_vector(totals, 0.0)
        for interval in range(self.interval_count):
            for arm in range(len(totals)):
                totals[arm] += precisions[interval, arm]
        for arm in range(len(totals)):
            first = arm if totals[arm] > totals[first] * (1 + 1e-6) else first
            remaining += 0.4 * totals[arm]
        remaining -= totals[first]
        for arm in range(len(totals)):
            self.is_major[arm] = arm == first or remaining > 0
            remaining -= totals[arm] if arm != first else 0.0

    @noinline
    def _pool_residuals(self, group: int, residuals: Floats, precisions: Floats) -> None:
        for interval in range(self.interval_count):
            total, weighted_sum = 0.0, 0.0
            for arm in range(len(self.offsets)):
                if group == _ALL or self.is_major[arm] == (group == _MAJOR):
                    total += precisions[interval, arm]
                    weighted_sum += precisions[interval, arm] * (residuals[interval, arm] - self.offsets[arm])
            self.observations[group, interval] = weighted_sum / max(total, 1e-300)
            self.observed_precisions[group, interval] = total

    def _fit_offsets(self, residuals: Floats, precisions: Floats) -> None:
        for arm in range(len(self.offsets)):
            weighted_sum = 0.0
            for interval in range(self.interval_count):
                weighted_sum += precisions[interval, arm] * (
                    residuals[interval, arm] - self.get_level(interval)
                )
            self.offsets[arm] = weighted_sum / (self.arm_precisions[arm] + PRIOR_PRECISION)

    @noinline
    def _filter_path(self, group: int, walk_variance: float) -> float:
        """Run a Kalman filter for a random walk, and return the log likelihood up to a constant."""
        mean, variance, log_likelihood, determinant = 0.0, _INITIAL_VARIANCE, 0.0, 1.0
        for interval in range(self.interval_count):
            variance += walk_variance * self.step_lengths[interval] if interval else 0.0
            error, precision = (
                self.observations[group, interval] - mean,
                self.observed_precisions[group, interval],
            )
            ratio = 1 + variance * precision
            log_likelihood -= error**2 * precision / ratio / 2
            variance /= ratio
            mean += variance * precision * error
            self.paths[group, interval], self.path_variances[group, interval] = mean, variance
            determinant *= ratio
            if determinant > 1e100:
                log_likelihood, determinant = log_likelihood - math.log(determinant) / 2, 1.0
        return log_likelihood - math.log(determinant) / 2

    @noinline
    def _smooth_path(self, group: int, walk_variance: float) -> None:
        self._filter_path(group, walk_variance)
        path, variances = self.paths[group], self.path_variances[group]
        for interval in range(self.interval_count - 2, -1, -1):
            predicted_variance = variances[interval] + walk_variance * self.step_lengths[interval + 1]
            gain = variances[interval] / predicted_variance
            path[interval] += gain * (path[interval + 1] - path[interval])
            variances[interval] += gain**2 * (variances[interval + 1] - predicted_variance)

    def _compute_declines(self) -> None:
        minimum = max(1 + self.get_level(0), _MIN_RELATIVE_LEVEL)
        for interval in range(self.interval_count):
            level = max(1 + self.get_level(interval), _MIN_RELATIVE_LEVEL)
            self.declines[interval] = math.log(minimum / level) if level < minimum else 0.0
            minimum = min(minimum, level)

    def _compute_log_ratios(self, residuals: Floats, precisions: Floats) -> None:
        """Predict each arm from its earlier data, with and without the other group's path.

        In each interval, only the group with less data is predicted, so that no evidence counts twice.
        """
        fill_vector(self.log_ratios, 0.0)
        for arm in range(len(self.offsets)):
            own_group, other_group = (_MAJOR, _MINOR) if self.is_major[arm] else (_MINOR, _MAJOR)
            total, residual_sum, path_sum = PRIOR_PRECISION, 0.0, 0.0
            for interval in range(self.interval_count):
                residual, level = residuals[interval, arm], self.paths[other_group, interval]
                level_variance = self.path_variances[other_group, interval]
                precision = precisions[interval, arm] / (1 + precisions[interval, arm] * level_variance)
                if precision > 0 and level_variance <= self.path_variances[own_group, interval]:
                    error, movement = residual - residual_sum / total, level - path_sum / total
                    log_ratio = movement * (error - movement / 2) / (1 / precision + 1 / total)
                    self.log_ratios[interval] += min(max(log_ratio, -_MAX_LOG_RATIO), _MAX_LOG_RATIO)
                total += precision
                residual_sum += precision * residual
                path_sum += precision * level

    def _filter_sharing_probability(self) -> float:
        """Movement is either shared or not, and seldom switches. A sudden step may have a new cause."""
        probability = 0.5
        for interval in range(1, self.interval_count):
            step = self.get_level(interval) - self.get_level(interval - 1)
            switch = min(_SWITCH_RATE * self.step_lengths[interval] + _STEP_SWITCH_RATE * step**2, 0.5)
            probability += switch * (1 - 2 * probability)
            shared = probability * math.exp(min(max(self.log_ratios[interval], -20.0), 20.0))
            probability = shared / (shared + 1 - probability)
        return float(probability)
