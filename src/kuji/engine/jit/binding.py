"""Calling the methods of a `State` from Python, and deciding when to interpret them.

Without cached machine code, a method is interpreted. Once the job has proved long, another
process compiles it, and calls change to its result. Only a call that is too large to interpret waits.
"""

import logging  # noqa: F401 - a fork must take its lock, which Numba needs, after `_native_lock`
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from kuji.engine.jit import cache
from kuji.engine.jit.entry_points import EntryPoint, get_entry_point
from kuji.engine.jit.interpreter import bind_interpreted, defer_signals
from kuji.engine.state import State
lazy from kuji.engine.jit.background import CompilerProcess, start_compiler
lazy from kuji.engine.jit.native import machine_code

_SECONDS_PER_OPERATION = 2e-7  # in the interpreter
_LOAD_SECONDS = 0.5  # about the time to load cached code
_MAX_SHORT_JOB_SECONDS = 5.0  # a job that is not long-lived compiles nothing until then
_MAX_CALL_SECONDS = 10.0  # a fraction of the time to compile

_native_lock = threading.RLock()  # a fork must not inherit the locks of Numba, or of its import, while held


class _Compilation:
    """This process's progress toward an entry point's machine code."""

    def __init__(self, entry_point: EntryPoint) -> None:
        self._entry_point = entry_point
        self.interpreted_seconds = 0.0
        self.is_loaded = False
        self.process: CompilerProcess | None = None

    def should_interpret(self, call_seconds: float, *, is_long_lived: bool) -> bool:
        """Return whether to interpret a call that may take `call_seconds`. It may start the compiler."""
        if self.is_loaded or call_seconds > _MAX_CALL_SECONDS:
            return False
        if self.process is None:
            if self.interpreted_seconds + call_seconds > _LOAD_SECONDS and self.load_cached():
                return False
            if self.interpreted_seconds < (_LOAD_SECONDS if is_long_lived else _MAX_SHORT_JOB_SECONDS):
                return True
            self.process = start_compiler([self._entry_point])
        return self.process is not None and self.process.poll() is None

    def load_cached(self) -> bool:
        """Return whether the machine code is loaded, without compiling it."""
        if not self.is_loaded and cache.may_be_cached(self._entry_point):
            with _native_lock:
                self.is_loaded = machine_code.load_cached(self._entry_point) is not None
        return self.is_loaded

    def load_or_compile(self) -> None:
        if not self.is_loaded:
            with _native_lock:
                machine_code.load_or_compile(self._entry_point)
            self.is_loaded = True


_compilations: dict[EntryPoint, _Compilation] = {}


def bind(
    method: Callable[..., Any], *, nogil: bool = False, is_long_lived: bool = False
) -> Callable[..., Any]:
    """Return a function that calls a state's bound method, as machine code if that is available or necessary.

    Machine code checks no types. Before each interpreted call, the state's `estimate_operation_count`
    decides whether to wait for machine code instead.

    Args:
        method: A bound method. Its parameters must be annotated `int`, `float` or `bool`, and the
            caller must keep its state alive.
        nogil: Whether machine code releases the global interpreter lock, which costs a microsecond and then a
            wait for the lock. The method must return None or a tuple of numbers, and calls must not overlap.
        is_long_lived: Whether to load cached code now instead of in some later call, and to compile early.
    """
    owner: State = method.__self__  # type: ignore[attr-defined]
    entry_point = get_entry_point(method)
    interpret = bind_interpreted(method, entry_point)
    if _is_set("NUMBA_DISABLE_JIT"):
        return interpret
    compilation, native_function = _get_compilation(entry_point), None

    def bind_machine_code() -> Callable[..., Any]:
        compilation.load_or_compile()
        return machine_code.bind_state(entry_point, owner, nogil=nogil)

    def call_method(*arguments: Any) -> Any:
        nonlocal native_function
        if native_function is None:
            call_seconds = owner.estimate_operation_count(*arguments) * _SECONDS_PER_OPERATION
            if compilation.should_interpret(call_seconds, is_long_lived=is_long_lived):
                start = time.perf_counter()
                with defer_signals():
                    result = interpret(*arguments)
                compilation.interpreted_seconds += time.perf_counter() - start
                return result
            native_function = bind_machine_code()
        return native_function(*arguments)

    is_ready = compilation.is_loaded or (is_long_lived and compilation.load_cached())
    return bind_machine_code() if is_ready or _is_set("KUJI_WAIT_FOR_COMPILER") else call_method


def compile_methods(methods: Iterable[Callable[..., Any]], *, parallel: bool) -> None:
    """Compile bound methods ahead of `bind`. With `parallel`, a subprocess compiles about half of them."""
    if _is_set("NUMBA_DISABLE_JIT"):
        return
    entry_points = list(dict.fromkeys(map(get_entry_point, methods)))
    uncached = [each for each in entry_points if not _get_compilation(each).load_cached()]
    # Numba compiles on one thread. The processes start at opposite ends, and skip what is in the cache.
    uncached.sort(key=lambda each: len(each.list_classes()))
    process = start_compiler(uncached[::-1]) if parallel and len(uncached) > 1 else None
    try:
        for entry_point in uncached:
            _get_compilation(entry_point).load_or_compile()
    finally:
        if process:
            process.kill()
            process.wait()


def _get_compilation(entry_point: EntryPoint) -> _Compilation:
    return _compilations.setdefault(entry_point, _Compilation(entry_point))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def _reset_after_fork() -> None:
    """A fork cannot poll its parent's compilers. It starts its own, which wait for those."""
    for compilation in _compilations.values():
        compilation.process = None
    _native_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_native_lock.acquire, after_in_parent=_native_lock.release, after_in_child=_reset_after_fork
    )
