"""The standard `math` for the engine: where that raises an error, compiled code gets an infinity or NaN."""

import math
from collections.abc import Callable
from math import copysign, erfc, inf, isfinite, isnan, nan, pi

import numpy as np

__all__ = ["copysign", "erfc", "inf", "isfinite", "isnan", "nan", "pi"]


class TotalFunction:
    """A function of `math` that is defined for every argument. Compiled code calls `function` directly."""

    def __init__(self, function: Callable[[float], float], fallback: Callable[[float], float]) -> None:
        self.function, self._fallback = function, fallback

    def __call__(self, value: float) -> float:
        try:
            return np.float64(self.function(value))  # unlike a `float`, it can be divided by zero
        except ValueError, OverflowError:
            return self._fallback(value)


asinh = TotalFunction(math.asinh, np.arcsinh)
cos = TotalFunction(math.cos, np.cos)
exp = TotalFunction(math.exp, np.exp)
expm1 = TotalFunction(math.expm1, np.expm1)
lgamma = TotalFunction(math.lgamma, lambda value: inf)
log = TotalFunction(math.log, np.log)
log1p = TotalFunction(math.log1p, np.log1p)
log2 = TotalFunction(math.log2, np.log2)
sin = TotalFunction(math.sin, np.sin)
sqrt = TotalFunction(math.sqrt, np.sqrt)
