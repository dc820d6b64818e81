"""Bayesian linear regression."""

from kuji.engine.algebra import fill_vector
from kuji.engine.jit import math
from kuji.engine.models.regression import Regression


class LinearRegression(Regression):
    """Reward = x · w + noise, with w ~ N(0, prior_variance · I).

    A variance of NaN is estimated: the noise variance is that of the rewards, and the prior variance equals
    the noise variance, centred on the mean reward.
    """

    prior_variance: float = math.nan
    noise_variance: float = math.nan

    def get_noise_scale(self) -> float:
        is_estimated = math.isnan(self.noise_variance)
        return math.sqrt(self.rewards.get_variance() if is_estimated else self.noise_variance)

    def set_prior(self) -> None:
        if math.isnan(self.prior_variance):
            self.offset = self.rewards.get_mean()
            fill_vector(self.prior_precision.reshape(-1), 1.0)
        else:
            fill_vector(self.prior_precision.reshape(-1), self.get_noise_scale() ** 2 / self.prior_variance)

    def apply_inverse_link(self, score: float) -> float:
        return score

    def get_curvature(self, mean: float) -> float:
        return 1.0

    def bound_curvature_change(self, score_change: float) -> float:
        return 0.0
