"""Detects a fork in which Polars would deadlock, because the parent had started its thread pool."""

import contextlib
import os
import sys
from pathlib import Path

from kuji.errors import KujiError

_TASK_DIRECTORY = Path("/proc/self/task")
_was_pool_started = False  # at the time of the last fork
_is_pool_inherited = False


def is_polars_usable() -> bool:
    return not _is_pool_inherited


def check_polars_usable(operation: str) -> None:
    """Raise `KujiError`, which names `operation`, in a process where it would deadlock."""
    if _is_pool_inherited:
        raise KujiError(
            f"{operation} cannot run in a fork of a process that has used Polars: "
            "start the process with the method 'spawn' or 'forkserver'"
        )


def _detect_thread_pool() -> None:
    """Where thread names are not available, assume that an import of Polars has started the pool."""
    global _was_pool_started
    if _was_pool_started or "polars" not in sys.modules:
        return
    _was_pool_started = not _TASK_DIRECTORY.exists()
    for path in _TASK_DIRECTORY.glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has ended
            _was_pool_started |= path.read_bytes().startswith((b"polars-0", b"tokio-"))


def _mark_fork() -> None:
    global _is_pool_inherited
    _is_pool_inherited = _was_pool_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_detect_thread_pool, after_in_child=_mark_fork)
