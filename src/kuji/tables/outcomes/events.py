"""Reads tables with a row for each event, such as a mailer's deliveries, opens, clicks and bounces."""

import re
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from kuji.tables.outcomes.key_columns import infer_period_columns
from kuji.tables.outcomes.measures import read_arms, read_figures
from kuji.tables.outcomes.result import Outcomes
from kuji.tables.outcomes.roles import ColumnRoles, format_count, format_names
from kuji.tables.outcomes.units import merge_unit_rows, read_unit_keys
from kuji.tables.outcomes.vocabulary import get_family, matches_name
from kuji.tables.roles import normalize_column_name
from kuji.tables.table import get_category_names

_EVENT_COLUMN_NAME = re.compile(
    r"(?:event|record|activity)(?:type|name)?|type|action|metric|status|イベント名?"
)
_EVENT_COUNT_NAME = re.compile(r"(?:event)?count|events|(?:total|active)?users|イベント数")
_AFFIX = "(?:e?mail|message|link|sms|push|ad|experiment|メール)?"
_PATTERNS_BY_KIND = {
    kind: re.compile(f"{_AFFIX}(?:{pattern}){_AFFIX}")
    for kind, pattern in {
        "sent": "sent|send|processed|accepted|queued|requests?|deferred|送信",
        "delivered": "delivered|delivery|received|配信|配信済み?|到達",
        "shown": "impressions?|(?:page)?view(?:s|ed)?|exposure|exposed|assigned|assignment|shown|visit|表示",
        "failed": "(?:hard|soft)?bounced?|drop(?:ped)?|failed|blocked|reject(?:ed)?|(?:not|un)delivered"
        "|バウンス|不達",
        "complaint": "(?:group)?unsubscribed?|spam(?:report|complaint)?|complain(?:t|ed)|配信停止",
        "open": "open(?:s|ed)?|開封",
        "click": "click(?:s|ed)?|クリック",
        "conversion": "conversions?|convert(?:ed)?|コンバージョン",
        "order": "purchase[sd]?|(?:placed)?order(?:s|ed)?|購入",
        "signup": "signups?|signedup",
    }.items()
}
_EXPOSURE_KINDS = ("sent", "delivered", "shown")
_RESPONSE_KINDS = ("open", "click", "conversion", "order", "signup")  # in the order of a funnel
_MAX_EVENT_NAMES = 200


class Events(NamedTuple):
    names: pl.Series  # an Enum, named after its column
    kinds: dict[str, str | None]  # by event name

    def list_names(self, *kinds: str) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def flag_kinds(self, *kinds: str) -> pl.Series:
        return self.names.is_in(self.list_names(*kinds)).fill_null(False)


def find_events(roles: ColumnRoles, named_column: str | None) -> Events | None:
    """Return the events in `named_column`, or else in the column that has the most kinds of them."""
    scores = {}
    for column in [named_column] if named_column else roles.list_unknown_columns():
        if roles.table.frame[column].dtype not in (pl.String, pl.Categorical, pl.Enum):
            continue
        names = roles.sample.text(column).drop_nulls().unique()
        if len(names) <= _MAX_EVENT_NAMES:
            kinds, has_event_name = (
                set(map(_classify_event, names)) - {None},
                matches_name(_EVENT_COLUMN_NAME, column),
            )
            if len(kinds) + has_event_name > 1:
                scores[column] = len(kinds), has_event_name
    if not scores:
        return None
    names = roles.table.read_categories(max(scores, key=scores.__getitem__))
    return Events(names, {name: _classify_event(name) for name in get_category_names(names)})


def read_event_outcomes(roles: ColumnRoles, events: Events, requested_event: str | None) -> Outcomes:
    """Return an outcome for each unit that was exposed or, if a column counts the events, totals."""
    table, column, arm = roles.table, events.names.name, roles.get_column("arm")
    assert arm is not None
    rewarded_names = _choose_rewarded_events(roles, events, requested_event)
    if set(events.kinds) == set(events.list_names(*_RESPONSE_KINDS, "complaint")):
        raise roles.build_error(
            f"column {column!r} has only responses, so those who did not respond are missing: "
            "include the rows of deliveries or views"
        )
    table = table.with_note(f"the reward is the event {format_names(rewarded_names)}")
    rewards = events.names.is_in(rewarded_names).fill_null(False).cast(pl.Float64)
    outcomes = Outcomes(table, roles, read_arms(table, arm), None, rewards, None, True, "events")
    if (unit := roles.get_column("unit")) is None:
        return _sum_event_counts(outcomes, events)

    rows = pl.DataFrame(
        {
            "unit": read_unit_keys(roles, table, unit),
            "arm": outcomes.arms,
            "failed": events.flag_kinds("failed"),
            "reached": _flag_reached(events, rewards),
            "exposure": events.flag_kinds(*_EXPOSURE_KINDS),
        }
    )
    if rows["unit"].is_unique().all() and (kind := events.kinds[rewarded_names[0]]) == "open":
        rewards = events.flag_kinds(kind, "click").cast(pl.Float64)  # each row is a recipient's last event
    if rows["arm"].has_nulls():  # a click's row may not repeat the arm
        only_arm = pl.when(pl.col("arm").drop_nulls().n_unique() == 1).then(
            pl.col("arm").drop_nulls().first()
        )
        rows = rows.with_columns(pl.col("arm").fill_null(only_arm.over("unit")))
    is_undelivered = ~pl.col("reached").any()
    if not events.list_names("delivered"):
        is_undelivered &= pl.col("failed").any()
    rows = rows.with_columns(undelivered=is_undelivered.over("unit", "arm") & pl.col("arm").is_not_null())
    outcomes = replace(
        outcomes,
        arms=rows["arm"],
        rewards=rewards,
        period_columns=infer_period_columns(roles, is_summed=False),
    )
    if undelivered_count := rows.filter("undelivered").n_unique(["unit", "arm"]):
        outcomes = outcomes.with_note(f"skipped {format_count(undelivered_count, 'unit')} without a delivery")
    if unassigned_count := rows["arm"].null_count():
        outcomes = outcomes.with_note(f"skipped {format_count(unassigned_count, 'row')} without an arm")
    is_dropped = rows["undelivered"] | rows["arm"].is_null()
    if is_dropped.all():
        raise roles.build_error(f"column {column!r} shows no delivery of any arm")
    return merge_unit_rows(outcomes.drop_rows(is_dropped), rows["exposure"].filter(~is_dropped))


def _flag_reached(events: Events, rewards: pl.Series) -> pl.Series:
    """Where deliveries are logged, an unknown event such as a delay is no evidence of one."""
    if not events.list_names("delivered"):
        return ~events.flag_kinds("sent", "failed")
    return events.flag_kinds("delivered", "shown", "complaint", *_RESPONSE_KINDS) | (rewards > 0)


def _classify_event(name: str) -> str | None:
    normalized_name = normalize_column_name(name)
    return next(
        (kind for kind, pattern in _PATTERNS_BY_KIND.items() if pattern.fullmatch(normalized_name)), None
    )


def _choose_rewarded_events(roles: ColumnRoles, events: Events, requested_event: str | None) -> list[str]:
    """Return the spellings of one event. "clicks" matches "Clicked Email"."""
    candidates = events.list_names(*_RESPONSE_KINDS) or [
        name for name, kind in events.kinds.items() if not kind
    ]
    if requested_event is None:
        names = candidates if len({events.kinds[name] or name for name in candidates}) == 1 else []
    else:
        key, kind = normalize_column_name(requested_event), _classify_event(requested_event)
        names = [name for name in events.kinds if normalize_column_name(name) == key]
        if kind in _RESPONSE_KINDS or (kind and not names):
            names = events.list_names(kind)
    if names:
        return names
    if requested_event is not None:
        problem = f"{requested_event!r} is neither a column nor an event: the events are"
        candidates = list(events.kinds)
    elif candidates:
        problem = "the rows are events, and the reward could be"
    else:
        problem, candidates = "the rows are events, and none is a response: they are", list(events.kinds)
    raise roles.build_error(
        f"{problem} {format_names(candidates)} in column {events.names.name!r}: "
        f"name one with {roles.format_option('reward')}"
    )


def _sum_event_counts(outcomes: Outcomes, events: Events) -> Outcomes:
    """Divide the rewarded event's count by the exposures', in a table that counts each event by arm."""
    roles, table = outcomes.roles, outcomes.table
    candidates = [name for name in roles.list_unknown_columns() if matches_name(_EVENT_COUNT_NAME, name)]
    candidates.sort(key=lambda name: get_family(name) != "user")  # people, so that repeats count once
    column = roles.get_column("count") or next(iter(candidates), None)
    exposure_names = events.list_names("delivered") or events.list_names("shown") or events.list_names("sent")
    if column is None or len(exposure_names) != 1:
        raise roles.build_error(
            f"the rows are events in column {events.names.name!r}, and no column says whose: "
            f"name it with {roles.format_option('unit')}"
        )
    figures = read_figures(table, roles.assign_role("count", column), expect_integers=True).fill_null(0)
    table.reject((figures < 0) | (figures != figures.floor()), column, "is not a count")
    table.reject(outcomes.arms.is_null(), outcomes.arms.name, "needs an arm's name")
    period_columns = infer_period_columns(roles, is_summed=True)
    keys = [outcomes.arms.name, *period_columns, *roles.fields]
    rows = table.frame.select(group=pl.struct(*dict.fromkeys(keys))).with_row_index("row")
    rows = rows.with_columns(
        count=figures * events.names.eq_missing(exposure_names[0]), reward=figures * outcomes.rewards
    )
    totals = rows.group_by("group", maintain_order=True).agg(pl.first("row"), pl.sum("count", "reward"))
    outcomes = outcomes.select_rows(totals["row"]).with_note(f"the count is the event {exposure_names[0]!r}")
    problem = f"has more rewards than {exposure_names[0]!r} events"
    outcomes.table.reject(totals["reward"] > totals["count"], outcomes.arms.name, problem)
    return replace(
        outcomes,
        counts=totals["count"],
        rewards=totals["reward"],
        row_kind="totals by event",
        period_columns=period_columns,
    )
