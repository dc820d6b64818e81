"""The value that each arm has as an OpenFeature flag, of the type that the caller or the arms imply."""

import functools
import sys
from collections.abc import Iterable
from typing import Any, Literal, get_args

import msgspec

from kuji.features.attributes import ArmName, Attributes

FlagType = Literal["boolean", "integer", "float", "object", "string"]
FLAG_TYPES: tuple[FlagType, ...] = get_args(FlagType)
_BOOLEANS = {"true": True, "false": False}


def infer_flag_type(names: Iterable[ArmName]) -> FlagType:
    """Return the type that all `names` have. Text of whole numbers, such as "007", stays a string."""
    names = list(names)
    if all(isinstance(name, int) for name in names):
        return "integer"
    for flag_type in ("boolean", "float", "object"):
        if all(convert_arm(name, {}, flag_type) is not None for name in names):
            is_integral = flag_type == "float" and all(type(_parse_name(name)) is int for name in names)
            return "string" if is_integral else flag_type
    return "string"


def convert_arm(name: ArmName, attributes: Attributes, flag_type: FlagType) -> Any:
    """Return the arm's value, or None if it has none of that type.

    An object is the name, if that is a JSON object, and otherwise the attributes.
    """
    if flag_type == "string":
        return str(name)
    if flag_type == "boolean":
        return _BOOLEANS.get(str(name).lower())
    value = _parse_name(name)
    if flag_type == "object":
        return value if isinstance(value, dict) else attributes or None
    if flag_type == "integer":
        return value if type(value) is int else None
    return float(value) if type(value) in (int, float) and abs(value) <= sys.float_info.max else None


@functools.lru_cache(4_096)
def _parse_name(name: ArmName) -> Any:
    try:
        return msgspec.json.decode(name) if isinstance(name, str) else name
    except msgspec.DecodeError, RecursionError:
        return None
