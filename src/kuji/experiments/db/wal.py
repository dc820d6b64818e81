"""`WriteAheadLog`: the checkpoints of a SQLite file, in place of SQLite's automatic ones.

They run apart from commits, and hold the write lock only for the last few pages.
"""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from kuji.errors import StorageError
from kuji.experiments.db import connections
from kuji.experiments.db.statements import get_driver_connection

_CHECK_INTERVAL_SECONDS = 0.02
_WRITE_LOCK_TIMEOUT_SECONDS = 0.5
_TRUNCATION_TIMEOUT_MILLISECONDS = 50
_MAX_LOCKED_FRAMES = 4_096


def has_wal_reset_bug(version: tuple[int, ...]) -> bool:
    """In these versions, a checkpoint that starts while another connection commits can corrupt the file."""
    backport_versions = ((3, 44, 6), (3, 50, 7))
    return version < (3, 51, 3) and not any(
        version[:2] == each[:2] and version >= each for each in backport_versions
    )


class WriteAheadLog:
    """Under a SQLite that has the WAL-reset bug, every checkpoint holds the write lock, which avoids it."""

    def __init__(self, engine: sa.Engine, database_path: str) -> None:
        self._engine, self._path = engine, Path(f"{database_path}-wal")
        self._needs_write_lock = has_wal_reset_bug(sqlite3.sqlite_version_info)
        self._next_check_time, self._is_due = 0.0, False
        self.lock = threading.RLock()

    def is_checkpoint_due(self) -> bool:
        """SQLite truncates the file to `WAL_LIMIT_BYTES` whenever it starts it again."""
        if not self._is_due and (now := time.monotonic()) >= self._next_check_time:
            self._next_check_time = now + _CHECK_INTERVAL_SECONDS
            with contextlib.suppress(OSError):
                self._is_due = self._path.stat().st_size > connections.WAL_LIMIT_BYTES
        return self._is_due

    def checkpoint_if_due(self) -> None:
        """A failure is ignored: the commits stay in the log."""
        if self.is_checkpoint_due() and self.lock.acquire(blocking=False):
            try:
                with contextlib.suppress(sqlite3.Error, sa.exc.DBAPIError):
                    self._run_checkpoint()
            finally:
                self._next_check_time, self._is_due = time.monotonic() + _CHECK_INTERVAL_SECONDS, False
                self.lock.release()

    def truncate_file(self) -> None:
        """Wait until no reader needs the log, and then empty it. Writers continue meanwhile."""
        deadline = time.monotonic() + connections.LOCK_TIMEOUT_SECONDS
        while True:
            with self.lock:
                if self._run_checkpoint() and self._try_truncate():
                    return
            if time.monotonic() > deadline:
                raise StorageError(f"{self._path}: another program keeps the journal in use")
            time.sleep(_CHECK_INTERVAL_SECONDS)

    def _run_checkpoint(self) -> bool:
        """Return whether every frame was copied, so that the next writer can start the log again."""
        with self._connect() as checkpointer, self._connect() as lock_holder:
            for _ in range(
                0 if self._needs_write_lock else 2
            ):  # the second copies what came during the first
                if _copy_frames(checkpointer) not in range(_MAX_LOCKED_FRAMES):
                    return False
            try:
                connections.acquire_sqlite_write_lock(lock_holder, _WRITE_LOCK_TIMEOUT_SECONDS)
            except sqlite3.OperationalError as error:
                if connections.is_busy_error(error):
                    return False
                raise
            return _copy_frames(checkpointer) == 0

    def _try_truncate(self) -> bool:
        with self._connect() as connection:
            if not self._needs_write_lock:  # after a timeout, SQLite checkpoints without the lock
                connection.execute(f"PRAGMA busy_timeout = {_TRUNCATION_TIMEOUT_MILLISECONDS}")
            try:
                return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            finally:
                connection.execute(f"PRAGMA busy_timeout = {connections.LOCK_TIMEOUT_SECONDS * 1_000}")

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with self._engine.connect() as connection:  # the pool rolls back
            yield get_driver_connection(connection)


def _copy_frames(connection: sqlite3.Connection) -> int | None:
    """Return the number of frames that a reader holds back, or None if another checkpoint is running."""
    is_busy, frame_count, copied_count = connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    return None if is_busy else frame_count - copied_count
