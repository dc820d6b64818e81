"""Detects the totals and subtotals that exported reports have above, below and between their rows.

A label such as "Total", or a blank cell, makes a row a candidate. Its figures decide: see `classifier.py`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from kuji.tables.annotations import TOTALS_LABEL
from kuji.tables.headers import format_row_count, quote_excerpt
from kuji.tables.roles import infer_role
from kuji.tables.table import Table
from kuji.tables.totals.candidates import (
    Label,
    LabelStrength,
    SplitColumns,
    find_labels,
    flag_rows,
    sort_by_size,
    split_columns,
)
from kuji.tables.totals.classifier import TotalsClassifier, may_be_inexact
from kuji.tables.totals.statistics import find_statistic_labels

_EDGE_ROWS = 2_000
_MAX_SEARCHED_ROWS = 200_000  # of a table with counts


def drop_totals_rows(table: Table, *, is_partial: bool = False) -> Table:
    """Drop the rows that total other rows, and note them. An ordinary arm called Total stays.

    With `is_partial`, a labelled total need not add up, because it may cover other rows than the table's.

    Raises:
        KujiError: A row has the label and the size of a total, but does not add up.
    """
    if len(table) < 2 or not _may_have_totals(table.frame):
        return table
    if (cells := split_columns(table.frame)) is None:
        return table
    labels = find_labels(cells)
    if statistics := find_statistic_labels(cells, labels):
        is_statistic = flag_rows(statistics, len(table))
        note = f"without {format_row_count(int(is_statistic.sum()), 'summary')}"
        table = table.drop_rows(pl.Series(is_statistic))
        return drop_totals_rows(
            table.with_note(f"{note} ({quote_excerpt(statistics[0].text)})"), is_partial=is_partial
        )
    totals, doubtful = _classify_labels(cells, labels)
    is_total = flag_rows(totals, len(table))
    for label in doubtful:
        is_doubtful = flag_rows([label], len(table)) & ~is_total
        if not is_partial:
            problem = "looks like a totals row but does not add up: delete or rename it"
            table.reject(is_doubtful, label.column, problem)
        is_total |= is_doubtful
    if not is_total.any():
        return table
    texts = [label.text for label in (*totals, *doubtful) if label.text]
    example = f" ({quote_excerpt(texts[0])})" if texts else ""
    table = table.drop_rows(pl.Series(is_total))
    # An unnamed column may have held only the label.
    unnamed_columns = {label.column for label in totals if label.column.startswith("column ")}
    frame = table.frame.drop(name for name in unnamed_columns if table.text(name).count() == 0)
    note = f"without {format_row_count(int(is_total.sum()), 'totals')}{example}"
    return replace(table, frame=frame).with_note(note)


def _may_have_totals(frame: pl.DataFrame) -> bool:
    """A long table is searched only if a candidate in a sample is one of the largest rows.

    The sample has the first and last rows, and those between them whose arm is named like a total.
    """
    if len(frame) <= (_MAX_SEARCHED_ROWS if "count" in map(infer_role, frame.columns) else 2 * _EDGE_ROWS):
        return True
    labelled_rows = _select_labelled_rows(frame[_EDGE_ROWS:-_EDGE_ROWS]).head(_EDGE_ROWS)
    cells = split_columns(pl.concat([frame.head(_EDGE_ROWS), labelled_rows, frame.tail(_EDGE_ROWS)]))
    if cells is None:
        return False
    sizes = cells.figures[:, 0]
    for label in find_labels(cells):
        size, max_other_size = sizes[label.rows].max(), np.delete(sizes, label.rows).max()
        if label.strength == LabelStrength.AGGREGATE:  # in a log of amounts, any row may be the largest
            is_edge_row = label.rows[0] == 0 or label.rows[-1] == len(sizes) - 1
            is_large = is_edge_row and size > max_other_size
        else:
            is_large = label.strength == LabelStrength.EXPLICIT or 2 * size > max_other_size
        if size > 1 and is_large:
            return True
    return False


def _select_labelled_rows(frame: pl.DataFrame) -> pl.DataFrame:
    arms = next((cells for cells in frame if infer_role(cells.name) == "arm"), None)
    if arms is None or arms.dtype.base_type() not in (pl.String, pl.Categorical, pl.Enum):
        return frame.clear()
    names = arms.dtype.categories if isinstance(arms.dtype, pl.Enum) else arms.unique().cast(pl.String)
    labels = names.filter(names.str.contains(TOTALS_LABEL)).to_list()
    return frame.filter(arms.is_in(labels)) if labels else frame.clear()


def _classify_labels(cells: SplitColumns, labels: list[Label]) -> tuple[list[Label], list[Label]]:
    """Return the labels of totals, and those of rows that resemble totals but do not add up.

    Candidates are left out of the sums. Since some are ordinary rows, the smallest are put back in turn.
    """
    totals: list[Label] = []
    explicit = [label for label in labels if label.strength == LabelStrength.EXPLICIT]
    pending = [label for label in labels if label.strength < LabelStrength.EXPLICIT]
    unconfirmed: list[Label] = []
    doubtful: list[Label] = []
    while pending:
        classifier = TotalsClassifier(cells, pending + explicit, totals)
        confirmed, pending = _partition_labels(pending, classifier.adds_up)
        totals += confirmed
        if not confirmed:
            unconfirmed += _pop_smallest(pending)

    # The others are judged by size, which needs all the ordinary rows that are smaller.
    pending = sort_by_size(cells, [label for label in unconfirmed if may_be_inexact(cells, label)] + explicit)
    while pending:
        classifier = TotalsClassifier(cells, pending + doubtful, totals)
        confirmed, pending = _partition_labels(pending, classifier.is_explicit_total)
        if not confirmed:
            confirmed, others = _partition_labels(_pop_smallest(pending), classifier.is_total)
            doubtful += filter(classifier.is_doubtful, others)
        totals += confirmed

    for label in unconfirmed:
        is_plain = label.strength == LabelStrength.AGGREGATE and " " not in label.text and len(label.rows) > 2
        if is_plain and TotalsClassifier(cells, [label], totals).mostly_adds_up(label):
            doubtful.append(label)
    return sorted(totals, key=lambda label: label.rows[0]), doubtful


def _partition_labels(
    labels: list[Label], predicate: Callable[[Label], bool]
) -> tuple[list[Label], list[Label]]:
    """Return those that satisfy `predicate`, and the others."""
    parts: tuple[list[Label], list[Label]] = [], []
    for label in labels:
        parts[not predicate(label)].append(label)
    return parts


def _pop_smallest(labels: list[Label]) -> list[Label]:
    """Remove and return a quarter of the sorted `labels`, so that the number of passes is logarithmic."""
    smallest = labels[: max(1, len(labels) // 4)]
    del labels[: len(smallest)]
    return smallest
