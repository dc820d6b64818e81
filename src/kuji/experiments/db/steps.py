"""Divides a long write on SQLite into short transactions, between which other writers get the lock."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from kuji.experiments.db.connections import acquire_sqlite_write_lock
from kuji.experiments.db.wal import WriteAheadLog

# A step rewrites most pages of an index on units, however few rows it has. So steps are longer, and
# checkpoints rarer, until another connection writes.
_STEP_SECONDS, _IDLE_STEP_FACTOR, _IDLE_CHECKPOINT_INTERVAL = 0.05, 5, 4
_PAUSE_FRACTION = 0.1  # of a step's duration; a waiting writer polls every millisecond
_CHUNK_ROWS = 200
_CHUNK_ROWS_BY_TABLE = {"kuji_snapshots": 1, "kuji_rollback_steps": 1}  # each row may have megabytes


def run_in_steps(
    connection: sqlite3.Connection,
    wal: WriteAheadLog,
    writes: Iterator[object],
    before_commit: Callable[[], object] = lambda: None,
) -> None:
    """Exhaust `writes`, each of whose items executes a short write. A step that fails is rolled back.

    The steps are not synced. The next synced commit, by any connection, makes them durable.
    """
    connection.execute("PRAGMA synchronous = NORMAL")
    try:
        is_exhausted, step_count, version = False, 0, _read_data_version(connection)
        while not is_exhausted:
            acquire_sqlite_write_lock(connection)
            is_idle = step_count > 0 and _read_data_version(connection) == version
            step_seconds = _STEP_SECONDS * (_IDLE_STEP_FACTOR if is_idle else 1)
            start_time, step_count = time.monotonic(), step_count + 1
            is_exhausted = all(time.monotonic() - start_time < step_seconds for _ in writes)
            before_commit()
            connection.commit()
            time.sleep((time.monotonic() - start_time) * _PAUSE_FRACTION)
            if is_exhausted or not is_idle or step_count % _IDLE_CHECKPOINT_INTERVAL == 0:
                wal.checkpoint_if_due()
    finally:
        connection.rollback()
        connection.execute("PRAGMA synchronous = FULL")


def _read_data_version(connection: sqlite3.Connection) -> int:
    """Return a number that changes when another connection commits."""
    return int(connection.execute("PRAGMA data_version").fetchall()[0][0])


def get_chunk_rows(table: sa.Table) -> int:
    """Return the number of rows that one statement of a step may write."""
    return _CHUNK_ROWS_BY_TABLE.get(table.name, _CHUNK_ROWS)


def format_primary_key(table: sa.Table, prefix: str = "") -> str:
    return ", ".join(f'{prefix}"{column.name}"' for column in table.primary_key)


def iter_deletions(
    connection: sqlite3.Connection,
    table: sa.Table,
    predicate: str,
    parameters: Sequence[Any] = (),
    table_name: str | None = None,
) -> Iterator[None]:
    """Delete the matching rows a chunk at a time, from `table` or from its copy `table_name`."""
    name, key = table_name or table.name, format_primary_key(table)
    chunk = f"SELECT {key} FROM {name} WHERE {predicate} LIMIT {get_chunk_rows(table)}"
    while connection.execute(f"DELETE FROM {name} WHERE ({key}) IN ({chunk})", parameters).rowcount:
        yield
