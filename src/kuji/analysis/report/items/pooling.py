"""Inference on effects from Poisson counts, with a gamma prior whose mean is 1 and whose shape is fitted."""

from typing import NamedTuple

import numpy as np
from scipy.optimize.elementwise import find_root
from scipy.special import expit, gammaln, xlogy

from kuji.analysis.report.estimates import Interval
from kuji.arrays import Floats

MIN_EVENTS = 1e-6
_DEVIATION_RATIOS = np.geomspace(0.1, 10, 13)  # of the effects' standard deviation to its typical value
_EXCEPTION_SHAPE, _MIN_EXCEPTION_ODDS = 1.0, 50
_MAX_PRIOR_SAMPLE = 200_000  # items


class Posterior(NamedTuple):
    means: Floats
    standard_deviations: Floats


class Evidence(NamedTuple):
    """By item: a count of `events`, whose mean is `exposures` times the item's effect."""

    events: Floats
    exposures: Floats

    def fit_prior_shape(self, typical_deviation: float) -> float:
        """Maximize the marginal likelihood, with a log-normal prior on the effects' standard deviation."""
        sample = np.flatnonzero(self.exposures)
        sample = sample[:: len(sample) // _MAX_PRIOR_SAMPLE + 1]
        shapes = (typical_deviation * _DEVIATION_RATIOS) ** -2
        log_likelihoods = _compute_log_marginals(self.events[sample], self.exposures[sample], shapes[:, None])
        return float(shapes[np.argmax(log_likelihoods.sum(axis=1) - np.log(_DEVIATION_RATIOS) ** 2 / 2)])

    def compute_posterior(self, prior_shape: float) -> Posterior:
        """The prior allows for a rare exception, so that a clear one is not shrunk toward the rest."""
        events, exposures = self
        shapes = np.array([[prior_shape], [min(prior_shape, _EXCEPTION_SHAPE)]])
        usual, exceptional = _compute_log_marginals(events, exposures, shapes)
        exception_weights = expit(exceptional - usual - np.log(max(len(events), _MIN_EXCEPTION_ODDS)))
        weights = np.array([1 - exception_weights, exception_weights])
        means = (shapes + events) / (shapes + exposures)
        mean = (weights * means).sum(axis=0)
        variance = (weights * (means / (shapes + exposures) + (means - mean) ** 2)).sum(axis=0)
        return Posterior(mean, np.sqrt(variance))

    def compute_interval(self, alpha: float) -> Interval:
        """Return confidence sequences from a mixture over an exponential prior, or NaN without exposure."""
        events = np.maximum(self.events, MIN_EVENTS)
        exposures = np.where(self.exposures > 0, self.exposures, np.nan)
        log_marginal = gammaln(events + 1) - (events + 1) * np.log1p(exposures)
        log_maximum = xlogy(events, events / exposures) - events
        # At a bound, the log of its ratio to the estimate solves exp(x) - x = level.
        level = 1 + np.nan_to_num(log_maximum - log_marginal - np.log(alpha), nan=1.0) / events
        low, high = (
            np.exp(find_root(lambda x, level: np.exp(x) - x - level, bracket, args=(level,)).x)
            for bracket in ((-level - 1, np.zeros(len(level))), (np.zeros(len(level)), np.log(2 * level)))
        )
        return Interval(low * events / exposures, high * events / exposures)


def _compute_log_marginals(events: Floats, exposures: Floats, shapes: Floats) -> Floats:
    """Return the negative binomial log likelihoods, without the terms that do not depend on `shapes`."""
    log_normalizers = gammaln(events + shapes) - gammaln(shapes) - events * np.log(shapes)
    return np.asarray(log_normalizers - (events + shapes) * np.log1p(exposures / shapes))
