"""Array types, and operations on plain arrays that several layers share."""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Singles = NDArray[np.float32]
type Ints = NDArray[np.int64]
type Indices = NDArray[np.uint32]  # unsigned, so that compiled indexing needs no check for negative values
type Flags = NDArray[np.bool_]


def group_indices(codes: Ints) -> list[Ints]:
    """Return the indices at which each code occurs, from 0 to the largest."""
    counts = np.bincount(codes)
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts) - 1)), kind="stable")  # a radix sort
    return np.split(order, counts.cumsum()[:-1])


def hash_uint64[T: (np.uint64, NDArray[np.uint64])](value: T) -> T:
    """Return SplitMix64's hash. Decision ids and seeded random streams depend on its exact result."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))
