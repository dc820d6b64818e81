"""Scans an .xlsx file for what fastexcel does not expose: hidden rows, error values and sheet sizes."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import polars as pl

from kuji.arrays import Ints
from kuji.errors import KujiError
from kuji.tables import limits

_BLOCK_BYTES = 2**22
_MAX_SPARSE_CELLS = 5_000_000  # a larger range needs 1 filled cell in `_MAX_SPARSITY`
_MAX_SPARSITY = 100
# A row's tag; or the tag of a cell that has content, with the value if it is an integer or an error.
_FORMULA = r"\s*<(?:\w+:)?f[^>]*>(?:[^<]*</(?:\w+:)?f>)?"
_VALUE = rf"\s*<(?:\w+:)?v>\d+<|(?:{_FORMULA})?\s*<(?:\w+:)?v>#[^<]*<"
_TAG = rf"<(?:\w+:)?(?:row(?:\s[^>]*)?>|c(?:\s[^>]*[^/>]|\s)?>(?:{_VALUE})?)"
_IS_HIDDEN = r"""\s(?:hidden\s*=\s*["'](?:1|true)|ht\s*=\s*["']0(?:\.0*)?)["']"""
_DECLARED_STRING_COUNT = re.compile(rb"""uniqueCount\s*=\s*["'](\d+)""")
_SHARED_STRING = re.compile(rb"<(?:\w+:)?si[\s>/]")


class SheetScan(NamedTuple):
    hidden_rows: Ints  # their indices
    # The `row` index, the `column` index from the first filled one, and the `error`.
    error_cells: pl.DataFrame


def scan_workbook(archive: zipfile.ZipFile, source: str) -> dict[str, SheetScan]:
    """Scan each visible sheet.

    Raises:
        KujiError: A visible sheet exceeds a limit.
    """
    members = {name.lower(): name for name in archive.namelist()}
    paths = {
        element.get("Id"): posixpath.normpath(posixpath.join("/xl", element.get("Target", "")))[1:].lower()
        for element in _parse_xml(archive, members["xl/_rels/workbook.xml.rels"], source)
    }
    string_lengths = _measure_shared_strings(archive, members.get("xl/sharedstrings.xml"), source)
    scans = {}
    for sheet in _parse_xml(archive, members["xl/workbook.xml"], source).iterfind("{*}sheets/{*}sheet"):
        if sheet.get("state", "visible") == "visible":
            name = sheet.attrib["name"]
            path = paths[{key.rpartition("}")[2]: value for key, value in sheet.items()}["id"]]
            if "chartsheets/" not in path:
                scans[name] = _scan_sheet(archive, members[path], string_lengths, f"{source}, sheet {name!r}")
    return scans


def _scan_sheet(archive: zipfile.ZipFile, member: str, string_lengths: Ints, location: str) -> SheetScan:
    hidden_rows, last_row, row_count, filled_count, text_bytes = [np.zeros(0, np.int64)], 0, 0, 0, 0
    first_column, last_column = 2**62, 0
    error_cells = [pl.DataFrame(schema={"row": pl.Int64, "column": pl.Int64, "error": pl.String})]
    for block in _iter_blocks(archive, member, b"row>", location):
        tags = _parse_tags(block, last_row)
        rows, cells = tags.filter("is_row"), tags.filter(~pl.col("is_row"))
        hidden_rows.append(rows.filter(pl.col("tag").str.contains(_IS_HIDDEN))["row"].to_numpy() - 1)
        last_row = rows["row"][-1] if len(rows) else last_row
        if cells.is_empty():
            continue
        filled_count += len(cells)
        errors = cells.filter(pl.col("tag").str.contains(r"""\st\s*=\s*["']e["']"""))
        error_cells.append(errors.select("row", "column", error=pl.col("tag").str.extract(r">(#[^<>]*)<$")))
        columns = cells["column"].to_numpy()
        first_column, last_column = (
            min(first_column, int(columns.min())),
            max(last_column, int(columns.max())),
        )
        row_count, column_count = (
            max(row_count, int(cells["row"].to_numpy().max())),
            last_column - first_column + 1,
        )
        if row_count * column_count > max(_MAX_SPARSE_CELLS, _MAX_SPARSITY * filled_count):
            raise KujiError(
                f"{location}: {filled_count:,} filled cells span {row_count:,} rows and {column_count:,} "
                "columns, which is past the limit: delete the stray cells (Ctrl+End goes to the last)"
            )
        limits.check_shape(row_count, column_count, location, limits.MAX_SHEET_CELLS)
        # Each reference to a shared string becomes a copy.
        text_bytes += int(string_lengths.take(cells["string"].drop_nulls().to_numpy(), mode="clip").sum())
        limits.check_expansion(text_bytes, sum(info.compress_size for info in archive.infolist()), location)
    errors = pl.concat(error_cells, how="vertical_relaxed")
    return SheetScan(
        np.concat(hidden_rows), errors.with_columns(pl.col("row") - 1, pl.col("column") - first_column)
    )


def _parse_tags(block: bytes, previous_row: int) -> pl.DataFrame:
    """Return each row and filled cell, with its `row` and `column` from 1 and its shared `string` index."""
    tags = pl.Series("tag", [block.decode(errors="replace")]).str.extract_all(_TAG).explode().drop_nulls()
    tag, is_row = pl.col("tag"), pl.col("is_row")
    reference = tag.str.extract(r"""\sr\s*=\s*["']([A-Za-z]{0,6}\d{0,12})""")
    letters = pl.col("reference").str.strip_chars_end("0123456789")
    frame = tags.to_frame().with_columns(is_row=tag.str.contains(r"^<(?:\w+:)?row"), reference=reference)
    frame = frame.with_columns(letters=letters, ordinal=is_row.cum_sum().cast(pl.Int64))
    distinct_letters = frame["letters"].drop_nulls().unique()
    column_numbers = pl.Series([_parse_column(each) for each in distinct_letters], dtype=pl.Int64)
    # A row or a cell without a reference follows the previous one.
    stated_row = pl.col("reference").str.strip_prefix(pl.col("letters")).cast(pl.Int64, strict=False)
    row_offset = (stated_row - pl.col("ordinal")).forward_fill().fill_null(previous_row)
    index = pl.int_range(pl.len())
    position = index - pl.when(is_row).then(index).forward_fill().fill_null(0)
    is_shared = tag.str.contains(r"""\st\s*=\s*["']s["']""") & tag.str.ends_with("<")
    return frame.with_columns(
        row=pl.col("ordinal") + row_offset,
        column=pl.col("letters")
        .replace_strict(distinct_letters, column_numbers, default=None)
        .fill_null(position),
        string=pl.when(is_shared).then(tag.str.extract(r">(\d+)<$").cast(pl.Int64, strict=False)),
    )


def _parse_column(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(letters.upper()[::-1]))


def _measure_shared_strings(archive: zipfile.ZipFile, member: str | None, source: str) -> Ints:
    """Return each shared string's length in bytes, with its markup."""
    lengths = [np.zeros(0, np.int64)]
    for block in _iter_blocks(archive, member, b"si>", source) if member else ():
        # fastexcel allocates the declared number of strings before it reads any.
        for declared_count in _DECLARED_STRING_COUNT.findall(block):
            if float(declared_count) > limits.MAX_SHEET_CELLS:
                raise KujiError(f"{source} has more strings than the limit of {limits.MAX_SHEET_CELLS:,}")
        starts = [match.start() for match in _SHARED_STRING.finditer(block)]
        lengths.append(np.diff([*starts, len(block)]))
    return np.concat([*lengths, [0]])


def _iter_blocks(archive: zipfile.ZipFile, member: str, tag_end: bytes, source: str) -> Iterator[bytes]:
    """Yield a member in blocks that end with a closing tag."""
    closing_tag, remainder = (
        re.compile(rb"(?s).*(?:</(?:\w+:)?" + tag_end + rb"|<(?:\w+:)?row [^<>]*/>)"),
        b"",
    )
    with archive.open(member) as file:
        while block := file.read(_BLOCK_BYTES):
            end = match.end() if (match := closing_tag.match(block)) else 0
            if end:
                yield remainder + block[:end]
                remainder = b""
            remainder += block[end:]
            _check_element_size(len(remainder), source)
    yield remainder


def _parse_xml(archive: zipfile.ZipFile, member: str, source: str) -> ElementTree.Element:
    _check_element_size(archive.getinfo(member).file_size, source)
    return ElementTree.fromstring(archive.read(member))


def _check_element_size(byte_count: int, source: str) -> None:
    if byte_count > limits.MAX_LINE_BYTES:
        raise KujiError(
            f"{source}: a row or a cell is longer than the limit of {limits.MAX_LINE_BYTES:,} bytes"
        )
