"""A sequential test for sample ratio mismatch: traffic that contradicts the logged probabilities."""

import math
from typing import NamedTuple

import numpy as np

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.propensities import SUM_TOLERANCE
from kuji.analysis.report.e_values import LOG_RATE_RATIOS, compute_deviation_log_e_values
from kuji.analysis.report.strata import Strata
from kuji.arrays import Floats

_ALPHA = 0.001


class ArmTraffic(NamedTuple):
    observed: Floats
    expected: Floats
    variance: Floats


def find_traffic_mismatches(strata: Strata) -> dict[str, float]:
    """Return the ratio of observed to expected traffic, for each arm where they differ significantly."""
    traffic = _compute_arm_traffic(strata)
    return {} if traffic is None else select_mismatches(strata.arm_names, traffic)


def select_mismatches(arm_names: list[str], traffic: ArmTraffic) -> dict[str, float]:
    """As `find_traffic_mismatches`, from the arms' traffic."""
    deviations, threshold = traffic.observed - traffic.expected, math.log(len(arm_names) / _ALPHA)
    # A smaller deviation cannot reach the threshold. Among very many arms, few remain.
    arms = np.flatnonzero((abs(deviations) * LOG_RATE_RATIOS[-1] >= threshold) & (traffic.expected > 0))
    if not len(arms):
        return {}
    is_significant = compute_deviation_log_e_values(deviations[arms], traffic.variance[arms]) >= threshold
    return {
        arm_names[arm]: float(traffic.observed[arm] / traffic.expected[arm]) for arm in arms[is_significant]
    }


def _compute_arm_traffic(strata: Strata) -> ArmTraffic | None:
    """Return None if the log has no probabilities to test."""
    counts = strata.outcomes.counts.sum(axis=0)
    if strata.has_distributions:
        return ArmTraffic(counts, strata.expected_counts.sum(axis=0), strata.count_variances.sum(axis=0))
    propensities = strata.find_constant_propensities()
    if propensities is not None and len(propensities) == 1:
        total = propensities.sum()
        shares = propensities[0] / (total if total > 1 - SUM_TOLERANCE else 1)
        if (counts == 0).sum() == 1:  # the only arm without outcomes had the remaining probability
            shares[counts == 0] = max(1 - shares.sum(), 0)
        expected = counts.sum() * shares
        return ArmTraffic(counts, expected, expected * (1 - shares))
    if strata.has_propensities:
        # An arm's weights should sum to at most the number of outcomes: less if it was not always eligible.
        sums = strata.weighted.sum_over_axis(0)
        scale = divide_or_zero(sums.weights, sums.squared_weights)  # makes the largest weights about 1
        expected = counts.sum() * (1 + SUM_TOLERANCE) * scale
        observed = np.maximum(sums.weights * scale, expected)
        return ArmTraffic(observed, expected, variance=observed)
    return None
