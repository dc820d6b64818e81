"""Selects the test that is valid for what was logged, and applies it to every pair of arms."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy.special import chdtrc

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report.candidates import CandidateArms
from kuji.analysis.report.criterion import Criterion
from kuji.analysis.report.e_values import WeightedMeans, compute_binary_log_e_values
from kuji.analysis.report.final_test import compute_mean_p_values, compute_rate_p_values
from kuji.analysis.report.pairs import PairSums, compute_pair_sums_from_strata
from kuji.analysis.report.strata import Strata
from kuji.analysis.report.sums import OutcomeSums, WeightedSums
from kuji.arrays import Floats
from kuji.errors import KujiError

type Method = Literal["probabilities", "periods", "fixed", "weighted"]

_EVEN_SPLIT_ALPHA = 0.001
_MIN_COVERAGE = 0.8  # an arm's sum of weights, as a fraction of all outcomes
_VETO_Z_SCORE = 1.5


@dataclass(frozen=True)
class Comparison:
    method: Method
    means: WeightedMeans
    log_evidence: Floats  # that an arm beats a rival: the log e-value or, in a final test, -log(p-value)
    uncovered_arms: tuple[int, ...] = ()  # those that apparently had probability 0 for much of the traffic
    is_split_unknown: bool = False  # the totals are uneven, and nothing shows that the split was fixed
    has_split_changed: bool = False  # among rows that were compared as if it were fixed

    def orient_evidence(self, criterion: Criterion) -> Self:
        """Convert evidence of a higher mean to evidence of a better one."""
        return replace(self, log_evidence=self.log_evidence.T) if criterion.minimize else self

    def find_winner(self, threshold: float, candidates: CandidateArms) -> int | None:
        rival_count = candidates.is_contender.sum() - 1
        beaten_counts = (self.log_evidence >= threshold)[:, candidates.is_contender].sum(axis=1)
        winners = np.flatnonzero((beaten_counts == rival_count) & candidates.is_live)
        return int(winners[0]) if len(winners) and rival_count > 0 else None


def compare_arms(strata: Strata, *, amounts: bool, fixed_split: bool, hidden_context: bool) -> Comparison:
    """Compare pairs directly, unless the propensities may depend on a context that varies among the rows."""
    has_audiences, periods = len(strata.list_audiences()) > 1, strata.merge_audiences()
    period_propensities = periods.find_constant_propensities()
    is_fixed_by_period = period_propensities is not None
    is_fixed = period_propensities is not None and np.allclose(period_propensities, period_propensities[0])
    if strata.has_distributions and (is_fixed_by_period or not (has_audiences or hidden_context)):
        return compare_pairs("fixed" if is_fixed else "probabilities", strata.build_pair_sums(), amounts)
    if is_fixed_by_period:
        pair_sums = compute_pair_sums_from_strata(periods.outcomes)
        return compare_pairs("fixed" if is_fixed else "periods", pair_sums, amounts)
    if strata.has_propensities:
        return _compare_by_propensities(strata)

    counts = strata.outcomes.counts
    is_even = fits_even_split(counts)
    if has_audiences and not is_even:
        weights = divide_or_zero(counts.sum(axis=1, keepdims=True), counts)
        weighted_sums = WeightedSums.from_outcomes(strata.outcomes, weights).sum_over_axis(0)
        comparison = compare_weighted(weighted_sums, counts.sum())
    else:
        pair_sums = compute_pair_sums_from_strata(periods.outcomes)
        comparison = compare_pairs("periods" if strata.has_periods else "fixed", pair_sums, amounts)
    return replace(comparison, is_split_unknown=not (fixed_split or strata.has_periods or is_even))


def compare_totals_once(totals: OutcomeSums, *, amounts: bool) -> Comparison:
    """Apply the fixed-horizon test to `totals` by arm. It is valid only if `check_fixed_split` passes."""
    counts, rewards, squares = totals
    if amounts:
        means = divide_or_zero(rewards, counts)
        variances = divide_or_zero(np.maximum(squares - rewards * means, 0), counts - 1)
        p_values = compute_mean_p_values(
            means[:, None], variances[:, None], counts[:, None], means, variances, counts
        )
    else:
        p_values = compute_rate_p_values(rewards[:, None], counts[:, None], rewards, counts)
    np.fill_diagonal(p_values, 1)
    pair_sums = compute_pair_sums_from_strata(totals.select_rows(np.newaxis))
    log_evidence = -np.log(np.maximum(p_values, np.finfo(float).tiny))
    return Comparison("fixed", WeightedMeans.from_sums(pair_sums.sum_over_bands()), log_evidence)


def check_fixed_split(strata: Strata, *, fixed_split: bool, moved_split: bool) -> None:
    """Raise `KujiError` unless the split was the same at all times and for all audiences."""
    counts, problem = strata.outcomes.counts, None
    if strata.has_propensities:
        if not strata.has_one_split():
            problem = "the logged probabilities vary"
    elif moved_split:
        problem = "the arms' shares change along the rows"
    elif not fits_one_split(counts):
        problem = "the arms' shares differ among periods or audiences"
    elif not (fixed_split or strata.has_periods or fits_even_split(counts)):
        raise KujiError(
            "final=True (--final) needs a fixed split, and the totals do not fit an even one: if the split "
            "never changed, add fixed_split=True (--fixed-split)"
        )
    if problem:
        raise KujiError(
            f"final=True (--final) needs a fixed split, but {problem}: omit it, since the default verdict is "
            "valid for adaptive logs"
        )


def apply_weighted_veto(
    strata: Strata, comparison: Comparison, criterion: Criterion, candidates: CandidateArms
) -> Comparison:
    """Return the weighted test instead if it puts a rival well ahead of the winner: a sign of confounding."""
    if comparison.method not in ("probabilities", "periods") or not strata.has_propensities:
        return comparison
    threshold = criterion.compute_winner_threshold(len(strata.arm_names))
    if (winner := comparison.find_winner(threshold, candidates)) is None:
        return comparison
    weighted = _compare_by_propensities(strata).orient_evidence(criterion)
    z_scores = criterion.sign * weighted.means.compute_z_scores()[winner, candidates.is_contender]
    return weighted if (z_scores < -_VETO_Z_SCORE).any() else comparison


def compare_pairs(method: Method, sums: PairSums, amounts: bool) -> Comparison:
    means = WeightedMeans.from_sums(sums.sum_over_bands())
    log_e_values = means.compute_log_e_values() if amounts else compute_binary_log_e_values(sums)
    return Comparison(method, means, log_e_values)


def compare_weighted(sums: WeightedSums, outcome_count: float) -> Comparison:
    """Compare inverse-propensity weighted means, from `sums` by arm.

    Each arm's weights should sum to `outcome_count`. A shortfall counts as one unobserved outcome with a
    large weight, which lowers the effective sample size.
    """
    observed = WeightedMeans.from_sums(sums)
    # Halved, so that a shortfall due to chance has little effect.
    unobserved_weight = np.maximum(outcome_count - sums.weights, 0) / 2
    effective_size = divide_or_zero(sums.weights**2, np.maximum(sums.squared_weights, unobserved_weight**2))

    def repeat_for_rivals(by_arm: Floats) -> Floats:
        return np.tile(by_arm[:, None], len(by_arm))

    means = WeightedMeans(*map(repeat_for_rivals, (observed.mean, effective_size, observed.variance)))
    has_shortfall = sums.weights < _MIN_COVERAGE * outcome_count
    uncovered_arms = np.flatnonzero(has_shortfall & (effective_size < observed.effective_size / 4))
    return Comparison("weighted", means, means.compute_log_e_values(), tuple(uncovered_arms.tolist()))


def _compare_by_propensities(strata: Strata) -> Comparison:
    return compare_weighted(strata.weighted.sum_over_axis(0), strata.outcomes.counts.sum())


def fits_one_split(counts: Floats) -> bool:
    """Apply Pearson's test of homogeneity to counts by stratum and arm."""
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    if min(counts.shape) < 2:
        return True
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    return _fits_expected_counts(counts, expected, (counts.shape[0] - 1) * (counts.shape[1] - 1))


def fits_even_split(counts: Floats) -> bool:
    """Apply Pearson's chi-squared test to counts by stratum and arm, without empty strata and arms."""
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    if counts.shape[1] < 2:
        return True
    return _fits_expected_counts(counts, counts.mean(axis=1, keepdims=True), counts.size - len(counts))


def _fits_expected_counts(counts: Floats, expected: Floats, degrees_of_freedom: int) -> bool:
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    return bool(chdtrc(degrees_of_freedom, chi_squared) > _EVEN_SPLIT_ALPHA)
