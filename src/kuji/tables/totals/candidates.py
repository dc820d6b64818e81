"""Finds the cells that may mark a totals row, and the figures that can confirm it."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import polars as pl

from kuji.arrays import Flags, Floats, Ints
from kuji.tables.annotations import AGGREGATE_LABEL, EXPLICIT_TOTALS_LABEL, TOTALS_LABEL
from kuji.tables.numbers import find_required_marks, parse_with_both_marks
from kuji.tables.roles import infer_role

_ADDITIVE_ROLES = ("count", "reward")
_MAX_OTHER_COLUMNS = 50  # those searched besides the ones with a role
_MIN_IMPROBABLE_COUNT = 500
_BLANK_PATTERN = r"(?i)^(?:\W*|n/?a|nan|null|none)$"
_DATE_PATTERN = r"^\d{1,4}[-/.]\d\d?[-/.]\d"


class LabelStrength(IntEnum):
    AGGREGATE = 0  # "All", or a blank cell
    TOTAL = 1  # "Total", "Tea total"
    EXPLICIT = 2  # "Grand total", "Total: Account"


class Label(NamedTuple):
    column: str
    text: str  # empty for a blank cell
    strength: LabelStrength
    rows: Ints


class SplitColumns(NamedTuple):
    texts: pl.DataFrame  # stripped, with "" for a blank cell or a placeholder
    figures: Floats  # a column for each figure, the one that best measures a row's size first; 0 if blank
    has_additive_figures: bool  # whether the figures are counts and rewards, or all numeric columns
    has_counts: bool  # otherwise each row may be a single outcome
    name_column: str


def split_columns(frame: pl.DataFrame) -> SplitColumns | None:
    """Split the columns into text and figures. Return None if either is missing."""
    roles = {name: infer_role(name) for name in frame.columns}
    other_names = [name for name, role in roles.items() if role is None]
    skipped_names = set(other_names[_MAX_OTHER_COLUMNS:-1])
    texts, figures = {}, {}
    for cells in frame.drop(skipped_names):
        is_key = roles[cells.name] in ("arm", "period", "test")
        if cells.dtype.is_numeric() and not is_key:
            figures[cells.name] = _to_finite_array(cells)
        elif (
            cells.dtype.base_type() in (pl.String, pl.Categorical, pl.Enum, pl.Date)
            or cells.dtype.is_numeric()
        ):
            text = cells.cast(pl.String).str.strip_chars().fill_null("")
            text = text.set(text.str.contains(_BLANK_PATTERN) & ~text.str.contains(r"\p{So}"), "")
            if is_key or (values := _parse_figures(text, roles[cells.name] in _ADDITIVE_ROLES)) is None:
                texts[cells.name] = text
            else:
                figures[cells.name] = values
    figures = {name: values for name, values in figures.items() if values.any()}
    additive_names = [name for role in _ADDITIVE_ROLES for name in figures if roles[name] == role]
    names = additive_names or sorted(figures, key=lambda name: -np.abs(figures[name]).max())
    if not (texts and names):
        return None
    name_column = min(
        texts, key=lambda name: (roles[name] != "arm", texts[name].head(9).str.contains(_DATE_PATTERN).any())
    )
    values = np.column_stack([figures[name] for name in names])
    return SplitColumns(
        pl.DataFrame(texts), values, bool(additive_names), roles[names[0]] == "count", name_column
    )


def _parse_figures(text: pl.Series, is_additive: bool) -> Floats | None:
    """Return a column's numbers, with 0 for unreadable cells, or None if it is a column of text."""
    parsed = parse_with_both_marks(text.filter(text != ""))
    unreadable = parsed.filter(pl.col("point").is_null(), pl.col("comma").is_null())["cell"]
    if len(unreadable) == len(parsed) or (not is_additive and len(unreadable)):
        return None
    marks = find_required_marks(parsed)
    # Without evidence of the decimal mark, 10.000 and 10,000 are both ten thousand.
    value = pl.coalesce(*sorted(marks), "point", "comma") if marks else pl.max_horizontal("point", "comma")
    values = text.replace_strict(parsed["cell"], parsed.select(value).to_series(), default=0.0)
    return _to_finite_array(values)


def _to_finite_array(values: pl.Series) -> Floats:
    array: Floats = np.nan_to_num(values.cast(pl.Float64).to_numpy(), posinf=0, neginf=0)
    return array.clip(-1e100, 1e100)  # so that their sum is finite


def find_labels(cells: SplitColumns) -> list[Label]:
    """Return the distinct cells that may mark totals, in ascending order of their rows' size."""
    text, labels = pl.col("text"), []
    strength = (
        pl.when(text.str.contains(EXPLICIT_TOTALS_LABEL))
        .then(int(LabelStrength.EXPLICIT))
        .when(text.str.contains(TOTALS_LABEL))
        .then(int(LabelStrength.TOTAL))
        .when(text.str.contains(AGGREGATE_LABEL))
        .then(int(LabelStrength.AGGREGATE))
    )
    for column in cells.texts:
        rows = pl.DataFrame({"text": column}).with_row_index().with_columns(strength=strength).drop_nulls()
        for value, value_strength, indices in (
            rows.group_by("text", "strength", maintain_order=True).all().rows()
        ):
            if 3 * len(indices) <= 2 * len(column):  # a more frequent value is ordinary
                labels.append(Label(column.name, value, LabelStrength(value_strength), np.array(indices)))
    return sort_by_size(cells, labels + _find_unknown_labels(cells, labels))


def _find_unknown_labels(cells: SplitColumns, labels: list[Label]) -> list[Label]:
    """Return a first or last row, whatever its name, whose figures are the exact sums of all the others.

    A round count is no evidence, since an arm may get half of the traffic by design.
    """
    is_labelled, sums = flag_rows(labels, len(cells.texts)), cells.figures.sum(axis=0)
    names = cells.texts[cells.name_column]
    for row in 0, len(names) - 1:
        values = cells.figures[row]
        is_exact = cells.has_counts and np.count_nonzero(values) > 1 and (2 * values == sums).all()
        is_improbable = len(names) > 2 and values[0] > _MIN_IMPROBABLE_COUNT and values[0] % 10 != 0
        if is_exact and is_improbable and not is_labelled[row] and (names == names[row]).sum() == 1:
            return [Label(cells.name_column, names[row], LabelStrength.TOTAL, np.array([row]))]
    return []


def sort_by_size(cells: SplitColumns, labels: list[Label]) -> list[Label]:
    return sorted(labels, key=lambda label: cells.figures[label.rows, 0].min())


def flag_rows(labels: list[Label], row_count: int) -> Flags:
    flags = np.zeros(row_count, bool)
    for label in labels:
        flags[label.rows] = True
    return flags
