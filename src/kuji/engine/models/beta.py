"""A Beta(prior_clicks + clicks, prior_misses + misses) posterior for each arm's rate."""

import numpy as np

from kuji.arrays import Floats
from kuji.engine.arms import Arms
from kuji.engine.jit import math, noinline
from kuji.engine.models.argmax_quadrature import GRID_SIZE, SUPPORT_RADIUS, ArgmaxQuadrature
from kuji.engine.models.tabular import TabularModel, compute_wilson_interval
from kuji.engine.random import Random
from kuji.engine.state import array

_MIN_LOG_DENSITY = -50.0


class BetaModel(TabularModel):
    """A `ScoringModel` and a `PosteriorModel`. Sampled scores are odds: a ratio of two gamma variates."""

    quadrature: ArgmaxQuadrature
    prior_clicks: float
    prior_misses: float
    gamma_constants: Floats = array("cells", "arms", 4)  # d and c of `sample_prepared_gamma`, for each shape
    log_rates: Floats = array(GRID_SIZE)  # at the points of `quadrature.grid`

    def get_shapes(self, cell: int | np.uint32, arm: int) -> tuple[float, float]:
        clicks = self.totals[cell, arm]
        misses = self.counts[cell, arm] - clicks
        return self.prior_clicks + max(clicks, 0.0), self.prior_misses + max(misses, 0.0)

    def update_derived_values(self, cell: int | np.uint32, arm: int) -> None:
        a, b = self.get_shapes(cell, arm)
        constants = self.gamma_constants[cell, arm]
        constants[0], constants[1] = a - 1 / 3, 1 / math.sqrt(9 * a - 3) if a >= 1 else 0.0
        constants[2], constants[3] = b - 1 / 3, 1 / math.sqrt(9 * b - 3) if b >= 1 else 0.0

    def get_score(self, arm: int) -> float:
        a, b = self.get_shapes(self.get_cell(), arm)
        return a / (a + b)

    def get_confidence_width(self, arm: int) -> float:
        a, b = self.get_shapes(self.get_cell(), arm)
        pending_count = float(self.pending_counts[self.get_cell(), arm])
        return math.sqrt(a * b / (a + b + 1 + pending_count)) / (a + b) / self.get_noise_scale()

    def get_estimate(self, arm: int) -> tuple[float, float, float]:
        a, b = self.get_shapes(self.get_cell(), arm)
        low, high = compute_wilson_interval(a, a + b)
        return a / (a + b), low, high

    def sample_scores(self, arms: Arms, rng: Random, scores: Floats) -> None:
        if min(self.prior_clicks, self.prior_misses) < 1:
            self._sample_with_small_shapes(arms, rng, scores)
            return
        constants = self.gamma_constants[self.get_cell()]
        for index in range(arms.eligible_count):
            arm = arms.eligible_arms[index]
            clicks = rng.sample_prepared_gamma(constants[arm, 0], constants[arm, 1])
            scores[index] = clicks / rng.sample_prepared_gamma(constants[arm, 2], constants[arm, 3])

    @noinline
    def compute_argmax_probabilities(self, arms: Arms, use_count: float, probabilities: Floats) -> None:
        """Integrate over the log odds, whose density is smooth and bounded for all shapes."""
        quadrature = self.quadrature
        for index in range(arms.eligible_count):
            a, b = self.get_shapes(self.get_cell(), arms.eligible_arms[index])
            if not quadrature.has_parameters(index, a, b):
                mode, margin = math.log(a / b), SUPPORT_RADIUS * math.sqrt(1 / a + 1 / b)
                # A small shape gives an exponential tail, which extends further than a normal one.
                low, high = mode - margin - SUPPORT_RADIUS / a, mode + margin + SUPPORT_RADIUS / b
                quadrature.set_support(index, a, b, low, high)
        grid_version = quadrature.grid_version
        candidate_count = quadrature.build_grid(arms.eligible_count)
        for point in range(GRID_SIZE if quadrature.grid_version != grid_version else 0):
            log_odds = quadrature.grid[point]
            self.log_rates[point] = min(log_odds, 0.0) - math.log1p(math.exp(-abs(log_odds)))
        for candidate in range(candidate_count):
            if quadrature.needs_density(quadrature.candidates[candidate]):
                self._write_density(quadrature.candidates[candidate])
        quadrature.write_probabilities(arms.eligible_count, candidate_count, probabilities)

    def get_argmax_use_limit(self, use_count: float) -> float:
        return math.inf

    def _write_density(self, index: int) -> None:
        quadrature = self.quadrature
        a, b = quadrature.parameters[index, 0], quadrature.parameters[index, 1]
        log_constant = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)
        for point in range(GRID_SIZE):
            log_density = log_constant + (a + b) * self.log_rates[point] - b * quadrature.grid[point]
            quadrature.densities[point] = math.exp(log_density) if log_density > _MIN_LOG_DENSITY else 0.0
        quadrature.accumulate_density(index)

    @noinline
    def _sample_with_small_shapes(self, arms: Arms, rng: Random, scores: Floats) -> None:
        for index in range(arms.eligible_count):
            a, b = self.get_shapes(self.get_cell(), arms.eligible_arms[index])
            scores[index] = rng.sample_gamma(a) / max(rng.sample_gamma(b), 1e-300)
