"""Periods, the groups of rows with a constant split: infers them from times, and orders them."""

from typing import NamedTuple

import polars as pl

from kuji.analysis.report.split_changes import detect_split_change
from kuji.tables import Table, timestamps
from kuji.tables.periods import format_as_categories, read_clock_times, read_days

_SUBDAILY_DURATIONS = ("1h", "1m")
_MAX_SUBDAILY_PERIODS = 2_000


class InferredPeriods(NamedTuple):
    rows: pl.DataFrame  # with a column `period`, if there are several
    has_split_changed: bool  # within a period


def infer_periods(table: Table, time_column: str | None, rows: pl.DataFrame) -> InferredPeriods:
    """Find the longest periods with a constant split, for a table without propensities or periods."""
    if time_column is None:
        return InferredPeriods(rows, detect_split_change(rows))
    times, days = read_clock_times(table, time_column), read_days(table, time_column)
    # A single day has no more information than the totals.
    daily_rows = rows.with_columns(period=days) if days.drop_nulls().n_unique() > 1 else rows
    if times is None:
        return InferredPeriods(daily_rows, detect_split_change(daily_rows))
    chronological_order = _argsort_stably(times)
    if not detect_split_change(daily_rows[chronological_order]):
        return InferredPeriods(daily_rows, has_split_changed=False)
    for duration in _SUBDAILY_DURATIONS:
        starts = times.dt.truncate(duration)
        if days.n_unique() < starts.n_unique() <= _MAX_SUBDAILY_PERIODS:
            subdaily_rows = rows.with_columns(period=format_as_categories(starts, "%Y-%m-%d %H:%M"))
            if not detect_split_change(subdaily_rows[chronological_order]):
                return InferredPeriods(subdaily_rows, has_split_changed=False)
    return InferredPeriods(daily_rows, has_split_changed=True)


def sum_by_period(cells: pl.DataFrame) -> pl.DataFrame:
    """Return `period`, `arm`, `count` and `reward`. Only numbered periods and ISO dates are sorted."""
    rows = cells.group_by("period", "arm", maintain_order=True).agg(pl.sum("count", "reward"))
    periods = rows["period"]
    period_numbers = periods.str.extract(r"^\D*(\d+)$").cast(pl.Float64)
    if not period_numbers.has_nulls():
        return rows[_argsort_stably(period_numbers)]
    is_iso = (timestamps.flag_iso_months(periods) | (periods == "")).all()
    return rows.sort("period", maintain_order=True) if is_iso else rows


def _argsort_stably(values: pl.Series) -> pl.Series:
    return values.to_frame("value").with_row_index().sort("value", maintain_order=True)["index"]
