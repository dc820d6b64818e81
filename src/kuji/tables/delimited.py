"""CSV and other delimited text. Cells are read as strings, so that ids keep their digits."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import batched, chain, islice, repeat
from typing import BinaryIO, NamedTuple

import polars as pl

from kuji.errors import KujiError
from kuji.tables import limits
from kuji.tables.annotations import contains_email_address, is_comment, is_note, is_totals_label
from kuji.tables.content import HEAD_BYTES, get_size, iter_line_blocks, read_head, seek_to_start
from kuji.tables.encodings import check_utf8
from kuji.tables.headers import HEADER_SEARCH_ROWS, apply_header, find_header_index
from kuji.tables.roles import infer_role
from kuji.tables.table import Table

_SEPARATORS = "\t;|,"  # in order of preference: a comma is the likeliest to be part of a name
_QUOTED_TEXT = re.compile(r'"[^"]*"')
# A separator that is not punctuation in a sentence or a number.
_UNAMBIGUOUS_SEPARATOR = re.compile(r"\t|[;|](?! )|(?<!\d),(?! )|,(?![ \d])")
_PLAIN_NUMBER_PATTERNS = {"reward": r"^[01]$", "probability": r"^(0\.\d+|1(\.0+)?|\d(\.\d+)?[eE]-\d+)$"}
_SNIFFED_CHARACTERS = 10_000
_MAX_CHECKED_ROWS = 200_000  # for absent figures
_ABSENT_FIGURE = "(the row has too few cells)"
_BATCH_CELLS = 2**20
_MIN_ROWS_PER_ARM = 10  # for an arm column to be read as an Enum


class _Header(NamedTuple):
    last_line_number: int
    cells: list[str]


def read_delimited(content: BinaryIO, source: str, *, verbatim: bool) -> Table:
    head, size = read_head(content).decode("utf-8-sig", errors="replace"), get_size(content)
    separator = _detect_separator(head)
    records = list(
        islice(_iter_records(io.StringIO(head, None), separator, source, strict=False), HEADER_SEARCH_ROWS)
    )
    # Excel's `sep=;` line is no candidate for the header.
    candidate_rows = [[] if cells == ["sep=", ""] else cells for _, cells in records]
    header = _Header(*records[find_header_index(candidate_rows, source)])
    limits.check_shape(0, len(header.cells), source)
    if size > HEAD_BYTES and len(records) < HEADER_SEARCH_ROWS and header.cells is records[-1][1]:
        raise KujiError(f"{source}: the header does not end within the limit of {HEAD_BYTES:,} bytes")
    line_count, has_long_line = _scan_lines(content, len(header.cells), source)

    # Polars is fast but needs regular quotes and rows. The csv module reads the rest, and names a bad line.
    schemas = []
    has_padded_quote_or_lone_cr = re.search(rf'[{separator}] +"[^"{separator}\r\n]|\r[^\n]', head)
    if not has_padded_quote_or_lone_cr:
        schemas = [] if verbatim else _infer_compact_schemas(content, separator, header)
        schemas.append(_build_string_schema(header))
    attempts = (_read_with_polars(content, separator, header, schema) for schema in schemas)
    frame = next((attempt for attempt in attempts if attempt is not None), None)
    has_multiline_cell = frame is not None and header.last_line_number + len(frame) < line_count
    padding = [""] * len(header.cells) if verbatim else _build_padding(header)
    if (
        frame is None
        or (has_multiline_cell and _may_have_merged_rows(frame, separator))
        or (len(frame) <= _MAX_CHECKED_ROWS and _may_lack_figures(frame, padding))
    ):
        frame = _read_with_csv_module(content, separator, header, padding, source)

    def locate_row(row_index: int) -> str:
        return f"line {header.last_line_number + row_index + _count_line_breaks(frame, row_index) + 1}"

    body = Table(frame, source, locate_row, is_semicolon_separated=separator == ";")
    if has_long_line or has_multiline_cell:
        limits.check_cell_lengths(body)
    return apply_header(header.cells, body)


def _count_line_breaks(frame: pl.DataFrame, row_count: int) -> int:
    """Count the line breaks inside the quoted cells of the first `row_count` rows."""
    text = pl.exclude(pl.Float64, pl.UInt8).cast(pl.String)
    return sum(frame.head(row_count).select(text.str.count_matches("\n", literal=True).sum(), none=0).row(0))


def _detect_separator(head: str) -> str:
    """Detect it from one line, because titles and decimal commas mislead `csv.Sniffer`."""

    def score_line(line: str) -> tuple[bool, bool]:
        return bool(_UNAMBIGUOUS_SEPARATOR.search(line)), bool(set(line) & set(_SEPARATORS))

    lines = _QUOTED_TEXT.sub("q", head).splitlines()[:HEADER_SEARCH_ROWS]
    lines = [line[:_SNIFFED_CHARACTERS] for line in lines if not _is_note_line(line)] or [""]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    # The appended comma is the result for a file with one column.
    return sniffer.sniff(f"{max(lines, key=score_line)},", _SEPARATORS).delimiter


def _is_note_line(line: str) -> bool:
    is_sentence = not _UNAMBIGUOUS_SEPARATOR.search(line) and is_note([line])
    return is_sentence or (is_comment([line]) and line[1:2] == " " and ("," in line or ":" in line))


def _scan_lines(content: BinaryIO, column_count: int, source: str) -> tuple[int, bool]:
    """Check the limit on cells. Return the number of lines, and whether one may hold too long a cell."""
    line_count, lone_return_count, max_block_bytes, has_open_line = 0, 0, 0, False
    for line_count, block in iter_line_blocks(content, source):
        if b"\n" not in block:
            lone_return_count += block.count(b"\r")
        limits.check_shape(line_count + lone_return_count, column_count, source)
        if block:
            max_block_bytes, has_open_line = max(max_block_bytes, len(block)), not block.endswith(b"\n")
    return line_count + has_open_line, max_block_bytes > limits.MAX_CELL_CHARACTERS


def _may_have_merged_rows(frame: pl.DataFrame, separator: str) -> bool:
    """Polars reads the lines between two stray quotation marks as one cell, with a row's separators."""
    text = pl.exclude(pl.Float64, pl.UInt8).cast(pl.String)
    has_separators = text.str.count_matches(separator, literal=True) >= frame.width - 1
    return any(
        frame.select((text.str.contains("\n", literal=True) & has_separators).any(), none=False).row(0)
    )


def _build_padding(header: _Header) -> list[str]:
    """Return the cells that complete a short row. Beside counts, an absent figure is not a blank zero."""
    roles = list(map(infer_role, header.cells))
    return [_ABSENT_FIGURE if "count" in roles and role in ("count", "reward") else "" for role in roles]


def _may_lack_figures(frame: pl.DataFrame, padding: list[str]) -> bool:
    """Polars does not distinguish a short row from one that ends in empty cells."""
    last_index = max((index for index, cell in enumerate(padding) if cell), default=0)
    lacks_figure = pl.all_horizontal(pl.col(frame.columns[last_index:]).is_null()) & pl.first().is_not_null()
    return bool(last_index and frame.select(lacks_figure.any()).item())


def _iter_records(
    lines: Iterable[str], separator: str, source: str, *, strict: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's last line number and its cells."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))  # a global setting
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line_number = 0
    try:
        for cells in reader:
            line_number = reader.line_num
            yield line_number, cells
    except csv.Error as error:
        location = f"{source}, line {line_number + 1}"
        if "field limit" not in str(error):
            raise KujiError(f"{location}: a quotation mark is out of place ({error})") from None
        is_multiline = reader.line_num > line_number + 1
        hint = ", or a quotation mark is not closed" if is_multiline else ""
        raise KujiError(f"{limits.build_long_cell_error(location)}{hint}") from None


def _read_with_polars(
    content: BinaryIO, separator: str, header: _Header, schema: pl.Schema
) -> pl.DataFrame | None:
    """Return the rows below `header`, or None if they do not fit `schema`."""
    try:
        return pl.read_csv(
            seek_to_start(content),
            has_header=False,
            separator=separator,
            skip_lines=header.last_line_number,
            schema=schema,
            missing_columns="insert",
        )
    except pl.exceptions.PolarsError:
        return None


def _read_with_csv_module(
    content: BinaryIO, separator: str, header: _Header, padding: list[str], source: str
) -> pl.DataFrame:
    check_utf8(content, source)
    skipped_count, schema = header.last_line_number, _build_string_schema(header)
    file = io.TextIOWrapper(seek_to_start(content), "utf-8-sig")
    try:
        # Empty lines replace the titles and the header, so that line numbers stay correct.
        lines = chain(repeat("\n", skipped_count), islice(file, skipped_count, None))
        records = islice(_iter_records(lines, separator, source, strict=True), skipped_count, None)
        rows = (_fit_row(cells, padding, separator, source, number) for number, cells in records)
        batches = batched(rows, _BATCH_CELLS // len(schema), strict=False)
        frames = [pl.DataFrame(batch, schema=schema, orient="row") for batch in batches]
    finally:
        file.detach()
    return pl.concat([pl.DataFrame(schema=schema), *frames])


def _fit_row(
    cells: list[str], padding: list[str], separator: str, source: str, line_number: int
) -> list[str]:
    """Return as many cells as `padding` has. Only a note or a totals label may extend past the header."""
    width = len(padding)
    if len(cells) < width and any(cell.strip()[:1].isdigit() for cell in cells[1:]) and not is_note(cells):
        return cells + padding[len(cells) :]
    if len(cells) <= width or not (overflow := "".join(cells[width:]).strip()):
        return cells[:width] + [""] * (width - len(cells))
    if is_totals_label(overflow) and not cells[0].strip():
        return [overflow, *cells[1:width]]
    text = f"{separator} ".join(cells)
    if is_note(cells) or (is_note([text]) and not any(map(contains_email_address, cells))):
        return [text] + [""] * (width - 1)
    raise KujiError(
        f"{source}, line {line_number}: {len(cells)} cells under a header of {width}: "
        f"put quotes around a value that contains {separator!r}"
    )


def _infer_compact_schemas(content: BinaryIO, separator: str, header: _Header) -> list[pl.Schema]:
    """Return schemas to try in order. They save time and memory if a long file continues as it starts."""
    string_schema, head = _build_string_schema(header), read_head(content)
    if len(head) < HEAD_BYTES:
        return []
    sample = _read_with_polars(io.BytesIO(head.rpartition(b"\n")[0]), separator, header, string_schema)
    if sample is None:
        return []
    number_dtypes: dict[str, pl.DataType] = {}
    arm_dtypes: dict[str, pl.DataType] = {}
    for name, column in zip(header.cells, sample, strict=False):
        values, role = column.drop_nulls().unique(maintain_order=True), infer_role(name)
        if role in _PLAIN_NUMBER_PATTERNS:
            if len(values) and values.str.contains(_PLAIN_NUMBER_PATTERNS[role]).all():
                number_dtypes[column.name] = pl.Float64() if role == "probability" else pl.UInt8()
        elif role == "arm" and 0 < len(values) < len(column) / _MIN_ROWS_PER_ARM:
            arm_dtypes[column.name] = pl.Enum(values)
    schemas = []
    if arm_dtypes:
        schemas.append(pl.Schema({**string_schema, **number_dtypes, **arm_dtypes}))
    if number_dtypes:
        schemas.append(pl.Schema({**string_schema, **number_dtypes}))
    return schemas


def _build_string_schema(header: _Header) -> pl.Schema:
    return pl.Schema({str(index): pl.String() for index in range(len(header.cells))})
