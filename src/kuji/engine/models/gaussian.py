"""A normal posterior for each arm's mean amount, with a variance estimated from the data."""

from kuji.arrays import Floats
from kuji.engine.arms import Arms
from kuji.engine.jit import math
from kuji.engine.models.argmax_quadrature import ArgmaxQuadrature
from kuji.engine.models.tabular import TabularModel
from kuji.engine.random import Random


class GaussianModel(TabularModel):
    """A `ScoringModel` and a `PosteriorModel`."""

    quadrature: ArgmaxQuadrature

    def sample_scores(self, arms: Arms, rng: Random, scores: Floats) -> None:
        for index in range(arms.eligible_count):
            mean, deviation = self.compute_amount_posterior(arms.eligible_arms[index])
            scores[index] = mean + deviation * rng.sample_normal()

    def compute_argmax_probabilities(self, arms: Arms, use_count: float, probabilities: Floats) -> None:
        for index in range(arms.eligible_count):
            mean, deviation = self.compute_amount_posterior(arms.eligible_arms[index])
            self.quadrature.set_normal(index, mean, deviation)
        self.quadrature.integrate_normals(arms.eligible_count, probabilities)

    def get_argmax_use_limit(self, use_count: float) -> float:
        return math.inf
