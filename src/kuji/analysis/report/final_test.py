"""The fixed-horizon tests of `final=True`: one look at a finished test with a fixed split.

A winner must beat every rival in a two-sided test at level `alpha`. That needs no correction for the number
of arms: Hung and Fithian (2019), "Rank verification for exponential families". Arguments broadcast.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtr
lazy from scipy.stats import hypergeom

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report.e_values import MIN_EFFECTIVE_SIZE
from kuji.arrays import Floats

MIN_EXPECTED_COUNT = 10  # in each cell of a 2 x 2 table, for the normal approximation


def compute_rate_p_values(
    successes: ArrayLike, counts: ArrayLike, rival_successes: ArrayLike, rival_counts: ArrayLike
) -> Floats:
    """Return one-sided p-values for the arm's rate exceeding the rival's.

    The test is the pooled z-test, or Fisher's exact test if an expected count is below `MIN_EXPECTED_COUNT`.
    """
    successes, counts, rival_successes, rival_counts = np.broadcast_arrays(
        successes, counts, rival_successes, rival_counts
    )
    total_successes, total_counts = successes + rival_successes, counts + rival_counts
    pooled_rate = divide_or_zero(total_successes, total_counts)
    difference = divide_or_zero(successes, counts) - divide_or_zero(rival_successes, rival_counts)
    variance = divide_or_zero(pooled_rate * (1 - pooled_rate) * total_counts, 1.0 * counts * rival_counts)
    p_values = np.where(variance > 0, ndtr(-divide_or_zero(difference, np.sqrt(variance.clip(0)))), 1.0)
    min_expected_counts = np.minimum(pooled_rate, 1 - pooled_rate) * np.minimum(counts, rival_counts)
    if (is_sparse := (min_expected_counts < MIN_EXPECTED_COUNT) & (variance > 0)).any():
        tables = (successes - 1, total_counts, total_successes, counts)
        p_values[is_sparse] = hypergeom.sf(*(np.round(np.asarray(cells)[is_sparse]) for cells in tables))
    return p_values


def compute_mean_p_values(
    means: Floats,
    variances: Floats,
    counts: Floats,
    rival_means: Floats,
    rival_variances: Floats,
    rival_counts: Floats,
) -> Floats:
    """Return one-sided p-values for the arm's mean exceeding the rival's: Welch's, or Student's if larger.

    The two differ little under an even split. Under an uneven one, Welch's test alone exceeds its level on
    skewed amounts, because a small arm that missed the large ones has both a low mean and a low variance.
    The variances are unbiased sample variances. With fewer than `MIN_EFFECTIVE_SIZE` outcomes in either arm,
    or no variance in both, the p-value is 1.
    """
    error, rival_error = divide_or_zero(variances, counts), divide_or_zero(rival_variances, rival_counts)
    degrees_of_freedom = divide_or_zero(
        (error + rival_error) ** 2,
        divide_or_zero(error**2, counts - 1) + divide_or_zero(rival_error**2, rival_counts - 1),
    )
    t_scores = divide_or_zero(means - rival_means, np.sqrt(error + rival_error))
    is_testable = (np.minimum(counts, rival_counts) >= MIN_EFFECTIVE_SIZE) & (degrees_of_freedom > 0)
    pooled_degrees_of_freedom = np.maximum(counts + rival_counts - 2, 1)
    pooled_variances = (
        (counts - 1) * variances + (rival_counts - 1) * rival_variances
    ) / pooled_degrees_of_freedom
    pooled_error = divide_or_zero(pooled_variances * (counts + rival_counts), 1.0 * counts * rival_counts)
    pooled_t_scores = divide_or_zero(means - rival_means, np.sqrt(pooled_error.clip(0)))
    p_values = np.maximum(
        stdtr(np.maximum(degrees_of_freedom, 1), -t_scores),
        stdtr(pooled_degrees_of_freedom, -pooled_t_scores),
    )
    return np.where(is_testable, p_values, 1.0)


def compute_winner_level(alpha: float, audience_count: int = 1) -> float:
    """Return the one-sided p-value that a winner needs against every rival."""
    return alpha / (2 * audience_count)
