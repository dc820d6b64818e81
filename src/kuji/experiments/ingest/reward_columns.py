"""Infers the reward and time columns of a mailer's export, and parses their cells.

Patterns named `_NAME` match normalized column names.
"""

import re
from collections.abc import Collection
from functools import reduce
from operator import or_

import polars as pl

from kuji.bandit.rewards import MAX_AMOUNT
from kuji.errors import KujiError
from kuji.experiments.ingest.key_columns import ASSIGNMENT_COLUMNS, ID_COLUMN
from kuji.tables import Table
from kuji.tables.roles import infer_role, is_money_column, normalize_column_name
from kuji.tables.timestamps import contains_dates, may_contain_timestamps

_ACTIONS = "click|open|conver|purchas|order|reward"
_POSSIBLE_REWARD_NAME = re.compile(
    rf"{_ACTIONS}|revenue|sale|amount|value|spen[dt]|paid|bought|success|sign(ed)?up|outcome|result|respon|repl"
    "|^ctr$|klick|clic|クリック|開封|購入|売上"
)
_BINARY_REWARD_NAME = re.compile(
    r"(has|is|did|total|unique|num)?(click|open|convert|conversion|purchase?)(s|ed|count)?\??"
)
_AMOUNT_NAME = re.compile(r"(amount|value|(order|purchase)(value|total|amount))(\(.*\))?")
_COUNT_NAME = re.compile(r"clicks|opens|conversions|purchases|orders|signups|count|total|num|数")
_UTC_SUFFIX = r"\(?(utc)?\)?"
_TIME_NAME = re.compile(
    rf"at|(first|last|latest)?(?P<action>{_ACTIONS}|クリック|開封|購入|注文)[a-z]{{0,4}}?"
    rf"(?P<suffix>at|on|time|timestamp|date|datetime|日時?)?{_UTC_SUFFIX}"
)
_ROW_TIME_NAME = re.compile(
    rf"((event|activity)?(time|timestamp|datetime|at)|ts|occurred(at)?|(イベント|発生)?日時){_UTC_SUFFIX}"
)
_ROW_DATE_NAME = re.compile(rf"((event|activity)?date|日付){_UTC_SUFFIX}")
_CREATION_TIME_NAME = re.compile(rf"(created|processed)(at|on)?{_UTC_SUFFIX}")
_ORDER_ID_NAME = re.compile(r"(order|transaction|invoice|payment|purchase|event|注文)(id|no|number|番号)")
_DELIVERED_NAME = re.compile(r"(has|is|total|unique)?(delivered|(click|open)(s|ed)?)\??")
_UNDELIVERED_NAME = re.compile(r"bounce|undeliver|fail|cancel|reject")
_DELIVERY_STATUS_NAME = re.compile(rf"{_UNDELIVERED_NAME.pattern}|deliver|sent$|status")

_SPREADSHEET_ERROR_VALUE = r"(?i)^(?:#.+[!?]|[+-]?inf(?:inity)?)$"

# Spellings of booleans that `Table.numbers` does not parse.
_TRUE_MARKS = ["y", "t", "x", "✓", "✔", "ja", "oui", "clicked", "opened", "converted"]
_FALSE_MARKS = ["n", "f", "nein", "non"]
_DIGIT_BY_MARK = dict.fromkeys(_TRUE_MARKS, "1") | dict.fromkeys(_FALSE_MARKS, "0")
_FALSE_CELLS = ["0", "0.0", "false", "no", "いいえ", *_FALSE_MARKS]
_BOOLEAN_CELLS = ["1", "1.0", "true", "yes", "はい", *_TRUE_MARKS, *_FALSE_CELLS]


def infer_reward_column(table: Table, used_columns: Collection[str], is_binary: bool) -> str | None:
    """Return None if the table only lists those who clicked. Raises `KujiError` if it is ambiguous."""
    matches = [
        name
        for name in list_post_decision_columns(table, used_columns)
        if _is_reward_name(name)
        and (_is_amount_name(name) != is_binary or normalize_column_name(name) == "reward")
    ]
    if len(matches) == 1 and not contains_dates(table, matches[0]):
        return matches[0]
    candidates = matches or [
        name for name in list_unused_columns(table, used_columns) if could_be_reward(table, name)
    ]
    if candidates:
        advice = ", or give --value 1 if every row is a click" if is_binary else ""
        raise KujiError(
            f"{table.source}: {' or '.join(map(repr, candidates))} could be the reward: "
            f"name the column with --reward{advice}"
        )
    if not is_binary:
        raise KujiError(
            f"{table.source}: this experiment's rewards are amounts: name their column with --reward"
        )
    return None


def infer_action_time_column(
    table: Table, used_columns: Collection[str], reward_column: str | None
) -> str | None:
    """Return the column, such as clicked_at, with a time for the same action as `reward_column`.

    Raises `KujiError` if there are several, unless one is the time of the first action.
    """
    if reward_column and contains_dates(table, reward_column):
        return reward_column
    reward_action = re.search(_ACTIONS, normalize_column_name(reward_column or "").replace("reward", ""))
    matches = [
        name
        for name in list_post_decision_columns(table, used_columns)
        if (match := _TIME_NAME.fullmatch(normalize_column_name(name)))
        and (not reward_action or match["action"] in (None, reward_action[0]))
        and (match["suffix"] or not match["action"] or contains_dates(table, name))
    ]
    first_times = [name for name in matches if normalize_column_name(name).startswith("first")]
    return select_time_column(table, first_times or matches)


def infer_row_time_column(table: Table, used_columns: Collection[str], *, has_events: bool) -> str | None:
    """Return the column, such as timestamp, with each row's time. Raises `KujiError` if there are several.

    Unless the rows are events, a column such as created_at describes the person.
    """
    for pattern in [_ROW_TIME_NAME, _ROW_DATE_NAME, *([_CREATION_TIME_NAME] if has_events else [])]:
        matches = [
            name
            for name in list_post_decision_columns(table, used_columns)
            if pattern.fullmatch(normalize_column_name(name))
            and table.text(name).count()
            and may_contain_timestamps(table, name)
        ]
        if matches:
            return select_time_column(table, matches)
    return None


def select_time_column(table: Table, candidates: list[str]) -> str | None:
    if len(candidates) > 1:
        raise KujiError(
            f"{table.source}: {' or '.join(map(repr, candidates))} could be the time of the reward: "
            "name the column with --at, or give --no-at"
        )
    return candidates[0] if candidates else None


def find_order_id_column(table: Table, used_columns: Collection[str]) -> str | None:
    names = list_post_decision_columns(table, used_columns)
    return next((name for name in names if _ORDER_ID_NAME.fullmatch(normalize_column_name(name))), None)


def reject_delivered_rows(table: Table, used_columns: Collection[str]) -> None:
    """Raise `KujiError` if a column suggests that some rows were delivered, and so must not be cancelled."""
    cells_by_column = {
        name: _read_lowercase(table, name) for name in list_unused_columns(table, used_columns)
    }
    is_marked = {name: ~cells.is_in(_FALSE_CELLS).fill_null(True) for name, cells in cells_by_column.items()}
    post_decision_columns = list_post_decision_columns(table, used_columns)
    failure_columns = [
        name for name in post_decision_columns if _UNDELIVERED_NAME.search(normalize_column_name(name))
    ]
    has_row_without_failure = (
        bool(failure_columns) and not reduce(or_, (is_marked[name] for name in failure_columns)).all()
    )

    def suggests_delivery(name: str) -> bool:
        cells, normalized_name = cells_by_column[name], normalize_column_name(name)
        if has_row_without_failure and name in failure_columns:
            return True
        if (
            name in post_decision_columns
            and _DELIVERED_NAME.fullmatch(normalized_name)
            and is_marked[name].any()
        ):
            return True
        if _DELIVERY_STATUS_NAME.search(normalized_name) and _is_boolean(cells) and cells.n_unique() > 1:
            return True
        return cells.str.contains("bounce").any() and cells.is_in(["active", "subscribed"]).any()

    if (name := next(filter(suggests_delivery, cells_by_column), None)) is not None:
        raise KujiError(
            f"{table.source}: column {name!r} suggests that some of these were shown: name a column that "
            "marks the rows to cancel with --where, or give a list of those units alone"
        )


def read_clicks(table: Table, column: str) -> pl.Series:
    """Return 0 or 1. An empty cell is 0; a date, or a positive count in a column such as `clicks`, is 1."""
    cells = _read_lowercase(table, column)
    if contains_dates(table, column):
        return cells.is_not_null().cast(pl.Float64)
    if (is_mark := cells.is_in(list(_DIGIT_BY_MARK))).any():
        with_digits = cells.replace(_DIGIT_BY_MARK).zip_with(is_mark, table.text(column))
        table = table.with_columns(with_digits.alias(column))
    clicks = _read_numbers(table, column, expect_integers=True)
    if _COUNT_NAME.search(normalize_column_name(column)):
        table.reject((clicks < 0) | (clicks != clicks.floor()), column, "is not a count")
    else:
        problem = "is not 0 or 1: call a column of counts 'clicks'; amounts need an experiment of amounts"
        table.reject((clicks != 0) & (clicks != 1), column, problem)
    return clicks.clip(0, 1)


def read_amounts(table: Table, column: str) -> pl.Series:
    amounts = _read_numbers(table, column, expect_integers=False)
    table.reject(amounts.abs() >= MAX_AMOUNT, column, f"is too large: the limit is {MAX_AMOUNT:g}")
    return amounts


def _read_numbers(table: Table, column: str, *, expect_integers: bool) -> pl.Series:
    """An empty cell is 0, and so is #N/A, a lookup's result for no match. Other error values are rejected."""
    table.reject(table.text(column).str.contains(_SPREADSHEET_ERROR_VALUE), column, "is not a number")
    numbers = table.clear_placeholders(column).numbers(column, missing=True, expect_integers=expect_integers)
    return numbers.fill_null(0)


def _read_lowercase(table: Table, column: str) -> pl.Series:
    return table.clear_placeholders(column).text(column).str.to_lowercase()


def list_unused_columns(table: Table, used_columns: Collection[str]) -> list[str]:
    """Return the scalar columns, except `used_columns` and those that `assign` added."""
    return [
        name
        for name, dtype in table.frame.schema.items()
        if name not in used_columns
        and name.replace("previous_", "") not in ASSIGNMENT_COLUMNS
        and not dtype.is_nested()
    ]


def list_post_decision_columns(table: Table, used_columns: Collection[str]) -> list[str]:
    """In a file that `assign` wrote, the columns before the id predate the decision, so are no rewards."""
    columns = table.columns
    is_assignment = ID_COLUMN in columns and "probability" in columns
    recipient_columns = columns[: columns.index(ID_COLUMN)] if is_assignment else []
    return list_unused_columns(table, {*used_columns, *recipient_columns})


def _is_amount_name(name: str) -> bool:
    normalized_name = normalize_column_name(name)
    return (
        is_money_column(name) or bool(_AMOUNT_NAME.fullmatch(normalized_name)) or normalized_name == "sales"
    )


def _is_reward_name(name: str) -> bool:
    return (
        infer_role(name) == "reward"
        or _is_amount_name(name)
        or bool(_BINARY_REWARD_NAME.fullmatch(normalize_column_name(name)))
    )


def could_be_reward(table: Table, name: str) -> bool:
    cells, normalized_name = _read_lowercase(table, name), normalize_column_name(name)
    if _is_reward_name(name) or _is_boolean(cells) or ("bounce" in normalized_name and cells.count()):
        return True
    return bool(_POSSIBLE_REWARD_NAME.search(normalized_name)) and (
        cells.has_nulls() or (table.is_numeric(name) and not is_action_time_name(name))
    )


def is_action_time_name(name: str) -> bool:
    match = _TIME_NAME.fullmatch(normalize_column_name(name))
    return bool(match and (match["suffix"] or not match["action"]))


def _is_boolean(cells: pl.Series) -> bool:
    return cells.count() > 0 and cells.drop_nulls().is_in(_BOOLEAN_CELLS).all()
