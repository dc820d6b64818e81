"""`read_outcomes`: the steps from a table to its meaning, in order."""

from dataclasses import replace

import polars as pl

from kuji.errors import KujiError
from kuji.tables.logs import flag_unclosed_rows, list_context_columns, read_live_arms, read_sampling_weights
from kuji.tables.outcomes.context import select_fields
from kuji.tables.outcomes.count_column import infer_count_column
from kuji.tables.outcomes.events import Events, find_events, read_event_outcomes
from kuji.tables.outcomes.key_columns import (
    check_single_test,
    infer_arm_column,
    infer_period_columns,
    infer_unit_column,
)
from kuji.tables.outcomes.measures import read_measures
from kuji.tables.outcomes.options import OutcomeOptions
from kuji.tables.outcomes.result import Outcomes
from kuji.tables.outcomes.reward_column import (
    check_single_metric,
    has_reward_column,
    infer_reward_column,
    is_rate_column,
)
from kuji.tables.outcomes.roles import ColumnRoles, format_count
from kuji.tables.outcomes.running_totals import resolve_running_totals
from kuji.tables.outcomes.units import merge_unit_rows
from kuji.tables.outcomes.wide import unpivot_arms
from kuji.tables.table import Table
from kuji.tables.totals import drop_totals_rows

_MAX_SAMPLING_Z_SCORE = 4


def read_outcomes(table: Table, options: OutcomeOptions) -> Outcomes:
    """Settle what a table's rows and columns are, and read them as outcomes or as totals of outcomes.

    Args:
        table: Rows of outcomes, events, totals or running totals, or a column for each arm.
        options: What the caller states. The rest is inferred from the columns' names and values.

    Returns:
        The outcomes. `Table.locate_rows` of their table gives indices into `table` without its totals rows.

    Raises:
        KujiError: A cell is invalid, a column is missing, or two readings would give different answers.
    """
    # A bandit may have an arm called Total, and rejects any other by name.
    table = (table if options.is_history else drop_totals_rows(table)).reset_row_indices()
    source_row_count, live_arms = len(table), read_live_arms(table)
    if (is_unclosed := flag_unclosed_rows(table)).any():
        note = f"skipped {format_count(int(is_unclosed.sum()), 'decision')} without an outcome"
        table = table.drop_rows(is_unclosed).with_note(note)
    roles = _assign_named_roles(table, options)
    if not len(table):
        raise KujiError(f"{table.source} has no rows")

    events = _find_rewarded_events(roles)
    has_arm_columns = False
    if not options.arm:
        if (arm := infer_arm_column(roles)) is None:
            if (long_table := unpivot_arms(roles)) is None:
                raise roles.build_missing_error("arm")
            roles, arm, has_arm_columns = _assign_named_roles(long_table, options), "arm", True
            events = None
        roles.assign_role("arm", arm)
    if not options.is_history:
        check_single_test(roles)
    if (
        options.unit is None
        and not options.count
        and (unit := infer_unit_column(roles, has_events=events is not None))
    ):
        roles.assign_role("unit", unit)

    if events:
        is_event_named = options.reward is not None and not roles.table.has_column(options.reward)
        outcomes = read_event_outcomes(roles, events, options.reward if is_event_named else None)
    else:
        outcomes = _read_figures(roles)
    outcomes = resolve_running_totals(select_fields(outcomes))
    if not options.applies_sampling_weights:
        _check_sampling_bias(outcomes)
    return replace(
        outcomes, has_arm_columns=has_arm_columns, source_row_count=source_row_count, live_arms=live_arms
    )


def _assign_named_roles(table: Table, options: OutcomeOptions) -> ColumnRoles:
    """A named reward that is no column is left for later: it may be an event, or a column of each arm."""
    fields = [*map(table.resolve_column, options.context or ()), *list_context_columns(table)]
    roles = ColumnRoles(table, options, list(dict.fromkeys(fields)))
    for role in "arm", "reward", "count", "unit", "probability", "period", "slot":
        name = getattr(options, role)
        if name is not None and name is not False and (role != "reward" or table.has_column(name)):
            roles.assign_role(role, name)
    return roles


def _find_rewarded_events(roles: ColumnRoles) -> Events | None:
    """Return the events, if the reward is one of them. A column of rewards takes precedence."""
    named_column = roles.get_column("reward")
    if roles.options.reward is None and has_reward_column(roles):
        return None
    if (events := find_events(roles, named_column)) is not None:
        roles.roles_by_column[events.names.name] = "event"
    return events


def _read_figures(roles: ColumnRoles) -> Outcomes:
    """Read a table that has a column of rewards or rates."""
    options = roles.options
    if (reward := infer_reward_column(roles) if options.reward is None else options.reward) is None:
        raise roles.build_missing_error("reward")
    reward = roles.assign_role("reward", reward)
    check_single_metric(roles, reward)
    is_rate = is_rate_column(roles, reward)
    if options.count is None and (count := infer_count_column(roles, reward, is_rate=is_rate)):
        roles.assign_role("count", count)
    if is_rate and not roles.get_column("count"):
        raise roles.build_missing_error("count")
    outcomes = read_measures(roles, is_rate=is_rate)
    has_unit = roles.get_column("unit") is not None
    is_summed = outcomes.counts is not None and not has_unit
    outcomes = replace(outcomes, period_columns=infer_period_columns(roles, is_summed=is_summed))
    return merge_unit_rows(outcomes) if has_unit else _drop_empty_periods(outcomes)


def _drop_empty_periods(outcomes: Outcomes) -> Outcomes:
    """Drop the rows with a count of 0, except those that declare a new arm or state a probability."""
    counts = outcomes.counts
    if counts is None or outcomes.roles.has_probabilities or not (counts == 0).any():
        return outcomes
    rows = pl.DataFrame({"arm": outcomes.arms, "count": counts})
    has_traffic = pl.col("count").sum().over("arm") > 0
    is_empty = rows.select((pl.col("count") == 0) & has_traffic).to_series()
    if not is_empty.any():
        return outcomes
    return outcomes.drop_rows(is_empty).with_note(
        f"skipped {format_count(int(is_empty.sum()), 'row')} with a count of 0"
    )


def _check_sampling_bias(outcomes: Outcomes) -> None:
    """Raise `KujiError` if the probability of being left out of the log depends on the reward."""
    if (weights := read_sampling_weights(outcomes.table)) is None or outcomes.counts is not None:
        return
    rows = pl.DataFrame({"arm": outcomes.arms, "reward": outcomes.rewards, "weight": weights})
    values = pl.col("reward", "weight")
    residuals = rows.select((values - values.mean().over("arm")).round(12))
    z_score = residuals.select(pl.corr("reward", "weight")).item() * len(rows) ** 0.5
    if abs(z_score) > _MAX_SAMPLING_Z_SCORE:
        raise outcomes.roles.build_error(
            "column 'pdrop' depends on the reward, so the rates of the logged rows are biased: use "
            "`evaluate`, which weights by it, or remove the column to use the rows as they are"
        )
