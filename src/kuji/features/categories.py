"""Normalises a category to one canonical text, whatever its type."""

import datetime
import enum
import reprlib
from typing import Any

import numpy as np

from kuji.errors import KujiError
from kuji.validation import to_builtin

_BOOLEAN_CODES = {"true": "1", "false": "0"}


def is_missing(value: Any) -> bool:
    """Return whether a value is None, or pandas' NA or NaT."""
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def to_category(value: Any, field: str, noun: str | None = None) -> str | None:
    """Return the canonical text, or None for a missing value. Raises `KujiError` for an unsupported type.

    True, "TRUE" and 1 are one category, as are 7, 7.0 and "7", and a date and its midnight.
    """
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    elif isinstance(value, np.floating):
        value = float(str(value))  # the digits that a narrow float shows
    value = to_builtin(value.value if isinstance(value, enum.Enum) else value)
    if is_missing(value) or (isinstance(value, float) and np.isnan(value)):
        return None
    if not isinstance(value, str | int | float | datetime.date):
        subject = f"{noun} {field}" if noun else f"context field {field!r}"
        raise KujiError(f"{subject} must be text, a number or None, not {reprlib.repr(value)}")
    suffix = ".0" if isinstance(value, float) else " 00:00:00" if isinstance(value, datetime.date) else ""
    text = str(value).removesuffix(suffix)
    text = text.encode(errors="replace").decode()  # a lone surrogate cannot be stored
    return _BOOLEAN_CODES.get(text.lower(), text)
