"""Finds the rows below a header that are no data: footers, and the headers of concatenated exports."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from kuji.arrays import Flags
from kuji.errors import KujiError
from kuji.tables.annotations import (
    Row,
    contains_email_address,
    get_filled_cells,
    is_key,
    is_note,
    is_totals_label,
)
from kuji.tables.roles import infer_role
from kuji.tables.table import Table

_MAX_FOOTER_ROWS = 30
_SAMPLE_ROWS = 50
_MAX_COLUMNS = 100  # enough to distinguish a note from a row
_MIN_SENTENCE_WORDS = 3


class _TextRow(NamedTuple):
    row_index: int
    cells: dict[int, str]  # those that are not blank, by column index


def find_repeated_headers(body: Table, header: Row) -> list[int]:
    """Return the indices of the rows that repeat `header`. Raises `KujiError` if one reorders it."""
    names = get_filled_cells(header)
    has_numeric_column = any(dtype.is_numeric() for dtype in body.frame.dtypes)
    if has_numeric_column or all(map(is_key, names.values())):  # in a list without a header, it is a unit
        return []
    spellings = {spelling for index, name in names.items() for spelling in (name, header[index] or "")}
    # Each concatenated file may start with a byte order mark, which also stops the parsing of quotes.
    spellings |= {f"\ufeff{quote}{name}{quote}" for name in spellings for quote in ("", '"')}
    rows = body.frame.with_row_index("row_index")
    for index in names:
        rows = rows.filter(rows.to_series(index + 1).is_in(spellings))
        if rows.is_empty():
            return []
    row_indices = []
    for row_index, *row in rows.iter_rows():
        cells = [row[index].strip().strip('\ufeff"') for index in names]
        if cells == list(names.values()):
            row_indices.append(row_index)
        elif sorted(cells) == sorted(names.values()):
            location = f"{body.source}, {body.row_location(row_index)}"
            raise KujiError(f"{location}: the header repeats with its columns in another order: align them")
    return row_indices


def find_footers(frame: pl.DataFrame, header: Row, is_empty: Flags, header_indices: list[int]) -> list[int]:
    """Return the indices of the notes at the end of the table, and of those above each repeated header."""
    has_figures = any(infer_role(name or "") in ("count", "reward", "rate") for name in header)
    frame = frame[:, :_MAX_COLUMNS]
    sample = list(islice(_iter_rows(frame, _iter_filled_indices(is_empty, 0, len(frame))), _SAMPLE_ROWS))
    footer_indices: list[int] = []
    for previous_header_index, end in pairwise([-1, *header_indices, len(frame)]):
        indices = _iter_filled_indices(is_empty, previous_header_index + 1, end, reverse=True)
        rows = list(_iter_rows(frame, islice(indices, _MAX_FOOTER_ROWS)))[::-1]
        precedes_header = end < len(frame)
        while precedes_header and has_figures and rows and _is_title(rows[-1], sample):
            footer_indices.append(rows.pop().row_index)
        for position, (row_index, _) in enumerate(rows):
            data_rows = [row for row in sample if row.row_index < row_index]
            is_double_spaced = len(data_rows) > 1 and data_rows[-1].row_index >= 2 * (len(data_rows) - 1)
            follows_gap = bool(data_rows) and is_empty[row_index - 1] and not is_double_spaced
            if all(
                _is_footer(
                    row, data_rows, has_figures, is_separated=precedes_header or follows_gap or offset > 0
                )
                for offset, row in enumerate(rows[position:])
            ):
                footer_indices += [row.row_index for row in rows[position:]]
                break
    return sorted(footer_indices)


def _is_title(row: _TextRow, sample: list[_TextRow]) -> bool:
    """Whether `row` is one cell of text that starts no row with more cells."""
    (column_index, text), *other_cells = row.cells.items()
    values = (cells.get(column_index) for _, cells in sample if len(cells) > 1)
    return not (other_cells or is_key(text) or text in values)


def _is_footer(row: _TextRow, data_rows: list[_TextRow], has_figures: bool, is_separated: bool) -> bool:
    """Whether `row` is worded like a note, or is prose that does not fit the column in `data_rows`."""
    (column_index, text), *other_cells = row.cells.items()
    values = [cells[column_index] for _, cells in data_rows if column_index in cells]
    if text in values:
        return False
    if is_note(list(row.cells.values())):
        return True
    if not data_rows or is_key(text):
        return False
    if any(map(contains_email_address, row.cells.values())):
        is_sentence = len(text.split()) > _MIN_SENTENCE_WORDS and "<" not in text
        return is_separated and is_sentence and not other_cells and all(map(is_key, values))
    if _is_foreign_to_mailing_list(row, data_rows, is_separated):
        return True
    is_key_column = 2 * sum(map(is_key, values)) > len(values)
    if is_key_column and not has_figures and (is_totals_label(text) or text.endswith(":")):
        return True
    word_count = len(text.split())
    max_word_count = max((len(value.split()) for value in values), default=0)
    is_sentence = word_count >= _MIN_SENTENCE_WORDS and word_count > max_word_count
    if other_cells:  # a sentence that its commas split
        has_digits = any(character.isdigit() for _, cell in other_cells for character in cell)
        return is_separated and is_sentence and not has_digits and (is_key_column or has_figures)
    if not is_separated:
        return is_sentence and is_key_column
    is_prose = word_count > 1 or not text.isascii()
    return (is_prose and (is_key_column or has_figures)) or (is_sentence and word_count > max_word_count + 1)


def _is_foreign_to_mailing_list(row: _TextRow, data_rows: list[_TextRow], is_separated: bool) -> bool:
    """Whether every data row has an e-mail address, and `row` has a word or a count in its place."""
    for column_index, text in row.cells.items():
        if all(contains_email_address(cells.get(column_index, "")) for _, cells in data_rows):
            label = next(iter(row.cells.values()))
            is_total = is_totals_label(label) or ": " in text
            return is_total or (is_separated and text.isalpha())
    return False


def _iter_filled_indices(is_empty: Flags, start: int, end: int, *, reverse: bool = False) -> Iterator[int]:
    indices = start + np.flatnonzero(~is_empty[start:end]) if is_empty[start:end].any() else range(start, end)
    return map(int, indices[::-1] if reverse else indices)


def _iter_rows(frame: pl.DataFrame, indices: Iterator[int]) -> Iterator[_TextRow]:
    for index in indices:
        if cells := get_filled_cells([None if cell is None else str(cell) for cell in frame.row(index)]):
            yield _TextRow(index, cells)
