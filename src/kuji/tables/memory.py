"""Converts in-memory tables to Polars frames: other libraries' frames, dicts of columns and lists of rows."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import polars as pl
lazy import narwhals as nw

from kuji.errors import KujiError
from kuji.tables.columns import build_frame

_PANDAS_CATEGORY_TYPES = ("Interval", "Period")
_VECTOR_TYPES = frozenset([list, tuple, np.ndarray])


def convert_to_frame(source: object) -> pl.DataFrame:
    if isinstance(source, pl.DataFrame):
        return source
    if isinstance(source, pl.LazyFrame):
        return source.collect()
    if isinstance(source, Mapping):
        return _convert_columns(source.items())
    if isinstance(source, Sequence) and not isinstance(source, bytes):
        return _convert_rows(source)
    return _convert_foreign_frame(source)


def _convert_columns(columns: Iterable[tuple[Any, Any]]) -> pl.DataFrame:
    series = [_convert_column(str(name), values) for name, values in columns]
    for other in series[1:]:
        if len(other) != len(first := series[0]):
            lengths = f"{first.name!r} has {len(first)} values and {other.name!r} has {len(other)}"
            raise KujiError(f"table: columns differ in length: {lengths}")
    return build_frame([(number, cells.name, cells) for number, cells in enumerate(series, 1)])


def _convert_rows(rows: Sequence[Any]) -> pl.DataFrame:
    for row_number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise KujiError(f"table, row {row_number}: a row must be a dict, not {type(row).__name__}")
    names = dict.fromkeys(name for row in rows for name in row)
    return _convert_columns((name, [row.get(name) for row in rows]) for name in names)


def _convert_foreign_frame(source: Any) -> pl.DataFrame:
    if nw.dependencies.is_pandas_dataframe(source):
        if not source.columns.is_unique:
            first = _convert_foreign_frame(source.iloc[:, :1])  # with the named index levels
            others = source.iloc[:, 1:].reset_index(drop=True).items()
            return _convert_columns([*first.to_dict().items(), *others])
        source = _normalize_pandas_frame(source)
    frame = nw.from_native(source, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        accepted_types = "a path, a data frame, a dict of columns or a list of dicts"
        raise KujiError(f"a table must be {accepted_types}, not {type(source).__name__}")
    columns: dict[str, Any] = {}
    for column in frame.iter_columns():
        try:
            series = column.to_polars()
        except ImportError, TypeError, ValueError, OverflowError:  # no pyarrow, or values of mixed types
            series = None
        if series is not None and not isinstance(series.dtype, pl.Extension):
            columns[column.name] = series
        else:  # also intervals and periods, which `_convert_values` turns into strings
            cells = zip(column.to_list(), column.is_null().to_list(), strict=True)
            columns[column.name] = [None if is_missing else value for value, is_missing in cells]
    return _convert_columns(columns.items())


def _normalize_pandas_frame(frame: Any) -> Any:
    """Return a shallow copy with named index levels as columns, and the intervals of `pd.cut` as strings."""
    # After a groupby, the arm is in the index.
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    frame = frame.copy(deep=False)
    for name, dtype in frame.dtypes.items():
        categories = getattr(dtype, "categories", None)
        if "interval" in str(getattr(categories, "dtype", "")):
            frame[name] = frame[name].cat.rename_categories(str)
    return frame


def _convert_column(name: str, values: Any) -> pl.Series:
    if isinstance(values, pl.Series):
        return values.alias(name)
    if hasattr(values, "to_frame"):  # another library's series
        return _convert_foreign_frame(values.to_frame()).to_series(-1).alias(name)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise KujiError(f"table: column {name!r} must be a list or an array, not {type(values).__name__}")
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "iuf" and values.size:
        return pl.Series(name, values)  # a vector in each row
    if isinstance(values, np.ndarray) and values.ndim != 1:
        raise KujiError(f"table: column {name!r} must have one dimension, not {values.ndim}")
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufU":
        return pl.Series(name, values)
    return _convert_values(name, list(values))


def _convert_values(name: str, values: list[Any]) -> pl.Series:
    types = set(map(type, values)) - {type(None)}
    with suppress(TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
        if not types.isdisjoint(_VECTOR_TYPES) and (vectors := _convert_vectors(name, values)) is not None:
            return vectors
        if len(types) <= 1 and not any(value_type.__name__ in _PANDAS_CATEGORY_TYPES for value_type in types):
            return pl.Series(name, values)
        if all(issubclass(value_type, Real | np.bool_) for value_type in types):
            is_integer = all(issubclass(value_type, int | np.integer | np.bool_) for value_type in types)
            convert, dtype = (int, pl.Int128) if is_integer else (float, pl.Float64)
            return pl.Series(name, [None if value is None else convert(value) for value in values], dtype)
    # Strings represent mixed types without loss.
    return pl.Series(name, [None if _is_missing(value) else str(value) for value in values])


def _convert_vectors(name: str, values: list[Any]) -> pl.Series | None:
    """Return None unless all are vectors of numbers. Polars alone truncates them to the first one's type."""
    arrays = []
    for value in values:
        array = None if _is_missing(value) else np.asarray(value)
        if array is not None and (array.ndim != 1 or array.dtype.kind not in "iuf"):
            return None
        arrays.append(array)
    has_floats = any(array is not None and array.size and array.dtype.kind == "f" for array in arrays)
    if not has_floats and not any(isinstance(value, np.ndarray) for value in values):
        return None
    dtype = pl.Float64 if has_floats else pl.Int64
    rows = [None if array is None else pl.Series(array).cast(dtype) for array in arrays]
    return pl.Series(name, rows, pl.List(dtype))


def _is_missing(value: object) -> bool:
    """In a column of strings, pandas marks a missing value with NaN."""
    return value is None or (isinstance(value, float) and np.isnan(value))
