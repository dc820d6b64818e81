"""`OutcomeAccumulator`: the rules by which a decision's rewards and cancellations make its outcome."""

import math
from typing import Protocol

from kuji.experiments.db.records import (
    ACTIVE,
    CANCELLED,
    FeedbackStatus,
    LoggedEvent,
    Outcome,
)

NO_OUTCOME = Outcome(ACTIVE, reward=None, late_reward=None)
_CANCELLED_OUTCOME = Outcome(CANCELLED, reward=None, late_reward=None)
_CANCELLATION_RATIO = 1e-4  # a sum that is this much smaller than its last term has lost precision


class Event(Protocol):
    """A reward, or if `value` is None, a cancellation."""

    @property
    def value(self) -> float | None: ...
    @property
    def event(self) -> str | None: ...
    @property
    def at(self) -> int | None: ...


class OutcomeAccumulator:
    """Applies one decision's events in order.

    Attributes:
        outcome: The outcome after the events so far.
    """

    __slots__ = ("_amounts", "_deadline", "_is_binary", "outcome")

    def __init__(self, outcome: Outcome, events: list[LoggedEvent], deadline: int, is_binary: bool) -> None:
        """Resume after `events`, whose result is `outcome`. A reward after `deadline` is late."""
        self.outcome, self._deadline, self._is_binary = outcome, deadline, is_binary
        # By event key: the amount, and whether it was late.
        self._amounts: dict[str | None, tuple[float, bool]] = {}
        for event in events:
            if event.value is not None and event.status in ("counted", "late"):
                self._amounts[event.event] = event.value, event.status == "late"

    def is_late(self, event: Event) -> bool:
        return event.at is not None and event.at > self._deadline

    def apply_event(self, event: Event, max_total: float = math.inf) -> FeedbackStatus:
        """Refuse an amount that would take the magnitude of the total above `max_total`."""
        outcome, value = self.outcome, event.value
        if outcome.status != ACTIVE:
            return "duplicate" if outcome.status == CANCELLED and value is None else "unknown"
        if value is None:
            self.outcome = _CANCELLED_OUTCOME
            return "cancelled"
        if value == 0:  # the default outcome, so it never replaces a reported reward
            if outcome.reward is not None:
                return "duplicate"
            self.outcome = Outcome(ACTIVE, reward=0.0, late_reward=0.0)
            return "counted"
        is_late = self.is_late(event)
        if self._is_binary and outcome.reward:
            if outcome.late_reward and event.at is not None and not is_late:
                # The stored click was late, but this one shows a click within the window.
                self.outcome = Outcome(ACTIVE, outcome.reward, late_reward=0.0)
            return "duplicate"
        if event.event in self._amounts:
            return "duplicate"
        if abs((outcome.reward or 0.0) + value) > max_total:
            return "refused"
        self._add_amount(event.event, value, is_late)
        return "late" if is_late else "counted"

    def _add_amount(self, event_key: str | None, amount: float, is_late: bool) -> None:
        self._amounts[event_key] = amount, is_late
        reward = (self.outcome.reward or 0.0) + amount
        late_reward = (self.outcome.late_reward or 0.0) + (amount if is_late else 0.0)
        if abs(reward) < abs(amount) * _CANCELLATION_RATIO:  # as when a huge amount is refunded
            reward = math.fsum(value for value, _ in self._amounts.values())
            late_reward = math.fsum(value for value, was_late in self._amounts.values() if was_late)
        self.outcome = Outcome(ACTIVE, reward, late_reward)
