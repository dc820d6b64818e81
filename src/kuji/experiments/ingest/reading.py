"""`TableReading`. This module has no heavy imports, because `api` needs it when it loads."""

from typing import NamedTuple


class TableReading(NamedTuple):
    """How a table of units or ids was read."""

    row_count: int
    key_column: str
    has_ids: bool
    notes: tuple[str, ...]
