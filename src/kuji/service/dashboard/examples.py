"""Placeholder values for the integration code."""

from collections.abc import Mapping


def build_example_values(schema: Mapping[str, str | int] | int) -> object:
    """Return a valid context, or a candidate's attributes: zeros for each vector, and None for the rest."""
    if isinstance(schema, int):
        return [0] * schema
    return {name: [0] * kind if isinstance(kind, int) else None for name, kind in schema.items()}
