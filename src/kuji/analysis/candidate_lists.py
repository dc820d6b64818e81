"""Each row's candidates, from the columns `eligible` and `probabilities`, in memory linear in the file."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, repeat
from typing import Annotated, NoReturn, Self

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from kuji.analysis.numerics import IndexArray
from kuji.analysis.propensities import MALFORMED_DISTRIBUTION, MAX_PROBABILITY
from kuji.analysis.slots import Slots
from kuji.arrays import Flags, Floats
from kuji.tables import Table
from kuji.tables.objects import convert_to_json

MALFORMED_ARM_LIST = 'is not a list of arms, as in ["a","b"]'
ARM_LIST_DECODER = msgspec.json.Decoder(Annotated[list[str | int], msgspec.Meta(min_length=1)] | None)
_DISTRIBUTION_DECODER = msgspec.json.Decoder(dict[str, float] | None)
_SPARSE_DISTRIBUTION_DECODER = msgspec.json.Decoder(dict[str, float | None])
_CHUNK_ROWS = 2**12


@dataclass(frozen=True)
class CandidateLists:
    """A sparse matrix by row and arm. Row i has the entries from `offsets[i]` to `offsets[i + 1]`."""

    offsets: IndexArray
    arms: NDArray[np.int32]  # by entry
    probabilities: Floats  # by entry; NaN in a row without `probabilities`

    @cached_property
    def lengths(self) -> IndexArray:
        return np.diff(self.offsets)

    @cached_property
    def has_probabilities(self) -> bool:
        return not np.isnan(self.probabilities).any()

    def repeat_for_entries[T: np.generic](self, row_values: NDArray[T]) -> NDArray[T]:
        return np.repeat(row_values, self.lengths)

    def sum_by_row(self, entry_values: Floats | Flags) -> Floats:
        """No row may be empty."""
        return np.asarray(np.add.reduceat(entry_values, self.offsets[:-1], dtype=float))

    def flag_entries(self, row_arms: IndexArray) -> Flags:
        """Flag in each row the entry of that row's element of `row_arms`."""
        return np.asarray(self.arms == self.repeat_for_entries(row_arms.astype(np.int32)))

    def compute_traffic_moments(self, counts: Floats, arm_count: int) -> tuple[Floats, Floats]:
        """Return the mean and the variance of each arm's outcomes, given each row's. NaN counts as 0."""
        probabilities = self.probabilities if self.has_probabilities else np.nan_to_num(self.probabilities)
        terms = self.repeat_for_entries(counts)
        terms *= probabilities
        means = np.bincount(self.arms, terms, arm_count).astype(float)
        terms *= probabilities
        return means, np.maximum(means - np.bincount(self.arms, terms, arm_count), 0)

    def slice_rows(self, rows: slice) -> Self:
        offsets = self.offsets[rows.start : rows.stop + 1]
        entries = slice(offsets[0], offsets[-1])
        return type(self)(offsets - offsets[0], self.arms[entries], self.probabilities[entries])

    def select_rows(self, rows: IndexArray) -> Self:
        lengths = self.lengths[rows]
        offsets = np.append(0, lengths.cumsum())
        entries = np.repeat(self.offsets[rows] - offsets[:-1], lengths) + np.arange(offsets[-1])
        return type(self)(offsets, self.arms[entries], self.probabilities[entries])

    def select_entries(self, is_selected: Flags) -> Self:
        if is_selected.all():
            return self
        offsets = np.append(0, self.sum_by_row(is_selected).cumsum()).astype(np.intp)
        return type(self)(offsets, self.arms[is_selected], self.probabilities[is_selected])

    def drop_drawn_arms(self, row_arms: IndexArray, slots: Slots) -> Self:
        """Remove from each row the arms of its ranking's earlier rows, unless they still had a chance."""
        is_removable = ~(self.probabilities > 0) & ~self.flag_entries(row_arms)
        if slots.rankings is None or not is_removable.any():
            return self
        arm_count, entries = int(self.arms.max()) + 1, np.flatnonzero(is_removable)
        rows = np.searchsorted(self.offsets, entries, side="right") - 1
        drawn_keys, drawn_rows = np.unique(slots.rankings * arm_count + row_arms, return_index=True)
        keys = slots.rankings[rows] * arm_count + self.arms[entries]
        matches = np.searchsorted(drawn_keys, keys).clip(max=len(drawn_keys) - 1)
        is_removable[entries] = (drawn_keys[matches] == keys) & (drawn_rows[matches] < rows)
        return self.select_entries(~is_removable)


def has_candidate_lists(table: Table) -> bool:
    """Whether every row has a cell in `eligible` or in `probabilities`."""
    columns = [pl.col(name).is_not_null() for name in ("eligible", "probabilities") if name in table.columns]
    return bool(columns) and table.frame.select(pl.any_horizontal(columns).all()).item()


def read_candidate_lists(
    table: Table, arm_names: list[str], row_arms: IndexArray, arm_column: str
) -> tuple[list[str], CandidateLists]:
    """Also return `arm_names`, extended by the candidates that were never shown.

    Raises:
        KujiError: A cell is malformed, or a row's own arm is not among its candidates.
    """
    arm_indices: dict[str | int, int] = defaultdict(count(len(arm_names)).__next__)
    arm_indices.update(zip(arm_names, count()))
    offsets, arms, probabilities = array("q", [0]), array("i"), array("d")
    cells = zip(_iter_cells(table, "eligible"), _iter_cells(table, "probabilities"), strict=True)
    for row, (list_cell, distribution_cell) in enumerate(cells):
        try:
            names = ARM_LIST_DECODER.decode(list_cell)
        except msgspec.DecodeError:
            _reject_row(table, row, "eligible", MALFORMED_ARM_LIST)
        try:
            distribution = _decode_distribution(distribution_cell)
        except msgspec.DecodeError:
            _reject_row(table, row, "probabilities", MALFORMED_DISTRIBUTION)
        if not distribution:
            if not names:
                _reject_row(table, row, arm_column, "has no candidates in `eligible` or `probabilities`")
            distribution = dict(zip(map(str, names), repeat(math.nan)))
        elif names and len(names) != len(distribution):
            distribution = {name: distribution.get(name, 0.0) for name in map(str, names)}
        arms.fromlist(list(map(arm_indices.__getitem__, distribution)))
        probabilities.fromlist(list(distribution.values()))
        offsets.append(len(arms))
    lists = CandidateLists(np.asarray(offsets), np.asarray(arms), np.asarray(probabilities))
    _check_lists(table, lists, row_arms, arm_column)
    return list(map(str, arm_indices)), lists


def _iter_cells(table: Table, column: str) -> Iterator[str]:
    if column not in table.columns:
        yield from repeat("null", len(table))
        return
    for start in range(0, len(table), _CHUNK_ROWS):
        yield from convert_to_json(table.frame[column].slice(start, _CHUNK_ROWS)).to_list()


def _decode_distribution(text: str) -> dict[str, float] | None:
    try:
        return _DISTRIBUTION_DECODER.decode(text)
    except msgspec.ValidationError:  # a struct has null for the arms of other rows
        members = _SPARSE_DISTRIBUTION_DECODER.decode(text).items()
        return {name: value for name, value in members if value is not None}


def _check_lists(table: Table, lists: CandidateLists, row_arms: IndexArray, arm_column: str) -> None:
    is_own_arm, probabilities = lists.flag_entries(row_arms), lists.probabilities
    table.reject(lists.sum_by_row(is_own_arm) == 0, arm_column, "is not among the row's eligible arms")
    table.reject(probabilities[is_own_arm] == 0, "probabilities", "gives the row's own arm no chance")
    if (is_out_of_range := (probabilities < 0) | (probabilities > MAX_PROBABILITY)).any():
        problem = "holds a probability that is not from 0 to 1"
        table.reject(lists.sum_by_row(is_out_of_range) > 0, "probabilities", problem)


def _reject_row(table: Table, row: int, column: str, problem: str) -> NoReturn:
    table.reject(np.arange(len(table)) == row, column, problem)
    raise AssertionError(row)
