"""An entry point's machine code: compiling it, loading it from the disk cache, and calling it."""

import ctypes
import gc
import logging
import pickle
import struct
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import numba
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from kuji.engine.jit import cache
from kuji.engine.jit.entry_points import EntryPoint
from kuji.engine.jit.native import intrinsics  # noqa: F401 - it registers them
from kuji.engine.jit.native.compiler import compile_entry_point
from kuji.engine.jit.native.state_type import SCALAR_TYPES, StateType
from kuji.engine.state import State

_CONTEXT = cpu_target.target_context
_MACHINE = (
    sys.implementation.cache_tag,
    numba.__version__,
    numba.config.BOUNDSCHECK,
    _CONTEXT.codegen().magic_tuple(),
)
_CTYPES: dict[Any, Any] = {numba.int64: ctypes.c_int64, numba.float64: ctypes.c_double}
_results: dict[EntryPoint, Any] = {}  # Numba's `CompileResult`s, which own the code


def load_cached(entry_point: EntryPoint) -> Any:
    """Return the compilation result, or None if it is not in the cache."""
    if entry_point not in _results and (code := cache.read_code(entry_point, _MACHINE)):
        with global_compiler_lock:
            _results.setdefault(entry_point, CompileResult._rebuild(_CONTEXT, *pickle.loads(code)))
    return _results.get(entry_point)


def load_or_compile(entry_point: EntryPoint) -> Any:
    """Return the compilation result. If another process is compiling it, wait for that one."""
    if result := load_cached(entry_point):
        return result
    is_writable = cache.find_writable_directory()
    frequency = "once" if is_writable else "each time: set NUMBA_CACHE_DIR to a writable directory"
    logging.getLogger("kuji").info(f"Compiling for this machine, which takes up to a minute, {frequency}.")
    with cache.lock_entry(entry_point):
        if not (result := load_cached(entry_point)):
            result = _results.setdefault(entry_point, _compile(entry_point))
            cache.write_code(entry_point, _MACHINE, serialize.dumps(result._reduce()))
    return result


def bind_state(entry_point: EntryPoint, state: State, *, nogil: bool) -> Callable[..., Any]:
    """Return the machine code as a function of its scalar arguments."""
    result = load_or_compile(entry_point)
    function = _wrap_with_ctypes(result) if nogil else result.entry_point
    return MethodType(function, state.address)  # faster to call than a `partial`


def _wrap_with_ctypes(compilation: Any) -> Callable[..., Any]:
    """A call through ctypes releases the GIL, so one compilation serves callers of both kinds."""
    address = compilation.library.get_pointer_to_function(compilation.fndesc.llvm_func_name)
    # Numba's convention: pointers to the result and to an exception, and then the arguments.
    scalar_types = [_CTYPES[each] for each in compilation.signature.args[1:]]
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, *scalar_types)(address)
    return_types = getattr(compilation.signature.return_type, "types", ())
    layout = struct.Struct("".join(_CTYPES[each]._type_ for each in return_types))
    result, exception = ctypes.create_string_buffer(layout.size + 8), ctypes.create_string_buffer(8)

    def call_function(*arguments: Any) -> tuple[Any, ...]:
        if function(result, exception, *arguments) > 0:
            raise RuntimeError(
                f"{compilation.fndesc.qualname} raised an error: set NUMBA_DISABLE_JIT=1 to see it"
            )
        return layout.unpack_from(result)

    return call_function


def _compile(entry_point: EntryPoint) -> Any:
    scalar_types = (SCALAR_TYPES[each] for each in entry_point.list_scalar_types())
    signature = (StateType(entry_point.state), *scalar_types)
    was_gc_enabled = gc.isenabled()
    gc.disable()  # compiling allocates millions of objects that all stay reachable
    try:
        return compile_entry_point(entry_point.function, signature)
    finally:
        if was_gc_enabled:
            gc.enable()
