"""Recognizes an export that has a row for each event, such as a delivery, an open, a click or a bounce."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from kuji.errors import KujiError
from kuji.tables import Table
from kuji.tables.roles import normalize_column_name

_PREFIX, _SUFFIX = (
    r"(?i)^(?:(?:e-?mail|message|link|sms|メール|リンク).?)?",
    r"(?:.(?:e-?mail|message|link|sms))?$",
)
_CLICK = rf"{_PREFIX}(?:(?:ge)?[ck]lic\w{{0,4}}|クリック){_SUFFIX}"
_ACTION = rf"{_PREFIX}(?:(?:open|conver[st]|purchase)\w{{0,3}}|geöffnet|開封|購入){_SUFFIX}"
_DELIVERY = (
    rf"{_PREFIX}(?:deliver\w{{0,3}}|sen[dt]|received|processed"
    rf"|zugestellt|gesendet|配信|送信)(?:済み?)?{_SUFFIX}"
)
_FAILURE = (
    rf"{_PREFIX}(?:(?:not.?|un)(?:click|open|convert|deliver|sen[dt]|subscribe)\w{{0,3}}"
    rf"|(?:hard.?|soft.?)?bounce\w?|fail\w{{0,3}}"
    rf"|dropped|deferred|spam.?report|complaint|バウンス|不達|配信停止){_SUFFIX}"
)
_EVENT_COLUMN_NAME = re.compile(r"(event|record|activity)(type|name)?|type|action|status|イベント名?")
_MIN_EVENT_FRACTION = 0.5  # under any other name; a column of subjects may have one that is called "Open"
_MAX_LISTED_TYPES = 5


class EventColumn(NamedTuple):
    name: str
    types: pl.Series  # its distinct values

    def select_types(self, *patterns: str) -> list[str]:
        return self.types.filter(
            self.types.str.contains("|".join(f"(?:{each})" for each in patterns))
        ).to_list()

    def list_responses(self) -> list[str]:
        """Return the types of clicks, and then those of other actions."""
        return self.select_types(_CLICK) + self.select_types(_ACTION)


def is_event_column_name(name: str) -> bool:
    return bool(_EVENT_COLUMN_NAME.fullmatch(normalize_column_name(name)))


def find_event_columns(table: Table, names: Iterable[str]) -> list[EventColumn]:
    """Return those of the columns `names` that hold types of events."""
    columns = []
    for name in names:
        if table.frame[name].dtype not in (pl.String, pl.Categorical, pl.Enum):
            continue
        cells = table.clear_placeholders(name).text(name).drop_nulls()
        column = EventColumn(name, cells.unique(maintain_order=True))
        event_types = column.select_types(_CLICK, _ACTION, _DELIVERY, _FAILURE)
        is_named = is_event_column_name(name) and column.list_responses()
        if is_named or (event_types and cells.is_in(event_types).sum() >= _MIN_EVENT_FRACTION * len(cells)):
            columns.append(column)
    return columns


def reject_other_events(table: Table, columns: Iterable[EventColumn], *, has_value: bool) -> None:
    """Raise `KujiError` unless every row is a click, or with `has_value`, every row is of one type."""
    for column in columns:
        clicks = column.select_types(_CLICK)
        if len(clicks) == len(column.types) or (has_value and len(column.types) == 1):
            continue
        if suggestions := column.list_responses():
            advice = f"select the rewards, as in --where {format_condition(column.name, suggestions[0])}"
        else:
            advice = "if they are the rewards, select them with --where"
        raise KujiError(f"{table.source}: {describe_types(column)}, which are not all clicks: {advice}")


def reject_mixed_events(table: Table, columns: Iterable[EventColumn]) -> None:
    """Raise `KujiError` if a column has both responses, and deliveries or failures."""
    mixed_columns = (
        column for column in columns if column.list_responses() and column.select_types(_DELIVERY, _FAILURE)
    )
    reject_other_events(table, mixed_columns, has_value=False)


def reject_event_as_reward(table: Table, columns: Iterable[EventColumn], reward_name: str) -> None:
    """Raise `KujiError` if `reward_name` is a type of event, or a column with several types."""
    for column in columns:
        if not table.has_column(reward_name):
            matches = [name for name in column.types if name.lower() == reward_name.lower()]
        elif table.resolve_column(reward_name) == column.name and len(column.types) > 1:
            matches = column.list_responses()
        else:
            continue
        if matches:
            raise KujiError(
                f"{table.source}: {describe_types(column)}: in place of --reward, select the rewards, as in "
                f"--where {format_condition(column.name, matches[0])}"
            )


def reject_delivery_events(table: Table, columns: Iterable[EventColumn]) -> None:
    """Raise `KujiError` if some rows are deliveries, opens or clicks, which must not be cancelled."""
    for column in columns:
        if column.select_types(_CLICK, _ACTION, _DELIVERY):
            failures = sorted(column.select_types(_FAILURE), key=lambda text: "bounce" not in text.lower())
            condition = format_condition(column.name, failures[0] if failures else "VALUE")
            raise KujiError(
                f"{table.source}: {describe_types(column)}, which suggests that some of these were shown: "
                f"select the rows to cancel, as in --where {condition}"
            )


def describe_types(column: EventColumn) -> str:
    return f"column {column.name!r} has the events {', '.join(map(repr, column.types[:_MAX_LISTED_TYPES]))}"


def format_condition(column: str, value: str) -> str:
    condition = f"{column}={value}"
    return repr(condition) if " " in condition else condition
