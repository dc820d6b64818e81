"""Finds the rows that hold a statistic of the other rows, such as their average."""

from collections.abc import Callable

import numpy as np

from kuji.arrays import Floats
from kuji.tables.totals.candidates import Label, LabelStrength, SplitColumns, flag_rows

_FUNCTIONS_BY_PATTERN: dict[str, Callable[..., Floats]] = {
    r"(?i)^\W*(?:average|avg|mean|durchschnitt|mittelwert|moyenne|promedio|平均値?)\b": np.mean,
    r"(?i)^\W*(?:median|中央値)\W*$": np.median,
    r"(?i)^\W*(?:min(?:imum)?|最小値?)\W*$": np.min,
    r"(?i)^\W*(?:max(?:imum)?|最大値?)\W*$": np.max,
}
_ROUNDING_TOLERANCE = 0.005  # relative
_EXACT_FUNCTIONS = (np.median, np.min, np.max)  # their results are often those of an ordinary row


def find_statistic_labels(cells: SplitColumns, totals_candidates: list[Label]) -> list[Label]:
    """Return the labels of the rows above or below all data rows whose figures equal the named statistic.

    A median, minimum or maximum counts only beside an average or a total, because Max is also a name.
    """
    candidates = [
        (Label(column.name, column[int(rows[0])], LabelStrength.TOTAL, rows), function)
        for pattern, function in _FUNCTIONS_BY_PATTERN.items()
        for column in cells.texts
        if len(rows := np.flatnonzero(column.str.contains(pattern))) == 1
    ]
    totals = [label for label in totals_candidates if label.strength > LabelStrength.AGGREGATE]
    if not totals and all(function in _EXACT_FUNCTIONS for _, function in candidates):
        return []
    data_rows = np.flatnonzero(~flag_rows([*totals, *(label for label, _ in candidates)], len(cells.texts)))
    if len(data_rows) < 2:
        return []
    return [
        label
        for label, function in candidates
        if not data_rows[0] < label.rows[0] < data_rows[-1]
        and not _has_own_name(cells, label)
        and _equals_statistic(cells.figures[label.rows[0]], function(cells.figures[data_rows], axis=0))
    ]


def _has_own_name(cells: SplitColumns, label: Label) -> bool:
    """Whether the label is an attribute of an arm or a unit, such as an ad's quality ranking."""
    return label.column != cells.name_column and bool(cells.texts[int(label.rows[0]), cells.name_column])


def _equals_statistic(values: Floats, expected: Floats) -> bool:
    """A blank figure is ignored. Any other may be rounded to an integer."""
    tolerances = np.maximum(_ROUNDING_TOLERANCE * np.abs(expected), np.where(values % 1 == 0, 0.5, 0.005))
    return bool(values.any() and ((values == 0) | (np.abs(values - expected) <= tolerances)).all())
