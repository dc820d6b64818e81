"""Compiling in another process, which writes to the disk cache. It may outlive the one that started it."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from kuji.engine.jit import cache
from kuji.engine.jit.entry_points import EntryPoint

_SCRIPT = """
import pickle, sys
entry_points = pickle.load(sys.stdin.buffer)
from kuji.engine.jit.native.machine_code import load_or_compile
for entry_point in entry_points:
    load_or_compile(entry_point)
"""


class CompilerProcess(subprocess.Popen[bytes]):
    def __del__(self) -> None:
        """Unlike `Popen`, do not warn that the process is still running."""


def start_compiler(entry_points: Sequence[EntryPoint]) -> CompilerProcess | None:
    """Return the new process, or None if it cannot start or cannot pass on its result."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")  # and not a host such as uWSGI
    if not (is_python and cache.find_writable_directory()):
        return None
    with contextlib.suppress(OSError, pickle.PicklingError):
        request = pickle.dumps(entry_points)
        process = CompilerProcess(
            [sys.executable, "-P", "-c", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that Ctrl-C in a notebook or a terminal leaves it running
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        assert process.stdin
        with process.stdin:
            process.stdin.write(request)
        return process
    return None
