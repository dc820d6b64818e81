"""Relative lifts, with intervals that invert the verdict's test, so that the two agree."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report.comparison import Comparison
from kuji.analysis.report.e_values import solve_critical_z_scores
from kuji.analysis.report.estimates import RateEstimates
from kuji.arrays import Flags, Floats

_MIN_SIGNIFICANT_LIFT = 1e-9


class Lifts(NamedTuple):
    """By arm. All three are NaN where the data give no finite interval."""

    value: Floats
    low: Floats
    high: Floats


def compute_lifts(
    rates: RateEstimates, means: Floats, baseline_shares: Floats, comparison: Comparison
) -> Lifts:
    """Return each arm's lift over a mixture of the arms.

    Args:
        rates: The unbiased estimates, which give the intervals.
        means: The reported estimates, which give the values.
        baseline_shares: Each arm's share of the mixture.
        comparison: The verdict's test.
    """
    arm_count = len(means)
    # The lift is a monotone function of the ratio of an arm's mean to that of the rest of the mixture.
    rival_shares = divide_or_zero(baseline_shares * (1 - np.eye(arm_count)), 1 - baseline_shares[:, None])
    threshold = rates.criterion.compute_winner_threshold(arm_count)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio_bounds = np.array(_compute_ratio_bounds(rates, rival_shares, threshold, comparison))
        relative_baselines = baseline_shares * ratio_bounds + 1 - baseline_shares
        bounds = np.where(np.isinf(ratio_bounds), 1 / baseline_shares, ratio_bounds / relative_baselines) - 1
        low, high = np.where(relative_baselines <= 0, np.nan, bounds)
        value = np.clip(means / (baseline_shares @ means) - 1, low, high)

    # The ratio's interval only approximates the test, so the test decides on which side of 0 each bound is.
    is_higher = (
        comparison.log_evidence.T if rates.criterion.minimize else comparison.log_evidence
    ) >= threshold
    is_rival = rival_shares > 0
    has_one_rival = is_rival.sum(axis=1) == 1
    low = _align_lower_bound(low, (is_higher | ~is_rival).all(axis=1), has_one_rival)
    high = -_align_lower_bound(-high, (is_higher.T | ~is_rival).all(axis=1), has_one_rival)
    is_valid = np.isfinite(low + high) & (low <= value) & (value <= high) & is_rival.any(axis=1)
    lifts = np.where(is_valid, [value, low, high], np.nan)
    lifts[:, (baseline_shares == 1) & is_valid.any()] = 0
    return Lifts(*lifts)


def compute_allocation_lift(
    rates: RateEstimates, means: Floats, shares: Floats, baseline_shares: Floats
) -> tuple[float, float, float] | None:
    """Return the lift of one mixture of the arms over another, and its bounds by the delta method."""
    if (baseline := float(baseline_shares @ means)) <= 0:
        return None
    ratio = float(shares @ means) / baseline
    gradient = (shares - ratio * baseline_shares) / baseline
    shifts = np.where(gradient == 0, 0, gradient * (np.array(rates.interval) - means))
    if np.isnan(shifts).any():
        return None
    lower_margin, upper_margin = np.linalg.norm([shifts.min(axis=0), shifts.max(axis=0)], axis=1).tolist()
    low, high = ratio - lower_margin, ratio + upper_margin
    if not rates.amounts:  # for any rates, the ratio is a weighted mean of the ratios of the shares
        share_ratios = shares[baseline_shares > 0] / baseline_shares[baseline_shares > 0]
        low, high = np.clip(
            [low, high], min(share_ratios.min(), ratio), max(share_ratios.max(), ratio)
        ).tolist()
    return ratio - 1, low - 1, high - 1


def _compute_ratio_bounds(
    rates: RateEstimates, rival_shares: Floats, threshold: float, comparison: Comparison
) -> tuple[Floats, Floats]:
    """Use Fieller's interval, with Wilson's margins for rates (Donner and Zou 2012)."""
    mean, size, rival_mean = rates.mean, rates.effective_size, rival_shares @ rates.mean
    information = divide_or_zero(size, 1 + size * (rival_shares**2 @ divide_or_zero(1, size)))
    if rates.criterion.is_final:
        degrees_of_freedom = (
            np.maximum(4 * information - 2, 1) if rates.amounts else np.full(len(size), np.inf)
        )
        z_scores = -stdtrit(degrees_of_freedom, np.exp(-threshold))
    else:
        is_normal_test = rates.amounts or comparison.method == "weighted"
        pooled_rates = None if is_normal_test else (mean + rival_mean) / 2
        z_scores = solve_critical_z_scores(information, threshold, pooled_rates)
    interval = rates.compute_score_interval(z_scores[:, None])  # a row for each arm's critical value
    margins = np.array([mean - interval.low, interval.high - mean])
    below, above = np.diagonal(margins, axis1=1, axis2=2)
    rival_below, rival_above = np.linalg.norm(np.where(rival_shares > 0, rival_shares * margins, 0), axis=2)
    if not rates.amounts:
        return (
            _solve_lower_ratio(mean, below, rival_mean, rival_above),
            1 / _solve_lower_ratio(rival_mean, rival_below, mean, above),
        )
    denominator = np.where(rival_mean > rival_below, rival_mean**2 - rival_below**2, np.nan)
    root = np.sqrt(below**2 * denominator + (rival_below * mean) ** 2)
    return (mean * rival_mean - root) / denominator, (mean * rival_mean + root) / denominator


def _solve_lower_ratio(mean: Floats, margin: Floats, rival_mean: Floats, rival_margin: Floats) -> Floats:
    """Return the smaller root r of (mean - r · rival_mean)² = margin² + (r · rival_margin)², or 0."""
    numerator = np.maximum(mean**2 - margin**2, 0)
    root = np.sqrt((margin * rival_mean) ** 2 + rival_margin**2 * numerator)
    return divide_or_zero(numerator, mean * rival_mean + root)


def _align_lower_bound(low: Floats, is_significant: Flags, is_same_test: Flags) -> Floats:
    low = np.where(is_same_test & ~is_significant, np.minimum(low, 0), low)
    return np.where(is_significant, np.maximum(low, _MIN_SIGNIFICANT_LIFT), low)
