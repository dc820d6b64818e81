"""Collects sparse features by row, and converts the most frequent ones to columns."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from kuji.tables.logs import ATTRIBUTE_PREFIX, RESERVED_COLUMNS
from kuji.tables.roles import normalize_column_name

MAX_FEATURES = 200
_RESERVED_NAMES = {
    normalize_column_name(name) for name in (*RESERVED_COLUMNS, "slot", "ranking", "pdrop", "minimize")
}


class Feature(NamedTuple):
    namespace: str
    name: str
    value: str | float


class FeatureColumns:
    """`prefix` starts each column's name."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._cells: dict[tuple[str, str], dict[int, str | float]] = defaultdict(dict)

    @property
    def column_count(self) -> int:
        return min(len(self._cells), MAX_FEATURES)

    @property
    def omitted_count(self) -> int:
        return max(len(self._cells) - MAX_FEATURES, 0)

    def add_features(self, row: int, features: Iterable[Feature]) -> None:
        """The numbers of a repeated feature add up, and its categories are joined."""
        for namespace, name, value in features:
            cells = self._cells[namespace, name]
            if (previous := cells.get(row)) is None:
                cells[row] = value
            elif isinstance(previous, str) or isinstance(value, str):
                cells[row] = f"{previous} {value}"
            else:
                cells[row] = previous + value

    def build_columns(self, row_count: int) -> list[pl.Series]:
        """An absent number is 0, and an absent category null. Only ambiguous names get a namespace."""
        frequent_keys = set(sorted(self._cells, key=lambda key: -len(self._cells[key]))[:MAX_FEATURES])
        keys = [key for key in self._cells if key in frequent_keys]
        name_counts, columns = Counter(name for _, name in keys), dict[str, pl.Series]()
        for namespace, name in keys:
            cells = self._cells[namespace, name]
            if namespace and (name_counts[name] > 1 or self._is_reserved(name)):
                name = f"{namespace}.{name}"
            while name in columns or self._is_reserved(name):
                name = f"feature.{name}"
            columns[name] = _build_column(cells, row_count).alias(self._prefix + name)
        return list(columns.values())

    def _is_reserved(self, name: str) -> bool:
        is_log_column = normalize_column_name(name) in _RESERVED_NAMES or name.startswith(ATTRIBUTE_PREFIX)
        return not name or (is_log_column and not self._prefix)


def _build_column(cells: dict[int, str | float], row_count: int) -> pl.Series:
    if any(isinstance(value, str) for value in cells.values()):
        texts = [value if isinstance(value, str) else f"{value:.15g}" for value in cells.values()]
        return pl.repeat(None, row_count, dtype=pl.String, eager=True).scatter(list(cells), texts)
    return pl.zeros(row_count, eager=True).scatter(
        list(cells), pl.Series(list(cells.values()), dtype=pl.Float64)
    )
