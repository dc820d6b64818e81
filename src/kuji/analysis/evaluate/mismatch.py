"""A fixed-sample test for sample ratio mismatch: traffic that contradicts the logged probabilities."""

import numpy as np

from kuji.analysis.evaluate.intervals import RELATIVE_TOLERANCE, Z_MISMATCH, compute_margin_of_error
from kuji.analysis.evaluate.log import Log


def describe_traffic_mismatch(log: Log) -> str | None:
    """Detect lost rows even where the weights still average 1, as for the logging policy itself."""
    mismatch = _test_against_distributions(log) or _test_against_even_split(log)
    return mismatch and f"{mismatch}, so the probabilities are wrong or rows are missing"


def _test_against_distributions(log: Log) -> str | None:
    if (traffic := log.support.traffic) is None:
        return None
    deviations = abs(traffic.observed - traffic.expected)
    arms = np.flatnonzero(deviations > Z_MISMATCH**2)  # no margin is smaller
    margins = [compute_margin_of_error(variance, 1.0, Z_MISMATCH) for variance in traffic.variance[arms]]
    ratios = deviations[arms] / (RELATIVE_TOLERANCE * traffic.expected[arms] + margins)
    if ratios.max(initial=0) <= 1:
        return None
    arm = arms[ratios.argmax()]
    observed, expected = traffic.observed[arm], traffic.expected[arm]
    return f"{log.arm_names[arm]!r} has {observed:,.0f} outcomes where {expected:,.0f} were due"


def _test_against_even_split(log: Log) -> str | None:
    if not log.is_uniform:
        return None
    arm = int(log.traffic_shares.argmax())
    observed, expected = log.traffic_shares[arm], min(float(log.propensities.max()), 1.0)
    variance = expected * (1 - expected) / log.outcome_count
    margin_of_error = compute_margin_of_error(variance, 1 / log.outcome_count, Z_MISMATCH)
    if observed <= expected * (1 + RELATIVE_TOLERANCE) + margin_of_error:
        return None
    return f"{log.arm_names[arm]!r} got {observed:.1%} of the traffic with a probability of {expected:.1%}"
