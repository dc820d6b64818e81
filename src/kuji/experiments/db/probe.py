"""Looks for an experiment in a SQLite file without importing SQLAlchemy, which is slow to load."""

import contextlib
import sqlite3
from pathlib import Path

from kuji.experiments.db.address import get_default_address, is_plain_path

_TIMEOUT_SECONDS = 1


def probe_default_database(name: str) -> bool | None:
    """Return whether the default database has the experiment `name`, or None if its address is no path.

    A file that is missing or unreadable has no experiments. No file is created, and no server is contacted.
    """
    address = get_default_address()
    if not is_plain_path(address):
        return None
    try:
        uri = f"{Path(address).expanduser().absolute().as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(uri, timeout=_TIMEOUT_SECONDS, uri=True)) as connection:
            row = connection.execute("SELECT 1 FROM kuji_experiments WHERE name = ?", [name]).fetchone()
    except sqlite3.Error, UnicodeError:
        return False
    return row is not None
