"""Detects and parses dates and timestamps in table cells. No other module interprets their formats.

`read_timestamps` returns instants, from ISO 8601, 31/01/2030 09:30, Jan 31, 2030 9:30 PM, Unix time or an
Excel serial date.
"""

import datetime as dt
import re
from typing import NamedTuple

import polars as pl

from kuji.tables.roles import normalize_column_name
from kuji.tables.table import Table

SAMPLE_ROWS = 10_000  # from which a column's format is detected
_SECOND = 10**6  # in microseconds, as are all instants and offsets here
_DAY = 86_400 * _SECOND
_OFFSET_INTERVAL = 15 * 60 * _SECOND  # UTC offsets change only on a quarter of an hour
_UNIX_EPOCH = dt.datetime(1970, 1, 1)
_UNIX_EPOCH_IN_EXCEL_DAYS = 25_569
_UNIX_UNITS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_UNIX_SECONDS_RANGE = (5e8, 7e9)  # 1985 to 2191
_DETECTED_UNIX_SECONDS_RANGE = (5e8, 5e9)  # to 2128, for a column that may hold other numbers

_ISO_DATE = r"^\d{4}-\d\d-\d\d"
_ISO_DATE_LENGTH = len("2030-01-31")
_UNAMBIGUOUS_DATE_FORMATS = ("%Y-%m-%d", "%d-%B-%Y", "%B-%d-%Y", "%d-%B-%y")
_DAY_FIRST_FORMATS = ("%d-%m-%Y", "%d-%m-%y")
_MONTH_FIRST_FORMATS = ("%m-%d-%Y", "%m-%d-%y")
_TIMESTAMP_PARTS = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?<date>.+?)"
    r"(?:(?:T|,? (?:at )?)(?<clock>\d\d?:\d\d)(?::(?<seconds>[0-5]\d(?:[.,]\d+)?))? ?(?<meridiem>[ap]m)?"
    r" ?(?<zone>(?:z|utc|gmt)?(?:(?<sign>[+-])(?<hours>[01]?\d):?(?<minutes>[0-5]\d)?)?))?$"
)
_LEADING_DATE = (
    r"^\s*(?:\d{1,4}[-/.年]\d\d?[-/.月]\d|(?:\w+,? )?(?:\d\d?[- ])?[A-Za-z]{3,9}\.?[- ]\d+,?[ \d]\d)"
)
_DATE_FRAGMENT = r"\d[-/.年]\d\d?[-/.月]\d|\d{4}-\d\d|[A-Za-z]{3,}\.?,? \d|\d[- ][A-Za-z]{3}"


# Detection


def contains_dates(table: Table, column: str) -> bool:
    """Whether the column has non-empty cells, and each starts with a complete date."""
    text = table.clear_placeholders(column).text(column).drop_nulls()
    return len(text) > 0 and text.str.contains(_LEADING_DATE).all()


def may_contain_timestamps(table: Table, column: str) -> bool:
    """A looser test on a sample, for a column that is named like a time. Unix time and months pass too."""
    sample = table.head(SAMPLE_ROWS)
    cells = sample.frame[column]
    if cells.dtype.is_nested() or cells.dtype.is_temporal():
        return cells.dtype in (pl.Datetime, pl.Date)
    return read_unix_column(cells) is not None or sample.text(column).str.contains(_DATE_FRAGMENT).all()


def is_utc_column(column: str) -> bool:
    """Whether the name states that the times are in UTC, as in "Sent (UTC)"."""
    return re.search(r"(utc|gmt)\W*$", normalize_column_name(column)) is not None


def flag_iso_datetimes(text: pl.Series) -> pl.Series:
    return text.str.contains(f"{_ISO_DATE}[T ]")


def flag_iso_months(text: pl.Series) -> pl.Series:
    """Flag the cells that start with a year and a month, as in 2030-01."""
    return text.str.contains(r"^\d{4}-\d\d")


def flag_sortable_dates(text: pl.Series) -> pl.Series:
    """Flag the cells whose lexical order is chronological, such as 2030-01-31, 2030/01 and 2030-W05."""
    return text.str.contains(r"^\d{4}[-/]W?\d\d\b")


# Parsing


class Timestamps(NamedTuple):
    """A parsed column. Times are microseconds since 1970, and null for an empty cell."""

    instants: pl.Series
    naive_times: pl.Series  # the time as written, where neither the cell nor the table has a zone; else null
    is_date_only: pl.Series  # then the instant is the start of that day


def read_timestamps(table: Table, column: str, expected_range: tuple[int, int]) -> Timestamps:
    """Parse a column. A time with no zone is in `table.timezone`, or else local, as in Python.

    An ambiguous date such as 01/02/2030 is read in the order that the column's other dates require, or else
    in the only order that puts it in `expected_range`.
    """
    column = table.resolve_column(column)
    cells = table.frame[column]
    if isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone:
        instants = cells.dt.epoch("us")
        return Timestamps(instants, instants.clear(len(cells)), pl.repeat(False, len(cells), eager=True))
    text = table.clear_placeholders(column).text(column).str.replace_all(r"\s+", " ")
    candidates = _parse_in_each_date_order(text, dt.UTC if is_utc_column(column) else table.timezone)
    min_null_count = min(candidate.instants.null_count() for candidate in candidates)
    best, *tied = (candidate for candidate in candidates if candidate.instants.null_count() == min_null_count)
    problem = "is not a time that fits the column: write them as in 2030-01-31 09:30 or 2030-01-31T09:30Z"
    table.reject(best.instants.is_null() & text.is_not_null(), column, problem)
    if not tied or best.instants.equals(tied[0].instants):
        return best
    is_ambiguous = best.instants != tied[0].instants
    in_range = [
        candidate
        for candidate in candidates
        if candidate.instants.filter(is_ambiguous).is_between(*expected_range).all()
    ]
    if len(in_range) != 1:
        table.reject(is_ambiguous, column, "could have the day or the month first: write it as in 2030-01-31")
    return in_range[0]


def convert_to_clock_times(instants: pl.Series, timezone: dt.tzinfo) -> pl.Series:
    """Return the time in `timezone` at each instant, as a Datetime series without a zone."""
    if (fixed_offset := timezone.utcoffset(None)) is not None:
        return (instants + round(fixed_offset.total_seconds()) * _SECOND).cast(pl.Datetime("us"))
    starts = instants // _OFFSET_INTERVAL * _OFFSET_INTERVAL
    distinct_starts = starts.drop_nulls().unique()
    zoned_starts = (dt.datetime.fromtimestamp(start / _SECOND, timezone) for start in distinct_starts)
    offsets = [(time.utcoffset() or dt.timedelta()) // dt.timedelta(microseconds=1) for time in zoned_starts]
    return (instants + starts.replace_strict(distinct_starts, offsets, default=None)).cast(pl.Datetime("us"))


def extract_iso_dates(text: pl.Series) -> pl.Series:
    """Return the date part of text that is known to be in ISO format."""
    return text.str.head(_ISO_DATE_LENGTH)


# Text


def _parse_in_each_date_order(text: pl.Series, timezone: dt.tzinfo | None) -> list[Timestamps]:
    """Return the result with the day first and, if the text allows it, with the month first."""
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    unix_instants, excel_times = _parse_unix_times(numbers), _parse_excel_dates(numbers)
    parts = text.set(numbers.is_not_null(), None).str.extract_groups(_TIMESTAMP_PARTS).struct.unnest()
    times_of_day, utc_offsets = _parse_times_of_day(parts), _parse_utc_offsets(parts)
    date_orders = [_DAY_FIRST_FORMATS]
    if parts["date"].str.contains(r"^\d\d?[-/]\d\d?[-/]").any():  # with points, the day is always first
        date_orders.append(_MONTH_FIRST_FORMATS)
    candidates = []
    for date_formats in date_orders:
        dates = _parse_dates(parts["date"], date_formats)
        clock_times = (dates.dt.epoch("us") + times_of_day).fill_null(excel_times)
        instants = clock_times - utc_offsets.fill_null(_compute_zone_offsets(clock_times, timezone))
        naive_times = clock_times.set(utc_offsets.is_not_null() | (timezone is not None), None)
        # A workbook's date cell is read with the time 00:00:00.
        has_only_midnights = (clock_times % _DAY == 0).all() and not utc_offsets.count()
        is_date_only = (dates.is_not_null() & parts["clock"].is_null()) | (
            clock_times.is_not_null() & has_only_midnights
        )
        candidates.append(Timestamps(instants.fill_null(unix_instants), naive_times, is_date_only))
    return candidates


def _parse_dates(text: pl.Series, date_formats: tuple[str, ...]) -> pl.Series:
    distinct = text.drop_nulls().unique()
    hyphenated = pl.first().str.replace_all(r"[\s/.,年月日-]+", "-").str.strip_chars("-")
    attempts = []
    for date_format in (*_UNAMBIGUOUS_DATE_FORMATS, *date_formats):
        date = hyphenated.str.to_date(date_format, strict=False)
        attempts.append(pl.when(date.dt.year().is_between(1971, 2190)).then(date))  # %Y also accepts year 30
    dates = distinct.to_frame().select(pl.coalesce(attempts)).to_series()
    return text.replace_strict(distinct, dates, default=None, return_dtype=pl.Date).cast(pl.Date)


def _parse_times_of_day(parts: pl.DataFrame) -> pl.Series:
    clock, meridiem = pl.col("clock").fill_null("0:00"), pl.col("meridiem")
    time = (
        pl.when(meridiem.is_null())
        .then(clock.str.to_time("%H:%M", strict=False))
        .otherwise((clock + meridiem).str.to_time("%I:%M%p", strict=False))
    )
    seconds = pl.col("seconds").str.replace(",", ".", literal=True).cast(pl.Float64).fill_null(0)
    return parts.select(time.cast(pl.Int64) // 1_000 + (seconds * _SECOND).round().cast(pl.Int64)).to_series()


def _parse_utc_offsets(parts: pl.DataFrame) -> pl.Series:
    """Return null where the text has no zone."""
    hours, minutes = (pl.col(name).cast(pl.Int64).fill_null(0) for name in ("hours", "minutes"))
    magnitude = (60 * hours + minutes) * (60 * _SECOND)
    offset = pl.when(pl.col("sign") == "-").then(-magnitude).otherwise(magnitude)
    return parts.select(pl.when(pl.col("zone") != "").then(offset)).to_series()


def _compute_zone_offsets(clock_times: pl.Series, timezone: dt.tzinfo | None) -> pl.Series:
    """Return the UTC offset of each clock time in `timezone`, or if that is None, in the local zone."""
    starts = clock_times // _OFFSET_INTERVAL * _OFFSET_INTERVAL
    epoch = _UNIX_EPOCH.replace(tzinfo=timezone)
    offsets = {
        start: start - round((epoch + dt.timedelta(microseconds=start)).timestamp()) * _SECOND
        for start in starts.drop_nulls().unique()
    }
    return starts.replace_strict(offsets, default=None, return_dtype=pl.Int64)


# Numbers


def read_unix_column(cells: pl.Series) -> pl.Series | None:
    """Return a Datetime series if all non-null cells are Unix times in one unit."""
    if not (cells.dtype.is_numeric() or cells.dtype == pl.String):
        return None
    if not cells.head(SAMPLE_ROWS).cast(pl.Float64, strict=False).count():
        return None
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.count() < cells.count():
        return None
    for units_per_second in _UNIX_UNITS_PER_SECOND:
        if _flag_unix_times(numbers, units_per_second, _DETECTED_UNIX_SECONDS_RANGE).all():
            return _scale_to_microseconds(numbers, units_per_second).cast(pl.Int64).cast(pl.Datetime("us"))
    return None


def _parse_unix_times(numbers: pl.Series) -> pl.Series:
    """Return the instant of each number that is a Unix time in any unit, and null for the others."""
    attempts = (
        pl.when(_flag_unix_times(numbers, units_per_second)).then(
            _scale_to_microseconds(numbers, units_per_second)
        )
        for units_per_second in _UNIX_UNITS_PER_SECOND
    )
    return pl.select(pl.coalesce(attempts).round().cast(pl.Int64)).to_series()


def _parse_excel_dates(numbers: pl.Series) -> pl.Series:
    """Return the clock time of each number that is an Excel serial date, and null for the others."""
    seconds = ((numbers - _UNIX_EPOCH_IN_EXCEL_DAYS) * (_DAY / _SECOND)).round()
    return pl.select(pl.when(_flag_unix_times(seconds, 1)).then(seconds * _SECOND).cast(pl.Int64)).to_series()


def _flag_unix_times(
    numbers: pl.Series, units_per_second: float, seconds_range: tuple[float, float] = _UNIX_SECONDS_RANGE
) -> pl.Series:
    return (numbers / units_per_second).is_between(*seconds_range)


def _scale_to_microseconds(numbers: pl.Series, units_per_second: float) -> pl.Series:
    return numbers * (_SECOND / units_per_second)
