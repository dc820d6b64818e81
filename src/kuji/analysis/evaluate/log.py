"""`Log`: a validated log, as arrays."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kuji.analysis.evaluate.randomization import INFERRED_NOTE, infer_propensities
from kuji.analysis.evaluate.support import Support, read_support
from kuji.analysis.numerics import IndexArray, sum_products
from kuji.analysis.propensities import read_propensities
from kuji.analysis.slots import Slots, read_slots
from kuji.arrays import Flags, Floats
from kuji.errors import KujiError
from kuji.tables import Table
from kuji.tables.logs import has_rankings, list_outcome_columns, read_sampling_weights
from kuji.tables.names import match_names
from kuji.tables.outcomes import Outcomes
from kuji.tables.outcomes.roles import format_count
from kuji.tables.table import get_category_names

type ContextColumns = str | Iterable[str] | Mapping[str, type | str | None] | None

# So that a chunk's arrays stay in the CPU cache.
_MAX_CHUNK_ROWS = 2**15
_MAX_CHUNK_ELEMENTS = 2**21
_MAX_UNIFORM_RATIO = 1.05  # of the largest propensity to the smallest


class RewardRange(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Log:
    table: Table  # the rows that have outcomes
    source_row_count: int  # including the rows that are not in `table`
    arm_column: str
    arm_names: list[str]
    has_outcomes: Flags  # by arm
    arms: NDArray[np.unsignedinteger]  # indices into `arm_names`
    propensities: Floats
    counts: Floats | None  # None if each row is one outcome
    rewards: Floats
    reward_squares: Floats
    is_binary: bool
    context: dict[str, Any]  # each field's type
    support: Support
    slots: Slots | None  # only for rankings
    sampling_weights: Floats | None  # with mean 1; None if every event had the same chance of being logged

    def __len__(self) -> int:
        return len(self.arms)

    def iter_chunks(self) -> Iterator[slice]:
        lists = self.support.lists
        row_width = len(self.arm_names) if lists is None else len(lists.arms) // len(self)
        size = max(min(_MAX_CHUNK_ROWS, _MAX_CHUNK_ELEMENTS // row_width), 1)
        return (slice(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def select_rows(self, rows: IndexArray) -> Self:
        """Return a copy with these rows' arms, propensities and outcomes. Its other fields are unchanged."""
        return replace(
            self,
            arms=self.arms[rows],
            propensities=self.propensities[rows],
            counts=None if self.counts is None else self.counts[rows],
            rewards=self.rewards[rows],
            reward_squares=self.reward_squares[rows],
        )

    @cached_property
    def outcome_count(self) -> float:
        return len(self) if self.counts is None else float(self.counts.sum())

    @cached_property
    def mean_reward(self) -> float:
        return float(self.rewards.sum()) / self.outcome_count

    @cached_property
    def is_uniform(self) -> bool:
        """Whether all propensities are about equal, as in an even split."""
        return bool(self.propensities.max() <= _MAX_UNIFORM_RATIO * self.propensities.min())

    @cached_property
    def traffic_shares(self) -> Floats:
        """Each arm's fraction of the outcomes."""
        totals = np.zeros(len(self.arm_names))
        for rows in self.iter_chunks():
            counts = None if self.counts is None else self.counts[rows]
            totals += np.bincount(self.arms[rows].astype(np.intp), counts, len(totals))
        return totals / self.outcome_count

    @cached_property
    def reward_range(self) -> RewardRange:
        """0 and 1, or for amounts, typical values of the low and high outcomes that dominate the variance."""
        if self.is_binary:
            return RewardRange(0.0, 1.0)
        mean = self.mean_reward
        if self.counts is None:
            return RewardRange(mean - self._compute_tail_distance(-1), mean + self._compute_tail_distance(1))
        # Sums hide the extremes, so model the rewards as rare amounts of one size.
        variance = max(float(self.reward_squares.sum()) / self.outcome_count - mean**2, 0.0)
        standard_deviation = variance**0.5
        upper_distance = max(standard_deviation, variance / max(mean, standard_deviation / 100, 1e-300))
        return RewardRange(mean - standard_deviation, mean + upper_distance)

    def _compute_tail_distance(self, sign: int) -> float:
        """Return the mean distance from `mean_reward` on one side, weighted by the squared distance."""
        cube_sum = square_sum = 0.0
        for rows in self.iter_chunks():
            distances = np.maximum(sign * (self.rewards[rows] - self.mean_reward), 0)
            cube_sum += sum_products(distances**2, distances)
            square_sum += sum_products(distances, distances)
        return cube_sum / max(square_sum, 1e-300)


def read_log(
    outcomes: Outcomes,
    stated_types: Mapping[str, Any],
    target_columns: list[str],
    arms: Iterable[Any] | None,
    *,
    fixed_split: bool,
) -> Log:
    """Unless its type is stated, a field is `float` if its column is numeric, and otherwise `str`."""
    roles = outcomes.roles
    if (propensity_column := outcomes.assign_probability_column()) is None:
        if outcomes.table.has_column("probabilities"):  # the split was not a fixed one
            raise roles.build_missing_error("probability")
        outcomes = outcomes.with_note(INFERRED_NOTE)
    roles.check_conflicts("context", outcomes.fields, compatible_role="period")
    roles.check_conflicts(
        "target's probability", map(roles.table.resolve_column, target_columns), compatible_role="probability"
    )
    if outcomes.counts is not None:
        if (outcomes.counts == 0).all():
            raise KujiError(f"{outcomes.table.source} has no outcomes")
        outcomes = outcomes.drop_rows(outcomes.counts == 0)
    outcomes, slots = _drop_incomplete_rankings(_restore_draw_order(outcomes))
    table = outcomes.table
    field_types = {table.resolve_column(name): stated_type for name, stated_type in stated_types.items()}
    field_types = {
        name: field_types.get(name) or (float if table.is_numeric(name) else str) for name in outcomes.fields
    }
    if propensity_column is None:
        propensities = infer_propensities(outcomes, slots, fixed_split=fixed_split)
    else:  # any positive propensity is valid here, because the estimators bound the weights themselves
        propensities = read_propensities(table, propensity_column, min_propensity=math.ulp(0.0))

    arm_names = logged_arm_names = get_category_names(outcomes.arms)
    if arms is not None:
        listed_names = match_names(map(str, arms), logged_arm_names)
        is_unlisted = ~outcomes.arms.cast(pl.String).is_in(listed_names)
        table.reject(is_unlisted, outcomes.arms.name, "is not among the arms that were listed")
        arm_names = list(dict.fromkeys(logged_arm_names + listed_names))
    arm_indices, rewards = outcomes.arms.to_physical().to_numpy(), outcomes.rewards.to_numpy()
    counts = None if outcomes.counts is None or (outcomes.counts == 1).all() else outcomes.counts.to_numpy()
    if slots is not None and slots.rankings is None:  # then each probability is taken to be marginal
        slots = None
    arm_names, support = read_support(table, arm_names, arm_indices, counts, outcomes.arms.name, slots)
    return Log(
        table=table,
        source_row_count=outcomes.source_row_count,
        arm_column=outcomes.arms.name,
        arm_names=arm_names,
        has_outcomes=np.arange(len(arm_names)) < len(logged_arm_names),
        arms=arm_indices,
        propensities=propensities.to_numpy(),
        counts=counts,
        rewards=rewards,
        reward_squares=rewards if outcomes.is_binary else outcomes.compute_reward_squares().to_numpy(),
        is_binary=outcomes.is_binary,
        context=field_types,
        support=support,
        slots=slots,
        sampling_weights=read_sampling_weights(table),
    )


def _restore_draw_order(outcomes: Outcomes) -> Outcomes:
    """Sort an export of rankings by its ids, which ascend in the order of drawing."""
    table = outcomes.table
    if not (has_rankings(table) and list_outcome_columns(table) and "id" in table.columns):
        return outcomes
    ids = table.text("id")
    is_renumbered = ids.str.len_bytes().n_unique() > 1  # then their order as text means nothing
    return outcomes if is_renumbered or ids.is_sorted() else outcomes.select_rows(ids.arg_sort())


def _drop_incomplete_rankings(outcomes: Outcomes) -> tuple[Outcomes, Slots | None]:
    """A row cannot be weighted without the earlier rows of its ranking."""
    slots = read_slots(outcomes)
    if slots is None or slots.rankings is None or slots.is_complete.all():
        return outcomes, slots
    if not slots.is_complete.any():
        raise outcomes.roles.build_error(
            "every ranking lacks an earlier slot, on which its probabilities are conditional: keep all "
            "slots, or only the first"
        )
    is_incomplete = pl.Series(~slots.is_complete)
    note = f"skipped {format_count(int(is_incomplete.sum()), 'row')} of rankings that lack an earlier slot"
    outcomes = outcomes.drop_rows(is_incomplete).with_note(note)
    return outcomes, read_slots(outcomes)
