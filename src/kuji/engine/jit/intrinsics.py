"""Operations that Numba cannot compile from Python. `native.intrinsics` generates equivalent code."""

import ctypes
from typing import Any

import numpy as np

from kuji.arrays import Floats, Singles
from kuji.engine.state import ArrayType, State

LANE_COUNT = 32
CallbackType = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_double)


def copy_state[S: State](target: S, source: S) -> None:
    """Make `target` equal to `source`, which has the same dimensions. Scratch arrays are skipped."""
    for name, field in target.fields.items():
        if field.kind is State:
            copy_state(getattr(target, name), getattr(source, name))
        elif not (isinstance(field.kind, ArrayType) and field.kind.is_scratch):
            target.get_view(name)[...] = source.get_view(name)


def multiply_and_xor_halves(left: np.uint64, right: np.uint64) -> int:
    """Return the exclusive or of the two halves of the 128-bit product, as a signed integer."""
    high, low = divmod(int(left) * int(right), 2**64)
    return ctypes.c_int64(high ^ low).value


def call_function_pointer(address: int, int_argument: int, float_argument: float) -> int:
    """Call the C function at `address`, which has the signature `CallbackType`."""
    return int(CallbackType(address)(int(int_argument), float_argument))


def prefetch(values: Floats, index: int) -> None:
    """Start loading an element into the CPU's cache. The index may be out of bounds."""


def dot_singles(left: Singles, right: Singles) -> Any:
    """Return a float32 dot product. It is summed in a fixed order, so that every machine rounds it alike."""
    end = len(left) // LANE_COUNT * LANE_COUNT
    products = left * right[: len(left)]
    lanes = products[:end].reshape(-1, LANE_COUNT).sum(axis=0)
    while len(lanes) > 1:
        lanes = lanes[: len(lanes) // 2] + lanes[len(lanes) // 2 :]
    return sum(products[end:], lanes[0])
