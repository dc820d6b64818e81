"""Records rewards and cancellations within a transaction."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from kuji.experiments.chunks import iter_chunks
from kuji.experiments.commands.attribution import attribute_events, is_early
from kuji.experiments.commands.feedback import OutcomeEditor, add_tallies
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.commands.outcomes import Event, OutcomeAccumulator
from kuji.experiments.db.records import FeedbackStatus, LoggedEvent, StoredDecision
from kuji.experiments.transaction import Transaction

_MIN_MAGNITUDE = 1e-100  # a smaller amount counts as 0: PostgreSQL raises an error if a square underflows


def record_feedback(transaction: Transaction, events: list[FeedbackEvent]) -> list[FeedbackStatus]:
    """Apply the events in order, and return each one's status."""
    statuses: list[FeedbackStatus] = ["unknown"] * len(events)
    for metric, all_indices in _group_by_metric(events):
        view = transaction.select_metric(metric)
        for indices in iter_chunks(all_indices):
            chunk = [events[index] for index in indices]
            chunk_statuses = apply_feedback(view, chunk, attribute_events(view, chunk).decisions)
            for index, status in zip(indices, chunk_statuses, strict=True):
                statuses[index] = status
    return statuses


def _group_by_metric(events: list[FeedbackEvent]) -> Iterator[tuple[str | None, Sequence[int]]]:
    """Yield the events' indices. Metrics are independent, so only a cancellation must keep its position."""
    if all(feedback.metric is None for feedback in events):
        yield None, range(len(events))
        return
    for _, indices in groupby(range(len(events)), lambda index: events[index].value is None):
        indices_by_metric = defaultdict(list)
        for index in indices:
            indices_by_metric[events[index].metric].append(index)
        yield from indices_by_metric.items()


def apply_feedback(
    transaction: Transaction,
    events: Sequence[FeedbackEvent],
    decisions: Sequence[StoredDecision | None],
    import_id: int | None = None,
) -> list[FeedbackStatus]:
    """Apply each event to its decision, whose outcome must be current, and update the tallies."""
    other_events, other_decisions = _extend_cancellations(transaction, events, decisions)
    all_events, all_decisions = [*events, *other_events], [*decisions, *other_decisions]
    recorder = _FeedbackRecorder(transaction, all_decisions, import_id)
    statuses = list(map(recorder.apply_event, all_events, all_decisions, strict=True))
    recorder.write_changes()
    other_statuses, statuses = statuses[len(events) :], statuses[: len(events)]
    add_tallies(transaction.head, Counter(statuses))
    transaction.head.cancelled_count += other_statuses.count("cancelled")
    return statuses


def _extend_cancellations(
    transaction: Transaction, events: Sequence[FeedbackEvent], decisions: Sequence[StoredDecision | None]
) -> tuple[list[FeedbackEvent], list[StoredDecision]]:
    """Return a cancellation for each other slot of the rankings that are cancelled by unit."""
    if not transaction.experiment_state.has_rankings:
        return [], []
    events_by_key = {
        key: feedback
        for feedback, decision in zip(events, decisions, strict=True)
        if decision and feedback.unit and not feedback.arm and feedback.value is None
        for key in decision.ranking_keys
        if key != decision.key
    }
    others = sorted(transaction.repository.find_decisions(events_by_key), key=lambda decision: decision.key)
    return [events_by_key[decision.key] for decision in others], others


def load_events(
    transaction: Transaction, decisions: Iterable[StoredDecision | None]
) -> dict[int, list[LoggedEvent]]:
    """Return the decisions' rewards and cancellations by decision key, oldest first."""
    keys = (decision.key for decision in decisions if decision and decision.may_have_events)
    events_by_key = defaultdict(list)
    for event in transaction.repository.find_events(keys):
        events_by_key[event.decision_key].append(event)
    return dict(events_by_key)


class _FeedbackRecorder(OutcomeEditor):
    def __init__(
        self, transaction: Transaction, decisions: Iterable[StoredDecision | None], import_id: int | None
    ) -> None:
        super().__init__(transaction, import_id)
        self._is_binary = transaction.is_binary
        self._events_by_key = load_events(transaction, decisions)
        self._accumulators: dict[int, OutcomeAccumulator] = {}
        self._undoable_keys: set[int] = set()  # the decisions that have an imported event
        self._signatures: set[tuple[object, ...]] = set()  # of the logged events from this source

    def apply_event(self, feedback: FeedbackEvent, decision: StoredDecision | None) -> FeedbackStatus:
        if feedback.value and abs(feedback.value) < _MIN_MAGNITUDE:
            feedback = feedback._replace(value=0.0)
        if decision is None or is_early(self._transaction, feedback, decision):
            return "unknown"
        key = decision.key
        accumulator = self._accumulators.get(key) or self._create_accumulator(decision)
        old = accumulator.outcome
        status, new = accumulator.apply_event(feedback, feedback.max_total), accumulator.outcome
        if feedback.value == 0 or status == "refused":  # it affects no projection
            if new is not old:
                self.outcomes_by_key[key] = new
            return status
        # An event that changes nothing is logged if an undo could make it count.
        is_undoable = self._import_id is not None or key in self._undoable_keys
        signature = self._build_signature(key, feedback) if is_undoable else ()
        if new is not old or (is_undoable and signature not in self._signatures and not old.is_erased):
            self._signatures.add(signature)
            self.log_change("cancel" if feedback.value is None else "reward", key, old, new, feedback, status)
        return status

    def _create_accumulator(self, decision: StoredDecision) -> OutcomeAccumulator:
        key, events = decision.key, self._events_by_key.get(decision.key, [])
        accumulator = OutcomeAccumulator(
            decision, events, self._transaction.get_deadline(decision), self._is_binary
        )
        self._accumulators[key] = accumulator
        for event in events:
            if event.import_id is not None:
                self._undoable_keys.add(key)
            if event.import_id == self._import_id:
                self._signatures.add(self._build_signature(key, event))
        return accumulator

    def _build_signature(self, decision_key: int, event: Event) -> tuple[object, ...]:
        """Of two events from one source with equal signatures, the second can never count."""
        if event.value is None:
            return (decision_key,)
        if self._is_binary:
            return decision_key, event.at is None, self._accumulators[decision_key].is_late(event)
        return decision_key, event.event
