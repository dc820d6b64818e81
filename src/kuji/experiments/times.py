"""Timestamps and durations, both as integer microseconds. Timestamps count from the Unix epoch."""

import datetime as dt
import re
import reprlib
import time
from typing import Any

from kuji.errors import KujiError
from kuji.validation import to_builtin

SECOND = 10**6
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MAX_CLOCK_SKEW = 5 * MINUTE  # by which the clocks of two machines may differ
MAX_TIMESTAMP = 230 * 365 * DAY  # about the year 2200, which rejects milliseconds given as seconds
_MAX_DURATION = 3_660 * DAY
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_DURATION_UNITS = {
    **dict.fromkeys(["ms", "millisecond", "milliseconds"], 1_000),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], SECOND),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], MINUTE),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], HOUR),
    **dict.fromkeys(["d", "day", "days"], DAY),
    **dict.fromkeys(["w", "week", "weeks"], 7 * DAY),
}
_DURATION_TERM = re.compile(r"(\d{1,12}(?:\.\d{1,9})?) ?([a-zA-Z]{1,12}) ?")

type Duration = str | dt.timedelta | float
type Timestamp = dt.datetime | dt.date | str | float


def get_current_time() -> int:
    return time.time_ns() // 1_000


def read_duration(value: Any, field: str) -> int:
    """Convert text such as "1d 12h", a timedelta or a number of seconds. An error names `field`."""
    value, duration = to_builtin(value), 0.0
    if isinstance(value, dt.timedelta):
        duration = value.total_seconds() * SECOND
    elif isinstance(value, int | float) and not isinstance(value, bool):
        duration = min(value, _MAX_DURATION) * SECOND  # `min` keeps a huge integer from overflowing
    elif isinstance(value, str) and not _DURATION_TERM.sub("", value.strip()):
        terms = _DURATION_TERM.findall(value)
        if all(unit.lower() in _DURATION_UNITS and unit != "M" for _, unit in terms):  # M could be months
            duration = sum(float(number) * _DURATION_UNITS[unit.lower()] for number, unit in terms)
    if not 1 <= duration <= _MAX_DURATION:
        raise KujiError(
            f"{field} must be a duration such as 30s, 10m, 6h or 2d, above zero and up to ten years, "
            f"not {reprlib.repr(value)}"
        )
    return round(duration)


def format_duration(duration: int) -> str:
    """Return text such as "2d", in the largest unit that divides `duration`."""
    for suffix, unit in (("d", DAY), ("h", HOUR), ("m", MINUTE)):
        if duration % unit == 0:
            return f"{duration // unit}{suffix}"
    return f"{duration / SECOND:f}".rstrip("0").rstrip(".") + "s"


def read_timestamp(value: Any, field: str) -> int:
    """Convert a datetime, a date, ISO 8601 text or Unix seconds. A value without a time zone is local.

    This runs in forked processes and for HTTP requests, so it must not use Polars.
    """
    try:
        seconds = _to_unix_seconds(value)
        if type(seconds) in (int, float) and 0 <= seconds * SECOND < MAX_TIMESTAMP:
            return round(float(seconds) * SECOND)
    except ValueError, OverflowError, OSError:
        pass
    raise KujiError(
        f"{field} must be a time such as 2030-01-31T09:30:00Z, or seconds since 1970, "
        f"not {reprlib.repr(value)}"
    )


def is_date_only(value: Any) -> bool:
    """Return whether a valid argument of `read_timestamp` is a date without a time of day."""
    return type(value) is dt.date or (isinstance(value, str) and len(value.strip()) <= len("2030-01-31"))


def to_datetime(timestamp: int) -> dt.datetime:
    return _EPOCH + dt.timedelta(microseconds=timestamp)


def _to_unix_seconds(value: Any) -> Any:
    if isinstance(value, str):
        value = dt.datetime.fromisoformat(value.strip())
    elif type(value) is dt.date:
        value = dt.datetime.combine(value, dt.time())
    return value.timestamp() if isinstance(value, dt.datetime) else to_builtin(value)
