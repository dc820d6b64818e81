"""Making an interpreted call behave as one to machine code does."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kuji.engine.jit.entry_points import EntryPoint

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP")]


def bind_interpreted(function: Callable[..., Any], entry_point: EntryPoint) -> Callable[..., Any]:
    """Return a function with the conversions and the silent arithmetic of machine code."""

    @np.errstate(all="ignore")
    def call_function(*arguments: Any) -> Any:
        scalars = zip(entry_point.list_scalar_types(), arguments, strict=True)
        return _to_builtin(
            function(*(np.float64(each) if kind is float else kind(each) for kind, each in scalars))
        )

    return call_function


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Run Python's signal handlers after the block, so that their exceptions leave no state half updated."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        each: handler for each in _SIGNALS if is_main_thread and callable(handler := signal.getsignal(each))
    }
    received: list[tuple[Any, Any]] = []
    try:
        for number in handlers:
            signal.signal(number, lambda *arguments: received.append(arguments))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in received:
            handlers[number](number, frame)


def _to_builtin(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_to_builtin, value))
    return value.item() if isinstance(value, np.generic) else value
