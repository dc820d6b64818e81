"""Stepped transactions: all-or-nothing writes to one experiment that hold SQLite's write lock only briefly.

The writer takes the experiment's lease, for which that experiment's other readers and writers wait. It
commits each write in steps, together with the rows' previous values. Its last commit stores the head and ends
the lease. If it fails, or if its file lock shows that it has died, the previous values are restored.
"""

import contextlib
import secrets
import sqlite3
import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec
import sqlalchemy as sa

from kuji.errors import StorageError
from kuji.experiments.db import connections, schema
from kuji.experiments.db.file_locks import FileLock
from kuji.experiments.db.statements import STEPPED_TRANSACTION_KEY, get_driver_connection
from kuji.experiments.db.steps import format_primary_key, iter_deletions, run_in_steps
from kuji.experiments.db.wal import WriteAheadLog

_POLL_INTERVAL_SECONDS = 0.002
# The rows that these tables gain are those beyond a column of the head, so they need no record.
_APPENDED_COLUMNS = {schema.decisions: ("key", "last_key"), schema.changes: ("sequence", "changes")}
_UNRECORDED_TABLES = (schema.heads, schema.leases, schema.rollback_steps)


def read_lease_token(connection: sqlite3.Connection, experiment_id: int) -> int | None:
    rows = connection.execute(
        "SELECT token FROM kuji_leases WHERE experiment = ?", [experiment_id]
    ).fetchall()
    return rows[0][0] if rows else None


class LeaseManager:
    """The leases of one SQLite file."""

    def __init__(self, address: connections.ParsedAddress, path: str, wal: WriteAheadLog) -> None:
        self._path, self._wal = path, wal
        self._engine = connections.create_engine(address)  # its connections have triggers
        sa.event.listen(self._engine, "connect", _create_triggers)
        sa.event.listen(self._engine, "do_execute", _execute_in_step)

    def wait_for_release(self, connection: sqlite3.Connection, experiment_id: int, deadline: float) -> None:
        """Sleep briefly, or if the lease's holder has died, roll its writes back. It needs no transaction."""
        if (token := read_lease_token(connection, experiment_id)) is None:
            return
        if (lock := FileLock(self._path, token)).try_acquire():
            self._roll_back(connection, experiment_id, token, lock)
        elif time.monotonic() > deadline:
            raise StorageError(f"{self._path}: the experiment is locked by another writer")
        else:
            time.sleep(_POLL_INTERVAL_SECONDS)

    @contextlib.contextmanager
    def begin_stepped_transaction(
        self, plain_connection: sqlite3.Connection, experiment_id: int, *, is_bulk: bool
    ) -> Iterator[sa.Connection]:
        """Take the lease in the write transaction of `plain_connection`, which found none."""
        token = secrets.randbits(63)
        lock = FileLock(self._path, token)
        try:
            lock.try_acquire()  # no one else knows the token yet
            plain_connection.execute("INSERT INTO kuji_leases VALUES (?, ?)", [experiment_id, token])
            plain_connection.commit()
            with self._engine.connect() as connection:
                connections.set_sqlite_cache_size(connection, is_bulk=is_bulk)
                transaction = _SteppedTransaction(connection, self._wal, experiment_id, token)
                connection.info[STEPPED_TRANSACTION_KEY] = transaction
                try:
                    yield connection
                    begin_last_step(connection)
                    get_driver_connection(connection).commit()
                finally:
                    connection.info.pop(STEPPED_TRANSACTION_KEY, None)
                    get_driver_connection(connection).rollback()
        except BaseException:
            with contextlib.suppress(sqlite3.Error):  # the next access to the experiment tries again
                plain_connection.rollback()
                self._roll_back(plain_connection, experiment_id, token, lock)
            raise
        finally:
            lock.release(remove_file=False)
        lock.release(remove_file=True)
        if transaction.step_count:
            with contextlib.suppress(sqlite3.Error):  # the transaction is committed, whatever happens here
                self.delete_obsolete_steps(plain_connection)

    def delete_obsolete_steps(self, connection: sqlite3.Connection) -> None:
        """Delete the previous values that committed transactions have left."""
        is_obsolete = "token NOT IN (SELECT token FROM kuji_leases)"
        run_in_steps(connection, self._wal, iter_deletions(connection, schema.rollback_steps, is_obsolete))

    def close(self) -> None:
        self._engine.dispose()

    def _roll_back(
        self, connection: sqlite3.Connection, experiment_id: int, token: int, lock: FileLock
    ) -> None:
        """Release `lock`, the lease's, afterwards."""
        try:
            if read_lease_token(connection, experiment_id) == token:
                run_in_steps(connection, self._wal, _iter_restorations(connection, experiment_id, token))
            lock.release(remove_file=True)
        finally:
            lock.release(remove_file=False)


def begin_last_step(connection: sa.Connection) -> None:
    """In a stepped transaction, make the remaining writes, which must be short, part of its commit."""
    if transaction := connection.info.pop(STEPPED_TRANSACTION_KEY, None):
        transaction.end_lease()


class _SteppedTransaction:
    def __init__(self, connection: sa.Connection, wal: WriteAheadLog, experiment_id: int, token: int) -> None:
        self._connection, self._wal = get_driver_connection(connection), wal
        self._experiment_id, self._token = experiment_id, token
        self._previous_rows: list[tuple[Any, ...]] = connection.info["previous_rows"]
        self._previous_rows.clear()
        self.step_count = 0

    def run_writes(self, writes: Iterator[object]) -> None:
        run_in_steps(self._connection, self._wal, writes, self._store_previous_rows)

    def end_lease(self) -> None:
        connections.acquire_sqlite_write_lock(self._connection)
        self._check_lease()
        self._connection.execute("DELETE FROM kuji_leases WHERE experiment = ?", [self._experiment_id])

    def _store_previous_rows(self) -> None:
        self._check_lease()
        if self._previous_rows:
            self.step_count += 1
            row = (
                self._experiment_id,
                self._token,
                self.step_count,
                msgspec.msgpack.encode(self._previous_rows),
            )
            self._connection.execute("INSERT INTO kuji_rollback_steps VALUES (?, ?, ?, ?)", row)
            self._previous_rows.clear()

    def _check_lease(self) -> None:
        if read_lease_token(self._connection, self._experiment_id) != self._token:
            raise StorageError("another process rolled this write back, since its lock file was removed")


def _create_triggers(connection: sqlite3.Connection, record: Any) -> None:
    """Record each write as its table, and either the previous row or, after an insertion, the primary key."""
    previous_rows = record.info["previous_rows"] = []
    connection.create_function("kuji_record", -1, lambda *values: previous_rows.append(values))
    for table in schema.metadata.sorted_tables:
        if table in _UNRECORDED_TABLES:
            continue
        previous_row = "1, " + ", ".join(f'old."{column.name}"' for column in table.columns)
        arguments_by_event = {"UPDATE": previous_row, "DELETE": previous_row}
        if table not in _APPENDED_COLUMNS:
            arguments_by_event["INSERT"] = f"0, {format_primary_key(table, 'new.')}"
        for event, arguments in arguments_by_event.items():
            connection.execute(
                f"CREATE TEMP TRIGGER {table.name}_{event} AFTER {event} ON main.{table.name} "
                f"BEGIN SELECT kuji_record('{table.name}', {arguments}); END"
            )


def _execute_in_step(cursor: sqlite3.Cursor, statement: str, parameters: Any, context: Any) -> bool:
    """Run a write that SQLAlchemy emits as a step. Return whether it did."""
    transaction = context.root_connection.info.get(STEPPED_TRANSACTION_KEY) if context.is_crud else None
    if transaction:
        transaction.run_writes(map(cursor.execute, [statement], [parameters], strict=True))
    return bool(transaction)


def _iter_restorations(connection: sqlite3.Connection, experiment_id: int, token: int) -> Iterator[None]:
    """Undo a stepped transaction, newest write first. It can resume after any item."""
    is_own, lease = "experiment = ? AND token = ?", (experiment_id, token)
    last_step = f"SELECT step, data FROM kuji_rollback_steps WHERE {is_own} ORDER BY step DESC LIMIT 1"
    statements = {}
    for name, table in schema.metadata.tables.items():
        columns = ", ".join(f'"{column.name}"' for column in table.columns)
        row, key = (", ".join("?" * len(each)) for each in (table.columns, table.primary_key))
        statements[name, 1] = f"INSERT OR REPLACE INTO {name} ({columns}) VALUES ({row})"
        statements[name, 0] = f"DELETE FROM {name} WHERE ({format_primary_key(table)}) = ({key})"
    while rows := connection.execute(last_step, lease).fetchall():
        [(step, data)] = rows
        for table_name, is_present, *values in reversed(msgspec.msgpack.decode(data)):
            connection.execute(statements[table_name, is_present], values)
        connection.execute(f"DELETE FROM kuji_rollback_steps WHERE {is_own} AND step = ?", (*lease, step))
        yield
    yield from chain.from_iterable(
        iter_deletions(
            connection,
            table,
            f'experiment = ? AND "{column}" > (SELECT {head_column} FROM kuji_heads WHERE experiment = ?)',
            [experiment_id, experiment_id],
        )
        for table, (column, head_column) in _APPENDED_COLUMNS.items()
    )
    connection.execute(f"DELETE FROM kuji_leases WHERE {is_own}", lease)
