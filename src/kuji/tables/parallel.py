"""Processes the blocks of a long table on several cores."""

from collections.abc import Callable, Iterable, Iterator
lazy from concurrent.futures import ThreadPoolExecutor

import polars as pl

_MAX_THREADS = 4  # each holds a block in memory


def map_in_threads[T, R](function: Callable[[T], R], blocks: Iterable[T]) -> Iterator[R]:
    """Yield the results in order. It pays if `function` releases the GIL, as Polars and NumPy mostly do."""
    thread_count = min(pl.thread_pool_size(), _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, blocks, buffersize=thread_count)
