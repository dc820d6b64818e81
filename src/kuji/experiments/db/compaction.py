"""Rewrites a SQLite file's tables, which removes all traces of deleted rows and returns their space.

`secure_delete` misses the copies that a page split leaves. `VACUUM` removes them, but holds the write lock
throughout, so a large file that serves several experiments has its tables copied in steps instead.
"""

import re
import secrets
import sqlite3
import time
from collections.abc import Iterator

import sqlalchemy as sa

from kuji.errors import StorageError
from kuji.experiments.db import connections, schema
from kuji.experiments.db.file_locks import FileLock
from kuji.experiments.db.steps import format_primary_key, get_chunk_rows, iter_deletions, run_in_steps
from kuji.experiments.db.wal import WriteAheadLog

_MAX_VACUUM_BYTES = 2**23
_INCREMENTAL_VACUUM = 2  # a value of `PRAGMA auto_vacuum`
_VACUUM_CHUNK_PAGES = 64
_POLL_INTERVAL_SECONDS = 0.05
_COPY_SUFFIX, _OLD_SUFFIX = "_copy", "_old"
_EVENTS = ("INSERT", "UPDATE", "DELETE")
_COPIED_TABLES = [
    table
    for table in schema.metadata.sorted_tables
    if "experiment" in table.c and table not in (schema.heads, schema.leases)
]


def compact_file(connection: sqlite3.Connection, wal: WriteAheadLog, path: str, *, is_shared: bool) -> None:
    """`is_shared` is whether other experiments than the caller's may be waiting for the write lock."""
    lock, deadline = FileLock(path, "compaction"), time.monotonic() + connections.LOCK_TIMEOUT_SECONDS
    while not lock.try_acquire():
        if time.monotonic() > deadline:
            raise StorageError(f"{path}: another erasure or deletion is still rewriting the file")
        time.sleep(_POLL_INTERVAL_SECONDS)
    try:
        for table in _COPIED_TABLES:  # an interrupted compaction may have left some
            run_in_steps(connection, wal, _iter_cleanup(connection, table))
        page_count, free_count, page_size = (
            _read_pragma(connection, name) for name in ("page_count", "freelist_count", "page_size")
        )
        if not is_shared or (page_count - free_count) * page_size <= _MAX_VACUUM_BYTES:
            connection.execute(f"PRAGMA auto_vacuum = {_INCREMENTAL_VACUUM}")
            connection.execute("VACUUM")
            return
        for table in _COPIED_TABLES:
            try:
                run_in_steps(connection, wal, _iter_replacement(connection, table))
            finally:
                run_in_steps(connection, wal, _iter_cleanup(connection, table))
        run_in_steps(connection, wal, _iter_truncations(connection))
    finally:
        lock.release(remove_file=False)


def is_compaction_unfinished(connection: sqlite3.Connection) -> bool:
    names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    return any(
        table.name + suffix in names for table in _COPIED_TABLES for suffix in (_COPY_SUFFIX, _OLD_SUFFIX)
    )


def _read_pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchall()[0][0])


def _iter_replacement(connection: sqlite3.Connection, table: sa.Table) -> Iterator[None]:
    """Copy `table` while triggers mirror all connections' writes, and then exchange the two."""
    name, copy_name, key = table.name, table.name + _COPY_SUFFIX, format_primary_key(table)
    _create_copy(connection, name, copy_name)
    new_row = ", ".join(f'new."{column.name}"' for column in table.columns)
    columns = ", ".join(f'"{column.name}"' for column in table.columns)
    for event in _EVENTS:
        action = f"INSERT OR REPLACE INTO {copy_name} ({columns}) VALUES ({new_row})"
        if event == "DELETE":
            action = f"DELETE FROM {copy_name} WHERE ({key}) = ({format_primary_key(table, 'old.')})"
        connection.execute(f"CREATE TRIGGER {copy_name}_{event} AFTER {event} ON {name} BEGIN {action}; END")

    placeholders, chunk_rows = ", ".join("?" * len(table.primary_key)), get_chunk_rows(table)
    last_key, is_after = (), "true"
    while True:
        chunk = f"FROM {name} WHERE {is_after} ORDER BY {key} LIMIT"
        connection.execute(f"INSERT OR IGNORE INTO {copy_name} SELECT * {chunk} {chunk_rows}", last_key)
        last_rows = connection.execute(f"SELECT {key} {chunk} 1 OFFSET {chunk_rows - 1}", last_key).fetchall()
        if not last_rows:
            break
        last_key, is_after = last_rows[0], f"({key}) > ({placeholders})"
        yield

    _drop_triggers(connection, copy_name)
    connection.execute(f"ALTER TABLE {name} RENAME TO {name}{_OLD_SUFFIX}")
    connection.execute(f"ALTER TABLE {copy_name} RENAME TO {name}")


def _create_copy(connection: sqlite3.Connection, name: str, copy_name: str) -> None:
    """SQLite cannot rename an index, so the copy's indexes keep a random suffix."""
    query = "SELECT type, name, sql FROM sqlite_master WHERE tbl_name = ? AND sql NOT NULL ORDER BY type DESC"
    for kind, object_name, sql in connection.execute(query, [name]).fetchall():
        definition = sql[sql.index("(") :]
        if kind == "table":
            connection.execute(f"CREATE TABLE {copy_name} {definition}")
        elif kind == "index":
            index_name = f"{re.sub('_[0-9a-f]{8}$', '', object_name)}_{secrets.token_hex(4)}"
            prefix = "CREATE UNIQUE" if sql.startswith("CREATE UNIQUE") else "CREATE"
            connection.execute(f'{prefix} INDEX "{index_name}" ON {copy_name} {definition}')


def _drop_triggers(connection: sqlite3.Connection, copy_name: str) -> None:
    for event in _EVENTS:
        connection.execute(f"DROP TRIGGER IF EXISTS {copy_name}_{event}")


def _iter_cleanup(connection: sqlite3.Connection, table: sa.Table) -> Iterator[None]:
    """Remove the table that was replaced, or an incomplete copy."""
    _drop_triggers(connection, table.name + _COPY_SUFFIX)
    for name in (table.name + _COPY_SUFFIX, table.name + _OLD_SUFFIX):
        if connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchall():
            yield from iter_deletions(connection, table, "true", table_name=name)
            connection.execute(f"DROP TABLE {name}")


def _iter_truncations(connection: sqlite3.Connection) -> Iterator[None]:
    if _read_pragma(connection, "auto_vacuum") == _INCREMENTAL_VACUUM:
        while _read_pragma(connection, "freelist_count"):
            connection.execute(f"PRAGMA incremental_vacuum({_VACUUM_CHUNK_PAGES})").fetchall()
            yield
