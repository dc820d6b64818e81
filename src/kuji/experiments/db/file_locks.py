"""`FileLock`: a lock between processes and threads, which the system releases if its holder dies."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

from kuji.experiments.db.connections import is_busy_error


class FileLock:
    """It is the write lock of an empty SQLite file beside a database, so it works wherever SQLite does."""

    def __init__(self, database_path: str, name: object) -> None:
        self._database_path, self._path = Path(database_path), Path(f"{database_path}-lock-{name}")
        self._connection: sqlite3.Connection | None = None

    def try_acquire(self) -> bool:
        connection = sqlite3.connect(self._path, timeout=0, isolation_level=None)
        try:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            connection.close()
            if is_busy_error(error):
                return False
            raise
        self._connection = connection
        with contextlib.suppress(OSError, AttributeError):  # so that the database's other users can open it
            shutil.copymode(self._database_path, self._path)
            status = self._database_path.stat()
            os.chown(self._path, status.st_uid, status.st_gid)
        return True

    def release(self, *, remove_file: bool) -> None:
        """Remove the file only if no later holder needs exclusion: two could then lock different files."""
        if self._connection:
            self._connection.close()
            self._connection = None
        if remove_file:
            with contextlib.suppress(OSError):
                self._path.unlink()
