"""The limits on a file's size and shape. Each is checked before the memory is allocated."""

import polars as pl

from kuji.errors import KujiError
from kuji.tables.table import Table

MAX_COLUMNS = 2**14  # as in Excel
MAX_CELLS = 500_000_000
MAX_SHEET_CELLS = 50_000_000
MAX_CELL_CHARACTERS = 1_000_000
MAX_LINE_BYTES = 32_000_000
MAX_JSON_DEPTH = 100
MAX_EXPANDED_BYTES = 4_000_000_000
MAX_EXPANSION_RATIO = 100
MAX_BYTES_AT_ANY_RATIO = 500_000_000


def check_shape(row_count: int, column_count: int, source: str, max_cells: int = MAX_CELLS) -> None:
    """Raise `KujiError` if a table has too many columns, or too many cells including the empty ones."""
    if column_count > MAX_COLUMNS:
        raise KujiError(f"{source} has {column_count:,} columns or more: the limit is {MAX_COLUMNS:,}")
    if row_count * column_count > max_cells:
        shape = f"{row_count:,} rows of {column_count:,} columns"
        raise KujiError(f"{source} has {shape} or more: the limit is {max_cells:,} cells")


def check_expansion(expanded_bytes: int, compressed_bytes: int, source: str) -> None:
    """Raise `KujiError` if compressed data expands to too many bytes."""
    if expanded_bytes > MAX_EXPANDED_BYTES:
        raise KujiError(f"{source} expands to more than the limit of {MAX_EXPANDED_BYTES:,} bytes")
    if expanded_bytes > max(MAX_BYTES_AT_ANY_RATIO, MAX_EXPANSION_RATIO * compressed_bytes):
        raise KujiError(
            f"{source} expands to more than {MAX_BYTES_AT_ANY_RATIO:,} bytes and {MAX_EXPANSION_RATIO} times "
            "its size, which is the limit: save it as uncompressed CSV"
        )


def check_cell_lengths(table: Table) -> None:
    """Raise `KujiError` if a cell has too many characters."""
    text = pl.col(pl.String)
    for max_bytes in table.frame.lazy().select(text.str.len_bytes().max()).collect(engine="streaming"):
        if (max_bytes.item() or 0) > MAX_CELL_CHARACTERS:
            row_indices = (table.frame[max_bytes.name].str.len_chars() > MAX_CELL_CHARACTERS).arg_true()
            if len(row_indices):
                raise build_long_cell_error(f"{table.source}, {table.row_location(row_indices[0])}")


def build_long_cell_error(location: str) -> KujiError:
    return KujiError(f"{location}: a cell is longer than the limit of {MAX_CELL_CHARACTERS:,} characters")
