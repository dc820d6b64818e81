"""Epsilon-greedy exploration."""

from kuji.arrays import Floats
from kuji.engine.jit import math
from kuji.engine.models.model import ScoringModel
from kuji.engine.rules.rule import DecisionState, IndexRule


class EpsilonGreedyRule(IndexRule[ScoringModel]):
    """A uniformly random eligible arm with probability `epsilon`, else the one with the highest score."""

    epsilon: float

    def compute_scores(self, state: DecisionState[ScoringModel]) -> None:
        state.model.predict_scores(state.arms)
        for index in range(state.arms.eligible_count):
            state.scores[index] = state.model.get_score(state.arms.eligible_arms[index])

    def compute_probabilities(self, state: DecisionState[ScoringModel], probabilities: Floats) -> None:
        self.compute_scores(state)
        state.write_greedy_probabilities(probabilities, 1 - self.epsilon)

    def sample_eligible_index(self, state: DecisionState[ScoringModel]) -> int:
        if state.rng.sample_uniform() < self.epsilon:
            return state.arms.sample_uniform_index(state.rng)
        self.compute_scores(state)
        return state.find_best_index()

    def get_cache_use_limit(self, state: DecisionState[ScoringModel]) -> float:
        return 0.0 if state.has_untried_arm() else math.inf
