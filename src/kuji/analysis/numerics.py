"""Floating-point helpers that the analyses share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kuji.arrays import Floats

type IndexArray = NDArray[np.intp]

_MAX_TERMS_PER_SUM = 1e6  # longer sums are accumulated in batches


def divide_or_zero(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """Divide elementwise, with the result 0 where `denominator` is not positive."""
    result = np.zeros(np.broadcast_shapes(np.shape(numerator), np.shape(denominator)))
    return np.divide(numerator, denominator, out=result, where=np.greater(denominator, 0))


def compute_min_variance(mean: Floats | float, count: Floats | float) -> Floats:
    """Return the smallest variance that sums of `count` rewards and their squares distinguish from 0."""
    return np.asarray(np.finfo(float).eps * np.minimum(count, _MAX_TERMS_PER_SUM) * mean**2)


def sum_products(left: Floats, right: Floats) -> float:
    """Return the dot product of two long vectors. Unlike `@`, it wakes no BLAS threads, which then spin."""
    return float(np.einsum("i,i", left, right))
