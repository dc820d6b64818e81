"""The disk cache of machine code. It only saves time: any failure to read or write it is a cache miss.

A file's name has hashes of its entry point, of the source code and of the machine, so it is never stale.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

lazy import filelock
lazy import platformdirs

from kuji import arrays
from kuji.engine.jit.entry_points import EntryPoint
from kuji.engine.state import State
from kuji.errors import KujiError
from kuji.files import replace_atomically

_ENGINE_DIRECTORY = Path(__file__).parents[1]
_SOURCE_PATHS = [Path(arrays.__file__), *sorted(_ENGINE_DIRECTORY.rglob("*.py"))]
_ENGINE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCE_PATHS))).hexdigest()
_PACKAGE_CACHE = _ENGINE_DIRECTORY / "__pycache__"
_USER_ID = os.getuid() if hasattr(os, "getuid") else None  # Windows gives each user a temporary directory
_CHECKSUM_SIZE = 32


def may_be_cached(entry_point: EntryPoint) -> bool:
    """Return whether there is code for some machine. Identifying this one requires importing Numba."""
    pattern = "{}.{}.*.nbc".format(*_get_name_parts(entry_point))
    return any(any(directory.glob(pattern)) for directory in filter(_is_trusted, _list_directories()))


def read_code(entry_point: EntryPoint, machine: object) -> bytes | None:
    """Return what `write_code` stored, or None if it is missing or damaged."""
    for directory in filter(_is_trusted, _list_directories()):
        with contextlib.suppress(OSError):
            content = (directory / _get_file_name(entry_point, machine)).read_bytes()
            if hashlib.sha256(code := content[_CHECKSUM_SIZE:]).digest() == content[:_CHECKSUM_SIZE]:
                return code
    return None


def write_code(entry_point: EntryPoint, machine: object, code: bytes) -> None:
    """Store the code if that is possible, and remove that of other versions of the source."""
    if directory := find_writable_directory():
        name, source_digest = _get_name_parts(entry_point)
        with contextlib.suppress(OSError, KujiError):
            for path in directory.glob(f"{name}.*.nbc"):
                if not path.name.startswith(f"{name}.{source_digest}."):
                    path.unlink(missing_ok=True)
            with replace_atomically(directory / _get_file_name(entry_point, machine)) as path:
                path.chmod(0o644)
                path.write_bytes(hashlib.sha256(code).digest() + code)


@contextlib.contextmanager
def lock_entry(entry_point: EntryPoint) -> Iterator[None]:
    """Wait until no other process compiles the entry point, and make the others wait."""
    with contextlib.ExitStack() as stack:
        if directory := find_writable_directory():
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(directory / f"{_get_name_parts(entry_point)[0]}.lock"))
        yield


def find_writable_directory() -> Path | None:
    for directory in _list_directories():
        with contextlib.suppress(OSError):
            directory.mkdir(mode=0o755, parents=True, exist_ok=True)
            if _is_trusted(directory):
                tempfile.TemporaryFile(dir=directory).close()
                return directory
    return None


def _list_directories() -> list[Path]:
    """Code is read from any of these, so that one user can compile for a read-only install."""
    if override := os.environ.get("NUMBA_CACHE_DIR"):
        directories = [Path(override, "kuji").absolute()]
    else:  # installs of different versions keep their own files
        user_directory = platformdirs.user_cache_path("kuji") / _hash_value(_ENGINE_DIRECTORY)
        directories = [_PACKAGE_CACHE, user_directory]
    with contextlib.suppress(OSError):  # there may be no temporary directory
        name = f"kuji-cache-{_hash_value((_USER_ID, directories[0]))}"
        directories.append(Path(tempfile.gettempdir(), name))
    return directories


def _is_trusted(directory: Path) -> bool:
    """Whoever can write to the cache can execute code, as can the owner of the package itself."""
    if directory == _PACKAGE_CACHE or _USER_ID is None:
        return True
    try:
        status = directory.lstat()
    except OSError:
        return False
    return status.st_uid in (_USER_ID, 0, _ENGINE_DIRECTORY.stat().st_uid) and not status.st_mode & 0o022


def _get_file_name(entry_point: EntryPoint, machine: object) -> str:
    return "{}.{}.{}.nbc".format(*_get_name_parts(entry_point), _hash_value(machine))


@functools.cache
def _get_name_parts(entry_point: EntryPoint) -> tuple[str, str]:
    """Return a name for the entry point, and a hash of its source, including states outside the engine."""
    external_sources = [
        inspect.getsource(base)
        for cls in entry_point.list_classes()
        for base in cls.__mro__
        if issubclass(base, State) and not base.__module__.startswith("kuji.engine.")
    ]
    name = f"{entry_point.function.__name__}-{_hash_value(entry_point.state)}"
    return name, _hash_value((_ENGINE_DIGEST, external_sources))


def _hash_value(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
