"""A sequential test that an arm's mean is beyond a bound.

The e-value is a likelihood ratio against the bound, mixed over effect sizes. While the mean is within the
bound, the probability that it ever reaches 1 / α is at most α (Ville's inequality). That is exact for binary
outcomes, and asymptotic for amounts.
"""

import math
from typing import NamedTuple

import numpy as np

from kuji.arrays import Floats

ALPHA = 0.05  # the probability of any false stop in an experiment
_LOG_ODDS_RATIOS = np.geomspace(0.02, 4, 16)
_STANDARDIZED_EFFECTS = np.geomspace(0.002, 1, 16)
_MIN_AMOUNT_COUNT = 30  # outcomes of the arm, and nonzero ones of all arms, for the normal approximation


class MetricSums(NamedTuple):
    """The outcomes of one metric. Each array has an item for each arm."""

    counts: Floats
    totals: Floats
    squares: Floats
    nonzero_counts: Floats


def find_violations(
    sums: MetricSums, bound: float, *, is_upper_bound: bool, is_binary: bool, guardrail_count: int = 1
) -> list[int]:
    """Return the arms whose means are shown to be beyond `bound`, with a Bonferroni correction."""
    sign = 1 if is_upper_bound else -1
    arms = np.flatnonzero((sign * (sums.totals - bound * sums.counts) > 0) & (sums.counts > 0))
    if not len(arms):
        return []
    compute_log_ratios = _compute_binary_log_ratios if is_binary else _compute_amount_log_ratios
    log_ratios = compute_log_ratios(sums, arms, bound, sign)
    log_e_values = np.logaddexp.reduce(log_ratios, axis=1) - math.log(log_ratios.shape[1])
    violations: list[int] = arms[
        log_e_values >= math.log(len(sums.counts) * guardrail_count / ALPHA)
    ].tolist()
    return violations


def _compute_binary_log_ratios(sums: MetricSums, arms: np.ndarray, bound: float, sign: int) -> Floats:
    effects = sign * _LOG_ODDS_RATIOS
    cumulants = np.log1p(bound * np.expm1(effects))
    return np.asarray(sums.totals[arms, None] * effects - sums.counts[arms, None] * cumulants)


def _compute_amount_log_ratios(sums: MetricSums, arms: np.ndarray, bound: float, sign: int) -> Floats:
    """Skewed amounts have a low sample variance just when their sample mean is low.

    So the variance is at least that of all arms' nonzero amounts, at the frequency that would put the mean at
    the bound, or at their own frequency if that is higher.
    """
    count, total, squares, nonzero_count = (float(column.sum()) for column in sums)
    if nonzero_count < _MIN_AMOUNT_COUNT:
        return np.zeros((len(arms), 1))
    scale = min(max(bound * count / total, 1), count / nonzero_count) if total else 1
    counts, totals = sums.counts[arms], sums.totals[arms]
    own_variances = (sums.squares[arms] - 2 * bound * totals) / counts + bound**2
    pooled_variance = scale * (squares - 2 * bound * total) / count + bound**2
    deviations = np.sqrt(np.maximum(own_variances, max(pooled_variance, np.finfo(float).tiny)))
    scores = sign * (totals - bound * counts) / deviations * (counts >= _MIN_AMOUNT_COUNT)
    return np.asarray(
        scores[:, None] * _STANDARDIZED_EFFECTS - counts[:, None] * _STANDARDIZED_EFFECTS**2 / 2
    )
