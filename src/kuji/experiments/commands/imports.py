"""Imports a table's rewards or cancellations in one transaction, with a record that allows an undo."""

import hashlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from kuji.experiments.chunks import iter_chunks
from kuji.experiments.commands.attribution import MIN_OVERLAP, Repeat, attribute_events, is_early
from kuji.experiments.commands.feedback import add_tallies
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.commands.reward import apply_feedback
from kuji.experiments.commands.unmatched_events import digest_unmatched_events, find_preceding_rows
from kuji.experiments.db.records import FeedbackStatus, ImportKind, ImportRecord, StoredDecision
from kuji.experiments.store import ExperimentStore
from kuji.experiments.transaction import Transaction

type Decisions = list[StoredDecision | None]


class ImportCommand(NamedTuple):
    kind: ImportKind
    source: str
    events: list[FeedbackEvent]
    check_decisions: Callable[[Transaction, Decisions], None] | None = None  # may raise `KujiError`
    metric: str | None = None


class ImportOutcome(NamedTuple):
    statuses: list[FeedbackStatus]
    import_id: int | None  # None if there were no events
    is_repeated: bool = False  # the import `import_id` had the same events, so nothing was stored
    early_rows: frozenset[int] = frozenset()  # the unknown events that precede their decisions
    earlier_row_count: int = 0  # the duplicates of events that a unit's earlier decision has


def execute_import(store: ExperimentStore, command: ImportCommand) -> ImportOutcome:
    """Apply all events, or raise `KujiError` and apply none."""
    if not command.events:
        with store.begin_read():  # raises if the experiment has been deleted
            return ImportOutcome([], import_id=None)
    digest = _compute_digest(command.events, store.record.salt)
    with store.begin_write(is_bulk=True) as objective_view:
        transaction = objective_view.select_metric(command.metric)
        records = transaction.repository.imports.read_records()
        comparable_records = [
            each
            for each in records
            if (each.kind, each.metric, each.undone_at) == (command.kind, command.metric, None)
        ]
        for record in comparable_records:
            if record.digest == digest:
                return _count_repetition(transaction, record)
        record = ImportRecord(
            id=len(records) + 1,
            time=transaction.now,
            kind=command.kind,
            source=command.source,
            digest=digest,
            row_count=len(command.events),
            first_sequence_number=transaction.head.change_count + 1,
            metric=command.metric,
        )
        decisions, earlier_row_count = attribute_import(transaction, command.events)
        preceding_rows = find_preceding_rows(transaction, comparable_records, command.events, decisions)
        for row in preceding_rows:
            decisions[row] = None
        if command.check_decisions:
            command.check_decisions(transaction, decisions)
        outcome = _apply_events(transaction, record, command.events, decisions)
        return outcome._replace(
            early_rows=outcome.early_rows | preceding_rows, earlier_row_count=earlier_row_count
        )


def attribute_import(transaction: Transaction, events: list[FeedbackEvent]) -> tuple[Decisions, int]:
    """Return each event's decision, and the number of events that were recognized by overlap.

    A click without an exact time, by a unit whose earlier decision has one, may be that click or a new one.
    It is the earlier one if the table is a shorter or longer version of an earlier import.
    """
    decisions: Decisions = []
    repeats: dict[int, Repeat] = {}
    for chunk in iter_chunks(events):
        attribution = attribute_events(transaction, chunk, is_import=True)
        repeats |= {len(decisions) + index: repeat for index, repeat in attribution.possible_repeats.items()}
        decisions += attribution.decisions
    if not (repeats and _overlaps_earlier_import(transaction, events, decisions, repeats)):
        return decisions, 0
    for index, repeat in repeats.items():
        decisions[index] = repeat.decision
    return decisions, len(repeats)


def _overlaps_earlier_import(
    transaction: Transaction, events: list[FeedbackEvent], decisions: Decisions, repeats: dict[int, Repeat]
) -> bool:
    """Compare the sets of decisions that the table and each earlier import have events for."""
    table_keys = {
        repeats[index].decision.key if index in repeats else decision.key
        for index, (feedback, decision) in enumerate(zip(events, decisions, strict=True))
        if decision and feedback.value != 0
    }
    kind: ImportKind = "cancel" if events[0].value is None else "reward"
    known_keys = {
        event.decision_key
        for keys in iter_chunks(list(table_keys))
        for event in transaction.repository.find_events(keys)
        if event.kind == kind
    }
    if len(known_keys) >= MIN_OVERLAP * len(table_keys):
        return True
    for import_id in {repeat.import_id for repeat in repeats.values()}:
        import_keys = transaction.repository.imports.find_decision_keys(import_id, kind)
        if len(import_keys & table_keys) >= MIN_OVERLAP * len(import_keys):
            return True
    return False


def _apply_events(
    transaction: Transaction, record: ImportRecord, events: list[FeedbackEvent], decisions: Decisions
) -> ImportOutcome:
    statuses: list[FeedbackStatus] = []
    changed_keys: set[int] = set()
    old_cancelled_count = transaction.head.cancelled_count
    for event_chunk, chunk in zip(iter_chunks(events), iter_chunks(decisions), strict=True):
        keys = {decision.key for decision in chunk if decision}
        if current := {each.key: each for each in transaction.repository.find_decisions(keys & changed_keys)}:
            chunk[:] = [decision and current.get(decision.key, decision) for decision in chunk]
        statuses += apply_feedback(transaction, event_chunk, chunk, record.id)
        changed_keys |= keys

    unknown_rows, early_rows, zero_keys = [], [], []
    for index, (feedback, decision, status) in enumerate(zip(events, decisions, statuses, strict=True)):
        if status == "unknown":
            unknown_rows.append(index)
            if decision and is_early(transaction, feedback, decision):
                early_rows.append(index)
        elif decision and status == "counted" and not feedback.value:
            zero_keys.append(decision.key)
    record.last_sequence_number = transaction.head.change_count
    add_tallies(record, Counter(statuses))
    # One row may cancel a whole ranking.
    record.cancelled_count = transaction.head.cancelled_count - old_cancelled_count
    unmatched_events = digest_unmatched_events(events, decisions, transaction.salt)
    transaction.repository.imports.append_record(record, unknown_rows, unmatched_events, zero_keys)
    return ImportOutcome(statuses, record.id, early_rows=frozenset(early_rows))


def _count_repetition(transaction: Transaction, record: ImportRecord) -> ImportOutcome:
    """Only the tallies change. They are added to those of `record`, so that its undo removes them too."""
    statuses: list[FeedbackStatus] = ["duplicate"] * record.row_count
    for index in transaction.repository.imports.read_unknown_rows(record):
        statuses[index] = "unknown"
    for counters in (transaction.head, record):
        add_tallies(counters, Counter(statuses))
    transaction.repository.imports.update_record(record)
    return ImportOutcome(statuses, record.id, is_repeated=True)


def _compute_digest(events: list[FeedbackEvent], salt: int) -> str:
    """It covers the parsed events, so the file's name, format and other columns do not matter."""
    digest = hashlib.blake2b(digest_size=16, key=salt.to_bytes(8))
    for chunk in iter_chunks(events):
        digest.update(
            msgspec.msgpack.encode([(each.id, each.unit, each.value, each.event, each.at) for each in chunk])
        )
    return digest.hexdigest()
