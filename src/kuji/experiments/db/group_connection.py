"""`GroupConnection`: the connection of a process's group commits, which merges experiments' statements."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from kuji.experiments.db import connections, group_queries, queries
from kuji.experiments.db.database import Database
from kuji.experiments.db.records import ExperimentRecord, Head
from kuji.experiments.db.repository import ExperimentRepository
from kuji.experiments.db.statements import BulkStatement, CompiledQuery, bind_values, get_driver_connection

_SQLITE_SETUP = "PRAGMA busy_timeout = 0"
_POSTGRESQL_SETUP = (
    "SET lock_timeout = '100ms'; "  # longer than a group commit; an experiment that stays locked is left out
    "SET idle_in_transaction_session_timeout = '10s'"  # a suspended node may hold many experiments' locks
)
_LOCK_NOT_AVAILABLE = "55P03"  # a SQLSTATE


class GroupConnection:
    """It stays open between commits, and the caller must hold `Database.group_lock`.

    Its methods raise the driver's errors: see `Database.translate_errors`.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._driver_connection: Any = None
        self._rows_by_statement: dict[BulkStatement, list[tuple[Any, ...]]] = defaultdict(list)

    def lock_heads(self, experiment_ids: Collection[int], *, may_wait: bool) -> dict[int, Head] | None:
        """Begin a transaction, and return the heads of the experiments that exist and have no long writer.

        Without `may_wait`, return None if SQLite's write lock is taken.
        """
        try:
            return self._lock_heads(experiment_ids, may_wait)
        except self._database.driver_error_type:
            was_disconnected = getattr(self._driver_connection, "closed", False)
            self.roll_back()
            if not was_disconnected:
                raise
        return self._lock_heads(experiment_ids, may_wait)  # the server had closed the idle connection

    def create_repository(self, record: ExperimentRecord) -> GroupRepository:
        return GroupRepository(self, record)

    def prefetch_lookups(
        self,
        *,
        units: Mapping[GroupRepository, list[str]],
        keys: Mapping[GroupRepository, list[int]],
        request_digests: Mapping[GroupRepository, list[str]],
    ) -> None:
        """On PostgreSQL, look up all experiments' values with one round trip for each kind."""
        lookups: dict[CompiledQuery, Mapping[GroupRepository, list[Any]]] = {
            queries.SELECT_LATEST_BY_UNIT: units,
            queries.SELECT_BY_KEY: keys,
            queries.SELECT_REQUESTS: request_digests,
        }
        for query, values_by_repository in lookups.items():
            if len(values_by_repository) > 1:
                values_by_id = {
                    repository.experiment_id: list(set(values))
                    for repository, values in values_by_repository.items()
                }
                rows_by_id = query.fetch_for_experiments(self.connection, values_by_id)
                for repository, values in values_by_repository.items():
                    rows = [row for row in rows_by_id[repository.experiment_id] if row[0] is not None]
                    repository.prefetched_lookups[query] = set(values), rows

    def buffer_rows(self, statement: BulkStatement, rows: list[tuple[Any, ...]]) -> None:
        self._rows_by_statement[statement] += rows

    def flush_rows(self) -> None:
        for statement, rows in self._rows_by_statement.items():
            statement.execute_rows(self.connection, rows)
        self._rows_by_statement.clear()

    def commit(self) -> None:
        """Call `flush_rows` first."""
        self._driver_connection.commit()

    def roll_back(self) -> None:
        self._rows_by_statement.clear()
        try:
            if self._driver_connection is not None:
                self._driver_connection.rollback()
        except self._database.driver_error_type:
            self.close()

    def close(self) -> None:
        """The next transaction opens a new connection."""
        if self._driver_connection is not None:
            self._driver_connection = None
            self.connection.invalidate()  # it has settings that the pool's other users must not get
            self.connection.close()

    def _lock_heads(self, experiment_ids: Collection[int], may_wait: bool) -> dict[int, Head] | None:
        if self._driver_connection is None:
            self._connect()
        if self._database.is_sqlite:
            try:
                connections.poll_sqlite_write_lock(self._driver_connection, None if may_wait else 0)
            except sqlite3.OperationalError as error:
                if may_wait or not connections.is_busy_error(error):
                    raise
                return None
            rows = group_queries.SELECT_UNLEASED_HEADS.fetch_matching(self.connection, 0, experiment_ids)
        else:
            self._database.clock.measure_offset_if_due(self._driver_connection)
            parameters = bind_values(experiment_ids)
            try:
                rows = group_queries.LOCK_HEADS.fetch_rows(self.connection, parameters)
            except self._database.driver_error_type as error:
                if getattr(error, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
                    raise
                self._driver_connection.rollback()
                rows = group_queries.LOCK_FREE_HEADS.fetch_rows(self.connection, parameters)
        return {row[0]: Head(*row[1:]) for row in rows if row[0] is not None}

    def _connect(self) -> None:
        self.connection: sa.Connection = self._database.open_connection()
        self._driver_connection = get_driver_connection(self.connection)
        self._driver_connection.execute(_SQLITE_SETUP if self._database.is_sqlite else _POSTGRESQL_SETUP)
        self._driver_connection.commit()


class GroupRepository(ExperimentRepository):
    """It buffers its frequent writes until the commit, or until it runs any other statement."""

    def __init__(self, group: GroupConnection, record: ExperimentRecord) -> None:
        self._group, self._record, self._has_buffered_rows = group, record, False
        self._id = self.experiment_id = record.id
        self.prefetched_lookups: dict[CompiledQuery, tuple[set[Any], list[Any]]] = {}  # values, and rows

    @property
    def _connection(self) -> sa.Connection:  # type: ignore[override]
        self.prefetched_lookups.clear()  # the statement may be a write
        if self._has_buffered_rows:
            self._has_buffered_rows = False
            self._group.flush_rows()
        return self._group.connection

    def _write_rows(self, statement: BulkStatement, rows: list[tuple[Any, ...]]) -> None:
        if rows:
            self.prefetched_lookups.clear()
            self._has_buffered_rows = True
            self._group.buffer_rows(statement, rows)

    def _fetch_matching(self, query: CompiledQuery, values: Iterable[Any]) -> list[Any]:
        if lookup := self.prefetched_lookups.get(query):
            values = list(values)
            if set(values) == lookup[0]:
                return lookup[1]
        return super()._fetch_matching(query, values)
