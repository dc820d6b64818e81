"""Discretises context fields into bins, and formats a set of bins as a condition."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kuji.arrays import Flags, Floats, Ints
from kuji.tables import Table
from kuji.tables.names import match_names, read_names
from kuji.tables.table import get_category_names

type Codes = NDArray[np.uint8]
type Field = NumericField | CategoricalField

MAX_VALUE_BINS = 64
_MIN_CATEGORY_OUTCOMES = 20
_QUANTILE_SAMPLE_ROWS = 100_000
_MAX_THRESHOLD_DIGITS = 15


@dataclass(frozen=True)
class NumericField:
    """Bin i holds `thresholds[i - 1] <= value < thresholds[i]`. The last bin holds the missing values."""

    name: str
    thresholds: tuple[float, ...]

    @classmethod
    def from_values(cls, name: str, values: Floats) -> Self:
        """Put the thresholds at each distinct value or, if there are many, at rounded quantiles."""
        values = values[~np.isnan(values)]
        if len(values) > _QUANTILE_SAMPLE_ROWS:
            values = np.random.default_rng(0).choice(values, _QUANTILE_SAMPLE_ROWS)
        candidates = np.unique(values)
        if len(candidates) <= MAX_VALUE_BINS:
            return cls(name, tuple(candidates[1:].tolist()))
        levels = np.linspace(0, 1, MAX_VALUE_BINS + 1)
        quantiles = np.unique(np.quantile(values, levels, method="inverted_cdf"))
        # The second distinct value separates a frequent minimum, such as 0, from the other values.
        quantiles = np.union1d(quantiles, candidates[1:2]) if len(quantiles) < len(levels) else quantiles
        gaps = np.diff(quantiles)
        tolerances = np.minimum(gaps[:-1], gaps[1:]) / 2
        return cls(
            name, tuple(sorted(set(map(_round_within, quantiles[1:-1].tolist(), tolerances, strict=True))))
        )

    @property
    def bin_count(self) -> int:
        return len(self.thresholds) + 2

    def encode_values(self, values: Floats) -> Codes:
        codes = np.searchsorted(self.thresholds, values, side="right").astype(np.uint8)
        codes[np.isnan(values)] = self.bin_count - 1
        return codes

    def encode_column(self, table: Table) -> Codes:
        return self.encode_values(_read_numbers(table, self.name))

    def format_condition(self, is_included: Flags) -> str:
        """The included bins of values must be consecutive."""
        bins = np.flatnonzero(is_included[:-1])
        if not len(bins):
            return f"{self.name} is missing"
        low = _format_threshold(self.thresholds[bins[0] - 1]) if bins[0] > 0 else None
        high = _format_threshold(self.thresholds[bins[-1]]) if bins[-1] < len(self.thresholds) else None
        if low and high:
            condition = f"{low} <= {self.name} < {high}"
        elif low or high:
            condition = f"{self.name} >= {low}" if low else f"{self.name} < {high}"
        else:
            return f"{self.name} is not missing"
        return f"({condition} or missing)" if is_included[-1] else condition


@dataclass(frozen=True)
class CategoricalField:
    """A bin for each of `categories`, then one for all other values, then one for the missing values."""

    name: str
    categories: tuple[str, ...]

    @classmethod
    def from_cells(cls, name: str, cells: pl.Series, counts: Floats | None) -> Self:
        """Keep the most frequent categories of an Enum. `counts` weights the rows, if it is not None."""
        names = get_category_names(cells)
        totals = np.bincount(_get_category_indices(cells), counts, len(names) + 1)[:-1]
        frequent = np.argsort(-totals, kind="stable")[:MAX_VALUE_BINS]
        is_retained = totals[frequent] >= _MIN_CATEGORY_OUTCOMES
        return cls(name, tuple(sorted(names[index] for index in frequent[is_retained])))

    @property
    def bin_count(self) -> int:
        return len(self.categories) + 2

    def encode_cells(self, cells: pl.Series) -> Codes:
        bins_by_name = {name: index for index, name in enumerate(self.categories)}
        names = match_names(get_category_names(cells), self.categories)
        bins = [*(bins_by_name.get(name, len(self.categories)) for name in names), self.bin_count - 1]
        return np.array(bins, np.uint8).take(_get_category_indices(cells))

    def encode_column(self, table: Table) -> Codes:
        return self.encode_cells(_read_categories(table, self.name))

    def format_condition(self, is_included: Flags) -> str:
        includes_others, includes_missing = is_included[-2:]
        listed = [
            repr(name)
            for name, flag in zip(self.categories, is_included[:-2], strict=True)
            if flag != includes_others
        ]
        if not listed:
            return f"{self.name} is {'not ' if includes_others else ''}missing"
        if len(listed) == 1:
            condition = f"{self.name} {'!=' if includes_others else '='} {listed[0]}"
        else:
            condition = f"{self.name} {'not in' if includes_others else 'in'} ({', '.join(listed)})"
        return f"({condition} or missing)" if includes_missing else condition


def fit_field(table: Table, name: str, counts: Floats | None, *, is_numeric: bool) -> tuple[Field, Codes]:
    """Return the bins of the column `name`, and each row's bin."""
    if is_numeric:
        values = _read_numbers(table, name)
        numeric_field = NumericField.from_values(name, values)
        return numeric_field, numeric_field.encode_values(values)
    cells = _read_categories(table, name)
    categorical_field = CategoricalField.from_cells(name, cells, counts)
    return categorical_field, categorical_field.encode_cells(cells)


def _read_numbers(table: Table, name: str) -> Floats:
    """Return NaN for the missing values."""
    cells = table.frame[table.resolve_column(name)]
    if cells.dtype.is_float():
        table = table.with_columns(cells.fill_nan(None))
    elif cells.dtype == pl.String and not cells.drop_nulls().cast(pl.Float64, strict=False).is_finite().all(
        ignore_nulls=False
    ):
        table = table.clear_placeholders(name)
    return table.numbers(name, missing=True).to_numpy()


def _read_categories(table: Table, name: str) -> pl.Series:
    """Booleans are "true" and "false" in any letter case, since frames and files spell them differently."""
    cells = read_names(table, name)
    names = get_category_names(cells)
    if not {each.lower() for each in names} <= {"true", "false"}:
        return cells
    return cells.cast(pl.String).str.to_lowercase().cast(pl.Enum(["false", "true"]))


def _get_category_indices(cells: pl.Series) -> Ints:
    """Null gets the index after the last category's."""
    return cells.to_physical().cast(pl.Int64).fill_null(len(get_category_names(cells))).to_numpy()


def _round_within(value: float, tolerance: float) -> float:
    """Return `value` with the fewest significant digits that change it by less than `tolerance`."""
    candidates = (0.0, *(float(f"{value:.{digits}e}") for digits in range(_MAX_THRESHOLD_DIGITS)))
    return next((candidate for candidate in candidates if abs(candidate - value) < tolerance), value)


def _format_threshold(value: float) -> str:
    return repr(value).removesuffix(".0")
