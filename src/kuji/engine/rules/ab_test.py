"""Explore-then-commit."""

from kuji.arrays import Floats
from kuji.engine.algebra import fill_vector
from kuji.engine.jit import math
from kuji.engine.models.model import ScoringModel
from kuji.engine.rules.rule import DecisionState, IndexRule
from kuji.engine.state import array, stored_as


class ABTestRule(IndexRule[ScoringModel]):
    """An even split for `explore_count` decisions, then the leader, fixed once it has that many outcomes."""

    explore_count: float
    is_committed: bool = stored_as("ab_test.committed")
    test_scores: Floats = array("arms", fill=-math.inf, stored_as="ab_test.scores")

    def apply_deferred_updates(self, state: DecisionState[ScoringModel]) -> None:
        if not self.is_committed and state.outcome_count >= self.explore_count:
            self._update_test_scores(state.model)
            self.is_committed = True

    def reset_commitment(self) -> None:
        self.is_committed = False

    def compute_scores(self, state: DecisionState[ScoringModel]) -> None:
        if not self.is_committed:
            if state.outcome_count + state.pending_count < self.explore_count:
                fill_vector(state.scores, 0.0)
                return
            self._update_test_scores(state.model)
        for index in range(state.arms.eligible_count):
            state.scores[index] = self.test_scores[state.arms.eligible_arms[index]]

    def get_cache_use_limit(self, state: DecisionState[ScoringModel]) -> float:
        remaining_count = self.explore_count - state.outcome_count - state.pending_count
        return remaining_count - 1 if remaining_count > 0 else math.inf

    def _update_test_scores(self, model: ScoringModel) -> None:
        for arm in range(len(self.test_scores)):
            has_outcomes = model.get_outcome_count(arm) > 0
            self.test_scores[arm] = model.get_score(arm) if has_outcomes else -math.inf
