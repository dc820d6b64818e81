"""Rejects a second table below the first, and concatenated exports that overlap."""

import reprlib
from itertools import islice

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

_MAX_GAPS = 20
_SAMPLE_ROWS = 20
_FIGURE_ROLES = ("count", "reward", "rate")


def reject_second_table(body: Table, header: Row, is_empty: Flags, dropped_indices: list[int]) -> None:
    """Raise `KujiError` if an empty row is followed by a title or a header, and then by further data.

    Data rows are recognized by an e-mail address or, in a table with a count column, by a figure in it.
    `dropped_indices` are the footers and repeated headers.
    """
    if not is_empty.any():
        return
    count_index = next(
        (index for index, name in enumerate(header) if infer_role(name or "") == "count"), None
    )

    def is_data(cells: dict[int, str]) -> bool:
        if count_index is None:
            return any(map(contains_email_address, cells.values()))
        return count_index in cells and not any(character.isalpha() for character in cells[count_index])

    has_figures = any(infer_role(name or "") in _FIGURE_ROLES for name in header)
    is_filled = ~is_empty
    is_filled[dropped_indices] = False
    filled_indices = np.flatnonzero(is_filled)
    for start in islice(map(int, np.flatnonzero(is_empty[:-1] & ~is_empty[1:]) + 1), _MAX_GAPS):
        cells, position = _read_cells(body, start), int(np.searchsorted(filled_indices, start))
        texts = list(cells.values())
        if not texts or is_data(cells) or any(map(is_key, texts)) or _is_totals_row(cells):
            continue
        if not is_filled[start] and (has_figures or is_note(texts) or cells == get_filled_cells(header)):
            continue
        rows_above, rows_below = (
            [_read_cells(body, int(index)) for index in indices]
            for indices in (filled_indices[:position][-_SAMPLE_ROWS:], filled_indices[position:][:3])
        )
        follows_data = bool(rows_above) and all(map(is_data, rows_above))
        precedes_data = any(is_data(row) and not _is_totals_row(row) for row in rows_below)
        if follows_data and precedes_data and not any(cells.items() <= row.items() for row in rows_above):
            raise KujiError(
                f"{body.source}, {body.row_location(start)}: {reprlib.repr(texts[0])} seems to start a "
                "second table: save each table in a file of its own, or delete this row to join them"
            )


def reject_overlap(body: Table, header: Row, is_dropped: Flags, header_indices: list[int]) -> None:
    """Raise `KujiError` if a row of totals is also in an earlier one of the concatenated exports."""
    roles = [infer_role(name or "") for name in header]
    if not header_indices or "count" not in roles:
        return
    count = body.frame.to_series(roles.index("count")).cast(pl.String)
    rows = pl.DataFrame(
        {"key": body.frame.hash_rows(), "section": np.searchsorted(header_indices, np.arange(len(body)))}
    )
    is_repeated = rows.select(pl.col("section") > pl.col("section").min().over("key")).to_series()
    is_large = count.str.contains(r"[1-9]\D?\d").fill_null(False)  # smaller counts often coincide
    has_period = body.frame.to_series(roles.index("period")).is_not_null() if "period" in roles else None
    is_repeated &= is_large & pl.Series(~is_dropped)
    if has_period is not None:
        is_repeated &= has_period
    elif is_repeated.sum() < (~is_dropped[header_indices[-1] :]).sum():  # without dates, only a whole copy
        return
    if is_repeated.any():
        raise KujiError(
            f"{body.source}, {body.row_location(is_repeated.arg_true()[0])}: this row is also above the "
            "repeated header, so the exports overlap: delete the rows that would count twice"
        )


def _read_cells(body: Table, index: int) -> dict[int, str]:
    return get_filled_cells([None if cell is None else str(cell) for cell in body.frame.row(index)])


def _is_totals_row(cells: dict[int, str]) -> bool:
    return any(map(is_totals_label, cells.values()))
