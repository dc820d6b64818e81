"""Writes tables atomically, with formulas escaped for spreadsheets."""

import codecs
import gzip
import io
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import polars as pl
from polars.io.plugins import register_io_source

from kuji.errors import KujiError
from kuji.files import check_writable, write_atomically
from kuji.tables import sheets
from kuji.tables.formulas import escape_formulas

FORMATS = (".csv", ".csv.gz", ".tsv", ".xlsx", ".parquet", ".jsonl")
_PAGE_ROWS = 20_000


def write_csv(frame: pl.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a frame to a file. Text such as =1+1 is escaped, and `read_table` restores it.

    Args:
        frame: The rows to write.
        path: The file, which is replaced atomically. Its extension selects the format: `.csv` (UTF-8),
            `.csv.gz`, `.tsv`, `.xlsx`, `.parquet` or `.jsonl`.

    Raises:
        KujiError: The extension is unknown, the format cannot hold the frame, or the file cannot be written.
    """
    write_table(frame, Path(path))


def write_table(
    pages: pl.DataFrame | Iterable[pl.DataFrame],
    path: Path,
    *,
    raw: bool = False,
    is_hand_edited: bool = False,
) -> int:
    """Write a frame, or its pages, in the format of the extension of `path`. Return the number of rows.

    `raw` turns off the escaping of formulas and the byte-order mark in CSV.
    For `is_hand_edited`, see `escape_formulas`.
    """
    file_format, row_count = _get_format(path), 0

    def iter_checked_pages() -> Iterator[pl.DataFrame]:
        nonlocal row_count
        for page in _split_into_pages(pages) if isinstance(pages, pl.DataFrame) else pages:
            row_count += len(page)
            _check_format_limits(page, path, row_count)
            yield page

    checked_pages = iter_checked_pages()
    with write_atomically(path) as file:
        if file_format == ".parquet":
            _write_parquet(checked_pages, file)
        elif file_format == ".xlsx":
            sheets.write_sheet(map(_format_zoned_times, checked_pages), file, is_hand_edited=is_hand_edited)
        elif file_format == ".jsonl":
            for page in checked_pages:
                file.write(_format_zoned_times(page).write_ndjson().encode())
        else:
            separator = "\t" if file_format == ".tsv" else ","
            chunks = iter_csv_chunks(
                checked_pages, raw=raw, is_hand_edited=is_hand_edited, separator=separator
            )
            if file_format == ".csv.gz":
                with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0) as compressed_file:
                    compressed_file.writelines(chunks)
            else:
                file.writelines(chunks)
    return row_count


def check_table_writable(frame: pl.DataFrame, path: Path, row_count: int) -> None:
    """Raise the error that writing `row_count` rows like `frame` would, before any irreversible work."""
    _check_format_limits(frame, path, row_count)
    check_writable(path)


def iter_csv_chunks(
    pages: Iterable[pl.DataFrame], *, raw: bool = False, is_hand_edited: bool = False, separator: str = ","
) -> Iterator[bytes]:
    """Yield a chunk for each page, with the header in the first.

    Unless `raw`, a first page that is not ASCII gets a byte-order mark, without which Excel misreads UTF-8.
    """
    for page_index, page in enumerate(map(_format_zoned_times, pages)):
        if not raw:
            page = _escape_page(page, is_hand_edited)
        buffer = io.BytesIO()
        page.write_csv(buffer, include_header=page_index == 0, separator=separator)
        chunk = buffer.getvalue()
        yield codecs.BOM_UTF8 + chunk if page_index == 0 and not raw and not chunk.isascii() else chunk


def _escape_page(page: pl.DataFrame, is_hand_edited: bool) -> pl.DataFrame:
    columns = []
    for name, cells in zip(escape_formulas(pl.Series(page.columns, dtype=pl.String)), page, strict=True):
        if cells.dtype.base_type() in (pl.String, pl.Categorical, pl.Enum):
            cells = escape_formulas(cells.cast(pl.String), is_hand_edited=is_hand_edited)
        columns.append(cells.alias(name))
    return pl.DataFrame(columns)


def _get_format(path: Path) -> str:
    for file_format in FORMATS:
        if path.name.lower().endswith(file_format):
            return file_format
    raise KujiError(f"cannot write {path}: end its name in {', '.join(FORMATS[:-1])} or {FORMATS[-1]}")


def _split_into_pages(frame: pl.DataFrame) -> Iterable[pl.DataFrame]:
    return frame.iter_slices(_PAGE_ROWS) if len(frame) else [frame]


def _check_format_limits(frame: pl.DataFrame, path: Path, row_count: int) -> None:
    file_format = _get_format(path)
    for name, dtype in frame.schema.items():
        if not _supports_dtype(file_format, dtype):
            raise KujiError(
                f"cannot write {path}: a {file_format} file cannot hold column {name!r} ({dtype})"
            )
    if file_format == ".xlsx" and (problem := sheets.find_exceeded_limit(frame, row_count)):
        raise KujiError(f"cannot write {path}: {problem}: write a .csv or .parquet file")


def _supports_dtype(file_format: str, dtype: pl.DataType) -> bool:
    if dtype == pl.Binary:
        return file_format == ".parquet"
    if dtype.is_nested() or dtype == pl.Duration:
        return file_format in (".parquet", ".jsonl")
    return dtype != pl.Object


def _format_zoned_times(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert datetimes that have a time zone to ISO text in UTC, because Excel's cells have no zone."""
    zoned = pl.selectors.datetime(time_zone="*")
    return frame.with_columns(zoned.dt.convert_time_zone("UTC").dt.strftime("%Y-%m-%dT%H:%M:%S%.6fZ"))


def _write_parquet(pages: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    first_page = next(pages)
    errors: list[KujiError] = []

    def iter_pages(*_: object) -> Iterator[pl.DataFrame]:
        try:
            yield from chain([first_page], pages)
        except KujiError as error:  # Polars would wrap it in an error of its own
            errors.append(error)

    try:
        register_io_source(iter_pages, schema=first_page.schema).sink_parquet(file)
    except pl.exceptions.PolarsError as error:
        raise OSError(str(error).splitlines()[0].rpartition("IO error: ")[2]) from None
    if errors:
        raise errors[0]
