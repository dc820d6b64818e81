"""Gives repeated and unnamed columns names of their own."""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl


def build_frame(columns: Sequence[tuple[int, str, pl.Series]]) -> pl.DataFrame:
    """Build a frame from each column's number, name and cells.

    Identical repeats become one column. Repeats that differ are all renamed, as in "Clicks (column 3)", so
    that their shared name selects none of them. They keep its role, so inferring that role is an error.
    """
    columns_by_name: dict[str, dict[int, pl.Series]] = defaultdict(dict)
    for number, name, cells in columns:
        namesakes = columns_by_name[name or f"column {number}"]
        if not (namesakes and cells.equals(next(iter(namesakes.values())))):
            namesakes[number] = cells
    named_columns = {}
    for name, namesakes in columns_by_name.items():
        for number, cells in namesakes.items():
            unique_name = name
            while len(namesakes) > 1 and unique_name in columns_by_name:
                unique_name += f" (column {number})"
            named_columns[number] = cells.alias(unique_name)
    return pl.DataFrame([named_columns[number] for number in sorted(named_columns)])
