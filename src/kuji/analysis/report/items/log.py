"""`ItemLog`: a log's rows as arrays, and `ChoiceSets`: the groups of rows within which items compete."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from kuji.analysis.candidate_lists import CandidateLists, has_candidate_lists, read_candidate_lists
from kuji.analysis.numerics import IndexArray
from kuji.analysis.propensities import MIN_PROPENSITY, flag_unit_sums
from kuji.analysis.report.sums import OutcomeSums
from kuji.analysis.slots import Slots
from kuji.arrays import Floats
from kuji.tables.outcomes import Outcomes
from kuji.tables.table import get_category_names


@dataclass(frozen=True)
class ItemLog:
    """Arrays are by row."""

    item_names: list[str]
    items: IndexArray  # into `item_names`
    outcomes: OutcomeSums
    late_rewards: Floats
    slots: Slots
    periods: IndexArray
    audiences: IndexArray
    propensities: Floats | None
    lists: CandidateLists | None  # only with `propensities`, and only the candidates that had a chance
    visibilities: Floats  # by slot, relative to the first

    def __len__(self) -> int:
        return len(self.items)

    @property
    def has_distributions(self) -> bool:
        return self.lists is not None and self.lists.has_probabilities

    @cached_property
    def totals(self) -> OutcomeSums:
        """By item."""
        return OutcomeSums._make(map(self.sum_by_item, self.outcomes))

    @cached_property
    def period_audience_codes(self) -> IndexArray:
        return combine_codes(self.periods, self.audiences)

    def sum_by_item(self, values: Floats) -> Floats:
        return np.asarray(np.bincount(self.items, values, len(self.item_names)), dtype=float)

    def select_rows(self, rows: IndexArray) -> Self:
        return type(self)(
            self.item_names,
            self.items[rows],
            self.outcomes.select_rows(rows),
            self.late_rewards[rows],
            self.slots.select_rows(rows),
            self.periods[rows],
            self.audiences[rows],
            None if self.propensities is None else self.propensities[rows],
            None if self.lists is None else self.lists.select_rows(rows),
            self.visibilities,
        )

    def compute_strata(self, *, by_audience: bool = True) -> IndexArray:
        """Return a code for each row's slot, period and, optionally, audience."""
        return combine_codes(self.slots.indices, self.periods, *([self.audiences] if by_audience else []))


@dataclass(frozen=True)
class ChoiceSets:
    """Among equal items, a set's weighted reward is expected to divide in proportion to their exposures.

    A set is one row if the log lists each row's candidates, and otherwise a slot, period and audience.
    """

    exposures: csr_array  # by set and item
    row_sets: IndexArray
    row_weights: Floats
    expected_weights: (
        Floats | None
    )  # by set, the expected sum of an item's weights; None if all weights are 1

    @property
    def is_weighted(self) -> bool:
        return self.expected_weights is not None

    def sum_by_set(self, row_values: Floats) -> Floats:
        return np.asarray(np.bincount(self.row_sets, row_values, self.exposures.shape[0]), dtype=float)


def read_item_log(outcomes: Outcomes, rows: pl.DataFrame, slots: Slots | None) -> ItemLog:
    """`rows` is from `read_report_input`. All slots start as equally visible.

    Raises:
        KujiError: A list of candidates is invalid.
    """

    def get_column(name: str, default: Floats) -> Floats:
        return rows[name].to_numpy() if name in rows.columns else default

    table, rewards, zeros = outcomes.table, rows["reward"].to_numpy(), np.zeros(len(rows), np.intp)
    names, items = get_category_names(outcomes.arms), outcomes.arms.to_physical().to_numpy().astype(np.intp)
    propensities = rows["probability"].to_numpy() if "probability" in rows.columns else None
    slots, lists = slots or Slots([1], zeros, None), None
    if has_candidate_lists(table):
        listed_names, lists = read_candidate_lists(table, names, items, outcomes.arms.name)
        if lists.has_probabilities:
            totals = lists.sum_by_row(lists.probabilities)
            table.reject(~flag_unit_sums(totals), "probabilities", "holds probabilities that do not sum to 1")
            np.divide(lists.probabilities, lists.repeat_for_entries(totals), out=lists.probabilities)
            propensities = np.maximum(lists.probabilities[lists.flag_entries(items)], MIN_PROPENSITY)
        lists = lists.drop_drawn_arms(items, slots)
        names, lists = listed_names, lists.select_entries(lists.probabilities != 0)
    return ItemLog(
        item_names=list(dict.fromkeys([*names, *outcomes.live_arms])) if outcomes.live_arms else names,
        items=items,
        outcomes=OutcomeSums(
            get_column("count", np.ones(len(rows))), rewards, get_column("reward_squares", rewards**2)
        ),
        late_rewards=get_column("late_reward", np.zeros(len(rows))),
        slots=slots,
        periods=encode_values(rows["period"]) if "period" in rows.columns else zeros,
        audiences=encode_values(rows["audience"]) if "audience" in rows.columns else zeros,
        propensities=propensities,
        lists=None if propensities is None else lists,
        visibilities=np.ones(len(slots.numbers)),
    )


def build_choice_sets(log: ItemLog, *, for_everyone: bool = False) -> ChoiceSets:
    """With `for_everyone`, inverse propensities make the items' outcomes stand for all rows of their sets."""
    counts, item_count = log.outcomes.counts, len(log.item_names)
    if (lists := log.lists) is not None:
        assert log.propensities is not None
        shape, rows = (len(log), item_count), np.arange(len(log))
        weights = 1 / (log.propensities * lists.lengths)
        if lists.has_probabilities and (not for_everyone or np.allclose(weights, 1)):
            exposures = csr_array((lists.probabilities, lists.arms, lists.offsets), shape)
            return ChoiceSets(exposures, rows, np.ones(len(log)), None)
        exposures = csr_array((lists.repeat_for_entries(1 / lists.lengths), lists.arms, lists.offsets), shape)
        return ChoiceSets(exposures, rows, weights, counts / lists.lengths)

    strata, weights, expected_weights = log.compute_strata(), np.ones(len(log)), None
    if log.propensities is not None:
        cells = combine_codes(strata, log.items)
        cell_propensities = np.zeros(cells.max() + 1)
        cell_propensities[cells] = log.propensities
        if not np.allclose(cell_propensities[cells], log.propensities) or (
            for_everyone and log.audiences.any()
        ):
            strata, weights = log.compute_strata(by_audience=False), 1 / log.propensities
            expected_weights = np.asarray(np.bincount(strata, counts), dtype=float)
    exposures = csr_array((weights * counts, (strata, log.items)), (strata.max() + 1, item_count))
    return ChoiceSets(exposures, strata, weights, expected_weights)


def truncate_weights(weights: Floats) -> Floats:
    """Cap them at √n times their mean, which trades a vanishing bias for a finite variance (Ionides 2008)."""
    reference = min(float(weights.mean()), float(np.median(weights)) * math.sqrt(len(weights)))
    return np.minimum(weights, reference * math.sqrt(len(weights)))


def replace_rewards(log: ItemLog, rewards: Floats) -> ItemLog:
    """Return a copy of a log of single outcomes with other `rewards`."""
    return replace(log, outcomes=OutcomeSums(log.outcomes.counts, rewards, rewards**2))


def encode_values(values: pl.Series) -> IndexArray:
    """Return codes from 0 without gaps. Null is a value."""
    return values.to_physical().rank("dense").fill_null(0).rank("dense").to_numpy().astype(np.intp) - 1


def combine_codes(first: IndexArray, *others: IndexArray) -> IndexArray:
    """Return a code for each distinct combination, from 0 without gaps."""
    for codes in others:
        first = first * (codes.max() + 1) + codes
    return np.unique_inverse(first).inverse_indices
