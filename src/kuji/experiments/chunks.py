"""Splits large batches, so that the memory for one statement does not grow with the batch."""

from collections.abc import Iterator, Sequence
from typing import Any

_CHUNK_SIZE = 50_000


def iter_chunks[Items: Sequence[Any]](items: Items) -> Iterator[Items]:
    """Yield consecutive slices of `items`, of the same type."""
    for start in range(0, len(items), _CHUNK_SIZE):
        yield items[start : start + _CHUNK_SIZE]  # type: ignore[misc]
