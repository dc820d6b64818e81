"""Selects a table's rows with the option `where`."""

import reprlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import polars as pl

from kuji.errors import KujiError
from kuji.tables.names import normalize_name
from kuji.tables.options import RowFilter
from kuji.tables.table import Table
from kuji.validation import to_list

_MAX_LISTED_VALUES = 8


def filter_rows(table: Table, where: RowFilter) -> Table:
    """Return the rows in which each named column has one of its given values."""
    values_by_column = defaultdict(list)
    for name, value in parse_conditions(where):
        values_by_column[table.resolve_column(name)].append("" if value is None else str(value).strip())
    for column, values in values_by_column.items():
        cells = table.text(column).fill_null("")
        matching_values = _match_values(cells.unique(maintain_order=True), values)
        condition = f"{column!r} is {' or '.join(map(repr, values))}"
        if not matching_values and len(table):
            examples = ", ".join(map(reprlib.repr, cells.unique(maintain_order=True)[:_MAX_LISTED_VALUES]))
            raise KujiError(f"{table.source}: there is no row where {condition}: its values are {examples}")
        table = table.drop_rows(~cells.is_in(matching_values)).with_note(f"only rows where {condition}")
    return table


def parse_conditions(where: RowFilter) -> list[tuple[str, Any]]:
    """Return each condition's column name and value."""
    if isinstance(where, Mapping):
        return [(name, value) for name, values in where.items() for value in to_list(values) or [None]]
    conditions = []
    for condition in to_list(where):
        name, separator, value = str(condition).partition("=")
        if not (separator and name.strip()):
            raise KujiError(f"where: write {reprlib.repr(condition)} as COLUMN=VALUE")
        conditions.append((name.strip(), value))
    return conditions


def _match_values(distinct_cells: pl.Series, values: list[str]) -> list[str]:
    """Return the cells that equal one of `values`, ignoring case, invisible differences and a final .0"""
    keys = set(map(_normalize_value, values))
    return [cell for cell in distinct_cells if _normalize_value(cell) in keys]


def _normalize_value(text: str) -> str:
    key = normalize_name(text).lower()
    return key.removesuffix(".0") if key.removesuffix(".0").isdecimal() else key
