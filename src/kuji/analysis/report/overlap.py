"""Finds the arms whose weighted rates rest on too few outcomes to stand for everyone."""

import numpy as np

from kuji.analysis.report.comparison import Comparison
from kuji.analysis.report.e_values import MIN_EFFECTIVE_SIZE
from kuji.arrays import Flags, Floats

_MIN_FRACTION_OF_EVEN_SHARE = 0.25  # below it, an arm is rare
# An effective size below both of these is due to a few large weights.
_MIN_EFFICIENCY, _MIN_SIZE_AT_LOW_EFFICIENCY = 0.05, 100


def flag_unsupported_arms(comparison: Comparison, counts: Floats) -> Flags:
    """Flag the arms whose effective sample size is small because of the weights, not a short log."""
    if comparison.method != "weighted":
        return np.zeros(len(counts), np.bool_)
    min_sizes = np.maximum(
        min(MIN_EFFECTIVE_SIZE, _compute_rare_count(counts)),
        np.minimum(_MIN_SIZE_AT_LOW_EFFICIENCY, _MIN_EFFICIENCY * counts),
    )
    is_unsupported = comparison.means.effective_size[:, 0] < min_sizes
    is_unsupported[list(comparison.uncovered_arms)] = True
    return is_unsupported & (counts > 0)


def flag_rare_arms(counts: Floats) -> Flags:
    return counts < _compute_rare_count(counts)


def _compute_rare_count(counts: Floats) -> float:
    return _MIN_FRACTION_OF_EVEN_SHARE * float(counts.mean())
