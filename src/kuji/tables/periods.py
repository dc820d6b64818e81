"""Groups rows into periods, such as days, and orders them.

Days are those of the table's `timezone`. Without one, they are as written if all times have the same UTC
offset, and otherwise those of UTC. Long logs are parsed without a regular expression for each row.
"""

import datetime as dt
import re
from collections.abc import Sequence

import polars as pl

from kuji.errors import KujiError
from kuji.tables import timestamps
from kuji.tables.roles import select_time_columns
from kuji.tables.table import Table, evaluate_in_parallel
from kuji.tables.timestamps import SAMPLE_ROWS

_MAX_NULL_FRACTION = 0.01  # a time column with more nulls may be filled only for rewarded rows
_ISO_DATETIME_LENGTH = len("2030-01-31T09:30:00")
_ISO_FORMATS = ("%Y-%m-%d %H:%M:%S", "%Y-%m-%d %H:%M", "%Y-%m-%d")
_TIME_OF_DAY_SUFFIX = r"(?:T|,? (?:at )?)\d\d?:\d\d.*"
_ZONE_SUFFIX = re.compile(
    r"(?i):\d\d(?:[.,]\d+)? ?(?:[ap]m)? ?((?:z|utc|gmt)?[+-]\d\d?(?::?\d\d)?|z|utc|gmt)$"
)
_ALL_INSTANTS = (0, 2**62)


def find_time_column(table: Table, columns: Sequence[str]) -> str | None:
    """Find one whose name and cells are both those of a time. A `time` of 12.5 seconds is not."""
    for column in select_time_columns(columns):
        is_complete = table.frame[column].null_count() <= _MAX_NULL_FRACTION * len(table)
        if is_complete and timestamps.may_contain_timestamps(table, column):
            return column
    return None


def read_periods(table: Table, column: str) -> pl.Series:
    """Return the periods as an Enum. Timestamps, of which most rows have their own, are grouped by day."""
    times = _convert_zoned_times(table, column)
    sample = (table.frame[column] if times is None else times).head(SAMPLE_ROWS)
    is_mostly_distinct = sample.n_unique() > len(sample) / 2
    if times is None:
        return read_days(table, column) if is_mostly_distinct else table.read_categories(column)
    if is_mostly_distinct:
        return format_as_categories(times.dt.date(), "%Y-%m-%d")
    return format_as_categories(times, "%Y-%m-%d %H:%M:%S")


def read_days(table: Table, column: str) -> pl.Series:
    """Return each row's day as an Enum. Text in one zone only loses its time of day."""
    if (times := _convert_zoned_times(table, column)) is not None:
        return format_as_categories(times.dt.date(), "%Y-%m-%d")
    cells = table.frame[column]
    if cells.dtype in (pl.Categorical, pl.Enum):
        may_have_times_of_day = cells.unique().cast(pl.String).str.contains(":").any()
    else:
        may_have_times_of_day = cells.dtype == pl.String
    if may_have_times_of_day:
        text = cells.cast(pl.String)
        is_iso = text.head(SAMPLE_ROWS).str.contains(r"^\d{4}-\d\d-\d\d(?:[T ]|$)").all()
        days = timestamps.extract_iso_dates(text) if is_iso else text.str.replace(_TIME_OF_DAY_SUFFIX, "")
        table = table.with_columns(days)
    return table.read_categories(column)


def read_clock_times(table: Table, column: str) -> pl.Series | None:
    """Return Datetimes, or None unless the column is temporal, Unix time, zoned or year-first text."""
    cells = table.frame[column]
    if cells.dtype == pl.Date:
        return cells.cast(pl.Datetime)
    if (times := _convert_zoned_times(table, column)) is not None:
        return times
    text = table.text(column).str.head(_ISO_DATETIME_LENGTH).str.replace_many({"T": " ", "/": "-"})
    if text.head(SAMPLE_ROWS).str.contains(r"^\d{4}-").all():
        for time_format in _ISO_FORMATS:
            times = text.str.to_datetime(time_format, strict=False)
            if times.null_count() == text.null_count():
                return times
    return None


def rank_periods(table: Table, column: str) -> pl.Series | None:
    """Return values that sort the rows chronologically, or None if the cells do not determine that."""
    if (times := read_clock_times(table, column)) is not None:
        return times
    if table.is_numeric(column):
        return table.clear_placeholders(column).numbers(column, missing=True)
    if timestamps.flag_sortable_dates(text := table.text(column)).all():
        return text
    try:
        return timestamps.read_timestamps(table, column, _ALL_INSTANTS).instants
    except KujiError:
        return None


def read_period_ranks(table: Table, column: str) -> pl.Series:
    """Return the index of each row's time or period in chronological order. Raises `KujiError` if unknown."""
    periods = table.text(column)
    table.reject(periods.is_null(), column, "needs a period")
    if (ranks := rank_periods(table, column)) is None:
        problem = "cannot be put in order: write periods as numbers, or as in 2030-01-31"
        table.reject(~timestamps.flag_sortable_dates(periods), column, problem)
    assert ranks is not None
    table.reject(ranks.is_null(), column, "needs a period")
    return ranks.rank("dense")


def format_as_categories(times: pl.Series, time_format: str) -> pl.Series:
    """Format dates or datetimes as an Enum, with its categories in chronological order."""
    distinct = times.drop_nulls().unique().sort()
    names = distinct.dt.strftime(time_format)
    dtype = pl.Enum(names.unique(maintain_order=True))
    return times.replace_strict(distinct, names, default=None, return_dtype=dtype)


def has_mixed_zones(text: pl.Series) -> bool:
    """Whether the times differ in their UTC offsets."""
    zones = _find_sampled_zones(text)
    if len(zones) != 1 or (zone := next(iter(zones))) is None:
        return len(zones) > 1
    return not evaluate_in_parallel(text, pl.first().str.ends_with(zone).all()).item()


def _find_sampled_zones(text: pl.Series) -> set[str | None]:
    sample = text.gather_every(len(text) // 200 + 1).drop_nulls()
    return {match[1] if (match := _ZONE_SUFFIX.search(cell.rstrip())) else None for cell in sample}


def _convert_zoned_times(table: Table, column: str) -> pl.Series | None:
    """Return clock times in the zone of the periods, or None for cells that are to be read as written."""
    cells, timezone = table.frame[column], table.timezone
    is_utc = timestamps.is_utc_column(column)
    if isinstance(cells.dtype, pl.Datetime):
        if timezone is None or not (cells.dtype.time_zone or is_utc):
            return cells.dt.replace_time_zone(None)
        instants = cells.dt.epoch("us")
    elif (unix_times := timestamps.read_unix_column(cells)) is not None:
        instants = unix_times.dt.epoch("us")
    elif cells.dtype in (pl.String, pl.Categorical, pl.Enum):
        text = cells.cast(pl.String)
        if timezone is None:
            needs_conversion = has_mixed_zones(text)
        else:
            needs_conversion = any(_find_sampled_zones(text)) or (is_utc and text.str.contains(":").any())
        if not needs_conversion:
            return None
        instants = _parse_instants(table, text)
    else:
        return None
    return timestamps.convert_to_clock_times(instants, timezone or dt.UTC)


def _parse_instants(table: Table, text: pl.Series) -> pl.Series:
    """Times without a zone are in the table's, which is needed if other times in the column have one."""
    parsed = evaluate_in_parallel(text, pl.first().str.to_datetime("%+", time_unit="us", strict=False))
    if parsed.null_count() == text.null_count():
        return parsed.dt.epoch("us")
    times = timestamps.read_timestamps(table, text.name, _ALL_INSTANTS)
    problem = "has no time zone, unlike other rows: name its zone with --timezone"
    table.reject(times.naive_times.is_not_null(), text.name, problem)
    return times.instants
