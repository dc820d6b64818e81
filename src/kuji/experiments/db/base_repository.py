"""`Repository`: what every group of queries on one experiment's rows shares."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from kuji.experiments.db.database import Connection
from kuji.experiments.db.statements import CompiledQuery, is_in_experiment


class Repository:
    """Valid for one transaction on `connection`."""

    def __init__(self, connection: Connection, experiment_id: int) -> None:
        self._connection, self._id = connection, experiment_id

    def _fetch_matching(self, query: CompiledQuery, values: Iterable[Any]) -> list[Any]:
        """Run a lookup whose first column is null only for a value that has no match."""
        if not (distinct_values := dict.fromkeys(values)):
            return []
        rows = query.fetch_matching(self._connection, self._id, distinct_values)
        return [row for row in rows if row[0] is not None]

    def _execute(self, statement: sa.Executable, **parameters: Any) -> sa.Result[*tuple[Any, ...]]:
        return self._connection.execute(statement, parameters | {"experiment_id": self._id})

    def _read_first(self, query: sa.Select[*tuple[Any, ...]]) -> int | None:
        value: int | None = self._execute(query.limit(1)).scalar()
        return value


def select_rows(column: sa.Column[Any], *others: sa.ColumnElement[Any]) -> sa.Select[*tuple[Any, ...]]:
    """Select from the experiment's rows in the table of `column`."""
    return sa.select(column, *others).where(is_in_experiment(column.table))
