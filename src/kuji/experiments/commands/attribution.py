"""Finds the decision that a reward or a cancellation refers to."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kuji.errors import KujiError
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.db.records import ACTIVE, LoggedEvent, StoredDecision
from kuji.experiments.ids import decode_ids
from kuji.experiments.times import MAX_CLOCK_SKEW
from kuji.experiments.transaction import Transaction

MIN_OVERLAP = 0.8  # the fraction of one export's events that another must have, to be a version of it
_AMOUNT_DECIMALS = 6  # an amount from schema 1 is the difference of two sums, so it has rounding errors


class Repeat(NamedTuple):
    """A stored event that a row without an event key or an exact time may be a copy of."""

    decision: StoredDecision
    import_id: int | None


class Attribution(NamedTuple):
    decisions: list[StoredDecision | None]  # for each event; None if there is no such decision
    possible_repeats: dict[int, Repeat]  # by the event's index, where the stored one is of another decision


def attribute_events(
    transaction: Transaction, events: Sequence[FeedbackEvent], *, is_import: bool = False
) -> Attribution:
    """An id is unambiguous. A unit's event goes to its latest decision that is active and precedes it.

    An event that one of the unit's decisions already has goes to that one. It is recognized by its event key,
    and in an import also by its time and value.
    """
    repository = transaction.repository
    ids = list({feedback.id for feedback in events if feedback.id})
    key_by_id = dict(zip(ids, decode_ids(ids, transaction.salt), strict=True)) if ids else {}
    by_key = {decision.key: decision for decision in repository.find_decisions(key_by_id.values())}
    units = {feedback.unit for feedback in events if feedback.unit}
    unit_decisions = (
        repository.find_unit_decisions(units) if is_import else repository.find_latest_decisions(units)
    )
    latest_by_unit = {decision.unit: decision for decision in unit_decisions}
    matches = [
        by_key.get(key_by_id[feedback.id]) if feedback.id else latest_by_unit.get(feedback.unit)
        for feedback in events
    ]
    if not is_import:
        unit_decisions = repository.find_unit_decisions(
            feedback.unit
            for feedback, latest in zip(events, matches, strict=True)
            if latest
            and feedback.unit
            and feedback.value is not None
            and (
                feedback.event or latest.status != ACTIVE or _compute_lead(transaction, feedback, latest) > 0
            )
        )
    histories = _load_histories(transaction, unit_decisions, latest_by_unit)
    possible_repeats = {}
    for index, feedback in enumerate(events if histories else ()):
        if history := histories.get(feedback.unit):
            matches[index], repeat = history.select_decision(feedback, is_import)
            if repeat and repeat.decision is not matches[index]:
                possible_repeats[index] = repeat
    if arm_events := {index: feedback for index, feedback in enumerate(events) if feedback.arm}:
        for index, decision in zip(arm_events, _match_by_arm(transaction, arm_events.values()), strict=True):
            matches[index] = decision
    if is_import:
        _check_unambiguous(events, matches)
    return Attribution(matches, possible_repeats)


def find_ambiguity(transaction: Transaction, events: Sequence[FeedbackEvent]) -> KujiError | None:
    """Return the error for a reward that names only a unit, and would go to a ranking of several slots."""
    unit_rewards = [each for each in events if each.unit and not each.arm and each.value is not None]
    try:
        for metric in {each.metric for each in unit_rewards}:
            own = [each for each in unit_rewards if each.metric == metric]
            _check_unambiguous(own, attribute_events(transaction.select_metric(metric), own).decisions)
    except KujiError as error:
        return error
    return None


def _check_unambiguous(events: Sequence[FeedbackEvent], decisions: Sequence[StoredDecision | None]) -> None:
    for feedback, decision in zip(events, decisions, strict=True):
        is_ranked = decision and (decision.slot_count or 1) > 1
        if is_ranked and feedback.unit and not feedback.arm and feedback.value is not None:
            raise KujiError(
                f"unit {feedback.unit!r} got a ranking of several slots, so its reward needs the decision's "
                "id, or outside a table, the arm that was shown"
            )


def _match_by_arm(transaction: Transaction, events: Collection[FeedbackEvent]) -> list[StoredDecision | None]:
    """Apply the rules for a unit to those of its decisions that showed each event's arm."""
    decisions = transaction.repository.find_unit_decisions(filter(None, (each.unit for each in events)))
    names = transaction.find_arm_names(decisions)
    histories = {(each.unit, each.arm): _UnitHistory(transaction) for each in events}
    with_events = {}
    for decision in decisions:
        if history := histories.get((decision.unit, names[decision.key])):
            history.decisions.append(decision)
            if decision.may_have_events:
                with_events[decision.key] = history, decision
    for event in transaction.repository.find_events(with_events):
        history, decision = with_events[event.decision_key]
        history.add_event(decision, event)
    return [
        history.select_decision(each, is_import=False)[0] if history.decisions else None
        for each in events
        for history in [histories[each.unit, each.arm]]
    ]


def is_early(transaction: Transaction, feedback: FeedbackEvent, decision: StoredDecision) -> bool:
    """Return whether a reward precedes the decision by more than the clock skew that is allowed."""
    return bool(feedback.value) and _compute_lead(transaction, feedback, decision) > MAX_CLOCK_SKEW


def round_amount(value: float | None) -> float | None:
    return None if value is None else round(value, _AMOUNT_DECIMALS)


def _compute_lead(transaction: Transaction, feedback: FeedbackEvent, decision: StoredDecision) -> int:
    """Return by how long the event precedes the decision at least, or 0 if a time is unknown."""
    decision_time = decision.time or decision.key
    if feedback.at is None or decision_time > transaction.now + MAX_CLOCK_SKEW:  # its clock was wrong
        return 0
    return decision_time - feedback.at - feedback.time_span


class _UnitHistory:
    """A unit's decisions, oldest first, and their events."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self.decisions: list[StoredDecision] = []
        self._by_event_key: dict[str, StoredDecision] = {}
        self._by_time_and_value: dict[tuple[int | None, float | None], Repeat] = {}

    def add_event(self, decision: StoredDecision, event: LoggedEvent) -> None:
        if event.event:
            self._by_event_key[event.event] = decision
            return
        repeat = Repeat(decision, event.import_id)
        self._by_time_and_value[event.at, round_amount(event.value)] = repeat

    def select_decision(
        self, feedback: FeedbackEvent, is_import: bool
    ) -> tuple[StoredDecision, Repeat | None]:
        """Return the event's decision, and the stored event that it may be a copy of."""
        if feedback.event in self._by_event_key:
            return self._by_event_key[feedback.event], None
        repeat = None
        if is_import and not feedback.event:
            repeat = self._by_time_and_value.get((feedback.at, round_amount(feedback.value)))
        if repeat and feedback.at is not None and not feedback.time_span:
            return repeat.decision, None
        return self.decisions[-1] if feedback.value is None else self._select_by_time(feedback), repeat

    def _select_by_time(self, reward: FeedbackEvent) -> StoredDecision:
        """Without an active decision that precedes the reward, the oldest active one is the closest."""
        selected = self.decisions[-1]
        for decision in reversed(self.decisions):
            if decision.status == ACTIVE:
                selected = decision
                if _compute_lead(self._transaction, reward, decision) <= 0:
                    break
        return selected


def _load_histories(
    transaction: Transaction,
    unit_decisions: Iterable[StoredDecision],
    latest_by_unit: dict[str | None, StoredDecision],
) -> dict[str | None, _UnitHistory]:
    """Return the history of each unit that has several decisions."""
    histories: dict[str | None, _UnitHistory] = defaultdict(lambda: _UnitHistory(transaction))
    with_events = {}
    for decision in unit_decisions:
        if decision.unit in histories or decision.key != latest_by_unit[decision.unit].key:
            histories[decision.unit].decisions.append(decision)
            if decision.may_have_events:
                with_events[decision.key] = decision
    for event in transaction.repository.find_events(with_events):
        decision = with_events[event.decision_key]
        histories[decision.unit].add_event(decision, event)
    return dict(histories)
