"""Converts outcomes to a `Sample`: one row for each decision, with binned context and a weight."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from kuji.analysis.evaluate.randomization import infer_propensities
from kuji.analysis.evaluate.support import read_dense_support
from kuji.analysis.numerics import IndexArray
from kuji.analysis.propensities import read_propensities
from kuji.analysis.targeting.fields import Codes, Field, fit_field
from kuji.arrays import Flags, Floats
from kuji.errors import KujiError
from kuji.tables import Table
from kuji.tables.logs import list_outcome_columns, reject_later_slots
from kuji.tables.outcomes import Outcomes
from kuji.tables.outcomes.roles import format_count
from kuji.tables.table import get_category_names

MAX_ARMS = 100
MAX_FIELDS = 200
MAX_EXPANDED_OUTCOMES = 20_000_000


@dataclass(frozen=True)
class Sample:
    """The arrays have a row for each outcome.

    Attributes:
        fields: The context fields.
        codes: Each row's bin, by field and row.
        arm_names: The arms, which `arms` indexes.
        arms: Each row's arm.
        rewards: Each row's reward.
        weights: The inverse of each row's propensity.
        is_possible: By row and arm, whether the probability was above 0. None if the log does not say.
        has_logged_propensities: False if the propensities are the observed shares.
    """

    fields: list[Field]
    codes: Codes
    arm_names: list[str]
    arms: IndexArray
    rewards: Floats
    weights: Floats
    is_possible: Flags | None
    has_logged_propensities: bool

    def __len__(self) -> int:
        return len(self.arms)

    def select_rows(self, rows: slice | IndexArray) -> Self:
        return replace(
            self,
            codes=self.codes[:, rows],
            arms=self.arms[rows],
            rewards=self.rewards[rows],
            weights=self.weights[rows],
            is_possible=None if self.is_possible is None else self.is_possible[rows],
        )


def select_outcomes(outcomes: Outcomes) -> Outcomes:
    """Validate the context fields, and drop the rows that say nothing about a choice among arms."""
    roles = outcomes.roles
    if not outcomes.fields:
        raise roles.build_error(
            "name the columns to target on with --context: only those that were known before each decision"
        )
    if len(outcomes.fields) > MAX_FIELDS:
        raise roles.build_error(f"targeting takes at most {MAX_FIELDS} fields, not {len(outcomes.fields):,}")
    for name in list_outcome_columns(outcomes.table):
        if name in outcomes.fields:
            raise roles.build_error(
                f"column {name!r} was unknown before the decision, so it cannot be context"
            )
    if outcomes.counts is not None:
        if (outcomes.counts == 0).all():
            raise roles.build_error("there are no outcomes")
        outcomes = outcomes.drop_rows(outcomes.counts == 0)
    return _drop_returning_holdout(outcomes)


def read_sample(outcomes: Outcomes, stated_types: Mapping[str, Any], *, fixed_split: bool) -> Sample:
    """Unless `stated_types` has its type, a field is numeric if its column is."""
    roles = outcomes.roles
    table, arm_names = outcomes.table, get_category_names(outcomes.arms)
    reject_later_slots(table, "targeting")
    if len(arm_names) > MAX_ARMS:
        raise roles.build_error(f"targeting takes at most {MAX_ARMS} arms, not {len(arm_names):,}")
    if len(arm_names) < 2:
        raise roles.build_error(f"targeting needs outcomes of two arms, but only {arm_names[0]!r} has any")

    if propensity_column := outcomes.assign_probability_column():
        propensities = read_propensities(table, propensity_column).to_numpy()
    else:
        propensities = infer_propensities(outcomes, None, fixed_split=fixed_split).to_numpy()
    arms = outcomes.arms.to_physical().to_numpy()
    counts = None if outcomes.counts is None or (outcomes.counts == 1).all() else outcomes.counts.to_numpy()
    _, support = read_dense_support(table, arm_names, arms, counts, outcomes.arms.name)
    is_possible = support.is_eligible if support.is_possible is None else support.is_possible

    types = {table.resolve_column(name): stated_type for name, stated_type in stated_types.items()}
    fitted_fields = [
        fit_field(table, name, counts, is_numeric=_is_numeric_field(table, name, types.get(name)))
        for name in outcomes.fields
    ]
    sample = Sample(
        fields=[field for field, _ in fitted_fields],
        codes=np.stack([codes for _, codes in fitted_fields]),
        arm_names=arm_names,
        arms=arms.astype(np.intp),
        rewards=outcomes.rewards.to_numpy(),
        weights=1 / propensities,
        is_possible=None if is_possible is None else is_possible[:, : len(arm_names)],
        has_logged_propensities=propensity_column is not None,
    )
    return sample if counts is None else _expand_totals(sample, counts, outcomes)


def _is_numeric_field(table: Table, name: str, stated_type: type | None) -> bool:
    dtype = table.frame[name].dtype
    if stated_type is None and dtype.is_temporal():
        raise KujiError(
            f"{table.source}: column {name!r} holds times: convert it to a number, such as an age"
        )
    return stated_type is float if stated_type else dtype != pl.Boolean and table.is_numeric(name)


def _drop_returning_holdout(outcomes: Outcomes) -> Outcomes:
    """After its first decision, a unit in a holdout with one arm had no chance of any other arm."""
    table = outcomes.table
    if "holdout" not in list_outcome_columns(table):
        return outcomes
    is_fixed = (table.numbers("holdout", missing=True).fill_null(0) == 1) & (
        table.numbers("probability") == 1
    )
    if not is_fixed.any() or is_fixed.all():
        return outcomes
    note = f"skipped {format_count(int(is_fixed.sum()), 'repeated decision')} in the holdout"
    return outcomes.drop_rows(is_fixed).with_note(note)


def _expand_totals(sample: Sample, counts: Floats, outcomes: Outcomes) -> Sample:
    """Return a row for each outcome of binary totals, so that a total can be divided among the folds."""
    if not outcomes.is_binary:
        raise outcomes.roles.build_error("targeting needs a row for each amount, not sums of amounts")
    if counts.sum() > MAX_EXPANDED_OUTCOMES:
        raise outcomes.roles.build_error(
            f"targeting takes totals of at most {MAX_EXPANDED_OUTCOMES:,} outcomes, not {counts.sum():,.0f}"
        )
    repeats = counts.round().astype(np.intp)
    rows = np.repeat(np.arange(len(sample)), repeats)
    indices_in_total = np.arange(len(rows)) - (repeats.cumsum() - repeats)[rows]
    is_rewarded = indices_in_total < sample.rewards.round()[rows]
    return replace(sample.select_rows(rows), rewards=is_rewarded.astype(float))
