"""Validates contexts as users give them: dicts, vectors, tables and matrices."""

import math
import numbers
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
lazy import polars as pl

from kuji.arrays import Floats
from kuji.engine.models.factorized import MAX_VALUE
from kuji.errors import KujiError, build_unknown_name_error
from kuji.features.categories import is_missing, to_category
from kuji.features.context import CATEGORY, FieldKind
from kuji.validation import to_builtin
lazy from kuji.tables import Table

_MAX_NUMBER = 1e300


def read_values(context: Any, fields: Mapping[str, FieldKind | int]) -> dict[str, Any]:
    """Return a named context as text, floats and arrays. A missing category is None, and a number NaN."""
    if type(context) is not dict or context.keys() != fields.keys():
        context = _check_names(context, fields)
    values = dict(context)
    for name, kind in fields.items():
        value = values[name]
        if kind == CATEGORY:
            if type(value) is not str:
                values[name] = to_category(value, name)
        elif isinstance(kind, int):
            values[name] = read_vector(value, kind, f"context field {name!r}")
        elif type(value) is not float or not -_MAX_NUMBER < value < _MAX_NUMBER:
            values[name] = math.nan if is_missing(value) else read_number(value, f"context field {name!r}")
    return values


def read_number(value: Any, field: str, max_magnitude: float = _MAX_NUMBER) -> float:
    """Return `value` as a float. Raises `KujiError`, naming `field`, unless it is finite and in range."""
    value = to_builtin(value)
    if type(value) in (float, int, bool) and -max_magnitude < value < max_magnitude:
        return float(value)
    number = float(value) if isinstance(value, Decimal) and not value.is_snan() else value
    if not isinstance(number, numbers.Real) or number != number or abs(number) == math.inf:
        raise KujiError(f"{field} must be a finite number, not {reprlib.repr(value)}")
    if not abs(number) < max_magnitude:  # type: ignore[operator]
        raise KujiError(f"{field} is too large: the limit is {max_magnitude:g}")
    return float(number)


def read_vector(value: Any, length: int, field: str) -> Floats:
    """Return a vector of finite numbers, or NaNs if it is missing. Raises `KujiError`, naming `field`."""
    if is_missing(value):
        return np.full(length, math.nan)
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.shape != (length,):
        actual = f"{len(array):,}" if array.ndim == 1 else reprlib.repr(value)
        raise KujiError(f"{field} must be a vector of {length:,} numbers, not {actual}")
    if array.dtype.kind in "fiub":
        floats = np.ascontiguousarray(array, np.float64)
        if np.vdot(floats, floats) < MAX_VALUE:
            return floats
    return np.array(
        [read_number(each, f"{field}, at index {index},", MAX_VALUE) for index, each in enumerate(value)]
    )


def read_vectors(context: Any, length: int, dimensions: int) -> Floats:
    """Return a vector, or for two `dimensions`, a matrix with a vector in each row. None becomes NaN."""
    try:
        array = np.asarray(context)
    except ValueError:
        raise KujiError("context must have the same number of numbers in each row") from None
    if array.ndim != dimensions or array.shape[-1] != length:
        expected = f"a vector of {length} numbers" if dimensions == 1 else f"a matrix with {length} columns"
        actual = f"the shape {array.shape}" if array.ndim else reprlib.repr(context)
        raise KujiError(f"context must be {expected}, not {actual}")
    if array.dtype.kind in "fiub":
        floats = np.ascontiguousarray(array, np.float64)
        if math.isfinite(np.vdot(floats, floats)) or np.isfinite(floats).all():  # the first is faster
            return floats
    cells = np.asarray(context, object) if array.dtype.kind == "U" else array
    validated = np.empty(array.shape)
    for index, value in np.ndenumerate(cells):
        validated[index] = math.nan if value is None else read_number(value, f"context{list(index)}")
    return validated


def read_matrix(matrix: Any, fields: Mapping[str, FieldKind]) -> Floats:
    """Return a matrix with a context in each row. Raises `KujiError` unless all `fields` are numbers."""
    if not fields or CATEGORY in fields.values():
        raise KujiError(
            "a matrix needs a context of numbers alone: give a table with a column for each field"
        )
    return read_vectors(matrix, len(fields), 2)


def read_columns(table: Table, fields: Mapping[str, FieldKind]) -> dict[str, pl.Series]:
    """Return each context field's validated column."""

    def read_categories(name: str) -> pl.Series:
        is_date = isinstance(table.frame.schema.get(name), pl.Date | pl.Datetime)
        return table.frame[name] if is_date else table.text(name)

    components = _split_vector_columns(table, fields)
    return {
        name: read_categories(name)
        if kind == CATEGORY
        else components[name]
        if name in components
        else table.numbers(name, missing=True)
        for name, kind in fields.items()
    }


def _split_vector_columns(table: Table, fields: Mapping[str, FieldKind]) -> dict[str, pl.Series]:
    """Return the components of each vector field that the table has as one column of lists, or of JSON."""
    components: dict[str, pl.Series] = {}
    for name in (field.removesuffix("[0]") for field in fields if field.endswith("[0]")):
        names = [field for field in fields if field.startswith(f"{name}[")]
        problem = f"must be a vector of {len(names):,} finite numbers"
        if names[0] in table.columns:
            if (extra_name := f"{name}[{len(names)}]") in table.columns and extra_name not in fields:
                raise KujiError(f"{table.source} has the column {extra_name!r}, but {name!r} {problem}")
            continue
        column = _read_list_column(table, name := table.resolve_column(name))
        finite_counts = column.list.eval(pl.element().is_finite()).list.sum()
        is_invalid = (column.list.len() != len(names)) | (finite_counts != len(names))
        table.reject(is_invalid.fill_null(False), name, problem)
        components |= column.list.to_struct(fields=names).struct.unnest().to_dict()
    return components


def _read_list_column(table: Table, name: str) -> pl.Series:
    """Return lists of floats, with null for each element that is no number."""
    cells = table.frame[name]
    if not isinstance(cells.dtype, pl.List | pl.Array):
        cells = (
            table.text(name).str.strip_chars("[] ").str.split(",").list.eval(pl.element().str.strip_chars())
        )
    try:
        return cells.cast(pl.List(pl.Float64), strict=False)
    except pl.exceptions.PolarsError:
        raise KujiError(f"{table.source}: column {name!r} must hold lists of numbers") from None


def _check_names(context: Any, fields: Mapping[str, FieldKind | int]) -> dict[str, Any]:
    context = {} if context is None else context
    if not hasattr(context, "keys"):
        if not fields:
            raise KujiError("this bandit has no context: declare one, as in context={'device': str}")
        raise KujiError(f"context must be a dict with the fields {list(fields)}, not {reprlib.repr(context)}")
    values = dict(context)
    for name in values:
        if name not in fields:
            raise build_unknown_name_error("context field", name, fields)
    for name in fields:
        if name not in values:
            raise KujiError(f"context lacks the field {name!r}: give None, or null, where it is not known")
    return values
