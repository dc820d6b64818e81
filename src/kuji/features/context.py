"""Encodes validated contexts as rows of numbers: each number as it is, and a code for each category."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal

import numpy as np
lazy import polars as pl

from kuji.arrays import Floats
from kuji.engine.models.rare_values import HASH_RANGE
from kuji.features.categories import to_category
from kuji.features.hashing import hash_text

FieldKind = Literal["category", "number"]
CATEGORY: Final = "category"
NUMBER: Final = "number"
OVERFLOW_CODE = 0  # shared by all categories beyond a column's limit

type CategoryKey = tuple[str | None, ...]


@dataclass
class CategoryColumn:
    """A column for the combinations of one or more fields. Codes run from 1 to `capacity`."""

    fields: tuple[str, ...]
    codes: dict[CategoryKey, int] = field(default_factory=dict)
    capacity: int = 0
    limit: int = 0


class RowEncoder:
    """A row holds the numbers, then the category codes. A missing number is NaN."""

    def __init__(self, numbers: Sequence[str], categories: Sequence[tuple[str, ...]]) -> None:
        self.numbers = list(numbers)
        self.categories = [CategoryColumn(fields) for fields in categories]
        self.width = len(numbers) + len(categories)
        self.needs_resize = False  # set when a capacity grows, until the model's arrays are resized
        # If set, it is called when categories are beyond their limit, and they get codes between 0 and 1.
        self.on_rare_value: Callable[[], None] | None = None
        self._category_columns = list(enumerate(self.categories, len(numbers)))

    def encode_columns(self, columns: dict[str, pl.Series], row_count: int) -> Floats:
        """Return the rows for the result of `read_columns`."""
        rows = np.empty((row_count, self.width))
        for column, name in enumerate(self.numbers):
            rows[:, column] = columns[name].to_numpy()
        for column, category in self._category_columns:
            keys, key_indices = _factorise_columns([columns[name] for name in category.fields])
            rows[:, column] = np.array(self.assign_codes(category, keys), np.float64)[key_indices]
        return rows

    def encode_values(self, values: Mapping[str, Any], row: memoryview[float], remember: bool) -> None:
        """Write the row for the result of `read_values`."""
        for column, name in enumerate(self.numbers):
            row[column] = values[name]
        for column, category in self._category_columns:
            key = tuple(map(values.__getitem__, category.fields))
            row[column] = category.codes.get(key) or self.assign_codes(category, [key], remember)[0]

    def assign_codes(
        self, category: CategoryColumn, keys: Sequence[tuple[Any, ...]], remember: bool = True
    ) -> list[float]:
        """Return the keys' codes. New keys get their own up to the limit, permanently if `remember`."""
        keys = [tuple(map(to_category, key, category.fields, strict=True)) for key in keys]
        new_keys = [key for key in dict.fromkeys(keys) if key not in category.codes]
        required = min(len(category.codes) + len(new_keys), category.limit)
        if required > category.capacity:
            category.capacity = min(max(required, math.ceil(1.5 * category.capacity)), category.limit)
            self.needs_resize = True
        new_codes = dict(zip(new_keys, range(len(category.codes) + 1, category.capacity + 1), strict=False))
        if remember:
            category.codes |= new_codes
        return [category.codes.get(key) or new_codes.get(key) or self._encode_rare_value(key) for key in keys]

    def _encode_rare_value(self, key: CategoryKey) -> float:
        if self.on_rare_value is None:
            return OVERFLOW_CODE
        self.on_rare_value()
        return hash_text(json.dumps(key)) / HASH_RANGE

    def check_codes(self, rows: Floats) -> None:
        """Raise `ValueError` if a row has a category code outside its column's capacity."""
        for column, category in self._category_columns:
            if not ((rows[:, column] >= 0) & (rows[:, column] <= category.capacity)).all():
                raise ValueError(f"a code of {category.fields} is out of range")


def _factorise_columns(columns: list[pl.Series]) -> tuple[list[CategoryKey], np.ndarray]:
    """Return the distinct rows, most frequent first, and each row's index among them."""
    frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
    keys = (
        frame.group_by(frame.columns, maintain_order=True)
        .len()
        .sort("len", descending=True, maintain_order=True)
        .drop("len")
    )
    joined = frame.join(
        keys.with_row_index(), on=frame.columns, how="left", nulls_equal=True, maintain_order="left"
    )
    return keys.rows(), joined["index"].to_numpy()
