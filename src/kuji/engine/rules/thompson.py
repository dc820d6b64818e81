"""Thompson sampling (Thompson, 1933)."""

from kuji.arrays import Floats
from kuji.engine.jit import math
from kuji.engine.models.model import PosteriorModel
from kuji.engine.models.regression import Regression
from kuji.engine.rules.rule import DecisionState, Rule


class ThompsonRule(Rule[PosteriorModel]):
    """Each arm with its posterior probability of being the best: the argmax of one posterior draw."""

    def compute_probabilities(self, state: DecisionState[PosteriorModel], probabilities: Floats) -> None:
        state.model.compute_argmax_probabilities(state.arms, state.use_count, probabilities)

    def sample_eligible_index(self, state: DecisionState[PosteriorModel]) -> int:
        state.model.sample_scores(state.arms, state.rng, state.scores)
        return state.find_best_index()

    def count_operations(self, state: DecisionState[PosteriorModel], use_count: float) -> float:
        if not isinstance(model := state.model, Regression) or model.design.is_disjoint:
            return 0.0
        return model.monte_carlo.count_operations(model.design, state.arms, use_count)

    def get_cache_use_limit(self, state: DecisionState[PosteriorModel]) -> float:
        return state.model.get_argmax_use_limit(state.use_count)

    def is_monte_carlo(self, state: DecisionState[PosteriorModel]) -> bool:
        return state.model.get_argmax_use_limit(0.0) < math.inf
