"""Cancels decisions by their request key, for a caller that timed out and never received their ids."""

import numpy as np

from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.commands.reward import record_feedback
from kuji.experiments.db.records import FeedbackStatus, StoredRequest
from kuji.experiments.ids import encode_ids
from kuji.experiments.transaction import Transaction

TOMBSTONE_CHECKSUM = -1  # marks a request that was cancelled before it arrived; a CRC is never negative


def record_feedback_and_abandonments(
    transaction: Transaction, events: list[FeedbackEvent]
) -> list[FeedbackStatus]:
    """Do what `record_feedback` does. The events that have a `request_digest` are applied last."""
    if not any(event.request_digest for event in events):
        return record_feedback(transaction, events)
    statuses = iter(record_feedback(transaction, [event for event in events if not event.request_digest]))
    return [
        _cancel_request(transaction, event.request_digest) if event.request_digest else next(statuses)
        for event in events
    ]


def _cancel_request(transaction: Transaction, digest: str) -> FeedbackStatus:
    """Cancel only the decisions that the request created: a sticky unit has already seen an older one."""
    request = transaction.repository.find_requests([digest]).get(digest)
    if request is None:
        tombstone = StoredRequest(
            digest, TOMBSTONE_CHECKSUM, [], np.empty(0, np.int64), first_created_key=None
        )
        transaction.repository.append_requests([tombstone])
        return "cancelled"
    if request.checksum == TOMBSTONE_CHECKSUM:
        return "duplicate"
    ids = encode_ids(request.get_created_keys(), transaction.salt)
    statuses = record_feedback(transaction, [FeedbackEvent(decision_id, None) for decision_id in ids])
    return "cancelled" if "cancelled" in statuses else statuses[0] if statuses else "unknown"
