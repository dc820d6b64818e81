"""Infers the columns of a metric's table from its name, so that no click is taken for an unsubscription."""

import re
from collections.abc import Collection, Iterable

from kuji.errors import KujiError
from kuji.experiments.ingest import event_types, reward_columns
from kuji.experiments.ingest.event_types import EventColumn
from kuji.tables import Table
from kuji.tables.roles import normalize_column_name
from kuji.tables.timestamps import contains_dates

_GENERIC_VALUE_NAME = re.compile("reward|value|amount")
_TIME_SUFFIX = r"(at|on|time|timestamp|date|datetime)\(?(utc)?\)?"


def infer_value_column(
    table: Table, used_columns: Collection[str], metric: str, is_binary: bool
) -> str | None:
    """Return None if each row is one occurrence of a binary metric. Raises `KujiError` if it is ambiguous."""
    names = reward_columns.list_post_decision_columns(table, used_columns)
    matches = (
        [name for name in names if name == metric]
        or _select_names(names, metric)
        or [name for name in names if _GENERIC_VALUE_NAME.fullmatch(normalize_column_name(name))]
        or (_select_names(names, metric, _TIME_SUFFIX) if is_binary else [])
    )
    if len(matches) == 1:
        return matches[0]
    unused_columns = reward_columns.list_unused_columns(table, used_columns)
    candidates = matches or [name for name in unused_columns if reward_columns.could_be_reward(table, name)]
    if is_binary and not candidates:
        return None
    advice = ", or give --value 1 if every row counts" if is_binary else ""
    alternatives = f" (perhaps {' or '.join(map(repr, candidates))})" if candidates else ""
    raise KujiError(
        f"{table.source}: name the column of metric {metric!r} with --reward{alternatives}{advice}"
    )


def infer_time_column(
    table: Table, used_columns: Collection[str], value_column: str | None, metric: str, is_binary: bool
) -> str | None:
    """Return the column with the metric's times, such as unsubscribed_at.

    An amount may also have the time of a purchase. The time of a click or an open is never another metric's.
    """
    if value_column and contains_dates(table, value_column):
        return value_column
    names = reward_columns.list_post_decision_columns(table, used_columns)
    matches = _select_names(names, metric, _TIME_SUFFIX)
    if not (matches or is_binary):
        times = filter(reward_columns.is_action_time_name, names)
        matches = [name for name in times if re.match("order|purchas|conver", normalize_column_name(name))]
    return reward_columns.select_time_column(table, matches)


def reject_other_events(
    table: Table, used_columns: Collection[str], event_columns: Iterable[EventColumn], metric: str
) -> None:
    """Raise `KujiError` if a column of event types has any but the metric's."""
    columns = {column.name: column for column in event_columns}
    for name in reward_columns.list_unused_columns(table, {*used_columns, *columns}):
        column = EventColumn(name, table.text(name).drop_nulls().unique(maintain_order=True))
        if event_types.is_event_column_name(name) and _select_names(column.types, metric):
            columns[name] = column
    for column in columns.values():
        if len(matches := _select_names(column.types, metric)) < len(column.types):
            condition = event_types.format_condition(column.name, matches[0] if matches else "VALUE")
            raise KujiError(
                f"{table.source}: {event_types.describe_types(column)}: select the rows of metric "
                f"{metric!r}, as in --where {condition}"
            )


def reject_metric_as_objective(
    table: Table, used_columns: Collection[str], reward_column: str | None, metrics: Iterable[str]
) -> None:
    """Raise `KujiError` if the inferred `reward_column`, or without one any column, is named for a metric."""
    names = (
        [reward_column] if reward_column else reward_columns.list_post_decision_columns(table, used_columns)
    )
    for metric in metrics:
        if matches := _select_names(names, metric, f"({_TIME_SUFFIX})?"):
            raise KujiError(
                f"{table.source}: column {matches[0]!r} suggests the metric {metric!r}: give --metric "
                f"{metric!r}, or for the objective, --reward or --value"
            )


def _select_names(names: Iterable[str], metric: str, suffix: str = "") -> list[str]:
    """Return the names that are forms of the metric's, such as is_unsubscribed, followed by `suffix`."""
    stem = re.sub("(?<=...)(e[sd]?|s)$", "", normalize_column_name(metric))
    pattern = re.compile(rf"(has|is|did|total|num)?{re.escape(stem)}(e[sd]?|s)?(count)?\??{suffix}")
    return [name for name in names if pattern.fullmatch(normalize_column_name(name))]
