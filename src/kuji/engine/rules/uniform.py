"""Uniform random selection."""

from kuji.arrays import Floats
from kuji.engine.algebra import fill_vector
from kuji.engine.rules.rule import DecisionState, Rule


class UniformRule(Rule[object]):
    """Every eligible arm has the same probability."""

    def compute_probabilities(self, state: DecisionState[object], probabilities: Floats) -> None:
        fill_vector(probabilities[: state.arms.eligible_count], 1 / state.arms.eligible_count)

    def sample_eligible_index(self, state: DecisionState[object]) -> int:
        return state.arms.sample_uniform_index(state.rng)
