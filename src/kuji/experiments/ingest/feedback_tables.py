"""Reads a table of rewards or cancellations, and validates all of it before any is stored."""

import os
from collections.abc import Iterable, Mapping
from itertools import repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

import polars as pl

from kuji.bandit.rewards import read_reward
from kuji.errors import KujiError
from kuji.experiments import times
from kuji.experiments.commands.imports import Decisions, ImportCommand
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.ingest import event_types, import_checks, metric_columns, reward_columns
from kuji.experiments.ingest.key_columns import KeyColumn, find_key_column, read_key_column
from kuji.experiments.store import ExperimentStore
from kuji.experiments.transaction import Transaction
from kuji.tables import ReadOptions, Table, TableLike, read_table
from kuji.tables.filters import parse_conditions
from kuji.tables.timestamps import read_timestamps
from kuji.validation import to_list


class RewardOptions(NamedTuple):
    """The arguments of `Experiment.reward_many`. A column that is None is inferred."""

    unit_column: str | None = None
    id_column: str | None = None
    reward_column: str | None = None
    event_column: str | None = None
    time_column: str | Literal[False] | None = None
    value: float | None = None
    metric: str | None = None


class FeedbackTable(NamedTuple):
    """A command with an event for each row, and the columns that were used."""

    command: ImportCommand
    key_column: KeyColumn
    reward_column: str | None = None
    time_column: str | None = None


def read_rewards(
    store: ExperimentStore, source: TableLike, options: RewardOptions, read_options: ReadOptions
) -> FeedbackTable:
    """Read the table of `Experiment.reward_many`."""
    metric, is_binary = options.metric, store.settings.is_metric_binary(options.metric)
    key_column = find_key_column(
        store, read_table(source, **read_options), options.unit_column, options.id_column
    )
    table, value = key_column.table, options.value
    used_columns = {key_column.name, *store.settings.fields}
    filtered_columns = _list_filtered_columns(table, read_options)
    type_columns = event_types.find_event_columns(
        table, reward_columns.list_unused_columns(table, used_columns)
    )
    unfiltered_columns = [column for column in type_columns if column.name not in filtered_columns]
    if options.reward_column is not None:
        event_types.reject_event_as_reward(table, type_columns, options.reward_column)
    reward_column, event_column, time_column = (
        None if name is None or name is False else table.resolve_column(name)
        for name in (options.reward_column, options.event_column, options.time_column)
    )
    if reward_column is not None and value is not None:
        raise KujiError("give a column of rewards or one value for all, and not both")
    if key_column.name in (reward_column, event_column, time_column):
        raise KujiError(
            f"{table.source}: column {key_column.name!r} holds the units or ids, and nothing else"
        )
    used_columns |= {*filtered_columns, *filter(None, [event_column])}

    if reward_column is None and value is None:
        other_columns = used_columns | {column.name for column in type_columns}
        if metric is None:
            reward_column = _infer_reward_column(table, other_columns, time_column, is_binary)
            metric_columns.reject_metric_as_objective(
                table, other_columns, reward_column, store.settings.metrics
            )
        else:
            reward_column = metric_columns.infer_value_column(table, other_columns, metric, is_binary)
    if reward_column is None and metric is None:
        event_types.reject_other_events(table, unfiltered_columns, has_value=value is not None)
    elif reward_column is None and metric is not None:
        metric_columns.reject_other_events(table, used_columns, unfiltered_columns, metric)
    values = _read_values(table, reward_column, value, is_binary, metric)
    if reward_column and values.min() != 0:  # the column does not distinguish the events
        event_types.reject_mixed_events(table, unfiltered_columns)
    keys = read_key_column(table, key_column.name)
    event_keys = (
        read_key_column(table, event_column, allow_missing=True) if event_column else [None] * len(table)
    )
    if reward_column and not is_binary:
        _reject_conflicting_amounts(key_column, keys, event_keys, values, reward_column, event_column)
        if event_column is None:
            order_column = reward_columns.find_order_id_column(table, used_columns)
            detail_columns = reward_columns.list_post_decision_columns(table, {*used_columns, reward_column})
            _reject_distinct_orders(table, keys, values, [order_column] if order_column else detail_columns)

    has_action_times = False
    if options.time_column is None:
        if metric is None:
            time_column = reward_columns.infer_action_time_column(table, used_columns, reward_column)
        else:
            time_column = metric_columns.infer_time_column(
                table, used_columns, reward_column, metric, is_binary
            )
        has_action_times = time_column is not None
        time_column = time_column or reward_columns.infer_row_time_column(
            table, used_columns, has_events=bool(type_columns or event_column)
        )
    elif time_column:
        has_action_times = reward_columns.is_action_time_name(time_column)
    time_fields, timestamps = [], None
    if time_column:
        now = store.database.clock.get_current_time()
        plausible_range = store.record.created_at - times.DAY, now + times.DAY
        try:
            timestamps = read_timestamps(table, time_column, plausible_range)
        except KujiError as error:
            if options.time_column:
                raise
            raise KujiError(f"{error}; if these are not the times of the rewards, give --no-at") from None
        time_spans = timestamps.is_date_only.cast(pl.Int64).fill_null(0) * times.DAY
        time_fields = [timestamps.instants.to_list(), time_spans.to_list()]
    events = _build_events(keys, key_column.has_ids, values.to_list(), event_keys, *time_fields)
    has_responses = any(column.list_responses() for column in type_columns)
    is_bare_list = not (reward_column or has_action_times or has_responses) and value is None

    def check_decisions(transaction: Transaction, decisions: Decisions) -> None:
        if is_bare_list:
            import_checks.reject_recipient_list(transaction, table, decisions)
        if time_column and timestamps and timestamps.naive_times.count():
            naive_times = timestamps.naive_times.to_list()
            import_checks.reject_ambiguous_zone(
                transaction, table, time_column, naive_times, events, decisions
            )
        if not is_binary:
            import_checks.reject_miscounted_amounts(transaction, key_column, events, decisions)

    command = ImportCommand("reward", _get_source_name(source), events, check_decisions, metric)
    return FeedbackTable(command, key_column, reward_column, time_column)


def read_cancellations(
    store: ExperimentStore,
    source: TableLike,
    unit_column: str | None,
    id_column: str | None,
    read_options: ReadOptions,
) -> FeedbackTable:
    """Read the table of `Experiment.cancel_many`. In `where`, a column without a value holds flags."""
    flag_columns: list[str] = []
    if (where := read_options.get("where")) is not None and not isinstance(where, Mapping):
        conditions = list(map(str, to_list(where)))
        flag_columns = [condition for condition in conditions if "=" not in condition]
        read_options = {**read_options, "where": [condition for condition in conditions if "=" in condition]}
    key_column = find_key_column(store, read_table(source, **read_options), unit_column, id_column)
    table = key_column.table
    for name in map(table.resolve_column, flag_columns):
        table = table.drop_rows(reward_columns.read_clicks(table, name) == 0)
        table = table.with_note(f"only rows that {name!r} marks")
    if not flag_columns:
        used_columns = {key_column.name, *store.settings.fields, *_list_filtered_columns(table, read_options)}
        unused_columns = reward_columns.list_unused_columns(table, used_columns)
        event_types.reject_delivery_events(table, event_types.find_event_columns(table, unused_columns))
        reward_columns.reject_delivered_rows(table, used_columns)
    events = _build_events(read_key_column(table, key_column.name), key_column.has_ids)
    return FeedbackTable(
        ImportCommand("cancel", _get_source_name(source), events), key_column._replace(table=table)
    )


def _get_source_name(source: TableLike) -> str:
    """Return a file's name without its directory, as valid text."""
    name = Path(source).name if isinstance(source, str | os.PathLike) else "table"
    return name.encode(errors="replace").decode()


def _list_filtered_columns(table: Table, read_options: ReadOptions) -> set[str]:
    return {table.resolve_column(name) for name, _ in parse_conditions(read_options.get("where") or [])}


def _infer_reward_column(
    table: Table, used_columns: set[str], time_column: str | None, is_binary: bool
) -> str | None:
    # A time column with empty cells remains a candidate: it may be the only record of who clicked.
    if time_column is not None and not table.clear_placeholders(time_column).text(time_column).has_nulls():
        used_columns = used_columns | {time_column}
    return reward_columns.infer_reward_column(table, used_columns, is_binary)


def _read_values(
    table: Table, reward_column: str | None, value: float | None, is_binary: bool, metric: str | None
) -> pl.Series:
    if reward_column is None:
        return pl.repeat(
            read_reward(1 if value is None else value, is_binary, metric), len(table), eager=True
        )
    if is_binary:
        return reward_columns.read_clicks(table, reward_column)
    return reward_columns.read_amounts(table, reward_column)


def _build_events(keys: list[str | None], has_ids: bool, *other_fields: Iterable[Any]) -> list[FeedbackEvent]:
    """`other_fields` are columns for the fields of `FeedbackEvent` after `id` and `unit`."""
    ids, units = (keys, repeat(None)) if has_ids else (repeat(None), keys)
    return list(map(FeedbackEvent, ids, units, *other_fields, strict=False))


def _reject_conflicting_amounts(
    key_column: KeyColumn,
    keys: Any,
    event_keys: Any,
    amounts: pl.Series,
    reward_column: str,
    event_column: str | None,
) -> None:
    """Only the first amount for a decision and event key counts, so any others must equal it."""
    rows = pl.DataFrame({"key": keys, "event": event_keys}, {"key": pl.String, "event": pl.String})
    amount = pl.col("amount").replace(0, None)
    first_amount = amount.drop_nulls().first().over("key", "event")
    is_conflicting = rows.with_columns(amount=amounts).select(amount != first_amount).to_series()
    if event_column:
        columns, advice = f"{key_column.name!r} and {event_column!r}", "add them up"
    else:
        columns = repr(key_column.name)
        advice = "name a column that tells them apart, such as the order's id, with --event"
    problem = f"is a second amount for the same {columns}, and would not count: {advice}"
    key_column.table.reject(is_conflicting, reward_column, problem)


def _reject_distinct_orders(
    table: Table, keys: list[str | None], amounts: pl.Series, columns: list[str]
) -> None:
    """Without an event key, equal amounts of two orders would count once. `columns` tell them apart."""
    rows = pl.DataFrame({"key": pl.Series(keys, dtype=pl.String), "has_amount": amounts != 0})
    if not rows.filter("has_amount")["key"].is_duplicated().any():
        return
    order = pl.when("has_amount").then("order")
    for column in columns:
        cells = rows.with_columns(order=table.text(column))
        is_other_order = cells.select(order != order.drop_nulls().first().over("key")).to_series()
        problem = f"is a second order, and would not count: give --event {column!r}, or remove a repeated row"
        table.reject(is_other_order, column, problem)
