"""Decides which columns are context. A column that follows the outcome never is."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import polars as pl

from kuji.tables.logs import list_context_columns, list_declared_fields, list_joined_columns
from kuji.tables.outcomes.result import Outcomes
from kuji.tables.outcomes.roles import format_names, has_text_form
from kuji.tables.outcomes.vocabulary import OUTCOME_NAME, RATE_NAME, matches_name, parse_metric
from kuji.tables.roles import infer_role
from kuji.tables.table import Table

_SAMPLE_ROWS = 200_000
_MAX_LEVELS = 20
_MIN_ARMS_PER_SEGMENT = 1.5  # on average, for a numeric column to be a segment's id
_MIN_SURPRISAL = 12  # in nats, for an empty or full level not to be chance
_MIN_SURPRISAL_IF_NAMED = 40
_FALSE_CELLS = ["", "0", "0.0", "false", "no", "n", "-", "--"]
_TRUE_CELLS = ["1", "1.0", "true", "yes", "y"]
_LOG_COLUMNS = ("probabilities", "late", "late_reward", "reward_squares")


def select_fields(outcomes: Outcomes) -> Outcomes:
    """Set `fields`. Raises `KujiError` if a column that the caller named as context follows the outcome."""
    roles, table = outcomes.roles, outcomes.table
    if roles.options.context is not None:
        named_fields = list(dict.fromkeys(map(table.resolve_column, roles.options.context)))
        roles.check_conflicts("context", named_fields, compatible_role="period")
        declared_fields = named_fields if roles.options.is_history else list_declared_fields(table)
        for name in named_fields:
            if name not in declared_fields and follows_outcome(outcomes, name, is_named=True):
                raise roles.build_error(
                    f"column {name!r} follows the outcome, so it cannot be context: remove it from --context"
                )
        return replace(outcomes, fields=named_fields)
    fields = list_logged_fields(outcomes)
    ignored_columns = [name for name in roles.fields if name not in (*fields, *roles.roles_by_column)]
    if ignored_columns:
        outcomes = outcomes.with_note(f"ignored {format_names(ignored_columns)}, which no decision could use")
    return replace(outcomes, fields=fields)


def list_logged_fields(outcomes: Outcomes) -> list[str]:
    """Return the columns of a kuji log on which its policy may have depended."""
    table = outcomes.table
    declared_fields, joined_columns = list_declared_fields(table), list_joined_columns(table)
    return [
        name
        for name in list_context_columns(table)
        if outcomes.roles.roles_by_column.get(name) in (None, "period")
        and name not in joined_columns
        and (name in declared_fields or not follows_outcome(outcomes, name))
    ]


def find_segment_columns(outcomes: Outcomes, fields: Sequence[str] = ()) -> list[str]:
    """Return the columns that distinguish totals which have the same arm, period and `fields`."""
    if outcomes.counts is None or outcomes.roles.get_column("event"):
        return []
    table, known_columns = outcomes.table, [*outcomes.period_columns, *fields]
    known_keys = (table.frame[name].alias(f"key {name}") for name in dict.fromkeys(known_columns))
    keys = pl.DataFrame([outcomes.arms.alias("arm"), *known_keys])

    @cache
    def count_groups(*columns: str) -> int:
        return keys.with_columns(table.frame[name].alias(f"label {name}") for name in columns).n_unique()

    if (group_count := count_groups()) == len(keys):
        return []
    candidates = [
        name
        for name in outcomes.roles.list_unknown_columns()
        if name not in (*known_columns, *_LOG_COLUMNS)
        and infer_role(name) in (None, "arm", "period", "label")
        and not (table.is_numeric(name) and (parse_metric(name) or matches_name(RATE_NAME, name)))
        and count_groups(name) > group_count
        and not follows_outcome(outcomes, name)
    ]
    segments = [name for name in candidates if not table.is_numeric(name)]
    if count_groups(*segments) < len(keys):
        labelled_keys = keys.with_columns(table.frame[name].alias(f"label {name}") for name in segments)
        segments += [name for name in candidates if _is_segment_id(table.frame[name], labelled_keys)][:1]
    # A column that the others make redundant describes the row, as a status does, and defines no audience.
    group_count = count_groups(*segments)
    for name in sorted(segments, key=lambda name: _rank_redundancy(table, name))[::-1]:
        if count_groups(*(others := [other for other in segments if other != name])) == group_count:
            segments = others
    return segments


def follows_outcome(outcomes: Outcomes, column: str, *, is_named: bool = False) -> bool:
    """Whether the column's name is that of an outcome, or one of its values implies the outcome.

    A real context makes rewards more or less likely, but not certain. It can make them impossible, so that
    is evidence only in a column of yes and no that the caller did not name.
    """
    if not has_text_form(outcomes.table.frame[column].dtype):
        return False
    metric = parse_metric(column)
    is_reward_name = (
        metric is not None and metric.role == "reward" and column.lower().endswith(("ed", "revenue"))
    )
    if not is_named and (is_reward_name or matches_name(OUTCOME_NAME, column)):
        return True
    levels = _count_by_level(outcomes, column)
    outcome_count, rewarded_count = float(levels["count"].sum()), float(levels["rewarded"].sum())
    for is_false, count, rewarded in levels.select("is_false", "count", "rewarded").iter_rows():
        if rewarded == count:
            matching_count = rewarded_count
        elif rewarded == 0 and is_false and not is_named:
            matching_count = outcome_count - rewarded_count
        else:
            continue
        # The probability that so many outcomes, drawn at random, would all be alike.
        surprisal = _compute_log_binomial(outcome_count, count) - _compute_log_binomial(matching_count, count)
        if surprisal > (_MIN_SURPRISAL_IF_NAMED if is_named else _MIN_SURPRISAL):
            return True
    return False


def _compute_log_binomial(total: float, chosen: float) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(max(total - chosen, 0) + 1)


def _count_by_level(outcomes: Outcomes, column: str) -> pl.DataFrame:
    """Return each value's number of outcomes and of nonzero ones. Many values become empty and non-empty."""
    step = len(outcomes.table) // _SAMPLE_ROWS + 1
    sample = Table(outcomes.table.frame[column].gather_every(step).to_frame())
    cells = sample.text(column).str.strip_chars().str.to_lowercase().fill_null("")
    is_false, rewards = cells.is_in(_FALSE_CELLS), outcomes.rewards.gather_every(step)
    if outcomes.counts is None:
        counts, rewarded = pl.repeat(1.0, len(cells), eager=True), (rewards != 0).cast(pl.Float64)
    else:
        counts = outcomes.counts.gather_every(step)
        rewarded = rewards if outcomes.is_binary else (rewards != 0).cast(pl.Float64)
    true_values = cells.filter(~is_false).unique()
    has_many_values = len(true_values) > _MAX_LEVELS
    is_flag = true_values.is_in(_TRUE_CELLS).all() or has_many_values or (cells == "").any()
    rows = pl.DataFrame(
        {"level": is_false if has_many_values else cells, "count": counts, "rewarded": rewarded}
    )
    rows = rows.with_columns(is_false=is_false & is_flag)
    return rows.group_by("level").agg(pl.first("is_false"), pl.sum("count", "rewarded"))


def _rank_redundancy(table: Table, column: str) -> tuple[bool, int]:
    """Columns with empty cells or many values are the likeliest not to be segments."""
    cells = table.clear_placeholders(column).text(column)
    return cells.has_nulls(), cells.n_unique()


def _is_segment_id(cells: pl.Series, keys: pl.DataFrame) -> bool:
    """Whether `cells` completes a unique key with values that arms share, unlike a measure such as spend."""
    keys = keys.with_columns(segment=cells)
    return keys.n_unique() == len(keys) and _MIN_ARMS_PER_SEGMENT * keys.drop("arm").n_unique() <= len(keys)
