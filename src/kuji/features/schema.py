"""Declared fields, of a context or of an item: categories, numbers and vectors."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from kuji.errors import KujiError
from kuji.features.context import CATEGORY, NUMBER, FieldKind
from kuji.validation import convert_value, to_builtin

MAX_FIELDS = 2_000
MAX_VECTOR_LENGTH = 4_096
MAX_VALUES = 8_192  # categories, numbers and vector components together

type Schema = dict[str, FieldKind | int]
"""Each field's kind, or for a vector, its length."""

_FIELD_KINDS: dict[object, FieldKind] = {
    **dict.fromkeys([str, bool, "str", "bool", CATEGORY], CATEGORY),
    **dict.fromkeys([float, int, "float", "int", NUMBER], NUMBER),
}


def read_schema(declaration: Mapping[str, Any], argument: str, noun: str) -> Schema:
    """Validate the value of `argument`. An error calls one of its fields `noun`."""
    fields = convert_value(declaration, Annotated[dict[str, Any], Meta(max_length=MAX_FIELDS)], argument)
    schema = {name: _read_kind(to_builtin(kind), f"{noun} {name!r}") for name, kind in fields.items()}
    value_count = sum(kind if isinstance(kind, int) else 1 for kind in schema.values())
    if value_count > MAX_VALUES:
        raise KujiError(f"{argument} has {value_count:,} values, and the limit is {MAX_VALUES:,}")
    if len(flatten_schema(schema)) < value_count:
        raise KujiError(f"{argument} has a field that is named like a component of one of its vectors")
    return schema


def _read_kind(kind: Any, field: str) -> FieldKind | int:
    if type(kind) is int:
        if not 1 <= kind <= MAX_VECTOR_LENGTH:
            raise KujiError(f"{field} must be a vector of 1 to {MAX_VECTOR_LENGTH:,} numbers, not {kind:,}")
        return kind
    if not isinstance(kind, type | str) or kind not in _FIELD_KINDS:
        raise KujiError(
            f"{field} must be str (a category) or float (a number), or a vector's length, not {kind!r}"
        )
    return _FIELD_KINDS[kind]


def get_vector_lengths(schema: Schema) -> dict[str, int]:
    return {name: kind for name, kind in schema.items() if isinstance(kind, int)}


def list_components(name: str, length: int) -> list[str]:
    """Return the names of a vector's numbers, as tables and logs have them."""
    return [f"{name}[{index}]" for index in range(length)]


def flatten_schema(schema: Schema) -> dict[str, FieldKind]:
    """Return the categories and numbers in their order, and then each vector's components."""
    fields: dict[str, FieldKind] = {name: kind for name, kind in schema.items() if not isinstance(kind, int)}
    for name, length in get_vector_lengths(schema).items():
        fields |= dict.fromkeys(list_components(name, length), NUMBER)
    return fields
