"""Statements that bypass SQLAlchemy's overhead for each call and each value, for frequent and bulk use."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import batched
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

_MIN_BULK_ROWS = 5  # on PostgreSQL, `executemany` is faster for fewer
_STEP_CHUNK_ROWS = 200  # between two of these, a stepped transaction may release the write lock
STEPPED_TRANSACTION_KEY = "kuji.stepped_transaction"  # in `Connection.info`, while one is open


class _JsonElements(FunctionElement[Any]):
    """The elements of a JSON array, as a table with the column `value`."""

    name = "elements"
    inherit_cache = True


@compiles(_JsonElements, "sqlite")
def _compile_for_sqlite(element: _JsonElements, compiler: Any, **options: Any) -> str:
    return f"json_each({compiler.process(element.clauses, **options)})"


@compiles(_JsonElements, "postgresql")
def _compile_for_postgresql(element: _JsonElements, compiler: Any, **options: Any) -> str:
    return f"json_array_elements_text(CAST({compiler.process(element.clauses, **options)} AS json))"


def build_values_table() -> sa.TableValuedAlias:
    """Return a table of the values from `bind_values`, so that one statement serves any number of them."""
    return _JsonElements(sa.bindparam("values", type_=sa.Text)).table_valued("value")


def is_in_values(column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    """Return the predicate that `column` is one of the values from `bind_values`."""
    return column.in_(sa.select(sa.cast(build_values_table().c.value, column.type)))


def is_in_experiment(table: sa.FromClause) -> sa.ColumnElement[bool]:
    """Return the predicate that a row belongs to the parameter `experiment_id`.

    The subquery hides the id from PostgreSQL's planner, which would expect no rows for a new experiment, and
    then scan all of them.
    """
    experiment_id = sa.select(sa.cast(sa.bindparam("experiment_id"), sa.Integer)).scalar_subquery()
    return table.c.experiment == experiment_id


def bind_values(values: Iterable[str] | Iterable[int]) -> dict[str, Any]:
    """Return the parameters for a statement that uses `build_values_table` or `is_in_values`."""
    return {"values": msgspec.json.encode(list(values)).decode()}


def get_driver_connection(connection: sa.Connection) -> Any:
    return connection.connection.driver_connection


class CompiledQuery:
    """A SELECT that is compiled once for each dialect, and returns plain tuples."""

    def __init__(self, statement: sa.Select[*tuple[Any, ...]]) -> None:
        self._statement = statement
        self._compiled_by_dialect: dict[str, tuple[str, dict[str, Any]]] = {}
        self._single_value_query: tuple[str, dict[str, Any]] | None = None

    def fetch_rows(self, connection: sa.Connection, parameters: dict[str, Any]) -> list[Any]:
        sql, constants = self.compile_sql(connection)
        rows: list[Any] = get_driver_connection(connection).execute(sql, constants | parameters).fetchall()
        return rows

    def fetch_matching(
        self, connection: sa.Connection, experiment_id: int, values: Collection[Any]
    ) -> list[Any]:
        """Run a lookup of `bind_values`. SQLite looks up a single value much faster without a JSON array."""
        if len(values) > 1 or connection.dialect.name != "sqlite":
            return self.fetch_rows(connection, bind_values(values) | {"experiment_id": experiment_id})
        if not self._single_value_query:
            sql, constants = self.compile_sql(connection)
            self._single_value_query = (
                sql.replace("json_each(:values)", "(SELECT :values AS value)"),
                constants,
            )
        (sql, constants), [value] = self._single_value_query, values
        parameters = {**constants, "values": value, "experiment_id": experiment_id}
        rows: list[Any] = get_driver_connection(connection).execute(sql, parameters).fetchall()
        return rows

    def fetch_for_experiments(
        self, connection: sa.Connection, values_by_experiment: Mapping[int, Sequence[Any]]
    ) -> dict[int, list[Any]]:
        """On PostgreSQL, run a lookup of `bind_values` for several experiments in one round trip."""
        sql, constants = self.compile_sql(connection)
        sql = sql.replace("%(experiment_id)s", "lookups.key").replace("%(values)s", "lookups.value")
        sql = f"SELECT lookups.key, found.* FROM json_each(%(lookups)s::json) lookups, LATERAL ({sql}) found"
        parameters = constants | {"lookups": msgspec.json.encode(values_by_experiment).decode()}
        rows_by_experiment = defaultdict(list)
        for row in get_driver_connection(connection).execute(sql, parameters).fetchall():
            rows_by_experiment[int(row[0])].append(row[1:])
        return rows_by_experiment

    def compile_sql(self, connection: sa.Connection) -> tuple[str, dict[str, Any]]:
        """Return the SQL with named parameters, and the values of the constant ones."""
        dialect_name = connection.dialect.name
        if dialect_name not in self._compiled_by_dialect:
            compiled = self._statement.compile(dialect=_create_dialect(connection, is_positional=False))
            self._compiled_by_dialect[dialect_name] = str(compiled), dict(compiled.params)
        return self._compiled_by_dialect[dialect_name]


class BulkStatement:
    """A write with a tuple of positional parameters for each row."""

    def __init__(
        self, statement: sa.Insert | sa.Update | sa.Delete, table: sa.Table, columns: Sequence[str]
    ) -> None:
        # SQLAlchemy orders positional parameters as the table does, whatever the order of `columns`.
        if list(columns) != [column.name for column in table.columns if column.name in columns]:
            raise ValueError(f"columns must be in the order of table {table.name}, not {columns}")
        self._statement, self._table, self._columns = statement, table, list(columns)
        self._sql_by_dialect: dict[str, str] = {}

    def execute_rows(self, connection: sa.Connection, rows: list[tuple[Any, ...]]) -> None:
        if not rows:
            return
        driver_connection = get_driver_connection(connection)
        if stepped_transaction := connection.info.get(STEPPED_TRANSACTION_KEY):
            stepped_transaction.run_writes(
                driver_connection.executemany(self._get_row_sql(connection), chunk)
                for chunk in batched(rows, _STEP_CHUNK_ROWS, strict=False)
            )
        elif len(rows) == 1:
            driver_connection.execute(self._get_row_sql(connection), rows[0])
        elif connection.dialect.name == "sqlite" or len(rows) < _MIN_BULK_ROWS:
            driver_connection.cursor().executemany(self._get_row_sql(connection), rows)
        else:
            self._execute_on_postgresql(connection, rows)

    def _get_row_sql(self, connection: sa.Connection) -> str:
        dialect_name = connection.dialect.name
        if dialect_name not in self._sql_by_dialect:
            dialect = _create_dialect(connection, is_positional=True)
            compiled = self._statement.compile(dialect=dialect, column_keys=self._columns)
            self._sql_by_dialect[dialect_name] = str(compiled)
        return self._sql_by_dialect[dialect_name]

    def _execute_on_postgresql(self, connection: sa.Connection, rows: list[tuple[Any, ...]]) -> None:
        raise NotImplementedError

    def _execute_with_arrays(
        self, connection: sa.Connection, prefix: str, rows: list[tuple[Any, ...]]
    ) -> None:
        """Complete the PostgreSQL statement `prefix` with a table `new` of `rows`, joined by primary key."""
        table, key_names = self._table, self._table.primary_key.columns.keys()
        names = [*self._columns, *key_names]
        sql_types = (table.c[name].type.compile(connection.dialect) for name in names)
        arrays = ", ".join(f"CAST(%s AS {sql_type}[])" for sql_type in sql_types)
        condition = " AND ".join(f"{table.name}.{name} = new.{name}" for name in key_names)
        sql = f"{prefix} unnest({arrays}) AS new({', '.join(names)}) WHERE {condition}"
        get_driver_connection(connection).execute(sql, list(map(list, zip(*rows, strict=True))))


class BulkInsert(BulkStatement):
    """Inserts rows, each a tuple of values for `columns`."""

    def __init__(self, table: sa.Table, columns: Sequence[str]) -> None:
        super().__init__(table.insert(), table, columns)

    def _execute_on_postgresql(self, connection: sa.Connection, rows: list[tuple[Any, ...]]) -> None:
        column_list = ", ".join(f'"{name}"' for name in self._columns)
        cursor = get_driver_connection(connection).cursor()
        with cursor.copy(f"COPY {self._table.name} ({column_list}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)


class BulkUpdate(BulkStatement):
    """Updates rows, each given as a tuple of values for `columns`, followed by its primary key."""

    def __init__(self, table: sa.Table, columns: Sequence[str]) -> None:
        super().__init__(table.update().where(*_match_primary_key(table)), table, columns)

    def _execute_on_postgresql(self, connection: sa.Connection, rows: list[tuple[Any, ...]]) -> None:
        assignments = ", ".join(f"{name} = new.{name}" for name in self._columns)
        self._execute_with_arrays(connection, f"UPDATE {self._table.name} SET {assignments} FROM", rows)


class BulkDelete(BulkStatement):
    """Deletes rows, each given as its primary key."""

    def __init__(self, table: sa.Table) -> None:
        super().__init__(table.delete().where(*_match_primary_key(table)), table, [])

    def _execute_on_postgresql(self, connection: sa.Connection, rows: list[tuple[Any, ...]]) -> None:
        self._execute_with_arrays(connection, f"DELETE FROM {self._table.name} USING", rows)


def _match_primary_key(table: sa.Table) -> list[sa.ColumnElement[bool]]:
    return [column == sa.bindparam(f"row_{column.name}") for column in table.primary_key]


def _create_dialect(connection: sa.Connection, *, is_positional: bool) -> sa.Dialect:
    """Return the connection's dialect, with the driver's positional or named parameter style."""
    if connection.dialect.name == "sqlite":
        style = "qmark" if is_positional else "named"
    else:
        style = "format" if is_positional else "pyformat"
    return type(connection.dialect)(paramstyle=style)  # type: ignore[call-arg]
