"""The policy's lift over a randomized holdout.

Units fall at random into buckets, and the variance is that between buckets, so a unit's repeated decisions
need not be independent. Each group's mean gets an interval of its own. They are combined by the method of
variance estimates recovery (Donner and Zou, 2012), under which the lift and the gain agree about zero.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from kuji.analysis.report import HoldoutLift
from kuji.arrays import Floats

_MIN_BUCKETS = 30  # with outcomes, in each group
_MIN_NONZERO_BUCKETS = 10  # in each group, for amounts


class GroupSums(NamedTuple):
    """The policy's or the holdout's outcomes. Each array has an item for each bucket."""

    weights: Floats
    weighted_rewards: Floats


class _Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def compute_holdout_weights(is_held_out: Floats, shares: Floats) -> Floats:
    """Weight the holdout by the odds against it, so that it matches the policy's units under any shares."""
    return np.where(is_held_out, (1 - shares) / shares, 1.0)


def estimate_holdout_lift(
    policy: GroupSums, holdout: GroupSums, holdout_count: int, *, is_binary: bool, alpha: float = 0.05
) -> HoldoutLift:
    """Return the relative lift, and the total reward gained over the policy's decisions, with intervals."""
    treated, baseline = (_estimate_mean(group, is_binary, alpha) for group in (policy, holdout))
    if treated is None or baseline is None:
        return HoldoutLift(None, None, None, None, None, None, holdout_count)
    difference, policy_count = treated.mean - baseline.mean, float(policy.weights.sum())
    gains = (
        policy_count * difference,
        policy_count * (difference - math.hypot(treated.mean - treated.low, baseline.high - baseline.mean)),
        policy_count * (difference + math.hypot(treated.high - treated.mean, baseline.mean - baseline.low)),
    )
    if baseline.low <= 0 or treated.low <= 0:
        return HoldoutLift(None, None, None, *gains, holdout_count)
    low, high = _compute_min_ratio(treated, baseline), 1 / _compute_min_ratio(baseline, treated)
    return HoldoutLift(treated.mean / baseline.mean - 1, low - 1, high - 1, *gains, holdout_count)


def _estimate_mean(group: GroupSums, is_binary: bool, alpha: float) -> _Estimate | None:
    """Return None if there are too few outcomes for an interval."""
    weights, rewards = group
    bucket_count, total_weight = int(np.count_nonzero(weights)), float(weights.sum())
    if bucket_count < _MIN_BUCKETS or not (is_binary or np.count_nonzero(rewards) >= _MIN_NONZERO_BUCKETS):
        return None
    mean = float(rewards.sum()) / total_weight
    squares = (rewards - mean * weights) ** 2
    variance = float(squares.sum()) / total_weight**2 * bucket_count / (bucket_count - 1)
    degrees_of_freedom = bucket_count - 1.0
    if variance and not is_binary:  # Satterthwaite's, which is low if a few large amounts dominate
        degrees_of_freedom = min(degrees_of_freedom, 1 / float(np.sum((squares / squares.sum()) ** 2)))
    quantile = float(stdtrit(degrees_of_freedom, 1 - alpha / 2))
    if is_binary:
        mean = min(max(mean, 0.0), 1.0)
        is_constant = variance == 0 or mean in (0, 1)
        return _compute_wilson_interval(
            mean, bucket_count if is_constant else mean * (1 - mean) / variance, quantile
        )
    margin = quantile * math.sqrt(variance)
    if rewards.min() < 0:
        return _Estimate(mean, mean - margin, mean + margin)
    return _Estimate(mean, mean * math.exp(-margin / mean), mean * math.exp(margin / mean))


def _compute_wilson_interval(rate: float, effective_size: float, quantile: float) -> _Estimate:
    prior_weight = quantile**2 / effective_size
    center = rate + prior_weight / 2
    margin = math.sqrt(prior_weight * rate * (1 - rate) + prior_weight**2 / 4)
    return _Estimate(rate, rate**2 / (center + margin), (center + margin) / (1 + prior_weight))


def _compute_min_ratio(numerator: _Estimate, denominator: _Estimate) -> float:
    """Return the ratio r at which the lower limit of numerator - r × denominator is 0."""
    product = numerator.mean * denominator.mean
    constant = numerator.low * (2 * numerator.mean - numerator.low)
    quadratic = denominator.high * (2 * denominator.mean - denominator.high)
    return constant / (product + math.sqrt(max(product**2 - constant * quadratic, 0)))
