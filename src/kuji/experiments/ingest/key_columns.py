"""Finds and reads a table's column of units or decision ids, even in a list without a header."""

import re
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from kuji.errors import KujiError
from kuji.experiments.commands.messages import MAX_KEY_LENGTH, MAX_ROWS
from kuji.experiments.ingest.key_lookup import find_known_units, find_valid_ids
from kuji.experiments.ingest.reading import TableReading
from kuji.experiments.store import ExperimentStore
from kuji.tables import Table
from kuji.tables.annotations import contains_email_address, is_key
from kuji.tables.roles import normalize_column_name

ID_COLUMN = "decision_id"
ASSIGNMENT_COLUMNS = ("arm", "probability", ID_COLUMN)  # those that `assign` adds to a table
_COMMON_KEY_NAME = re.compile(
    r"units?|(decision)?id|(user|customer|recipient|subscriber|contact|member|visitor)s?(id)?"
    r"|e?mails?(address)?|phone(number)?|メール(アドレス)?"
)
_TYPICAL_UNIT_VALUE = re.compile(r"\S*[@\d]\S*|\+?[\d ().-]+")
_PLACEHOLDER = r"(?i)^(?:[-–—?]+|#?n/a|#.+[!?])$"
_SAMPLE_ROWS = 10  # those searched for a header or for ids


class KeyColumn(NamedTuple):
    table: Table  # with its header corrected, if necessary
    name: str
    has_ids: bool  # otherwise it has units

    def describe_reading(self) -> TableReading:
        return TableReading(len(self.table), self.name, self.has_ids, self.table.notes)


def find_key_column(
    store: ExperimentStore, table: Table, unit_column: str | None, id_column: str | None
) -> KeyColumn:
    """Return the named column, or by default one of decision ids, the column "unit", or the only column."""
    if unit_column is not None and id_column is not None:
        raise KujiError("name a column of units or a column of ids, and not both")
    if unit_column is None and id_column is None:
        if ID_COLUMN in table.columns:
            return KeyColumn(table, ID_COLUMN, has_ids=True)
        id_names = ("id", normalize_column_name(ID_COLUMN))
        for name in table.columns:
            if normalize_column_name(name) in id_names and contains_decision_ids(store, table, name):
                return KeyColumn(table, name, has_ids=True)
    table, name = find_unit_column(store, table, id_column if unit_column is None else unit_column)
    return KeyColumn(table, name, has_ids=id_column is not None or contains_decision_ids(store, table, name))


def find_unit_column(store: ExperimentStore, table: Table, name: str | None) -> tuple[Table, str]:
    """Return the table, with its header corrected if necessary, and its column of units."""
    if len(table.columns) == 1 and table.is_hand_edited:
        table = _correct_header(store, table, name)
    if name is not None:
        return table, table.resolve_column(name)
    if len(table.columns) == 1:
        return table, table.columns[0]
    for column in table.columns:
        if normalize_column_name(column) == "unit":
            return table, column
    suggestion = next(filter(_is_common_key_name, table.columns), "COLUMN")
    raise KujiError(f"{table.source}: name the column of units, as in --unit {suggestion}")


def contains_decision_ids(store: ExperimentStore, table: Table, column: str) -> bool:
    return bool(find_valid_ids(store, table.head(_SAMPLE_ROWS).text(column)))


def read_key_column(table: Table, column: str, *, allow_missing: bool = False) -> list[str | None]:
    """Return a column of units, ids or event keys as text. Raises `KujiError` for an invalid row."""
    if len(table) > MAX_ROWS:
        raise KujiError(f"{table.source}: the limit is {MAX_ROWS:,} rows at a time")
    cells = table.frame[table.resolve_column(column)]
    if cells.dtype.is_float():
        table.reject(cells.abs() >= 2**53, column, "has lost digits as a number: give the column as text")
    keys = table.text(column).replace("", None)
    _reject_rounded_keys(table, column, keys)
    if not allow_missing:
        table.reject(keys.is_null(), column, "needs a value")
    table.reject(keys.str.len_chars() > MAX_KEY_LENGTH, column, f"is over {MAX_KEY_LENGTH} characters long")
    table.reject(keys.str.contains("\0", literal=True), column, "holds a character that is not text")
    return keys.to_list()


def read_recipient_units(table: Table, column: str) -> list[str | None]:
    """As `read_key_column`, but reject a row of a CSV or Excel file that evidently is no recipient."""
    if table.is_hand_edited and len(table):
        cells = table.text(column)
        table.reject(cells.str.contains(_PLACEHOLDER), column, "is a placeholder, not a unit: remove the row")
        if _starts_with_description(table.head(_SAMPLE_ROWS), column):
            problem = "seems to describe the column: remove the row, or if it is a unit, move it down"
            table.reject(pl.Series([True]), column, problem)
    return read_key_column(table, column)


def is_workbook(table: Table) -> bool:
    return table.source.lower().endswith((".xlsx", ".xlsm", ".xls", ".ods"))


def _starts_with_description(sample: Table, column: str) -> bool:
    """Return whether the first row is like "(text), years", above rows with addresses or ids and numbers."""
    first_cell, other_cells = sample.text(column)[0] or "", sample.text(column)[1:].drop_nulls()
    if other_cells.is_empty() or is_key(first_cell) or not all(map(is_key, other_cells)):
        return False
    if first_cell.startswith(("(", "[", "（")) or all(map(contains_email_address, other_cells)):
        return True
    body = sample.with_frame(sample.frame[1:])
    return any(
        body.is_numeric(name) and not sample.is_numeric(name) for name in sample.columns if name != column
    )


def _reject_rounded_keys(table: Table, column: str, keys: pl.Series) -> None:
    """A spreadsheet keeps 15 digits of a number, and writes a long one to CSV as 1.23457E+18."""
    is_rounded = keys.str.contains(r"^\d(?:[.,]\d+[eE]\+?|[eE]\+)\d\d$")
    if is_workbook(table):
        is_long = keys.str.contains(r"^[1-9]\d{16,}$")
        if all(map(_is_formatted_float, keys.filter(is_long))):
            is_rounded |= is_long
    problem = "has lost digits as a number: keep the column as text in the spreadsheet"
    table.reject(is_rounded, column, problem)


def _is_formatted_float(digits: str) -> bool:
    """The table reader formats a numeric cell with all its digits. Few long text ids equal a float."""
    number = float(digits)
    return f"{number:.0f}" == digits and (len(digits) > 18 or float(f"{number:.15g}") == number)


def _is_common_key_name(text: str) -> bool:
    return bool(_COMMON_KEY_NAME.fullmatch(normalize_column_name(text)))


def _correct_header(store: ExperimentStore, table: Table, expected_name: str | None) -> Table:
    """With one column, the table reader cannot distinguish a header from a title, or from the first unit."""
    first_cell = table.columns[0]

    def is_header(text: str) -> bool:
        if expected_name:
            return normalize_column_name(text) == normalize_column_name(expected_name)
        return _is_common_key_name(text)

    is_known_key = bool(find_known_units(store, [first_cell]) or find_valid_ids(store, [first_cell]))
    if not is_known_key:
        if is_header(first_cell):
            return table
        for row, text in enumerate(table.head(_SAMPLE_ROWS).text(first_cell)):
            if is_header(text or ""):
                body = table.drop_rows(pl.int_range(len(table), eager=True) <= row)
                return replace(body, frame=body.frame.rename({first_cell: text}))
        if not _TYPICAL_UNIT_VALUE.fullmatch(first_cell):
            raise KujiError(
                f"{table.source} starts with {first_cell!r}: if that is the header, give it as the column's "
                "name; if it is a unit, put a header above it"
            )
    # There is no header, so the first cell is data.
    cells = pl.concat([pl.Series([first_cell]), table.frame.to_series().cast(pl.String)])
    row_location = table.row_location
    return replace(
        table,
        frame=cells.to_frame(expected_name or "unit"),
        row_location=lambda row: row_location(row - 1) if row else "first line",
    )
