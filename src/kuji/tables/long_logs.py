"""Reads kuji's long CSV logs in blocks, into compact types. As strings they would take several GB."""

import os
import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, Unpack

import polars as pl

from kuji.tables.logs import REQUIRED_LOG_COLUMNS
from kuji.tables.objects import KeyCounts, count_sampled_keys, decode_objects
from kuji.tables.options import ReadOptions
from kuji.tables.parallel import map_in_threads
from kuji.tables.periods import has_mixed_zones
from kuji.tables.read import TableLike, expand_path, read_table
from kuji.tables.roles import normalize_column_name
from kuji.tables.table import Table
from kuji.tables.timestamps import extract_iso_dates, flag_iso_datetimes

_BLOCK_BYTES = 2**23
_SAMPLE_ROWS = 20
_MAX_HEADER_BYTES = 2**16
_PLAIN_HEADER = re.compile(r"\w[\w.-]*(?:[ ,]\w[\w.-]*)*")
_DTYPES = {
    **dict.fromkeys(["probability", "reward", "late_reward"], pl.Float64()),
    **dict.fromkeys(["arm", "eligible", "decision_status", "live_arms"], pl.Categorical()),
    "late": pl.Boolean(),
}
_DROPPABLE_COLUMNS = ("id", "unit", "reward_so_far")


class _Block(NamedTuple):
    frame: pl.DataFrame  # without `probabilities`
    distributions: pl.DataFrame  # a column for each arm
    first_time: pl.Series  # empty unless the times of day were dropped


def read_for_analysis(
    source: TableLike, requested_columns: Collection[object] | None, **read_options: Unpack[ReadOptions]
) -> Table:
    """As `read_table`, but a long log loses its ids and times of day unless they are in `requested_columns`.

    None requests every column.
    """
    if not isinstance(source, str | os.PathLike) or read_options.get("encoding"):
        return read_table(source, **read_options)
    if read_options.get("where"):
        requested_columns = None
    elif read_options.get("timezone") and requested_columns is not None:
        requested_columns = [*requested_columns, "time"]
    path = expand_path(source)
    try:
        frame = _read_compact_log(path, requested_columns)
    except OSError, UnicodeDecodeError, pl.exceptions.PolarsError:
        frame = None  # `read_table` either reads the file or names the error
    if frame is None:
        return read_table(source, **read_options)
    table = Table(frame, str(path), lambda index: read_table(path).row_location(index), is_hand_edited=True)
    return read_table(table, **read_options)


def _read_compact_log(path: Path, requested_columns: Collection[object] | None) -> pl.DataFrame | None:
    """Return None unless the file is longer than a block and in the format that kuji writes.

    Changing candidates are not compact as a column for each arm, so they give None too.
    """
    if not path.is_file() or path.stat().st_size <= _BLOCK_BYTES:
        return None
    with path.open("rb") as file:
        header = file.readline(_MAX_HEADER_BYTES).decode("utf-8-sig").rstrip("\r\n")
        names = header.split(",")
        has_duplicates = len(set(names)) < len(names)
        if not _PLAIN_HEADER.fullmatch(header) or has_duplicates or REQUIRED_LOG_COLUMNS - set(names):
            return None
        read_block = partial(
            _read_block, names=names, unrequested=_find_unrequested_columns(names, requested_columns)
        )
        blocks: list[_Block] = []
        arm_names: set[str] = set()
        # Polars would keep the whole file in memory, and decodes one column on one core.
        for block in map_in_threads(read_block, _iter_contents(file)):
            if block is None:
                return None
            arm_names.update(block.distributions.columns)
            if KeyCounts(len(arm_names), block.distributions.width).is_sparse:
                return None
            blocks.append(block)
    first_times = pl.concat(block.first_time for block in blocks)
    if len(first_times) and has_mixed_zones(first_times):
        return None
    probabilities = pl.concat((block.distributions for block in blocks), how="diagonal").to_struct()
    return pl.concat(block.frame for block in blocks).with_columns(probabilities=probabilities)


def _iter_contents(file: BinaryIO) -> Iterator[bytes]:
    """Yield blocks of whole lines. Each end is found first, since appending to a block would copy it."""
    start, size = file.tell(), os.fstat(file.fileno()).st_size
    while start < size:
        end = file.seek(start + _BLOCK_BYTES) + len(file.readline())
        file.seek(start)
        yield file.read(end - start)
        start = end


def _read_block(content: bytes, names: list[str], unrequested: set[str]) -> _Block | None:
    """Return None if it is not in kuji's format. Polars raises for a block that ends inside a quoted cell."""
    frame = pl.read_csv(
        content, has_header=False, schema={name: _DTYPES.get(name, pl.String()) for name in names}
    )
    cells = frame["probabilities"]
    if cells.has_nulls() or _has_sparse_keys(cells):
        return None
    if (distributions := decode_objects(cells)) is None or not distributions.width:
        return None
    first_time = pl.Series(dtype=pl.String)
    if "time" in unrequested:
        first_time = pl.Series([frame["time"][0]], dtype=pl.String)  # a slice would retain the whole column
        if not flag_iso_datetimes(first_time).all() or has_mixed_zones(frame["time"]):
            return None
        frame = frame.with_columns(extract_iso_dates(frame["time"]).cast(pl.Categorical))
    frame = frame.drop("probabilities", *unrequested.intersection(_DROPPABLE_COLUMNS))
    # With different chunk boundaries, Polars would copy both lists of frames to align them.
    return _Block(frame.rechunk(), distributions.rechunk(), first_time)


def _has_sparse_keys(cells: pl.Series) -> bool:
    """A few cells suffice if they all name the same arms."""
    counts = count_sampled_keys(cells.gather_every(len(cells) // _SAMPLE_ROWS + 1))
    return counts.distinct > counts.shortest and count_sampled_keys(cells).is_sparse


def _find_unrequested_columns(names: list[str], requested_columns: Collection[object] | None) -> set[str]:
    if requested_columns is None:
        return set()
    requested = {normalize_column_name(str(name)) for name in requested_columns}
    return {name for name in names if normalize_column_name(name) not in requested}
