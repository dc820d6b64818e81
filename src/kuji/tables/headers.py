"""Finds the header of a CSV file or a worksheet, and drops the rows and columns that hold no data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import polars as pl

from kuji.errors import KujiError
from kuji.tables.annotations import (
    Row,
    contains_email_address,
    get_filled_cells,
    is_comment,
    is_key,
    is_note,
    is_totals_label,
)
from kuji.tables.columns import build_frame
from kuji.tables.footers import find_footers, find_repeated_headers
from kuji.tables.formulas import unescape_formulas
from kuji.tables.numbers import flag_numbers
from kuji.tables.roles import infer_role
from kuji.tables.sections import reject_overlap, reject_second_table
from kuji.tables.table import Table, evaluate_in_parallel

HEADER_SEARCH_ROWS = 200
_MAX_TITLE_ROWS = 20
_MAX_EXCERPT_CHARACTERS = 40

type _CellsByRow = dict[int, dict[int, str]]


def find_header_index(rows: Sequence[Row], source: str) -> int:
    """Return the header's index in `rows`. Comments, notes and narrower rows above it are titles."""
    cells_by_row = {index: cells for index, row in enumerate(rows) if (cells := get_filled_cells(row))}
    if not cells_by_row:
        raise KujiError(f"{source} is empty")
    cells_by_row = _drop_notes(cells_by_row, rows) or cells_by_row
    widths = {index: _measure_width(cells) for index, cells in cells_by_row.items()}
    row_counts = Counter(widths.values())
    table_width = max(row_counts, key=lambda width: (width * row_counts[width], width))
    header_index = next(index for index, width in widths.items() if width >= table_width)
    rows_above = [index for index, cells in cells_by_row.items() if index < header_index and len(cells) > 1]
    # A row with numbers or an address is data, so the narrower row above it is a header that lacks names.
    texts = list(cells_by_row[header_index].values())
    if rows_above and (any(map(contains_email_address, texts)) or flag_numbers(pl.Series(texts)).any()):
        header_index = rows_above[-1]
    return _skip_wide_titles(cells_by_row, header_index)


def apply_header(header: Row, body: Table) -> Table:
    """Name the columns of `body`, and drop its empty rows, footers and repeated headers."""
    is_empty_row = pl.repeat(True, len(body), eager=True)
    for cells in sorted(body.frame, key=lambda cells: not cells.dtype.is_numeric()):  # the fastest first
        is_empty_row &= _flag_blank_cells(cells)
        if not is_empty_row.any():
            break
    header_indices = find_repeated_headers(body, header)
    footer_indices = find_footers(body.frame, header, is_empty_row.to_numpy(), header_indices)
    if header_indices:
        body = body.with_note(f"without {format_row_count(len(header_indices), 'repeated header')}")
    if footer_indices:
        first_text = next(str(cell) for cell in body.frame.row(footer_indices[0]) if str(cell or "").strip())
        footers = format_row_count(len(footer_indices), "footer")
        body = body.with_note(f"without {footers} ({quote_excerpt(first_text)})")
    dropped_indices = sorted(header_indices + footer_indices)
    reject_second_table(body, header, is_empty_row.to_numpy(), dropped_indices)
    if dropped_indices:
        is_empty_row = is_empty_row.scatter(dropped_indices, True)
        reject_overlap(body, header, is_empty_row.to_numpy(), header_indices)
    body = body.drop_rows(is_empty_row)
    names = unescape_formulas(pl.Series([" ".join((name or "").split()) for name in header]))
    columns = [
        (number, name, cells)
        for number, (name, cells) in enumerate(zip(names, body.frame, strict=True), 1)
        if name or not _flag_blank_cells(cells).all()
    ]
    return replace(body, frame=build_frame(columns), is_hand_edited=True)


def format_row_count(row_count: int, kind: str) -> str:
    return f"{row_count:,} {kind} row{'' if row_count == 1 else 's'}"


def quote_excerpt(text: str) -> str:
    text = text.strip()
    return repr(text if len(text) <= _MAX_EXCERPT_CHARACTERS else text[:_MAX_EXCERPT_CHARACTERS] + "...")


def _drop_notes(cells_by_row: _CellsByRow, rows: Sequence[Row]) -> _CellsByRow:
    """A header may start with "#" too, so a comment of several cells counts only next to another comment."""
    comments = {index for index in cells_by_row if is_comment(rows[index])}
    comments = {
        index for index in comments if cells_by_row[index][0] != "#" and {index - 1, index + 1} & comments
    }
    if (
        comments
        and max(comments) + 1 in cells_by_row
        and any(map(infer_role, cells_by_row[max(comments)].values()))
    ):
        comments.remove(max(comments))
    return {
        index: cells
        for index, cells in cells_by_row.items()
        if not (index in comments or is_note(rows[index]))
    }


def _measure_width(cells: dict[int, str]) -> int:
    """Count the cells up to the last filled one. A totals label after a row's figures does not count."""
    *_, (last_index, last_text) = cells.items()
    has_trailing_label = is_totals_label(last_text) and any(text[0].isdigit() for text in cells.values())
    return last_index + 1 - (has_trailing_label and len(cells) > 1 and 0 not in cells)


def _skip_wide_titles(cells_by_row: _CellsByRow, header_index: int) -> int:
    """Return a later row that is evidently the header, or otherwise `header_index`."""
    if any(map(infer_role, cells_by_row[header_index].values())):
        return header_index
    indices = [index for index in cells_by_row if index >= header_index][:_MAX_TITLE_ROWS]
    for previous_index, (index, next_index) in zip(indices, pairwise(indices[1:]), strict=False):
        cells, next_cells = cells_by_row[index], cells_by_row[next_index]
        if any(map(contains_email_address, cells.values())):
            break
        key_names = [text for column, text in cells.items() if is_key(next_cells.get(column, ""))]
        if not key_names or any(map(is_key, cells.values())):
            continue
        if any(infer_role(name) in ("count", "reward", "rate") for name in key_names):
            return index
        # In a list, the header follows titles and an empty row, or a row that names groups of columns.
        previous_texts = set(cells_by_row[previous_index].values())
        is_prose = any(" " in text or not text.isascii() for text in previous_texts)
        follows_titles = (
            is_prose and previous_index < index - 1 and _contains_only_titles(cells_by_row, indices, index)
        )
        follows_groups = previous_index == header_index and len(previous_texts) < len(set(cells.values()))
        if follows_titles or (follows_groups and any(map(_is_address_name, key_names))):
            return index
    return header_index


def _is_address_name(name: str) -> bool:
    return "mail" in name.lower() or "メール" in name


def _contains_only_titles(cells_by_row: _CellsByRow, indices: list[int], end: int) -> bool:
    """Whether the rows before `end` could be titles: one cell each, or a label and its value."""
    rows = [list(cells_by_row[index].values()) for index in indices if index < end]
    return all((len(cells) == 1 and not is_key(cells[0])) or cells[0].endswith(":") for cells in rows)


def _flag_blank_cells(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_numeric() or cells.null_count() == len(cells):
        return cells.is_null()
    stripped_length = pl.first().cast(pl.String).str.strip_chars().str.len_bytes()
    return evaluate_in_parallel(cells, stripped_length.fill_null(0) == 0)
