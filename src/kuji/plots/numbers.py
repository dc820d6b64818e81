"""Number formatting for figures, pages and terminals. It does not import Matplotlib."""

import math
from collections.abc import Mapping
from typing import Any


def count_decimals(value: float, digits: int) -> int:
    """Return the number of decimal places that show `value` with `digits` significant digits."""
    return max(digits - 1 - math.floor(math.log10(abs(value) or 1)), 0)


def format_with_interval(row: Mapping[str, Any], name: str, format_spec: str) -> str:
    """Format `row[name]` with `format_spec`, then its `_low` and `_high` bounds if it has both."""
    value, low, high = row[name], row.get(f"{name}_low"), row.get(f"{name}_high")
    if value is None:
        return ""
    if low is None or high is None:
        return f"{value:{format_spec}}"
    return f"{value:{format_spec}} [{low:{format_spec}}, {high:{format_spec}}]"


def format_number(value: float, digits: int = 3) -> str:
    """Format with `digits` significant digits or the whole integer part, and with thousands separators."""
    if abs(value) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    return f"{value:z,.{digits}g}"


def format_percent(fraction: float) -> str:
    """Format as a whole percentage, or with one decimal place below 10%."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    return f"{fraction:.1%}" if 0 < fraction < 0.0995 else f"{fraction:.0%}"
