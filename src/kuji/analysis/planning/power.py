"""The power of the report's tests under an even split.

The critical value comes from the report's own test. Only the distribution of the arms' means is approximated:
it is normal, for rates after the arcsine transform, which makes its variance independent of the rate.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_ndtr
lazy from scipy.optimize import brentq

from kuji.analysis.report.comparison import compare_pairs, compare_totals_once
from kuji.analysis.report.criterion import Criterion
from kuji.analysis.report.pairs import compute_pair_sums_from_strata
from kuji.analysis.report.sums import OutcomeSums

MIN_DECISIONS_PER_ARM = 50  # so that a random split gives each arm the 30 that tests of amounts need
MAX_DECISIONS = 10**12
MAX_Z_SCORE = 40.0
_USUAL_MAX_Z_SCORE = 4.5
_MAX_CRITICAL_EFFECT = 0.01  # with very many outcomes, the sequential test needs a minimum effect size
_MAX_AMOUNT_EFFECT = 10.0  # in standard deviations
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(48)


@dataclass(frozen=True)
class Design:
    """One arm is better than `baseline` by the fraction `lift`, and all the others are at `baseline`."""

    baseline: float
    lift: float
    standard_deviation: float | None  # None for rates
    arm_count: int
    criterion: Criterion

    @property
    def best_mean(self) -> float:
        return self.baseline + self.criterion.sign * self.lift * abs(self.baseline)

    @property
    def variance_ratio(self) -> float:
        """For amounts, the best arm's variance relative to the others'.

        Amounts that deviate by more than their mean are mostly 0, as revenue is. A lift in the number of
        nonzero ones changes the variance in proportion.
        """
        if self.standard_deviation is None or not 0 < self.baseline < self.standard_deviation:
            return 1.0
        return max(self.best_mean / self.baseline, 0)

    @property
    def effect_size(self) -> float:
        """The best arm's advantage, in standard deviations of one reward: Cohen's d, or h for rates."""
        if self.standard_deviation is not None:
            pooled_deviation = self.standard_deviation * math.sqrt((1 + self.variance_ratio) / 2)
            return abs(self.best_mean - self.baseline) / pooled_deviation
        return abs(_transform_rate(self.best_mean) - _transform_rate(self.baseline))

    @property
    def max_lift(self) -> float:
        if self.standard_deviation is not None:
            return _MAX_AMOUNT_EFFECT * self.standard_deviation / abs(self.baseline)
        return 1.0 if self.criterion.minimize else 1 / self.baseline - 1

    def with_final(self, is_final: bool) -> Design:
        return replace(self, criterion=replace(self.criterion, is_final=is_final))

    def compute_power(self, decision_count: float) -> float:
        """Return the probability that a report on `decision_count` outcomes names the best arm."""
        arm_size = decision_count / self.arm_count
        margin = self.effect_size * math.sqrt(arm_size) - math.sqrt(2) * self.find_critical_z_score(arm_size)
        # Given the best arm's mean, its comparisons with the rivals are independent.
        powers = np.exp((self.arm_count - 1) * log_ndtr(margin + _NODES))
        return float(powers @ _NODE_WEIGHTS / _NODE_WEIGHTS.sum())

    def find_critical_z_score(self, arm_size: float) -> float:
        """Return the z-score at which one arm beats another, each with `arm_size` outcomes. It may be inf."""
        threshold = self.criterion.compute_winner_threshold(self.arm_count)

        @functools.cache
        def compute_excess_evidence(z_score: float) -> float:
            return self._compute_log_evidence(arm_size, z_score * math.sqrt(2 / arm_size)) - threshold

        max_z_score = MAX_Z_SCORE + _MAX_CRITICAL_EFFECT * math.sqrt(arm_size)
        # The usual value is in the first bracket, which shortens the search.
        for low, high in (0, _USUAL_MAX_Z_SCORE), (_USUAL_MAX_Z_SCORE, max_z_score):
            if compute_excess_evidence(high) >= 0:
                return float(brentq(compute_excess_evidence, low, high, xtol=1e-3))
        return math.inf

    def find_decision_count(self, power: float) -> int | None:
        """Return the total that has `power`, as a multiple of `arm_count`. None if over `MAX_DECISIONS`."""
        if self.compute_power(MAX_DECISIONS) < power:
            return None
        min_count = MIN_DECISIONS_PER_ARM * self.arm_count
        if self.compute_power(min_count) >= power:
            return min_count
        log_count = brentq(
            lambda log_count: self.compute_power(math.exp(log_count)) - power,
            math.log(min_count),
            math.log(MAX_DECISIONS),
            xtol=1e-5,
        )
        return math.ceil(math.exp(log_count) / self.arm_count) * self.arm_count

    def find_detectable_lift(self, decision_count: int, power: float) -> float | None:
        """Return the lift that has `power`, whatever `self.lift` is. None if even `max_lift` has less."""

        def compute_excess_power(log_lift: float) -> float:
            return replace(self, lift=math.exp(log_lift)).compute_power(decision_count) - power

        log_max_lift = math.log(self.max_lift)
        if compute_excess_power(log_max_lift) < 0:
            return None
        return math.exp(brentq(compute_excess_power, log_max_lift - 50, log_max_lift, xtol=1e-5))

    def _compute_log_evidence(self, arm_size: float, effect_size: float) -> float:
        """Apply the report's test to two arms whose observed means differ by `effect_size`."""
        counts, offsets = np.full(2, arm_size), self.criterion.sign * effect_size * np.array([0.5, -0.5])
        is_amount = self.standard_deviation is not None
        if is_amount:  # the tests depend on neither the location nor the scale
            variances = 2 * np.array([self.variance_ratio, 1]) / (1 + self.variance_ratio)
            totals = OutcomeSums(counts, counts * offsets, counts * offsets**2 + (counts - 1) * variances)
        else:
            center = (_transform_rate(self.baseline) + _transform_rate(self.best_mean)) / 2
            rewards = counts * np.sin(np.clip(center + offsets, 0, math.pi) / 2) ** 2
            totals = OutcomeSums(counts, rewards, rewards)
        if self.criterion.is_final:
            comparison = compare_totals_once(totals, amounts=is_amount)
        else:
            pair_sums = compute_pair_sums_from_strata(totals.select_rows(np.newaxis))
            comparison = compare_pairs("fixed", pair_sums, is_amount)
        return float(comparison.orient_evidence(self.criterion).log_evidence[0, 1])


def _transform_rate(rate: float) -> float:
    return 2 * math.asin(math.sqrt(min(max(rate, 0), 1)))
