"""Converts a table to the validated rows that `summarize` takes."""

from dataclasses import dataclass

import polars as pl

from kuji.analysis.propensities import read_propensities
from kuji.analysis.report.audiences import (
    MAX_AUDIENCES,
    MAX_FIELD_CARDINALITY,
    format_audience_name,
    select_audience_fields,
)
from kuji.analysis.report.pairs import MAX_ARMS, check_arm_count
from kuji.analysis.report.periods import infer_periods
from kuji.errors import KujiError
from kuji.tables import Table
from kuji.tables.logs import find_late_metric_column
from kuji.tables.names import read_names
from kuji.tables.outcomes import Outcomes
from kuji.tables.outcomes.context import find_segment_columns, list_logged_fields
from kuji.tables.periods import find_time_column, read_days, read_periods
from kuji.tables.table import get_category_names

_SAMPLE_ROWS = 10_000


@dataclass(frozen=True)
class ReportInput:
    rows: pl.DataFrame
    audience_fields: list[str]
    has_hidden_context: bool  # a logged field varies and is not part of the audience
    has_split_changed: bool  # within a period


def read_report_input(
    outcomes: Outcomes, *, fixed_split: bool, infers_audiences: bool = False, has_items: bool = False
) -> ReportInput:
    """With `infers_audiences`, audiences are selected from the named context fields as from logged ones.

    With `has_items`, the rows are for `report_items`: they have any number of arms, and no `probabilities`.
    """
    table, roles = outcomes.table, outcomes.roles
    arm_count = len(get_category_names(outcomes.arms))
    if not has_items:
        check_arm_count(arm_count)
    columns = _read_reward_columns(outcomes) | _read_propensity_column(outcomes)
    if not has_items and (distributions := _read_distributions(table)) is not None:
        columns.pop("probability", None)
        columns["probabilities"] = distributions
    periods = _read_logged_periods(outcomes, "probabilities" in columns)
    if periods is None and has_items and (arm_count > MAX_ARMS or "probability" in columns):
        periods = _read_item_days(outcomes)
    if periods is not None:
        columns["period"] = periods
    rows = pl.DataFrame(columns)

    if roles.options.context is None or infers_audiences:
        logged_fields = [name for name in outcomes.fields if name not in roles.roles_by_column]
        fields = _select_fields(table, logged_fields or find_segment_columns(outcomes))
    else:
        fields = list(outcomes.fields)
        logged_fields = [
            name for name in list_logged_fields(outcomes) if fields and name not in roles.roles_by_column
        ]
    if fields:
        rows = rows.with_columns(audience=_read_audiences(table, fields))

    has_split_changed = False
    if not (
        fixed_split or arm_count > MAX_ARMS or columns.keys() & {"period", "probability", "probabilities"}
    ):
        time_column = find_time_column(table, roles.list_free_columns()) if outcomes.counts is None else None
        rows, has_split_changed = infer_periods(table, time_column, rows)
        if time_column and "period" in rows.columns:
            roles.assign_role("period", time_column)
    has_hidden_context = any(
        name not in fields and _estimate_cardinality(table, name) > 1 for name in logged_fields
    )
    return ReportInput(rows, fields, has_hidden_context, has_split_changed)


def _read_reward_columns(outcomes: Outcomes) -> dict[str, pl.Series]:
    columns = {"arm": outcomes.arms, "reward": outcomes.rewards}
    if outcomes.counts is not None:
        try:
            squares = outcomes.compute_reward_squares()
        except KujiError:  # the means can still be reported
            squares = outcomes.rewards * float("nan")
        columns |= {"count": outcomes.counts, "reward_squares": squares}
    if (late_rewards := _read_late_rewards(outcomes)) is not None:
        timely_rewards = outcomes.rewards - late_rewards
        columns |= {"reward": timely_rewards, "late_reward": late_rewards}
        if outcomes.counts is not None:
            # If only part of a sum of amounts was late, the timely squares are unknown, so all are kept.
            timely_squares = timely_rewards if outcomes.is_binary else timely_rewards * timely_rewards
            is_exact = (outcomes.counts <= 1) | (timely_rewards == 0) | outcomes.is_binary
            columns["reward_squares"] = timely_squares.zip_with(is_exact & (late_rewards != 0), squares)
    return columns


def _read_late_rewards(outcomes: Outcomes) -> pl.Series | None:
    """`late_reward` is the part that was late. Where it is empty, `late` states whether all of it was."""
    table, late_rewards = outcomes.table, None
    if late_column := find_late_metric_column(table, outcomes.roles.get_column("reward")):
        return table.numbers(late_column, missing=True).fill_null(0)
    if "late" in table.columns:
        is_late = table.numbers("late", missing=True).fill_null(0)
        table.reject((is_late != 0) & (is_late != 1), "late", "is not true or false")
        late_rewards = outcomes.rewards * is_late
    if "late_reward" in table.columns:
        late_parts = table.numbers("late_reward", missing=True)
        if outcomes.is_binary:
            is_out_of_range = (late_parts < 0) | (late_parts > outcomes.rewards)
            table.reject(is_out_of_range, "late_reward", "is not a part of the reward")
        late_rewards = late_parts.fill_null(0 if late_rewards is None else late_rewards)
    return late_rewards


def _read_propensity_column(outcomes: Outcomes) -> dict[str, pl.Series]:
    """An entirely empty column counts as absent."""
    table = outcomes.table
    if (column := outcomes.assign_probability_column()) and table.frame[column].is_not_null().any():
        return {"probability": read_propensities(table, column, outcomes.counts)}
    return {}


def _read_distributions(table: Table) -> pl.Series | None:
    """An entirely empty column counts as absent."""
    if "probabilities" not in table.columns or (cells := table.frame["probabilities"]).is_null().all():
        return None
    table.reject(cells.is_null(), "probabilities", "needs every arm's probability")
    return cells


def _read_item_days(outcomes: Outcomes) -> pl.Series | None:
    """Return the days of a column of times, if there are several."""
    table, roles = outcomes.table, outcomes.roles
    if outcomes.counts is not None or not (column := find_time_column(table, roles.list_free_columns())):
        return None
    days = read_days(table, column)
    if days.has_nulls() or days.n_unique() < 2:
        return None
    roles.assign_role("period", column)
    return days


def _read_logged_periods(outcomes: Outcomes, has_distributions: bool) -> pl.Series | None:
    """Return the period column, or else the days of a kuji log's `time`."""
    table = outcomes.table
    if column := outcomes.assign_period_column():
        periods = (
            read_days(table, column)
            if column == "time" and outcomes.counts is None
            else read_periods(table, column)
        )
        table.reject(periods.is_null(), column, "needs a period")
        return periods
    if has_distributions and "time" in table.columns and not table.head(_SAMPLE_ROWS).is_numeric("time"):
        days = read_days(table, outcomes.roles.assign_role("period", "time"))
        table.reject(days.is_null(), "time", "needs a time")
        return days
    return None


def _select_fields(table: Table, candidates: list[str]) -> list[str]:
    cardinalities = {name: _estimate_cardinality(table, name) for name in candidates}
    return select_audience_fields({name: count for name, count in cardinalities.items() if count > 1})


def _estimate_cardinality(table: Table, column: str) -> int:
    """Return the number of distinct values. It is exact only up to `MAX_FIELD_CARDINALITY`."""
    cells = table.frame[column]
    if cells.dtype.is_nested() or cells.head(_SAMPLE_ROWS).n_unique() > MAX_FIELD_CARDINALITY:
        return MAX_FIELD_CARDINALITY + 1
    return cells.n_unique()


def _read_audiences(table: Table, fields: list[str]) -> pl.Series:
    """Return the name of each row's audience, as an Enum."""
    values = pl.DataFrame({str(index): read_names(table, name) for index, name in enumerate(fields)})
    keys = values.select(
        pl.struct(pl.all().to_physical()).hash() if len(fields) > 1 else pl.first()
    ).to_series()
    first_rows = keys.arg_unique()
    if len(first_rows) > MAX_AUDIENCES:
        raise KujiError(
            f"{table.source}: {', '.join(map(repr, fields))} would make {len(first_rows):,} audiences, and "
            f"a report takes at most {MAX_AUDIENCES}: name fewer columns, or group their values"
        )
    names = [format_audience_name(fields, row) for row in values[first_rows].iter_rows()]
    return keys.replace_strict(keys[first_rows], names, return_dtype=pl.Enum(list(dict.fromkeys(names))))
