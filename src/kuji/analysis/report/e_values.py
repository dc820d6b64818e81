"""E-values for one arm beating another: likelihood ratios, mixed over a prior on the effect size.

While an arm is no better than its rival, the probability that the e-value ever reaches 1 / α is at most α,
however often it is checked (Ville's inequality). Matrices have a row for the arm and a column for the rival.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp, softmax

from kuji.analysis.numerics import compute_min_variance, divide_or_zero
from kuji.analysis.report.pairs import PairSums
from kuji.analysis.report.sums import WeightedSums
from kuji.arrays import Floats

ALPHA = 0.05
MIN_EFFECTIVE_SIZE = 30  # of each arm, for the normal approximation
LOG_RATE_RATIOS = np.geomspace(0.002, 3, 24)  # the effect sizes
EFFECT_PRIOR = softmax(-0.5 * (np.log(LOG_RATE_RATIOS / 0.22) / 1.1) ** 2)
_STANDARDIZED_EFFECTS = LOG_RATE_RATIOS / 3  # the same effects in standard deviations, at a rate of 10%
SUCCESS_TEST_WEIGHT = 0.85  # the test on failures has more power only at rates above 0.5, which are rarer
_MIN_RATE = 1e-9
_NEWTON_STEPS = 5


def compute_log_e_threshold(arm_count: int, audience_count: int = 1, alpha: float = ALPHA) -> float:
    """Return the log e-value that a winner needs against every rival, with a Bonferroni correction."""
    return float(np.log(arm_count * audience_count / alpha))


def compute_binary_log_e_values(sums: PairSums) -> Floats:
    """Under equal rates, a success on A or B is A's with probability pA / (pA + pB), and so is a failure."""
    more_successes = _test_event_rates(sums.rewards, sums.weighted_rewards)
    fewer_failures = _test_event_rates(sums.counts - sums.rewards, sums.weights - sums.weighted_rewards).T
    return np.asarray(
        np.logaddexp(
            np.log(SUCCESS_TEST_WEIGHT) + more_successes, np.log1p(-SUCCESS_TEST_WEIGHT) + fewer_failures
        )
    )


def compute_deviation_log_e_values(deviations: Floats, variances: Floats) -> Floats:
    """Test counts for a deviation from their expectation in either direction, by Bennett's inequality."""
    cumulant_bound = np.expm1(LOG_RATE_RATIOS) - LOG_RATE_RATIOS
    log_ratios = abs(deviations)[:, None] * LOG_RATE_RATIOS - variances[:, None] * cumulant_bound
    return _mix_over_effects(log_ratios) - float(np.log(2))


def solve_critical_z_scores(information: Floats, log_e_threshold: float, rates: Floats | None) -> Floats:
    """Return the z-scores at which a pair's log e-value reaches `log_e_threshold`, if the means are normal.

    Args:
        information: As from `WeightedMeans.compute_information`.
        log_e_threshold: The log e-value.
        rates: Each pair's rate for the test of binary rewards, or None for the normal test.
    """
    effects, prior = _STANDARDIZED_EFFECTS, EFFECT_PRIOR
    if rates is not None:
        root_odds = np.sqrt((rates + _MIN_RATE) / (1 - rates + _MIN_RATE))[:, None]
        effects = np.hstack([LOG_RATE_RATIOS * root_odds, LOG_RATE_RATIOS / root_odds])
        prior = np.append(SUCCESS_TEST_WEIGHT * EFFECT_PRIOR, (1 - SUCCESS_TEST_WEIGHT) * EFFECT_PRIOR)
    expected_z = np.sqrt(np.maximum(information, 0.5))[:, None] * effects
    offsets = np.log(prior) - expected_z**2 / 2 - log_e_threshold
    # The log e-value is convex in z, so Newton's method converges from the root of its largest term.
    z_scores: Floats = (-offsets / expected_z).min(axis=1)
    for _ in range(_NEWTON_STEPS):
        terms = np.exp(expected_z * z_scores[:, None] + offsets)
        totals = terms.sum(axis=1)
        z_scores -= np.log(totals) * totals / (terms * expected_z).sum(axis=1)
    return z_scores


@dataclass(frozen=True)
class WeightedMeans:
    """The weighted mean of each arm's rewards, in its comparison with each rival.

    A third axis holds independent comparisons.
    """

    mean: Floats
    effective_size: Floats  # Kish's effective sample size
    variance: Floats  # of one outcome

    @classmethod
    def from_sums(cls, sums: WeightedSums) -> Self:
        mean = divide_or_zero(sums.weighted_rewards, sums.weights)
        effective_size = divide_or_zero(sums.weights**2, sums.squared_weights)
        squared_residuals = (
            sums.squared_weight_squares
            - 2 * mean * sums.squared_weight_rewards
            + mean**2 * sums.squared_weights
        )
        variance = divide_or_zero(squared_residuals, sums.squared_weights)
        return cls(mean, effective_size, np.maximum(variance, compute_min_variance(mean, effective_size)))

    def compute_z_scores(self) -> Floats:
        """An arm without rewards has a sample variance of 0, so the pooled variance is a lower bound."""
        difference, size = self.mean - _swap_sides(self.mean), self.effective_size
        within_arms = size * self.variance + _swap_sides(size * self.variance)
        between_arms = self.compute_information() * difference**2
        pooled_variance = divide_or_zero(within_arms + between_arms, size + _swap_sides(size))
        mean_variance = divide_or_zero(np.maximum(self.variance, pooled_variance), size)
        is_large_enough = np.minimum(size, _swap_sides(size)) >= MIN_EFFECTIVE_SIZE
        return (
            divide_or_zero(difference, np.sqrt(mean_variance + _swap_sides(mean_variance))) * is_large_enough
        )

    def compute_information(self) -> Floats:
        """Return the inverse variance of each difference, for rewards of variance 1."""
        size = self.effective_size
        return divide_or_zero(size * _swap_sides(size), size + _swap_sides(size))

    def compute_log_e_values(self) -> Floats:
        """Use the likelihood ratio of normal means, which is valid asymptotically."""
        expected_z = np.sqrt(self.compute_information())[..., None] * _STANDARDIZED_EFFECTS
        return _mix_over_effects(expected_z * self.compute_z_scores()[..., None] - expected_z**2 / 2)


def _swap_sides(by_pair: Floats) -> Floats:
    return by_pair.swapaxes(0, 1)


def _test_event_rates(event_counts: Floats, weight_sums: Floats) -> Floats:
    """Return log e-values for the arm having a higher event rate than the rival.

    Each event gets its band's mean weight. By Jensen's inequality, that can only lower the e-value.
    """
    arm_count = len(event_counts)
    arms, rivals, _ = nonempty_bands = np.nonzero(event_counts > 0)
    counts = event_counts[nonempty_bands][:, None]
    mean_weights = np.clip(weight_sums[nonempty_bands][:, None] / counts, 0, 1)
    log_ratios = np.zeros((arm_count, arm_count, len(EFFECT_PRIOR)))
    np.add.at(log_ratios, (arms, rivals), -counts * np.log1p(mean_weights * np.expm1(-LOG_RATE_RATIOS)))
    np.add.at(log_ratios, (rivals, arms), -counts * np.log1p(mean_weights * np.expm1(LOG_RATE_RATIOS)))
    return _mix_over_effects(log_ratios)


def _mix_over_effects(log_likelihood_ratios: Floats) -> Floats:
    return np.asarray(logsumexp(log_likelihood_ratios, axis=-1, b=EFFECT_PRIOR))
