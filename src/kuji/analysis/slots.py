"""Reads the slot of each row, and the rankings to which the rows belong."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from kuji.analysis.numerics import IndexArray
from kuji.arrays import Flags
from kuji.tables import Table
from kuji.tables.logs import has_rankings
from kuji.tables.outcomes import Outcomes
from kuji.tables.outcomes.context import follows_outcome
from kuji.tables.roles import normalize_column_name

MAX_SLOTS = 1_000
_USUAL_NAMES = ("slot", "position")


@dataclass(frozen=True)
class Slots:
    """Arrays are by row."""

    numbers: list[int]  # the distinct slots, in ascending order
    indices: IndexArray  # into `numbers`
    rankings: IndexArray | None  # a code for each ranking; None if the table does not identify them
    lacks_first_draw: Flags | None = None  # of the row's ranking; None if the table does not show it

    def select_rows(self, rows: IndexArray) -> Self:
        if self.rankings is None:
            return type(self)(self.numbers, self.indices[rows], None)
        lacks_first_draw = None if self.lacks_first_draw is None else self.lacks_first_draw[rows]
        return type(self)(self.numbers, self.indices[rows], self.rankings[rows], lacks_first_draw)

    @cached_property
    def previous_rows(self) -> IndexArray:
        """The row that was drawn just before each row in its ranking, or -1."""
        previous_rows = np.full(len(self.indices), -1)
        if self.rankings is not None:
            order = np.argsort(self.rankings, kind="stable")
            is_same_ranking = np.diff(self.rankings[order]) == 0
            previous_rows[order[1:][is_same_ranking]] = order[:-1][is_same_ranking]
        return previous_rows

    @cached_property
    def is_complete(self) -> Flags:
        """Whether the row's ranking has its first draw, and every slot up to its last one."""
        assert self.rankings is not None
        last_slots = np.zeros(self.rankings.max() + 1, np.intp)
        np.maximum.at(last_slots, self.rankings, np.array(self.numbers)[self.indices])
        is_complete = np.asarray(last_slots == np.bincount(self.rankings))[self.rankings]
        return is_complete if self.lacks_first_draw is None else is_complete & ~self.lacks_first_draw


def read_slots(outcomes: Outcomes) -> Slots | None:
    """Return None unless a row is a later draw of a ranking, or the rows are in several slots.

    Raises:
        KujiError: A slot is not a whole number, or a ranking has one slot twice.
    """
    if (column := _find_slot_column(outcomes)) is None:
        return None
    table, is_ranked = outcomes.table, has_rankings(outcomes.table)
    values = table.numbers(column, missing=is_ranked).fill_null(1)  # `choose` leaves the slot empty
    first_slot = int(is_ranked)
    is_invalid = (values != values.floor()) | ~values.is_between(first_slot, MAX_SLOTS)
    table.reject(is_invalid, column, f"is not a whole number from {first_slot} to {MAX_SLOTS:,}")
    numbers, indices = np.unique_inverse(values.to_numpy().astype(np.intp))
    lacks_first_draw = _flag_missing_first_draws(table) if is_ranked else None
    if len(numbers) == 1 and not (is_ranked and numbers[0] > 1) and lacks_first_draw is None:
        return None
    outcomes.roles.assign_role("slot", column)
    if not is_ranked:
        return Slots(numbers.tolist(), indices, None)
    codes = table.text("ranking").rank("dense").cast(pl.Int64)
    rankings = codes.fill_null(len(codes) + 1 + pl.int_range(len(codes), eager=True)).to_numpy()
    is_repeated = ~pl.Series(rankings * len(numbers) + indices).is_first_distinct()
    table.reject(is_repeated, column, "occurs twice in its ranking")
    return Slots(numbers.tolist(), indices, rankings, lacks_first_draw)


def _flag_missing_first_draws(table: Table) -> Flags | None:
    """In an export, `ranking` is the id of the first draw, in any slot. Return None if none is missing."""
    if "id" not in table.columns:
        return None
    rankings = table.text("ranking")
    is_missing = ~rankings.is_in(table.text("id").implode())
    return is_missing.fill_null(False).to_numpy() if is_missing.any() and not is_missing.all() else None


def _find_slot_column(outcomes: Outcomes) -> str | None:
    """A column with a usual name holds slots if it has small whole numbers and no other role."""
    roles, table = outcomes.roles, outcomes.table
    if roles.options.slot is not None:
        return roles.get_column("slot")
    if has_rankings(table):
        return "slot"
    columns = [
        name
        for name in roles.list_free_columns()
        if normalize_column_name(name) in _USUAL_NAMES
        and _holds_slots(table.text(name).cast(pl.Float64, strict=False))
        and not follows_outcome(outcomes, name, is_named=True)
    ]
    if len(columns) > 1:
        raise roles.build_ambiguity_error("slot", columns)
    return columns[0] if columns else None


def _holds_slots(values: pl.Series) -> bool:
    return not values.has_nulls() and ((values == values.floor()) & values.is_between(0, MAX_SLOTS)).all()
