"""`SequentialLearner`: trains a model that depends on the order of outcomes, in an order that the log fixes.

Decisions are learned in the order of their keys, up to a watermark, with the rewards that they have by then.
A later change is a correction. The watermark trails the newest decision by the time within which seven in ten
recent rewards arrived, and never trails the closed windows. So a batch is not learned before its rewards
have had time to come, and every process that reads the same log makes the same updates.
"""

from typing import NamedTuple

import msgspec
from msgspec import field

from kuji.bandit.runtime import BanditRuntime
from kuji.bandit.slots import weigh_sums
from kuji.experiments.contexts import encode_for_model
from kuji.experiments.db.records import ERASED, DecisionChange, ShownDecision
from kuji.experiments.items import unpack_attributes
from kuji.experiments.transaction import Transaction
from kuji.features.candidates import Candidates

_MIN_DELAY_COUNT, _MAX_DELAY_COUNT = 5, 50
_DELAY_QUANTILE = 0.7
_MAX_CACHED_ITEMS = 1_024


class _Outcome(NamedTuple):
    decision_count: int  # 0 if the decision is cancelled
    reward: float


_NO_REWARD, _NOTHING = _Outcome(1, 0.0), _Outcome(0, 0.0)


class SequenceState(msgspec.Struct):
    """The part of a model's snapshot that `SequentialLearner` keeps."""

    watermark: int = field(name="watermark", default=0)  # the last key that was learned
    delays: list[int] = field(name="delays", default_factory=list)  # of the latest rewards, oldest first
    outcomes: dict[int, _Outcome] = field(name="outcomes", default_factory=dict)  # above the watermark


class SequentialLearner:
    def __init__(self, runtime: BanditRuntime, state: SequenceState) -> None:
        self.state, self._runtime = state, runtime
        self._items_by_id: dict[int, Candidates] = {}
        # By key, how far the log's outcome exceeds the one without the events that were undone.
        self._voided_parts: dict[int, _Outcome] = {}

    def apply_changes(self, transaction: Transaction, page: list[DecisionChange]) -> None:
        """Call `finish_pass` after the last page. Erased decisions are skipped, since erasing rebuilds."""
        watermark, window, steps = self.state.watermark, transaction.settings.window, []
        for change in page:
            if change.decision_status >= ERASED:
                continue
            old, new = self._remove_voided_events(change)
            if old == new:
                continue
            closed_key = min(change.time - window, change.last_key)
            watermark = self._raise_watermark(watermark, change.last_key, closed_key)
            steps.append((watermark, change.decision_key, old, new))
            if change.kind == "reward":
                self.state.delays.append(max(change.time, change.last_key) - change.decision_key)
                del self.state.delays[:-_MAX_DELAY_COUNT]
        items = transaction.repository.items
        corrected = items.find_shown_decisions(key for last_key, key, _, _ in steps if key <= last_key)
        unlearned = items.iter_shown_decisions(self.state.watermark, watermark)
        next_decision = next(unlearned, None)
        for last_key, key, old, new in steps:
            while next_decision and next_decision.key <= last_key:
                self._learn_decision(next_decision)
                next_decision = next(unlearned, None)
            if key <= last_key:
                self._learn_difference(corrected[key], old, new)
            else:
                self.state.outcomes[key] = new
        self.state.watermark = watermark

    def finish_pass(self, transaction: Transaction, last_closed_key: int) -> None:
        """Learn the decisions that are old enough at the end of the log."""
        self._voided_parts.clear()
        watermark = self.predict_watermark(transaction, last_closed_key)
        for decision in transaction.repository.items.iter_shown_decisions(self.state.watermark, watermark):
            self._learn_decision(decision)
        self.state.watermark = watermark

    def predict_watermark(self, transaction: Transaction, last_closed_key: int) -> int:
        """Return the watermark at the end of the log, by the delays that are known so far."""
        return self._raise_watermark(self.state.watermark, transaction.head.last_key, last_closed_key)

    def _raise_watermark(self, watermark: int, last_key: int, last_closed_key: int) -> int:
        if len(delays := self.state.delays) >= _MIN_DELAY_COUNT:
            watermark = max(watermark, last_key - sorted(delays)[int(len(delays) * _DELAY_QUANTILE)] - 1)
        return max(watermark, last_closed_key)

    def _remove_voided_events(self, change: DecisionChange) -> tuple[_Outcome, _Outcome]:
        """Return the outcomes before and after a change, as they would be without undone imports.

        Only the difference of their counts is meaningful, unless they differ.
        """
        key = change.decision_key
        voided = self._voided_parts.pop(key, _NOTHING)
        old_reward = new_reward = change.old_reward - voided.reward
        count_delta = 0
        if change.kind == "undo":
            count_delta, new_reward = change.count_delta + voided.decision_count, change.new_reward
        elif change.kind == "cancel" and change.status == "cancelled":
            count_delta, new_reward = -1, 0.0
        elif change.kind == "reward" and change.status in ("counted", "late"):
            new_reward += change.value or 0.0
        voided = _Outcome(
            voided.decision_count + change.count_delta - count_delta, change.new_reward - new_reward
        )
        if voided != _NOTHING:
            self._voided_parts[key] = voided
        return _Outcome(int(count_delta <= 0), old_reward), _Outcome(int(count_delta >= 0), new_reward)

    def _learn_decision(self, decision: ShownDecision) -> None:
        outcome = self.state.outcomes.pop(decision.key, _NO_REWARD)
        if outcome.decision_count and decision.status < ERASED:
            self._learn_difference(decision, _NOTHING, outcome)

    def _learn_difference(self, decision: ShownDecision, old: _Outcome, new: _Outcome) -> None:
        runtime, arm = self._runtime, decision.arm
        runtime.contexts.row[:] = encode_for_model(runtime, [decision.context])[0]
        if decision.item is not None:
            runtime.set_candidates(self._get_item(decision))
            arm = 0
        count = new.decision_count - old.decision_count
        total, squares = new.reward - old.reward, new.reward**2 - old.reward**2
        sums = weigh_sums(decision.slot_weight or 1.0, count, total, squares, runtime.spec.is_binary)
        runtime.learn_outcomes(arm, sums, count)

    def _get_item(self, decision: ShownDecision) -> Candidates:
        assert decision.item is not None
        assert decision.attributes is not None
        if (item := self._items_by_id.get(decision.item)) is None:
            if len(self._items_by_id) >= _MAX_CACHED_ITEMS:
                self._items_by_id.clear()
            attributes = unpack_attributes(decision.attributes)
            item = self._runtime.candidate_reader.read_items([decision.name], [attributes], "candidate")
            self._items_by_id[decision.item] = item
        return item
