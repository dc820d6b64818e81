"""Each arm's rate, its confidence sequence and its lift."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betaln, expit, log_expit, ndtri, stdtrit

from kuji.analysis.numerics import compute_min_variance, divide_or_zero
from kuji.analysis.report.comparison import Comparison
from kuji.analysis.report.criterion import Criterion
from kuji.analysis.report.e_values import MIN_EFFECTIVE_SIZE
from kuji.analysis.report.ranking import Ranking, rank_beta_posteriors, rank_normal_posteriors
from kuji.analysis.report.sums import OutcomeSums
from kuji.arrays import Flags, Floats

_MIN_LOG_ODDS = -60.0
_BISECTION_STEPS = 40  # for an error below 1e-10 in the log odds
_SCALE_PRIOR_WEIGHT, _MAX_SCALE = 4.0, 10.0
_MIXTURE_PRIOR_SIZE = 100  # intervals of amounts are tightest at about ten times this many outcomes


class Interval(NamedTuple):
    low: Floats
    high: Floats


@dataclass(frozen=True)
class RateEstimates:
    """For each arm, the mean of `effective_size` outcomes, each with the variance `variance`."""

    mean: Floats
    effective_size: Floats
    variance: Floats
    amounts: bool
    criterion: Criterion

    @classmethod
    def from_sums(cls, sums: OutcomeSums, amounts: bool, criterion: Criterion) -> Self:
        """Return the observed rates, from `sums` by arm."""
        mean = divide_or_zero(sums.rewards, sums.counts)
        squared_residuals = np.maximum(sums.reward_squares - sums.rewards * mean, 0)
        # An arm without rewards has a sample variance of 0, so the pooled variance is a lower bound.
        pooled_variance = divide_or_zero(squared_residuals.sum(), sums.counts.sum())
        variance = np.maximum(divide_or_zero(squared_residuals, sums.counts), pooled_variance)
        return cls(mean, sums.counts, variance, amounts, criterion)

    def standardize_population(self, comparison: Comparison) -> Self:
        """Adjust the rates to one population: all units if weighted, or else the most frequent arm's."""
        means = comparison.means
        if comparison.method == "weighted":
            variance = np.maximum(self.variance, means.variance[:, 0])
            return replace(
                self, mean=means.mean[:, 0], effective_size=means.effective_size[:, 0], variance=variance
            )
        reference = int(self.effective_size.argmax())
        information = means.compute_information()[reference]
        overlaps = information > 0
        scales = self._compute_difference_scales(reference, means.mean[reference], information)
        differences = scales * (means.mean[:, reference] - means.mean[reference])
        mean = np.where(overlaps, self.mean[reference] + differences, self.mean)
        # Each arm gets the variance of its difference from the reference arm, less that arm's own variance.
        reference_size = self.effective_size[reference]
        size = divide_or_zero(information * reference_size, reference_size - information)
        size /= scales**2 if self.amounts else scales  # a rate's variance is proportional to the rate
        return replace(
            self,
            mean=mean if self.amounts else mean.clip(0, 1),
            effective_size=np.where(overlaps, size, self.effective_size),
        )

    def _compute_difference_scales(self, reference: int, shared_means: Floats, information: Floats) -> Floats:
        """Return factors that extend differences on the traffic shared with `reference` to all of its own.

        They keep the ratio of the arms' means, or odds. Where `shared_means` are noisy, they are near 1.
        """
        level, shared_levels = self.mean[reference], shared_means
        if not self.amounts:
            level, shared_levels = level * (1 - level), shared_means * (1 - shared_means)
        noise = _SCALE_PRIOR_WEIGHT * self.variance[reference] / np.maximum(information, 1e-9)
        scales = divide_or_zero(level * shared_levels + noise, shared_levels**2 + noise)
        return np.where((level > 0) & (shared_levels > 0), scales.clip(1 / _MAX_SCALE, _MAX_SCALE), 1.0)

    def is_lost_to_rounding(self) -> bool:
        """Whether floating-point error exceeds both the amounts' variance and the differences among arms."""
        min_variance = compute_min_variance(self.mean, self.effective_size).max()
        has_no_variance = self.amounts and self.variance.max() < min_variance
        return bool(has_no_variance and np.ptp(self.mean[self.effective_size > 0]) ** 2 < min_variance)

    @cached_property
    def interval(self) -> Interval:
        """Confidence sequences, which hold at any stopping time, or for a final test ordinary intervals."""
        if self.amounts:
            margin_of_error = self._compute_normal_margin()
            return Interval(self.mean - margin_of_error, self.mean + margin_of_error)
        successes, failures = self._count_successes_and_failures()
        if self.criterion.is_final:
            return self.compute_score_interval(ndtri(1 - self.criterion.alpha / 2))
        bounds = _solve_lower_bounds(
            np.append(successes, failures), np.append(failures, successes), self.criterion.alpha
        )
        min_success_rate, min_failure_rate = bounds.reshape(2, -1)
        return Interval(min_success_rate, 1 - min_failure_rate)

    def rank_arms(self, is_included: Flags) -> Ranking:
        """Rank the included arms by independent posteriors."""
        minimize = self.criterion.minimize
        mean, size = self.mean[is_included], self.effective_size[is_included]
        if self.amounts:
            min_variance = 1e-12 * (abs(mean).max() or 1.0) ** 2
            variance = np.maximum(np.nan_to_num(self.variance[is_included]), min_variance)
            return rank_normal_posteriors(mean, np.sqrt(variance / np.maximum(size, 1)), minimize=minimize)
        successes, failures = (counts[is_included] for counts in self._count_successes_and_failures())
        if minimize:  # the pseudo-failures below would favour an arm with few outcomes
            return rank_beta_posteriors(successes + 1, failures + 1, minimize=True)
        # At a rate of 1%, a flat prior would favour an arm with five outcomes. Each arm therefore gets
        # pseudo-failures up to the size at which one success is expected.
        pseudo_failures = np.maximum((size.sum() + 2) / (successes.sum() + 1) - size, 0)
        return rank_beta_posteriors(successes + 1, failures + pseudo_failures + 1)

    def compute_score_interval(self, z_score: Floats | float) -> Interval:
        """Return Wilson's intervals or, for amounts, normal ones. `z_score` broadcasts against the arms."""
        size = self.effective_size
        if self.amounts:
            error = np.where(size >= MIN_EFFECTIVE_SIZE, np.sqrt(divide_or_zero(self.variance, size)), np.nan)
            return Interval(self.mean - z_score * error, self.mean + z_score * error)
        weight = z_score**2 / (size + z_score**2)
        center = self.mean + weight * (0.5 - self.mean)
        variance = np.maximum(self.mean * (1 - self.mean), 0)
        margin_of_error = np.sqrt(weight * (1 - weight) * variance + weight**2 / 4)
        low, high = center - margin_of_error, center + margin_of_error
        return Interval(low.clip(0, self.mean), high.clip(self.mean, 1))

    def _compute_normal_margin(self) -> Floats:
        """Return the margin of error by Robbins' normal mixture or Student's t, or NaN if neither applies."""
        size, alpha = self.effective_size, self.criterion.alpha
        if self.criterion.is_final:
            squared_boundary = self.variance * size * stdtrit(np.maximum(size - 1, 1), alpha / 2) ** 2
        else:
            padded_size = size + _MIXTURE_PRIOR_SIZE
            squared_boundary = (
                self.variance * padded_size * np.log(padded_size / _MIXTURE_PRIOR_SIZE / alpha**2)
            )
        is_valid = (size >= MIN_EFFECTIVE_SIZE) & (self.variance > compute_min_variance(self.mean, size))
        return np.where(is_valid, divide_or_zero(np.sqrt(squared_boundary), size), np.nan)

    def _count_successes_and_failures(self) -> tuple[Floats, Floats]:
        return self.mean * self.effective_size, np.maximum(1 - self.mean, 0) * self.effective_size


def _solve_lower_bounds(successes: Floats, failures: Floats, alpha: float) -> Floats:
    """Find the rates whose likelihood is `alpha` times the marginal likelihood under Jeffreys' prior.

    It bisects, because importing SciPy's root finders takes longer than a whole report on a short table.
    """
    log_threshold = betaln(successes + 0.5, failures + 0.5) - betaln(0.5, 0.5) + np.log(alpha)

    def flag_excluded(log_odds: Floats) -> Flags:
        return np.asarray(successes * log_expit(log_odds) + failures * log_expit(-log_odds) < log_threshold)

    low, high = np.full(len(successes), _MIN_LOG_ODDS), np.log((successes + 0.5) / (failures + 0.5))
    has_root = flag_excluded(low) & ~flag_excluded(high)
    for _ in range(_BISECTION_STEPS):
        is_excluded = flag_excluded(middle := (low + high) / 2)
        low, high = np.where(is_excluded, middle, low), np.where(is_excluded, high, middle)
    return np.where(has_root, expit(low), 0.0)
