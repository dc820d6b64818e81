"""`Database`: a connection pool and its transactions, on SQLite or PostgreSQL."""

import contextlib
import os
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from kuji.errors import KujiError, NotFoundError, StorageError
from kuji.experiments.db import connections, schema
from kuji.experiments.db.address import Address, get_default_address
from kuji.experiments.db.clock import DatabaseClock
from kuji.experiments.db.compaction import compact_file, is_compaction_unfinished
from kuji.experiments.db.leases import LeaseManager, read_lease_token
from kuji.experiments.db.migrations import read_schema_version, upgrade_schema
from kuji.experiments.db.statements import get_driver_connection
from kuji.experiments.db.steps import iter_deletions, run_in_steps
from kuji.experiments.db.wal import WriteAheadLog
lazy from kuji.experiments.db.group_connection import GroupConnection

type Connection = sa.Connection  # opaque outside this package

_SCHEMA_LOCK_ID = int.from_bytes(b"kuji")
_UNICODE_ENCODINGS = ("UTF8", "SQL_ASCII")  # the second stores the bytes that it gets
_PROBE_BYTES = 2**15  # more than the commit of one decision writes


class Database:
    """A SQLite file or a PostgreSQL database.

    Attributes:
        address: Its absolute path, or its connection string with the password.
        label: Its path, or its URL without the password, for messages.
        clock: The time for decisions, rewards and windows.
        group_lock: Serializes this process's group commits.
        command_queue: The commands for the next group commit.
    """

    def __init__(self, address: Address = None, *, create: bool = False) -> None:
        """Connect to `address`, by default `KUJI_DB` or else kuji.db, and migrate an older schema.

        Raises:
            NotFoundError: The file or the schema does not exist, and `create` is false.
            StorageError: The database cannot be read.
            KujiError: The address is invalid, the encoding is not Unicode, or the schema is too new.
        """
        parsed_address = connections.parse_address(address or get_default_address())
        self.address, self.label = parsed_address.text, parsed_address.label
        self.is_sqlite = parsed_address.postgresql_parameters is None
        if self.is_sqlite and not create and not Path(self.label).exists():
            raise NotFoundError(f"there is no database at {self.label}: name it with db, --db or KUJI_DB")
        self.group_lock = threading.RLock()
        self.command_queue: deque[Any] = deque()
        self._writer_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
        self._engine = connections.create_engine(parsed_address)
        self.driver_error_type: type[Exception] = self._engine.dialect.loaded_dbapi.Error
        self.clock = DatabaseClock()
        if self.is_sqlite:
            self._real_path = os.path.realpath(self.address)  # beside which SQLite keeps its log
            self._wal = WriteAheadLog(self._engine, self._real_path)
            self._leases = LeaseManager(parsed_address, self._real_path, self._wal)
        else:
            sa.event.listen(self._engine, "checkout", self.clock.measure_offset_if_due)
        _open_databases.add(self)
        try:
            self._prepare_schema(create)
        except BaseException:
            self.close()
            raise

    @cached_property
    def group_connection(self) -> GroupConnection:
        return GroupConnection(self)

    def create_writer_lock(self) -> threading.RLock:
        """Return a lock for which a fork waits."""
        lock = threading.RLock()
        self._writer_locks.add(lock)
        return lock

    # Transactions

    @contextlib.contextmanager
    def begin_read(self, experiment_id: int | None = None) -> Iterator[Connection]:
        """Yield a connection with snapshot isolation, which blocks no writer.

        With `experiment_id`, first wait for the end of that experiment's stepped transaction, if it has one.
        """
        with self.acquire_connection() as connection:
            if self.is_sqlite and experiment_id is not None:
                self._begin_without_lease(connection, experiment_id, is_write=False)
            else:
                statement = "BEGIN" if self.is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
                connection.exec_driver_sql(statement)
            yield connection

    @contextlib.contextmanager
    def begin_write(self, *, lock_schema: bool = False) -> Iterator[Connection]:
        """Yield a connection that commits durably when the block ends, or rolls back if it raises.

        `lock_schema` excludes other writers that set it.
        """
        with self.create_writer_lock(), self.acquire_connection() as connection, connection.begin():
            if self.is_sqlite:
                connections.acquire_sqlite_write_lock(get_driver_connection(connection))
            elif lock_schema:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK_ID)))
            yield connection
        self.checkpoint_if_due()

    @contextlib.contextmanager
    def begin_experiment_write(
        self, experiment_id: int, *, is_brief: bool = False, is_bulk: bool = False
    ) -> Iterator[Connection]:
        """Like `begin_write`, for a block that writes to one experiment, and must not delay the others.

        On SQLite it is a stepped transaction, unless it `is_brief` or there is no other experiment.
        `is_bulk` enlarges SQLite's page cache.
        """
        if not self.is_sqlite:
            with self.begin_write() as connection:
                yield connection
            return
        with self.create_writer_lock(), self.acquire_connection() as connection:
            connections.set_sqlite_cache_size(connection, is_bulk=is_bulk)
            self._begin_without_lease(connection, experiment_id, is_write=True)
            driver_connection = get_driver_connection(connection)
            if is_brief or _count_experiments(connection) <= 1:
                yield connection
                driver_connection.commit()
            else:
                with self._leases.begin_stepped_transaction(
                    driver_connection, experiment_id, is_bulk=is_bulk
                ) as stepped_connection:
                    yield stepped_connection
        self.checkpoint_if_due()

    def check_writable(self, timeout_seconds: float) -> None:
        """Commit a write that changes nothing. Raises `StorageError` if a decision could not be stored."""
        table, token = schema.rollback_steps, secrets.randbits(63)
        with self.create_writer_lock(), self.acquire_connection() as connection, connection.begin():
            if self.is_sqlite:
                connections.acquire_sqlite_write_lock(get_driver_connection(connection), timeout_seconds)
            else:
                connection.exec_driver_sql(
                    f"SET LOCAL lock_timeout = {round(timeout_seconds * 1_000)}; "
                    "LOCK TABLE kuji_heads, kuji_decisions IN ROW EXCLUSIVE MODE"
                )
            connection.execute(
                table.insert().values(experiment=0, token=token, step=0, data=bytes(_PROBE_BYTES))
            )
            connection.execute(table.delete().where(table.c.experiment == 0, table.c.token == token))
        self.checkpoint_if_due()

    # Maintenance of a SQLite file

    def is_checkpoint_due(self) -> bool:
        return self.is_sqlite and self._wal.is_checkpoint_due()

    def checkpoint_if_due(self) -> None:
        if self.is_sqlite:
            self._wal.checkpoint_if_due()

    def delete_in_steps(self, experiment_id: int, tables: Iterable[sa.Table]) -> None:
        """Delete an experiment's rows from these tables of a SQLite file, in many transactions."""
        with self.create_writer_lock(), self.acquire_connection() as connection:
            driver_connection = get_driver_connection(connection)
            deletions = (
                iter_deletions(driver_connection, table, "experiment = ?", [experiment_id])
                for table in tables
            )
            run_in_steps(driver_connection, self._wal, chain.from_iterable(deletions))

    def purge_deleted_data(self, *, compact: bool = False, own_experiment_count: int = 1) -> None:
        """Remove copies of deleted data from SQLite's journal, and with `compact`, from its pages too.

        `own_experiment_count` is the number of experiments that may be delayed: 0 after a deletion.
        """
        if not self.is_sqlite:
            return
        try:
            with self.create_writer_lock(), self.acquire_connection() as connection:
                driver_connection = get_driver_connection(connection)
                self._leases.delete_obsolete_steps(driver_connection)
                if compact or is_compaction_unfinished(driver_connection):
                    is_shared = _count_experiments(connection) > own_experiment_count
                    connections.set_sqlite_cache_size(connection, is_bulk=True)
                    compact_file(driver_connection, self._wal, self._real_path, is_shared=is_shared)
                self._wal.truncate_file()
        except StorageError as error:
            raise StorageError(f"{error}; the rows are gone, but run VACUUM to clear their copies") from None

    # Connections

    def open_connection(self) -> Connection:
        """Return a connection that the caller must close."""
        with self.translate_errors():
            return self._engine.connect()

    @contextlib.contextmanager
    def acquire_connection(self) -> Iterator[Connection]:
        """Yield a pooled connection, and translate database errors to `StorageError`."""
        with self.translate_errors(), self._engine.connect() as connection:
            yield connection

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, self.driver_error_type) as error:
            raise self.build_storage_error(error) from None

    def build_storage_error(self, error: BaseException) -> StorageError:
        cause = getattr(error, "orig", error)  # `statements` calls the driver directly
        return StorageError(f"{self.label}: {str(cause).strip().partition('\n')[0]}")

    def close(self) -> None:
        """Close the connections. A later transaction opens a new one."""
        with self.group_lock:
            if "group_connection" in vars(self):
                self.group_connection.close()
        if self.is_sqlite:
            self._leases.close()
        self._engine.dispose()

    def _begin_without_lease(self, connection: Connection, experiment_id: int, *, is_write: bool) -> None:
        driver_connection = get_driver_connection(connection)
        deadline = time.monotonic() + connections.LOCK_TIMEOUT_SECONDS
        while True:
            if is_write:
                connections.acquire_sqlite_write_lock(driver_connection)
            else:
                driver_connection.execute("BEGIN")
            if read_lease_token(driver_connection, experiment_id) is None:
                return
            driver_connection.rollback()
            self._leases.wait_for_release(driver_connection, experiment_id, deadline)

    def _prepare_schema(self, create: bool) -> None:
        with self.begin_read() as connection:
            version = read_schema_version(connection)
            encoding = "UTF8" if self.is_sqlite else connection.scalar(sa.text("SHOW server_encoding"))
        if encoding not in _UNICODE_ENCODINGS:
            raise KujiError(
                f"{self.label} has the encoding {encoding}, which cannot hold all text: "
                "use a database that was created with ENCODING 'UTF8'"
            )
        if version > schema.SCHEMA_VERSION:
            raise KujiError(
                f"{self.label} was written by a newer kuji, in schema {version}: upgrade kuji to open it"
            )
        if not (version or create):
            raise NotFoundError(f"{self.label} holds no experiments")
        if version < schema.SCHEMA_VERSION:
            self._upgrade_schema(is_new=not version)
        if self.is_sqlite:
            # This fails if another process is making the same change. Both journal modes are safe.
            with contextlib.suppress(StorageError), self.acquire_connection() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")

    def _upgrade_schema(self, *, is_new: bool) -> None:
        """SQLite's `auto_vacuum` takes effect only in an empty file, or after `VACUUM`."""
        if self.is_sqlite and is_new:
            with self.acquire_connection() as connection:
                connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
        with self.begin_write(lock_schema=True) as connection:
            upgrade_schema(connection)
        if self.is_sqlite and not is_new:
            with contextlib.suppress(StorageError), self.acquire_connection() as connection:
                connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
                connection.exec_driver_sql("VACUUM")

    def _list_locks(self) -> list[threading.RLock]:
        return [self.group_lock, *self._writer_locks, *([self._wal.lock] if self.is_sqlite else [])]


def _count_experiments(connection: Connection) -> int:
    return int(connection.exec_driver_sql("SELECT count(*) FROM kuji_experiments").scalar_one())


# An inherited connection corrupts SQLite's locks, so a fork waits for writers and closes all pools.
_open_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_held_locks: list[threading.RLock] = []


def _lock_before_fork() -> None:
    for database in list(_open_databases):
        for lock in database._list_locks():
            lock.acquire()
            _held_locks.append(lock)
        database.close()


def _unlock_after_fork(*, is_child: bool) -> None:
    locks = _held_locks.copy()
    _held_locks.clear()  # before any release, after which another thread's fork can append to it
    for database in _open_databases if is_child else ():
        database.command_queue.clear()
    for lock in locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock_before_fork,
        after_in_parent=lambda: _unlock_after_fork(is_child=False),
        after_in_child=lambda: _unlock_after_fork(is_child=True),
    )
