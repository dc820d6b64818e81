"""Sums that compare two arms only on traffic that either could have had.

Against each rival, an arm's outcome has the overlap weight p_rival / (p_arm + p_rival). Both arms' weighted
outcomes then represent the same population, however the shares changed. Sums are kept by band of that weight.
"""

from typing import NamedTuple

import numpy as np

from kuji.analysis.numerics import IndexArray
from kuji.analysis.report.sums import WEIGHTED_COLUMNS, OutcomeSums, WeightedSums
from kuji.arrays import Floats
from kuji.errors import KujiError

MAX_ARMS = 300  # time and memory are quadratic in the number of arms
BAND_COUNT = 16
PAIR_SUM_COLUMNS = ("count", "reward", *WEIGHTED_COLUMNS)  # stored names, in the order of `PairSums`
_CHUNK_ROWS = 2**14  # so that intermediate arrays stay in the CPU cache


class PairSums(NamedTuple):
    """Arrays by arm, rival and band. All but the first two are those of `WeightedSums`."""

    counts: Floats
    rewards: Floats
    weights: Floats
    weighted_rewards: Floats
    squared_weights: Floats
    squared_weight_rewards: Floats
    squared_weight_squares: Floats

    def sum_over_bands(self) -> WeightedSums:
        return WeightedSums._make(getattr(self, name) for name in WeightedSums._fields).sum_over_axis(-1)


def check_arm_count(arm_count: int) -> None:
    if arm_count > MAX_ARMS:
        raise KujiError(
            f"a report compares at most {MAX_ARMS} arms, not {arm_count:,}: is the arm column right?"
        )


def compute_pair_sums(arms: IndexArray, distributions: Floats, outcomes: OutcomeSums) -> PairSums:
    """`arms` and `outcomes` have an element for each row of `distributions`, whose columns are the arms."""
    arm_count = distributions.shape[1]
    stacked = np.zeros((len(PairSums._fields), arm_count, arm_count, BAND_COUNT))
    sums = PairSums(*stacked)
    for start in range(0, len(arms), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        _accumulate_chunk(sums, arms[rows], distributions[rows], outcomes.select_rows(rows))
    stacked[:, np.arange(arm_count), np.arange(arm_count)] = 0  # an arm is not its own rival
    return sums


def compute_pair_sums_from_strata(outcomes: OutcomeSums) -> PairSums:
    """`outcomes` is by stratum and arm. Each stratum has a fixed split, which its counts estimate."""
    strata, arms = np.nonzero(outcomes.counts)
    return compute_pair_sums(arms, outcomes.counts[strata], outcomes.select_rows((strata, arms)))


def _accumulate_chunk(sums: PairSums, arms: IndexArray, distributions: Floats, outcomes: OutcomeSums) -> None:
    arm_count, counts = distributions.shape[1], outcomes.counts
    propensities, first_bins = distributions[np.arange(len(arms)), arms], arms * BAND_COUNT
    rewarded_rows = outcomes.find_rewarded_rows()
    _, rewards, squares = outcomes.select_rows(rewarded_rows)

    def sum_by_arm_and_band(bins: IndexArray, terms: Floats) -> Floats:
        return np.bincount(bins, terms, arm_count * BAND_COUNT).reshape(arm_count, BAND_COUNT)

    for rival, rival_probabilities in enumerate(distributions.T):
        weights = rival_probabilities / (propensities + rival_probabilities)
        overlaps = rival_probabilities > 0
        bins = first_bins + np.minimum(weights * BAND_COUNT, BAND_COUNT - 1).astype(np.intp)
        weighted_counts = weights * counts
        sums.counts[:, rival] += sum_by_arm_and_band(bins, counts if overlaps.all() else counts * overlaps)
        sums.weights[:, rival] += sum_by_arm_and_band(bins, weighted_counts)
        sums.squared_weights[:, rival] += sum_by_arm_and_band(bins, weighted_counts * weights)

        bins, weights, overlaps = bins[rewarded_rows], weights[rewarded_rows], overlaps[rewarded_rows]
        weighted_squares = np.where(overlaps, squares * weights**2, 0)  # unknown squares are NaN
        sums.rewards[:, rival] += sum_by_arm_and_band(bins, rewards * overlaps)
        sums.weighted_rewards[:, rival] += sum_by_arm_and_band(bins, rewards * weights)
        sums.squared_weight_rewards[:, rival] += sum_by_arm_and_band(bins, rewards * weights**2)
        sums.squared_weight_squares[:, rival] += sum_by_arm_and_band(bins, weighted_squares)
