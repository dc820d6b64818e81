"""Refuses an import whose rows, compared with the log, suggest that the table was misread."""

import math
from bisect import bisect_left
from collections.abc import Iterator

import polars as pl

from kuji.errors import KujiError
from kuji.experiments.chunks import iter_chunks
from kuji.experiments.commands.attribution import is_early, round_amount
from kuji.experiments.commands.imports import Decisions, attribute_import
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.commands.reward import load_events
from kuji.experiments.db.records import ACTIVE, LoggedEvent
from kuji.experiments.ingest.key_columns import ASSIGNMENT_COLUMNS, KeyColumn
from kuji.experiments.times import HOUR, MAX_CLOCK_SKEW, MINUTE
from kuji.experiments.transaction import Transaction
from kuji.tables import Table

_MAX_CLICK_RATE = 0.8  # a list that covers this much of a batch is its recipients, not its clicks
_MIN_LIST_SIZE = 5
_UTC_OFFSET_RANGE = (-12 * HOUR, 14 * HOUR)


def reject_recipient_list(transaction: Transaction, table: Table, decisions: Decisions) -> None:
    """Raise `KujiError` if the rows are nearly all decisions of the experiment, or of some of its batches."""
    keys = sorted({decision.key for decision in decisions if decision})
    has_assignment_columns = set(table.columns) >= set(ASSIGNMENT_COLUMNS)
    min_size = 2 if has_assignment_columns else _MIN_LIST_SIZE
    if len(keys) < min_size:
        return
    covered_count = 0
    for batch in transaction.repository.find_batches(keys[0], keys[-1]):
        count = bisect_left(keys, batch.stop) - bisect_left(keys, batch.start)
        covered_count += count if count >= max(_MAX_CLICK_RATE * len(batch), min_size) else 0
    decision_count = transaction.head.decision_count - transaction.head.cancelled_count
    if 2 * covered_count >= len(keys) or len(keys) >= _MAX_CLICK_RATE * decision_count:
        raise KujiError(
            f"{table.source} lists nearly everyone in a wave or in the experiment, and has no column of "
            "rewards: give only those who clicked, or --value 1 if they all did"
        )


def reject_miscounted_amounts(
    transaction: Transaction, key_column: KeyColumn, events: list[FeedbackEvent], decisions: Decisions
) -> None:
    """Raise `KujiError` for an amount that would count twice, or be taken for a duplicate of another.

    The first has an event key and was counted without one, or the reverse.
    """
    flags, conflict_flags = [], []
    for event_chunk, chunk in zip(iter_chunks(events), iter_chunks(decisions), strict=True):
        active_decisions = (decision for decision in chunk if decision and decision.status == ACTIVE)
        stored = [event for each in load_events(transaction, active_decisions).values() for event in each]
        event_keys = {(event.decision_key, event.event) for event in stored}
        amounts = {(event.decision_key, event.event is None, round_amount(event.value)) for event in stored}
        flags += [
            decision is not None
            and (decision.key, feedback.event) not in event_keys
            and (decision.key, feedback.event is not None, round_amount(feedback.value)) in amounts
            for feedback, decision in zip(event_chunk, chunk, strict=True)
        ]
        keyless_events = {
            event.decision_key: event
            for event in stored
            if event.event is None and event.status in ("counted", "late")
        }
        conflict_flags += [
            decision is not None and _is_other_amount(feedback, keyless_events.get(decision.key))
            for feedback, decision in zip(event_chunk, chunk, strict=True)
        ]
    if not any(flags):
        problem = (
            "already has another amount, so this one would not count: give --event if they add up, or undo "
            "the earlier import if this table replaces it"
        )
        key_column.table.reject(pl.Series(conflict_flags, dtype=pl.Boolean), key_column.name, problem)
        return
    if events[flags.index(True)].event:
        earlier_usage, advice = (
            "without --event",
            "undo that import, or remove the rows that were given before",
        )
    else:
        earlier_usage, advice = "with --event", "name the same column again"
    problem = f"had this amount counted {earlier_usage}, and it would count twice: {advice}"
    key_column.table.reject(pl.Series(flags), key_column.name, problem)


def _is_other_amount(feedback: FeedbackEvent, stored: LoggedEvent | None) -> bool:
    """Return whether a row without an event key differs from `stored` in amount or imported time."""
    if stored is None or feedback.event or not feedback.value:
        return False
    if round_amount(feedback.value) != round_amount(stored.value):
        return True
    if stored.import_id is None or stored.at is None or feedback.at is None:
        return False
    return abs(feedback.at - stored.at) > max(
        feedback.time_span, MINUTE
    )  # a spreadsheet may drop the seconds


def reject_ambiguous_zone(
    transaction: Transaction,
    table: Table,
    column: str,
    naive_times: list[int | None],
    events: list[FeedbackEvent],
    decisions: Decisions,
) -> None:
    """Raise `KujiError` if a row's status depends on the zone of `naive_times`, which were read as local.

    The alternatives are UTC, and any zone in which a time that is locally impossible becomes possible.
    """
    problem = "has no time zone, and {}: state it with --timezone, as in UTC or Asia/Tokyo"
    utc_events = [
        feedback if time is None or not feedback.value else feedback._replace(at=time)
        for feedback, time in zip(events, naive_times, strict=True)
    ]
    if utc_events != events:
        utc_decisions, _ = attribute_import(transaction, utc_events)
        local_timings = _classify_timings(transaction, events, decisions)
        utc_timings = _classify_timings(transaction, utc_events, utc_decisions)
        differs = [local != utc for local, utc in zip(local_timings, utc_timings, strict=True)]
        table.reject(
            pl.Series(differs), column, problem.format("counts differently in UTC and in local time")
        )

    min_offset, max_offset = _UTC_OFFSET_RANGE
    needs_other_zone = []
    for feedback, time, decision in zip(events, naive_times, decisions, strict=True):
        is_possible_elsewhere = False
        if time is not None and decision and feedback.value:
            if is_early(transaction, feedback, decision):
                is_possible_elsewhere = not is_early(
                    transaction, feedback._replace(at=time - min_offset), decision
                )
            elif (feedback.at or 0) > transaction.now + MAX_CLOCK_SKEW:
                earliest_time, deadline = time - max_offset, transaction.get_deadline(decision)
                is_possible_elsewhere = earliest_time <= min(transaction.now, deadline) and deadline < (
                    feedback.at or 0
                )
        needs_other_zone.append(is_possible_elsewhere)
    impossibility = "in local time is before its decision or in the future"
    table.reject(pl.Series(needs_other_zone, dtype=pl.Boolean), column, problem.format(impossibility))


def _classify_timings(
    transaction: Transaction, events: list[FeedbackEvent], decisions: Decisions
) -> Iterator[tuple[int, str] | None]:
    """Yield each reward's decision key, and whether it is early, timely or late."""
    for feedback, decision in zip(events, decisions, strict=True):
        if decision is None or not feedback.value:
            yield None
        elif is_early(transaction, feedback, decision):
            yield decision.key, "early"
        else:
            is_late = (feedback.at or -math.inf) > transaction.get_deadline(decision)
            yield decision.key, "late" if is_late else "timely"
