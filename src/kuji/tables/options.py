"""The options that every function which reads a table accepts."""

import datetime as dt
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict
lazy import zoneinfo

from kuji.errors import KujiError, build_unknown_name_error

type RowFilter = Mapping[str, Any] | str | Iterable[str]

_UTC_OFFSET = re.compile(r"(?:utc|gmt)?([+-])(0?\d|1[0-4])(?::?([0-5]\d))?", re.IGNORECASE)


class ReadOptions(TypedDict, total=False):
    """The keyword arguments of `read_table`, which documents them."""

    where: RowFilter | None
    encoding: str | None
    timezone: str | dt.tzinfo | None
    hidden_rows: bool | None
    percent: bool | None


def parse_timezone(timezone: str | dt.tzinfo | None) -> dt.tzinfo | None:
    """Convert an IANA name such as Asia/Tokyo, in any letter case, or a UTC offset such as +09:00."""
    if timezone is None or isinstance(timezone, dt.tzinfo):
        return timezone
    if not isinstance(timezone, str):
        raise KujiError(f"timezone must be a name such as Asia/Tokyo, not {reprlib.repr(timezone)}")
    text = timezone.strip().lower()
    if text in ("utc", "gmt", "z"):
        return dt.UTC
    if match := _UTC_OFFSET.fullmatch(text):
        offset = dt.timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return dt.timezone(-offset if match[1] == "-" else offset)
    names = {name.lower(): name for name in sorted(zoneinfo.available_timezones())}
    if text not in names:
        raise build_unknown_name_error("timezone", timezone, names.values())
    return zoneinfo.ZoneInfo(names[text])
