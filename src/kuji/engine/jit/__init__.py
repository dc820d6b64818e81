"""Running the engine: in the interpreter at first, and as Numba's machine code once that exists.

Numba takes longer to import than a small job takes to interpret, so only `native` imports it, on first use.
"""

from kuji.engine.jit.binding import bind, compile_methods
from kuji.engine.jit.decorators import compiled, noinline, reduction
from kuji.engine.jit.intrinsics import (
    call_function_pointer,
    copy_state,
    dot_singles,
    multiply_and_xor_halves,
    prefetch,
)

__all__ = [
    "bind",
    "call_function_pointer",
    "compile_methods",
    "compiled",
    "copy_state",
    "dot_singles",
    "multiply_and_xor_halves",
    "noinline",
    "prefetch",
    "reduction",
]
