"""Validates contexts in each form that callers give them, and encodes them as the engine's rows."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
lazy import polars as pl

from kuji.arrays import Floats
from kuji.errors import KujiError
from kuji.features.context import NUMBER, RowEncoder
from kuji.features.problem import Problem
from kuji.features.reading import read_columns, read_matrix, read_values, read_vectors
lazy from kuji.tables import Table

_MAX_CACHED_ROWS = 10_000


class ContextEncoder:
    """Every method raises `KujiError` for an invalid context, and resizes the model for new categories."""

    def __init__(
        self,
        problem: Problem,
        encoder: RowEncoder,
        row: Floats,
        resize_model: Callable[[], object],
        is_row_finite: Callable[[], bool],
    ) -> None:
        """`row` is the buffer from which the engine reads the current context."""
        self.fields, self.row = problem.fields, row
        self._declaration, self._encoder = problem.context, encoder
        self._resize_model, self._is_row_finite = resize_model, is_row_finite
        self._row_view: memoryview[float] = row.data  # type: ignore[assignment]
        used_names = set(encoder.numbers)
        self._used_columns = np.flatnonzero([name in used_names for name in self.fields])  # of a vector
        # Fast paths for `set_context`: a vector that is used whole, and categories that were seen before.
        self._full_shape = (len(self.fields),) if len(self._used_columns) == len(self.fields) else None
        self._is_categorical = bool(self.fields) and NUMBER not in self.fields.values()
        self._get_cache_key = operator.itemgetter(*self.fields) if self._is_categorical else id
        self._cached_rows: dict[Any, Any] = {}

    def set_context(self, context: Any, *, remember: bool = True) -> None:
        """Encode one context into `row`. Without `remember`, new categories get only temporary codes."""
        declaration = self._declaration
        if isinstance(declaration, int):
            if (
                type(context) is np.ndarray
                and context.shape == self._full_shape
                and context.dtype.kind == "f"
            ):
                self.row[:] = context
                if self._is_row_finite():
                    return
            self.row[:] = read_vectors(context, declaration, 1)[self._used_columns]
            return
        try:
            if self._cached_rows and type(context) is dict and len(context) == len(declaration):
                self._row_view[:] = self._cached_rows[self._get_cache_key(context)]
                return
        except KeyError, TypeError:
            pass
        self._encoder.encode_values(read_values(context, declaration), self._row_view, remember)
        if self._encoder.needs_resize:
            self._resize_model()
        is_cacheable = remember and self._is_categorical and len(self._cached_rows) < _MAX_CACHED_ROWS
        if is_cacheable and all(type(value) is str for value in dict(context).values()):
            self._cached_rows[self._get_cache_key(context)] = self.row.copy().data

    def encode_table(self, table: Table, vectors: Any = None) -> Floats:
        """Return the rows for a table's context columns, or for `vectors`, which has one for each row."""
        if vectors is not None:
            return self.encode_matrix(vectors)
        if isinstance(self._declaration, int) and "x0" not in table.columns:
            raise KujiError(
                f"give the vectors in a column called 'context', or in columns x0 to x{self._declaration - 1}"
            )
        return self.encode_columns(read_columns(table, self.fields), len(table))

    def encode_columns(self, columns: dict[str, pl.Series], row_count: int) -> Floats:
        """Return the rows for the result of `read_columns`."""
        rows = self._encoder.encode_columns(columns, row_count)
        if self._encoder.needs_resize:
            self._resize_model()
        return rows

    def encode_matrix(self, matrix: Any) -> Floats:
        """Return the rows for a matrix with a column for each field."""
        rows = read_matrix(matrix, self.fields)
        return rows if self._full_shape else rows[:, self._used_columns]

    def needs_resize_for(self, records: Sequence[Sequence[Any]]) -> bool:
        """Return whether `encode_records` would enlarge the model, which refits it."""
        columns = dict(zip(self.fields, zip(*records, strict=True), strict=False))
        for category in self._encoder.categories if records else ():
            new_keys = set(zip(*map(columns.__getitem__, category.fields), strict=True)).difference(
                category.codes
            )
            if min(len(category.codes) + len(new_keys), category.limit) > category.capacity:
                return True
        return False

    def encode_records(self, records: Sequence[Sequence[Any]]) -> Floats:
        """Return the rows for validated values in the order of `fields`.

        New categories get codes in order of frequency, so the most frequent ones get the remaining capacity.
        """
        encoder = self._encoder
        if not (encoder.width and records):
            return np.empty((len(records), encoder.width))
        columns = dict(zip(self.fields, zip(*records, strict=True), strict=True))
        encoded: list[Any] = [columns[name] for name in encoder.numbers]
        for category in encoder.categories:
            keys = list(zip(*map(columns.__getitem__, category.fields), strict=True))
            codes: Any = category.codes
            if not all(map(codes.__contains__, keys)):
                distinct = [key for key, _ in Counter(keys).most_common()]
                codes = dict(zip(distinct, encoder.assign_codes(category, distinct), strict=True))
            encoded.append(list(map(codes.__getitem__, keys)))
        if encoder.needs_resize:
            self._resize_model()
        return np.array(encoded, np.float64).T
