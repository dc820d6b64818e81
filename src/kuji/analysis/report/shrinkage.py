"""Shrinkage estimates of the rates, for logs in which the split changed. No verdict depends on them.

The adjusted rate of an arm with little traffic can be dominated by one outcome with a large weight, and the
maximum over many such arms is biased upward.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report.comparison import Method
from kuji.analysis.report.estimates import RateEstimates
from kuji.analysis.report.ranking import Ranking, rank_normal_posteriors
from kuji.arrays import Flags, Floats

# Standard deviations, relative to the overall rate.
_DRIFT_BIAS = 0.15  # of an observed rate, where the split depended on time
_CONTEXT_BIAS = 1.0  # likewise, where it depended on the context
_MAX_UNSHRUNK_ERROR = 0.1  # a more precise adjusted rate is not shrunk
_BETWEEN_ARM_DEVIATIONS = np.geomspace(0.03, 3, 25)

_BETWEEN_ARM_LOG_PRIOR = -0.5 * np.log(_BETWEEN_ARM_DEVIATIONS / 0.3) ** 2
_MIN_SCALE = 0.1  # relative to the amounts' standard deviation
_BIAS_Z_SCORE = 2  # a larger difference between the observed and adjusted rates is attributed to bias


@dataclass(frozen=True)
class ShrinkageEstimate:
    unpooled_mean: Floats  # from each arm's own outcomes
    pooled_mean: Floats  # also from those of the other arms
    pooled_variance: Floats

    @classmethod
    def from_rates(cls, adjusted: RateEstimates, observed: RateEstimates, method: Method) -> Self | None:
        """Return None for a fixed split, which needs no shrinkage, or if the scale or a variance is 0."""
        shares = divide_or_zero(observed.effective_size, observed.effective_size.sum())
        scale, variance = float(shares @ abs(observed.mean)), observed.variance
        if observed.amounts:  # gains and losses may cancel
            scale = max(scale, _MIN_SCALE * float(shares @ variance) ** 0.5)
        else:
            variance = np.full(len(shares), scale * (1 - scale))
        if method == "fixed" or not (scale and (variance > 0).all()):
            return None
        prior_bias = scale * (_CONTEXT_BIAS if method == "weighted" else _DRIFT_BIAS)
        mean, effective_size = _shrink_toward_observed(
            adjusted, observed, prior_bias, _MAX_UNSHRUNK_ERROR * scale
        )
        return cls(mean, *_pool_arms(mean, effective_size / variance, scale))

    @classmethod
    def combine_audiences(cls, estimates: Sequence[Self], outcome_counts: Floats) -> Self:
        weights = outcome_counts / outcome_counts.sum()
        return cls(
            weights @ np.array([estimate.unpooled_mean for estimate in estimates]),
            weights @ np.array([estimate.pooled_mean for estimate in estimates]),
            weights**2 @ np.array([estimate.pooled_variance for estimate in estimates]),
        )

    def rank_arms(self, is_included: Flags, *, minimize: bool) -> Ranking:
        return rank_normal_posteriors(
            self.pooled_mean[is_included], np.sqrt(self.pooled_variance[is_included]), minimize=minimize
        )


def _shrink_toward_observed(
    adjusted: RateEstimates, observed: RateEstimates, prior_bias: float, max_unshrunk_error: float
) -> tuple[Floats, Floats]:
    """Return means and effective sizes that trade the variance of `adjusted` for the bias of `observed`."""
    variance, counts = adjusted.variance, observed.effective_size
    if not adjusted.amounts:
        variance = np.maximum(variance, adjusted.mean * (1 - adjusted.mean))
    size = np.minimum(np.maximum(adjusted.effective_size, 1), counts)
    is_imprecise = variance > size * max_unshrunk_error**2
    excess_variance = (divide_or_zero(variance, size) - divide_or_zero(variance, counts)) * is_imprecise
    difference = observed.mean - adjusted.mean
    squared_bias = np.maximum(prior_bias**2, difference**2 - _BIAS_Z_SCORE**2 * excess_variance)
    shrinkage = divide_or_zero(excess_variance, excess_variance + squared_bias)
    effective_size = divide_or_zero(size, 1 - shrinkage + shrinkage * divide_or_zero(size, counts))
    return adjusted.mean + shrinkage * difference, effective_size


def _pool_arms(rates: Floats, precisions: Floats, scale: float) -> tuple[Floats, Floats]:
    """Return the posterior means and variances of a normal hierarchical model.

    Intermediate matrices have a row for each value of the between-arm variance, and a column for each arm.
    """
    between_variances = (_BETWEEN_ARM_DEVIATIONS[:, None] * scale) ** 2
    marginal_precisions = precisions / (1 + precisions * between_variances)
    total_precisions = marginal_precisions.sum(axis=1)
    grand_means = (marginal_precisions @ rates / total_precisions)[:, None]
    deviances = np.log1p(precisions * between_variances) + marginal_precisions * (rates - grand_means) ** 2
    posterior = softmax(_BETWEEN_ARM_LOG_PRIOR - (deviances.sum(axis=1) + np.log(total_precisions)) / 2)
    reliabilities = marginal_precisions * between_variances
    conditional_means = grand_means + reliabilities * (rates - grand_means)
    conditional_variances = (1 - reliabilities) * between_variances
    means = posterior @ conditional_means
    return means, posterior @ (conditional_variances + (conditional_means - means) ** 2)
