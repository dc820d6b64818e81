"""One experiment within one database transaction."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from kuji.experiments.db.records import Head, Position, StoredDecision
from kuji.experiments.db.repository import ExperimentRepository
from kuji.experiments.revisions import list_differences
from kuji.experiments.settings import ExperimentState, Settings
from kuji.experiments.times import MAX_CLOCK_SKEW, SECOND

# While deciding, the model may lag behind the closed windows by the smaller of these.
_MAX_LAG_WINDOW_FRACTION = 0.25
_MAX_LAG = SECOND
# A shared transaction may apply this many log rows to a projection. Contexts and items cost more.
_MAX_SHARED_ROWS = 40_000
_MAX_SHARED_CONTEXT_ROWS = 2_000
_MAX_SHARED_CHANGES = 1_000


class SlowWorkError(Exception):
    """A projection needs more work than a shared transaction allows. It is unchanged, or discarded."""


@dataclass
class Transaction:
    """A writer mutates `head`, which is stored at the commit."""

    repository: ExperimentRepository
    settings: Settings
    salt: int
    head: Head
    experiment_state: ExperimentState
    now: int
    is_deciding: bool = False
    is_shared: bool = False  # other experiments wait for it

    def select_metric(self, metric: str | None) -> Transaction:
        """Return a view in which the decisions' rewards are the values of `metric`, unless that is None."""
        return self if metric is None else replace(self, repository=self.repository.select_metric(metric))

    @property
    def is_binary(self) -> bool:
        """Whether the rewards in this view are 0 or 1."""
        return self.settings.is_metric_binary(self.repository.metric)

    @property
    def last_closed_key(self) -> int:
        """The key up to which decisions' windows have closed.

        After a decision by a clock that was ahead, later keys are displaced from their times. The window of
        such a decision closes by its time, and with it the windows of all earlier ones. If it is this
        process's clock or theirs that is behind, a punctual decision is still pending, and prevents that.
        """
        max_time, horizon = self.now - self.settings.window, self.now + MAX_CLOCK_SKEW
        if self.head.last_key > horizon and not self.repository.has_punctual_decision(max_time, horizon):
            return max(max_time, self.repository.find_last_displaced_key(max_time) or 0)
        return min(max_time, self.head.last_key)

    def get_decision_time(self, decision: StoredDecision) -> int:
        """Return its key unless that is in the future, since its time may be from a clock that is behind."""
        return decision.time if decision.time and decision.key > self.now + MAX_CLOCK_SKEW else decision.key

    def get_deadline(self, decision: StoredDecision) -> int:
        """Return the time after which a reward for `decision` is late."""
        return self.get_decision_time(decision) + self.settings.window

    def find_arm_names(self, decisions: Iterable[StoredDecision]) -> dict[int, str]:
        """Return the name, as text, of each decision's arm or candidate, by its key."""
        if self.experiment_state.has_candidates:
            return self.repository.items.find_item_names(decision.key for decision in decisions)
        return {decision.key: str(self.experiment_state.arm_names[decision.arm]) for decision in decisions}

    def get_end_position(self, start: Position) -> Position:
        """Return the position to which a projection at `start` should advance.

        If the clock went back, windows that were closed at `start` stay closed. While deciding, recently
        closed windows are deferred, so that a busy experiment learns in batches.
        """
        window = self.settings.window
        lag = self.now - window - start.last_closed_key
        is_deferred = self.is_deciding and 0 <= lag < min(window * _MAX_LAG_WINDOW_FRACTION, _MAX_LAG)
        closed_key = (
            start.last_closed_key if is_deferred else max(self.last_closed_key, start.last_closed_key)
        )
        return Position(self.head.change_count, self.head.last_key, closed_key)

    def is_far_ahead_of(self, start: Position) -> bool:
        """Return whether a projection at `start` has too many rows to apply in a shared transaction."""
        if (end := self.get_end_position(start)) == start:
            return False
        is_costly = (
            self.settings.fields or self.settings.spec.is_factorized or self.experiment_state.has_rankings
        )
        max_count = _MAX_SHARED_CONTEXT_ROWS if is_costly else _MAX_SHARED_ROWS
        has_more = self.repository.has_more_decisions_than
        return end.last_change_number - start.last_change_number > _MAX_SHARED_CHANGES or (
            self.head.decision_count > max_count
            and (
                has_more(max_count, start.last_closed_key, end.last_closed_key)
                or has_more(max_count, start.last_decision_key, end.last_decision_key)
            )
        )

    def set_experiment_state(self, state: ExperimentState) -> None:
        """Store `state` and a record of what changed. Raises `KujiError` if it is inconsistent."""
        state.check_consistency(self.settings)
        self.head.revision += 1
        if differences := list_differences(self.settings, self.experiment_state, state):
            self.repository.append_revision(self.head, self.now, differences)
        self.repository.write_state(state)
        self.experiment_state = state

    def write_head(self) -> None:
        self.repository.write_head(self.head)
