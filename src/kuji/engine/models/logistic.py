"""Bayesian logistic regression, by the Laplace approximation."""

from kuji.engine.algebra import fill_vector
from kuji.engine.jit import math
from kuji.engine.models.regression import Regression

_MAX_EXPONENT = 709.0  # `math.exp` overflows above this, which raises in the interpreter


class LogisticRegression(Regression):
    """The log odds of a click are x · w, with w ~ N(0, prior_variance · I).

    A `prior_variance` of NaN means 1, centred on the log odds of the rate over all arms.
    """

    prior_variance: float = math.nan

    def set_prior(self) -> None:
        if math.isnan(self.prior_variance):
            self.offset = self.get_overall_log_odds()
            fill_vector(self.prior_precision.reshape(-1), 1.0)
        else:
            fill_vector(self.prior_precision.reshape(-1), 1 / self.prior_variance)

    def get_overall_log_odds(self) -> float:
        rate = self.rewards.get_mean()
        return math.log(rate / (1 - rate))

    def apply_inverse_link(self, score: float) -> float:
        return 1 / (1 + math.exp(min(-score, _MAX_EXPONENT)))

    def get_curvature(self, mean: float) -> float:
        return mean * (1 - mean)

    def bound_curvature_change(self, score_change: float) -> float:
        return score_change
