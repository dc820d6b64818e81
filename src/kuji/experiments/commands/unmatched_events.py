"""Recognizes, in a later version of an export, the events of units that had no decision at its first import.

Such an event precedes every decision of its unit, which a row without a time does not show.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from kuji.experiments.commands.attribution import MIN_OVERLAP, round_amount
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.db.records import EventDigest, ImportRecord, StoredDecision
from kuji.experiments.transaction import Transaction


def digest_unmatched_events(
    events: Sequence[FeedbackEvent], decisions: Sequence[StoredDecision | None], salt: int
) -> list[EventDigest]:
    """Return the digest of each event that has a unit and no decision. Rewards of 0 are skipped."""
    return [
        _digest_event(feedback, salt)
        for feedback, decision in zip(events, decisions, strict=True)
        if decision is None and feedback.unit and feedback.value != 0
    ]


def find_preceding_rows(
    transaction: Transaction,
    records: Iterable[ImportRecord],
    events: Sequence[FeedbackEvent],
    decisions: Sequence[StoredDecision | None],
) -> set[int]:
    """Return the rows that have a decision now, and had none in an earlier version of the table.

    `records` are the earlier imports of the same kind and metric that are not undone.
    """
    imports = transaction.repository.imports
    unit_rows = [row for row, feedback in enumerate(events) if feedback.unit and feedback.value != 0]
    table_keys = {decision.key for row in unit_rows if (decision := decisions[row])}
    table_size = len(table_keys) + sum(decisions[row] is None for row in unit_rows)
    digests: list[EventDigest] = []
    preceding_rows: set[int] = set()
    for record in records if table_keys else ():
        if not (unmatched := Counter(imports.read_unmatched_events(record))):
            continue
        digests = digests or [_digest_event(events[row], transaction.salt) for row in unit_rows]
        import_keys = imports.find_decision_keys(record.id, record.kind)
        import_size, repeated_rows = len(import_keys) + unmatched.total(), []
        for row, digest in zip(unit_rows, digests, strict=True):
            if unmatched[digest]:
                unmatched[digest] -= 1
                repeated_rows.append(row)
        common_key_count = len(import_keys & table_keys)
        common_count = common_key_count + len(repeated_rows)
        is_longer_version = common_count >= MIN_OVERLAP * import_size
        # Any list of clicks is part of a list of recipients that was imported before it had decisions.
        is_shorter_version = common_key_count > 0 and common_count >= MIN_OVERLAP * table_size
        if is_longer_version or is_shorter_version:
            preceding_rows.update(row for row in repeated_rows if decisions[row])
    return preceding_rows


def erase_unmatched_events(transaction: Transaction, units: Iterable[str]) -> bool:
    """Remove the digests of these units' events from every import. Return whether there were any."""
    imports, has_erased = transaction.repository.imports, False
    unit_digests = {_digest_value(unit, transaction.salt) for unit in units}
    for record in imports.read_records():
        digests = imports.read_unmatched_events(record)
        remaining = [digest for digest in digests if digest.unit not in unit_digests]
        if len(remaining) < len(digests):
            imports.replace_unmatched_events(record, remaining)
            has_erased = True
    return has_erased


def _digest_event(feedback: FeedbackEvent, salt: int) -> EventDigest:
    amount = None if feedback.value is None else round_amount(float(feedback.value))
    details = amount, feedback.event, feedback.at
    return EventDigest(_digest_value(feedback.unit, salt), _digest_value((feedback.unit, *details), salt))


def _digest_value(value: object, salt: int) -> int:
    digest = hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=8, key=salt.to_bytes(8))
    return int.from_bytes(digest.digest(), signed=True)
