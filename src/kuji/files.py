"""Atomic file writes: the file is the whole old one or the whole new one, even if the power fails."""

import contextlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kuji.errors import KujiError


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block succeeds. An `OSError` becomes `KujiError`."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        yield file


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Like `write_atomically`, but yield the path of the empty temporary file."""
    with _create_temporary_sibling(path) as (temporary_path, target):
        if target.is_file():
            temporary_path.chmod(target.stat().st_mode | stat.S_IWUSR)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def write_text_file(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8. Missing parent directories are created."""
    with _translate_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as file:
        file.write(text.encode())


def check_writable(path: Path) -> None:
    """Raise what `write_atomically` would, before work that cannot be undone."""
    with _create_temporary_sibling(path):
        pass


@contextlib.contextmanager
def open_scratch_file(path: Path) -> Iterator[BinaryIO]:
    """Yield an anonymous file in the directory of `path`, which even a killed process does not leak."""
    with _translate_os_errors(path), tempfile.TemporaryFile(dir=path.resolve().parent) as file:
        yield file


@contextlib.contextmanager
def _create_temporary_sibling(path: Path) -> Iterator[tuple[Path, Path]]:
    with _translate_os_errors(path):
        target = path.resolve()
        if target.exists() and not target.is_file():
            raise KujiError(
                f"cannot write {path}: it is {'a directory' if target.is_dir() else 'not a file'}"
            )
        temporary_path = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
        temporary_path.touch(exist_ok=False)
        try:
            yield temporary_path, target
        finally:
            temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KujiError(f"cannot write {path}: {error.strerror or error}") from None
