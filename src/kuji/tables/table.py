"""`Table`: columns together with each row's location in its source, for error messages."""

import datetime as dt
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from kuji.arrays import Flags
from kuji.errors import KujiError, build_unknown_name_error
from kuji.tables.formulas import unescape_formulas
from kuji.tables.numbers import CURRENCY_PATTERN, find_required_marks, flag_numbers, parse_with_both_marks
from kuji.tables.roles import USUAL_NAMES, infer_role, normalize_column_name

_REPEAT_SUFFIX = re.compile(r" \(column \d+\)$")
_INDEX_DTYPES = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32)
_SAMPLE_ROWS = 200
_CATEGORY_SAMPLE_ROWS = 200_000
_MAX_QUOTED_CHARACTERS = 60
_MAX_LISTED_COLUMNS = 12
_PLACEHOLDER_PATTERN = r"(?i)^\s*(?:|n/?a|nan|null|none|[+-]?inf(?:inity)?|[-–—?]+|#.+[!?]|#n/a)\s*$"


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns, converted to text or numbers on request. `read_table` creates one.

    Every method that takes a column's name matches it as `resolve_column` does, and raises `KujiError` if
    it is unknown or ambiguous.

    Attributes:
        frame: The cells as they were read.
        source: The table's name in error messages, such as its path.
        row_location: Maps a row's index to its location in error messages, such as "line 7".
        is_hand_edited: Whether it comes from a CSV or Excel file, whose cells may be padded or escaped.
        is_semicolon_separated: Whether the file uses the separator of locales with a decimal comma.
        timezone: The zone of times that have none, if the caller stated it.
        has_percentages: Whether rates without a percent sign are percentages, if the caller stated it.
        notes: What was done to the source, as phrases such as "without 2 totals rows".
        locate_rows: Maps rows' indices to those that they had at the last `reset_row_indices`.
        has_candidates: Whether the source is known to give each row its own candidates, not declared arms.
    """

    frame: pl.DataFrame
    source: str = "table"
    row_location: Callable[[int], str] = lambda index: f"row {index + 1}"
    is_hand_edited: bool = False
    is_semicolon_separated: bool = False
    timezone: dt.tzinfo | None = None
    notes: tuple[str, ...] = ()
    locate_rows: Callable[[pl.Series], pl.Series] = pl.Series.clone
    has_candidates: bool = False
    has_percentages: bool | None = None

    @property
    def columns(self) -> list[str]:
        """The columns' names."""
        return self.frame.columns

    def __len__(self) -> int:
        return self.frame.height

    def find(self, role: str, name: str | None = None) -> str | None:
        """Find the column for a role.

        Args:
            role: A key of `kuji.tables.roles.USUAL_NAMES`, such as "arm" or "reward".
            name: The column's name. By default, the column is found by the role's usual names.

        Returns:
            The column's exact name, or None if no column has a usual name.

        Raises:
            KujiError: `role` or `name` is unknown, or several columns match.
        """
        if role not in USUAL_NAMES:
            raise build_unknown_name_error("role", role, USUAL_NAMES)
        if name is not None:
            return self.resolve_column(name)
        matches = self._match_columns(role) or [
            column for column in self.columns if infer_role(column) == role
        ]
        if len(matches) > 1:
            candidates = " and ".join(map(repr, matches))
            raise self._build_error(f"{candidates} could each be the {role} column: name one")
        return matches[0] if matches else None

    def require(self, role: str, name: str | None = None) -> str:
        """As `find`, but raise `KujiError` if no column has the role."""
        if (column := self.find(role, name)) is not None:
            return column
        names = ", ".join(map(repr, self.columns[:_MAX_LISTED_COLUMNS])) or "no columns"
        ellipsis = ", ..." if len(self.columns) > _MAX_LISTED_COLUMNS else ""
        raise self._build_error(f"no {role} column among {names}{ellipsis}: name one, or call it {role!r}")

    def has_column(self, name: str) -> bool:
        """Return whether some column matches `name`."""
        return bool(self._match_columns(str(name)))

    def resolve_column(self, name: str) -> str:
        """Return the exact name of the column `name`, ignoring letter case, spaces and underscores.

        Raises:
            KujiError: No column matches, or several do and none exactly.
        """
        matches = self._match_columns(str(name)) or self.list_repeated_columns(str(name))
        if len(matches) > 1:
            raise self._build_error(
                f"{' and '.join(map(repr, matches))} both match {name!r}: spell one exactly"
            )
        if not matches:
            message = str(build_unknown_name_error("column", name, self.columns))
            raise self._build_error(" ".join(message.splitlines()))
        return matches[0]

    def list_repeated_columns(self, name: str) -> list[str]:
        """Return the columns that differ and all had the header `name`, before the reader numbered them."""
        header = normalize_column_name(_REPEAT_SUFFIX.sub("", name))
        repeats = [
            column
            for column in self.columns
            if _REPEAT_SUFFIX.search(column)
            and normalize_column_name(_REPEAT_SUFFIX.sub("", column)) == header
        ]
        return repeats if len(repeats) > 1 else []

    def text(self, column: str) -> pl.Series:
        """Return `column` as a String series, with null for empty cells. Ids such as 007 are unchanged.

        Raises:
            KujiError: The column's type has no text form.
        """
        cells = self._get_cells(column)
        if cells.dtype.is_float():  # pandas turns the ids 7, 8 into 7.0, 8.0 when one is missing
            return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        try:
            cells = cells.cast(pl.String)
        except pl.exceptions.PolarsError:
            problem = f"column {column!r} holds {cells.dtype.base_type()} values, not text"
            raise self._build_error(problem) from None
        return unescape_formulas(_strip_cells(cells)) if self.is_hand_edited else cells

    def read_categories(self, column: str) -> pl.Series:
        """As `text`, but return an Enum of the values in first-seen order. It is faster if they repeat."""
        cells = self._get_cells(column)
        if not (cells.dtype.base_type() in (pl.String, pl.Categorical, pl.Enum) or cells.dtype.is_integer()):
            cells = self.text(column)
        if (categories := _encode_small_integers(cells)) is not None:
            return categories
        raw_values = _find_distinct_values(cells)
        names = replace(self, frame=raw_values.to_frame()).text(cells.name)
        dtype = pl.Enum(names.drop_nulls().unique(maintain_order=True))
        if names.equals(raw_values.cast(pl.String)) and not cells.dtype.is_integer():
            return cells if cells.dtype == dtype else evaluate_in_parallel(cells, pl.first().cast(dtype))
        return evaluate_in_parallel(
            cells, pl.first().replace_strict(raw_values, names.cast(dtype), default=None)
        )

    def numbers(self, column: str, *, missing: bool = False, expect_integers: bool = False) -> pl.Series:
        """Read a column as numbers, including formatted ones such as 12,345, 2.3% and €5.

        Args:
            column: The column's name.
            missing: Whether empty cells are allowed. They become null.
            expect_integers: Whether to prefer the integer reading of an ambiguous cell, such as 10,000.

        Returns:
            A Float64 series of finite numbers.

        Raises:
            KujiError: A cell is not a finite number, or its decimal mark is ambiguous.
        """
        cells = self._get_cells(column)
        if _has_numeric_dtype(cells):
            values = cells.cast(pl.Float64)
        else:
            values = self._parse_numbers(
                cells if cells.dtype == pl.String else self.text(column), expect_integers
            )
        self.reject(~values.is_finite(), column, "is not a finite number")
        if not missing and values.has_nulls():
            self.reject(values.is_null(), column, "needs a number")
        return values

    def is_numeric(self, column: str) -> bool:
        """Return whether `column` holds numbers, ignoring empty cells and placeholders such as N/A."""
        cells = self._get_decoded_cells(column)
        if cells.dtype != pl.String:
            return _has_numeric_dtype(cells)
        for rows in (cells.head(_SAMPLE_ROWS), cells):  # the sample usually suffices to detect categories
            is_plain_number = rows.cast(pl.Float64, strict=False).is_finite().fill_null(False)
            others = rows.filter(~is_plain_number).drop_nulls().unique()
            others = others.filter(~others.str.contains(_PLACEHOLDER_PATTERN))
            if len(others) and not flag_numbers(others).all():
                return False
        return is_plain_number.any() or len(others) > 0

    def reject(self, mask: pl.Series | Flags, column: str, problem: str) -> None:
        """Raise an error that names the first invalid row, if there is one.

        Args:
            mask: For each row, whether it is invalid.
            column: The column whose cell the message quotes.
            problem: The text that follows the cell's value, such as "is negative".

        Raises:
            KujiError: `mask` is true for some row.
        """
        if not mask.any():
            return
        row_indices = pl.Series(mask).arg_true()
        location = self.row_location(row_indices[0])
        value = _format_cell(self._get_cells(column)[row_indices[0]])
        other_count = len(row_indices) - 1
        suffix = f" (and {other_count:,} more row{'s' if other_count > 1 else ''})" if other_count else ""
        raise KujiError(f"{self.source}, {location}, column {column!r}: {value} {problem}{suffix}")

    def clear_placeholders(self, column: str) -> Self:
        """Return a copy in which the placeholders in `column`, such as N/A and ?, are null."""
        cells = self._get_decoded_cells(column)
        if cells.dtype != pl.String:
            return self
        return self.with_columns(cells.set(cells.str.contains(_PLACEHOLDER_PATTERN), None))

    def with_columns(self, *columns: pl.Series) -> Self:
        """Return a copy with `columns` added, or replacing those of the same names."""
        return replace(self, frame=self.frame.with_columns(columns))

    def with_frame(self, frame: pl.DataFrame) -> Self:
        """Return a copy with other columns for the same rows."""
        return replace(self, frame=frame)

    def with_note(self, note: str) -> Self:
        """Return a copy with `note` appended to `notes`."""
        return replace(self, notes=(*self.notes, note))

    def head(self, row_count: int) -> Self:
        """Return the first `row_count` rows."""
        return replace(self, frame=self.frame.head(row_count))

    def drop_rows(self, mask: pl.Series) -> Self:
        """Return a copy without the rows where `mask` is true. The others keep their locations."""
        if not mask.any():
            return self
        return self._replace_rows(self.frame.filter(~mask), lambda: (~mask).arg_true())

    def select_rows(self, indices: pl.Series) -> Self:
        """Return a copy with the rows at `indices`, which keep their locations."""
        return self._replace_rows(self.frame[indices], lambda: indices)

    def reset_row_indices(self) -> Self:
        """Return a copy whose `locate_rows` refers to the present rows."""
        return replace(self, locate_rows=pl.Series.clone)

    def _replace_rows(self, frame: pl.DataFrame, get_old_indices: Callable[[], pl.Series]) -> Self:
        row_location, locate_rows = self.row_location, self.locate_rows
        return replace(
            self,
            frame=frame,
            row_location=lambda index: row_location(get_old_indices()[index]),
            locate_rows=lambda indices: locate_rows(get_old_indices()[indices]),
        )

    def _parse_numbers(self, cells: pl.Series, expect_integers: bool) -> pl.Series:
        plain_values = evaluate_in_parallel(cells, pl.first().cast(pl.Float64, strict=False))
        is_plain = plain_values.null_count() == cells.null_count()
        if is_plain and not self._may_have_thousands_points(cells, expect_integers):
            return plain_values
        cells = _strip_cells(cells)
        parsed = parse_with_both_marks(cells)

        def reject_values(invalid: pl.DataFrame, problem: str) -> None:
            if len(invalid):
                self.reject(cells.is_in(invalid["cell"].implode()), cells.name, problem)

        reject_values(parsed.filter(pl.col("point").is_null(), pl.col("comma").is_null()), "is not a number")
        currency = pl.col("cell").str.to_lowercase().str.extract(CURRENCY_PATTERN, 0)
        reject_values(parsed.filter(currency != currency.drop_nulls().first()), "is in another currency")
        ambiguous = parsed.filter(pl.col("point") != pl.col("comma"))
        if required_marks := find_required_marks(parsed):
            mark = min(required_marks, key=lambda mark: (parsed[mark].null_count(), mark == "comma"))
            reject_values(parsed.filter(pl.col(mark).is_null()), f"does not fit the column's decimal {mark}s")
        elif not (mark := self._infer_decimal_mark(ambiguous["cell"], expect_integers)):
            problem = "could be thousands or a decimal: save the numbers without thousands separators"
            reject_values(ambiguous, problem)
        return cells.replace_strict(parsed["cell"], parsed[mark], default=None, return_dtype=pl.Float64)

    def _may_have_thousands_points(self, cells: pl.Series, expect_integers: bool) -> bool:
        """Whether 10.000 might mean ten thousand in a column that also parses as plain numbers."""
        if not (
            expect_integers
            or self.is_semicolon_separated
            or (self.is_hand_edited and "comma" in self._decimal_marks)
        ):
            return False
        if not cells.str.contains(".", literal=True).any():
            return False
        return not find_required_marks(parse_with_both_marks(cells.head(_SAMPLE_ROWS)))

    def _infer_decimal_mark(self, ambiguous: pl.Series, expect_integers: bool) -> str:
        """Return the decimal mark of a column whose cells all fit both, or "" if it cannot be inferred."""
        if not ambiguous.str.contains(".", literal=True).any():
            if expect_integers or ambiguous.is_empty():
                return "point"
        elif expect_integers:
            marks = self._decimal_marks
            uses_decimal_comma = marks == {"comma"} or (self.is_semicolon_separated and not marks)
            return (
                "comma" if uses_decimal_comma and not ambiguous.str.contains(",", literal=True).any() else ""
            )
        if self.is_semicolon_separated:
            return next(iter(self._decimal_marks)) if len(self._decimal_marks) == 1 else ""
        return "" if "comma" in self._decimal_marks else "point"

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks that the first rows require, across all columns."""
        sample = (
            self.frame.head(_SAMPLE_ROWS)
            .select(pl.exclude(pl.Struct).cast(pl.String) if self.is_hand_edited else pl.all())
            .select(pl.col(pl.String))
        )
        return find_required_marks(parse_with_both_marks(pl.concat(sample.get_columns())))

    def _get_cells(self, column: str) -> pl.Series:
        return self.frame.get_column(self.resolve_column(column))

    def _get_decoded_cells(self, column: str) -> pl.Series:
        """Cast a file's categorical column to String: unlike a frame's, it is encoded only to save memory."""
        cells = self._get_cells(column)
        is_encoded_text = self.is_hand_edited and cells.dtype in (pl.Enum, pl.Categorical)
        return cells.cast(pl.String) if is_encoded_text else cells

    def _match_columns(self, name: str) -> list[str]:
        if name in self.columns:
            return [name]
        normalized_name = normalize_column_name(name)
        return [column for column in self.columns if normalize_column_name(column) == normalized_name]

    def _build_error(self, problem: str) -> KujiError:
        return KujiError(f"{self.source}: {problem}")


def get_category_names(categories: pl.Series) -> list[str]:
    """Return the values of a series from `Table.read_categories`, in the order of their codes."""
    assert isinstance(categories.dtype, pl.Enum)
    return categories.dtype.categories.to_list()


def evaluate_in_parallel(cells: pl.Series, expression: pl.Expr) -> pl.Series:
    """Evaluate an expression over one column on all cores. The methods of a Series use only one."""
    return cells.to_frame().lazy().select(expression).collect(engine="streaming").to_series()


def _has_numeric_dtype(cells: pl.Series) -> bool:
    return cells.dtype.is_numeric() or cells.dtype == pl.Boolean


def _encode_small_integers(cells: pl.Series) -> pl.Series | None:
    """Encode indices, such as those of arms, by a lookup table. Return None for any other cells."""
    if cells.dtype not in _INDEX_DTYPES or cells.has_nulls() or cells.is_empty():
        return None
    values = cells.to_numpy()
    if values.min() < 0 or (size := int(values.max()) + 1) > len(values):
        return None
    distinct = cells.head(_SAMPLE_ROWS).unique(maintain_order=True)
    if len(distinct) < np.count_nonzero(np.bincount(values)):
        distinct = cells.unique(maintain_order=True)
    names = distinct.cast(pl.String)
    codes = np.zeros(size, np.uint32)
    codes[distinct.to_numpy()] = np.arange(len(distinct))
    return names.cast(pl.Enum(names)).gather(codes).gather(cells)


def _find_distinct_values(cells: pl.Series) -> pl.Series:
    """Return them in first-seen order, without nulls."""
    if isinstance(cells.dtype, pl.Enum):
        sampled_values = cells.head(_CATEGORY_SAMPLE_ROWS).drop_nulls().unique(maintain_order=True)
        if len(sampled_values) == len(cells.dtype.categories):
            return sampled_values
    return evaluate_in_parallel(cells, pl.first().drop_nulls().unique(maintain_order=True))


def _strip_cells(cells: pl.Series) -> pl.Series:
    """Strip whitespace, and replace empty strings with null. A column that needs neither is not copied."""
    cell = pl.first()
    stripped_length = cell.str.strip_chars().str.len_bytes()
    is_empty_or_padded = (stripped_length == 0) | (stripped_length < cell.str.len_bytes())
    if not evaluate_in_parallel(cells, is_empty_or_padded.any()).item():
        return cells
    return evaluate_in_parallel(cells, cell.str.strip_chars().replace("", None))


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        value = value.strip()[:_MAX_QUOTED_CHARACTERS]
    return "an empty cell" if value is None or str(value) == "" else " ".join(repr(value).splitlines())
