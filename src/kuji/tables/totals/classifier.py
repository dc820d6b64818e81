"""Decides from their figures and blank cells whether the rows of a label are totals."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from kuji.arrays import Flags, Floats, Ints
from kuji.tables.totals.candidates import Label, LabelStrength, SplitColumns, flag_rows

_MIN_SIZE_RATIO = 1.25  # of a total that does not add up, to the largest of its rows
_ROUNDING_TOLERANCE = 1e-3
_SAMPLE_ROWS = 100


class _Group(NamedTuple):
    """The rows that a total may cover, as their number and each figure's sum and maximum."""

    row_count: int
    sums: Floats
    maxima: Floats


def may_be_inexact(cells: SplitColumns, label: Label) -> bool:
    """Whether `label` can mark a total that does not add up. "All" or one blank can, in place of a name."""
    is_plain = " " not in label.text if label.text else len(label.rows) == 1
    replaces_name = is_plain and label.column == cells.name_column and cells.has_counts
    return label.strength > LabelStrength.AGGREGATE or replaces_name


def _flag_equal_sums(values: Floats, group: _Group) -> Flags:
    return np.abs(values - group.sums) <= _ROUNDING_TOLERANCE * np.abs(group.sums)


class TotalsClassifier:
    """Compares the rows of a label with the data rows: those that are neither candidates nor known totals."""

    def __init__(self, cells: SplitColumns, candidates: list[Label], totals: list[Label]) -> None:
        self._cells, self._totals = cells, totals
        self._is_total = flag_rows(totals, len(cells.texts))
        self._is_data = ~(self._is_total | flag_rows(candidates, len(cells.texts)))
        self._data_rows = np.flatnonzero(self._is_data)
        self._label_texts: dict[str, set[str]] = defaultdict(set)
        labels_by_column = defaultdict(list)
        for label in (*candidates, *totals):
            self._label_texts[label.column].add(label.text)
            labels_by_column[label.column].append(label.rows)
        self._boundaries = {column: np.unique(np.concat(rows)) for column, rows in labels_by_column.items()}
        self._rows_by_key: dict[tuple[str, ...], dict[tuple[str, ...], list[int]]] = {}
        self._all_rows = self._summarize_rows(self._data_rows)

    def adds_up(self, label: Label) -> bool:
        """Whether each row of `label` has the sums of some group of data rows, and not by coincidence."""
        evidence_count, has_match = 0, False
        for row in self._iter_rows(label):
            if groups := list(self._iter_matching_groups(label, row)):
                has_match = True
                evidence_count += max(self._count_evidence(row, group) for group in groups)
            elif self._cells.figures[row].any() or not self._cells.has_counts:
                return False
        if label.strength == LabelStrength.AGGREGATE:
            return evidence_count >= self._get_required_evidence(label)
        # Without evidence, it may be an ordinary row that ties with another.
        is_evident = label.strength == LabelStrength.EXPLICIT or self._names_a_group(label)
        return has_match and (evidence_count > 0 or is_evident or self._is_marked(label, int(label.rows[0])))

    def mostly_adds_up(self, label: Label) -> bool:
        """Whether most rows of `label` are sums, so that the others are probably inexact totals."""
        rows = list(islice(self._iter_rows(label), _SAMPLE_ROWS))
        evidence_counts = [
            max(
                (self._count_evidence(row, group) for group in self._iter_matching_groups(label, row)),
                default=0,
            )
            for row in rows
        ]
        has_majority = 2 * sum(map(bool, evidence_counts)) > len(rows)
        return has_majority and sum(evidence_counts) > self._get_required_evidence(label)

    def is_explicit_total(self, label: Label) -> bool:
        return label.strength == LabelStrength.EXPLICIT and self.is_total(label)

    def is_total(self, label: Label) -> bool:
        """Whether the rows of `label` add up, or have the form of totals that cover other rows too."""
        return self.adds_up(label) or all(
            self._is_inexact_total(label, row) for row in self._iter_rows(label)
        )

    def is_doubtful(self, label: Label) -> bool:
        """Whether most rows of `label` have the size of a total."""
        rows = list(islice(self._iter_rows(label), _SAMPLE_ROWS))
        if label.strength == LabelStrength.EXPLICIT and len(rows) == 1 and len(self._data_rows):
            is_largest = self._cells.figures[rows[0], 0] > max(_MIN_SIZE_RATIO * self._all_rows.maxima[0], 1)
            return bool(is_largest) and not self._has_own_name(label, rows[0])
        if len(rows) > 1 and not self._cells.has_counts:  # single amounts vary too much to compare
            return False
        return bool(label.text) and 2 * sum(self._is_large(label, row) for row in rows) > len(rows)

    def _iter_rows(self, label: Label) -> Iterator[int]:
        return map(int, label.rows[~self._is_total[label.rows]])

    def _is_inexact_total(self, label: Label, row: int) -> bool:
        if not len(self._data_rows) or self._has_own_name(label, row):
            return False
        is_marked = self._is_marked(label, row)
        if label.text and label.strength < LabelStrength.EXPLICIT:
            return is_marked and self._is_large(label, row)
        if label.strength == LabelStrength.EXPLICIT and (is_marked or label.column in self._explicit_columns):
            return True
        return not self._data_rows[0] < row < self._data_rows[-1] and self._is_large(label, row)

    def _iter_matching_groups(self, label: Label, row: int) -> Iterator[_Group]:
        """Yield the groups whose sums the row has."""
        values = self._cells.figures[row]
        for group in self._iter_groups(label, row):
            is_equal = _flag_equal_sums(values, group)
            is_consistent = is_equal | (not self._cells.has_additive_figures)  # others may be ids or means
            if label.strength > LabelStrength.AGGREGATE or self._cells.has_counts:
                # Distinct users add up to less than their sum.
                is_consistent |= (values > _MIN_SIZE_RATIO * group.maxima) & (values < group.sums)
            if label.strength > LabelStrength.AGGREGATE:
                is_consistent |= values == 0
            if is_consistent.all() and (is_equal & (values != 0) if values.any() else is_equal).any():
                yield group

    def _count_evidence(self, row: int, group: _Group) -> int:
        """Count the figures that equal the group's sum, and exceed each of its rows."""
        values = self._cells.figures[row]
        return int((_flag_equal_sums(values, group) & (values > group.maxima) & (group.row_count > 1)).sum())

    def _get_required_evidence(self, label: Label) -> int:
        """Rows with a blank or "All" are common, and small figures often add up by chance."""
        if label.column == self._cells.name_column:
            return 1 if self._cells.has_counts and " " not in label.text else 2
        return 3 if self._cells.has_counts else 6

    def _iter_groups(self, label: Label, row: int) -> Iterator[_Group]:
        """Yield the data rows that share the row's other cells; those above and below it; and all of them."""
        key = {
            column: text
            for column, text in self._cells.texts.row(row, named=True).items()
            if text and text not in self._label_texts[column]
        }
        if key and (rows := self._group_rows(tuple(key)).get(tuple(key.values()))):
            yield self._summarize_rows(np.array(rows))
        if self._has_own_name(label, row):
            return
        yield self._all_rows
        boundaries = self._boundaries[label.column]
        position = int(np.searchsorted(boundaries, row))
        previous_row = boundaries[position - 1] if position else -1
        next_row = boundaries[position + 1] if position + 1 < len(boundaries) else len(self._is_data)
        start, middle, end = np.searchsorted(self._data_rows, [previous_row, row, next_row])
        # Next to a single label, such rows are arbitrary.
        for run in (self._data_rows[start:middle], self._data_rows[middle:end]):
            if len(run) and (len(boundaries) > 1 or label.strength == LabelStrength.EXPLICIT):
                yield self._summarize_rows(run)

    def _is_large(self, label: Label, row: int) -> bool:
        """Whether the row's size is nearer to a group's sum than to its largest row."""
        if self._has_own_name(label, row):
            return False
        size, min_row_count = (
            self._cells.figures[row, 0],
            1 if label.strength == LabelStrength.EXPLICIT else 2,
        )
        for group in self._iter_groups(label, row) if len(label.rows) > 1 else [self._all_rows]:
            total, maximum = group.sums[0], group.maxima[0]
            threshold = min(total, max(_MIN_SIZE_RATIO * maximum, (maximum + total) / 2))
            if (
                group.row_count >= min_row_count
                and total > 0
                and size > max(maximum, 1)
                and size >= threshold
            ):
                return True
        return False

    def _is_marked(self, label: Label, row: int) -> bool:
        """Whether the row leaves another column blank that every data row fills."""
        texts = self._cells.texts.row(row, named=True)
        return any(not texts[column] for column in self._filled_columns if column != label.column)

    def _has_own_name(self, label: Label, row: int) -> bool:
        """Whether the row names an arm or a unit, with `label` in another column."""
        column = self._cells.name_column
        name = self._cells.texts[row, column]
        is_name = bool(name) and name not in self._label_texts[column]
        return is_name and (
            label.strength == LabelStrength.AGGREGATE or (name,) not in self._group_rows((column,))
        )

    def _names_a_group(self, label: Label) -> bool:
        """Whether the label is one such as "Tea total", below rows that have "Tea"."""
        name = label.text.rpartition(" ")[0]
        return bool(name) and (name,) in self._group_rows((label.column,))

    def _group_rows(self, columns: tuple[str, ...]) -> dict[tuple[str, ...], list[int]]:
        if columns not in self._rows_by_key:
            rows_by_key = self._rows_by_key[columns] = defaultdict(list)
            keys = self._cells.texts.select(map(self._cells.texts.get_column, columns))[self._data_rows]
            for row, key in zip(self._data_rows.tolist(), keys.iter_rows(), strict=True):
                rows_by_key[key].append(row)
        return self._rows_by_key[columns]

    def _summarize_rows(self, rows: Ints) -> _Group:
        figures = self._cells.figures[rows]
        return _Group(len(rows), figures.sum(axis=0), figures.max(axis=0, initial=0))

    @cached_property
    def _filled_columns(self) -> list[str]:
        return [column.name for column in self._cells.texts if (column[self._data_rows] != "").all()]

    @cached_property
    def _explicit_columns(self) -> set[str]:
        return {label.column for label in self._totals if label.strength == LabelStrength.EXPLICIT}
