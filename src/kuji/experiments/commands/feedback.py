"""What rewards, cancellations, erasures and undos share: each changes a decision's outcome."""

from collections import Counter

from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.commands.outcomes import NO_OUTCOME
from kuji.experiments.db.records import (
    ACTIVE,
    ChangeKind,
    FeedbackStatus,
    Head,
    ImportRecord,
    Outcome,
    OutcomeChange,
)
from kuji.experiments.transaction import Transaction

_NO_FEEDBACK = FeedbackEvent(id=None, unit=None)


class OutcomeEditor:
    """Buffers outcomes and their changes, so that `write_changes` stores them in bulk."""

    def __init__(self, transaction: Transaction, import_id: int | None = None) -> None:
        self._transaction, self._import_id = transaction, import_id
        self._is_factorized = transaction.settings.spec.is_factorized
        self._changes: list[OutcomeChange] = []
        self.outcomes_by_key: dict[int, Outcome] = {}

    def log_change(
        self,
        kind: ChangeKind,
        decision_key: int,
        old: Outcome,
        new: Outcome,
        cause: FeedbackEvent = _NO_FEEDBACK,
        status: FeedbackStatus | None = None,
    ) -> None:
        """Replace the outcome `old` with `new`, which may be the same object, and append that to the log."""
        if new is not old:
            self.outcomes_by_key[decision_key] = new
        head = self._transaction.head
        head.change_count += 1
        change = OutcomeChange(
            sequence_number=head.change_count,
            decision_key=decision_key,
            kind=kind,
            import_id=self._import_id,
            event=cause.event,
            at=cause.at,
            value=cause.value,
            status=status,
            outcome_count_delta=(new.status == ACTIVE) - (old.status == ACTIVE),
            old_reward=old.reward or 0.0,
            old_late_reward=old.late_reward or 0.0,
            new_reward=new.reward or 0.0,
            new_late_reward=new.late_reward or 0.0,
            metric=self._transaction.repository.metric,
            time=self._transaction.now if self._is_factorized else None,
            last_key=head.last_key if self._is_factorized else None,
        )
        self._changes.append(change)

    def write_changes(self) -> None:
        self._transaction.repository.update_outcomes(self.outcomes_by_key)
        self._transaction.repository.append_changes(self._changes)
        if self._transaction.settings.metrics:
            self._clear_metrics([each.decision_key for each in self._changes if each.outcome_count_delta < 0])

    def _clear_metrics(self, keys: list[int]) -> None:
        """Remove the metrics' values of decisions that were cancelled or erased."""
        for metric, values_by_key in self._transaction.repository.find_metric_values(keys).items():
            editor = OutcomeEditor(self._transaction.select_metric(metric))
            for key, values in values_by_key.items():
                editor.log_change("clear", key, Outcome(ACTIVE, *values), NO_OUTCOME)
            editor.write_changes()


def add_tallies(counters: Head | ImportRecord, status_counts: Counter[FeedbackStatus]) -> None:
    """Add `status_counts`, which may be negative, to the tallies of an experiment or an import."""
    counters.cancelled_count += status_counts["cancelled"]
    counters.late_count += status_counts["late"]
    counters.duplicate_count += status_counts["duplicate"]
    counters.unknown_count += status_counts["unknown"]
    if isinstance(counters, ImportRecord):
        counters.counted_count += status_counts["counted"]
