"""Validates built-in data against a type, with an error that names the field."""

import re
import reprlib
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
import numpy as np

from kuji.errors import KujiError

Seed = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

_NUMPY_TYPES = (np.generic, np.ndarray)
_TYPE_DESCRIPTIONS = {
    "`float`": "a number",
    "`int`": "a whole number",
    "`str`": "text",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a table",
    "`null`": "none",
}


def to_builtin(value: Any) -> Any:
    """Return a NumPy scalar or array as Python's number or list, and any other value unchanged."""
    return value.tolist() if isinstance(value, _NUMPY_TYPES) else value


def to_int_if_exact(value: Any) -> Any:
    """Return a float such as 1e4 as an integer, and any other value unchanged."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def to_list(value: Any) -> list[Any]:
    """Return an iterable's items, or a list of one scalar. Text is a scalar."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def convert_value(value: Any, target_type: Any, field: str) -> Any:
    """Return `value` as `target_type`, which may have `msgspec.Meta` bounds.

    Raises:
        KujiError: The value does not fit the type. The message names `field`.
    """
    value = to_int_if_exact(to_builtin(value))
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError as error:
        value_text = "" if isinstance(value, dict) else f" is {reprlib.repr(value)}"
        raise KujiError(f"{field}{value_text}: {describe_validation_error(error)}") from None


def describe_validation_error(error: msgspec.ValidationError) -> str:
    """Return msgspec's message without its type and path syntax."""
    message = re.sub(r" \| null|`\$\.?(?=.)", lambda match: "`" * match[0].startswith("`"), str(error))
    for type_name, description in _TYPE_DESCRIPTIONS.items():
        message = message.replace(type_name, description)
    return message[0].lower() + message[1:]
