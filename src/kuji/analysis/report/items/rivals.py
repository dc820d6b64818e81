"""Tests one item against every rival, each only in the choice sets that the two shared.

These are the tests of `comparison.py` for one row of its matrices, so their cost is linear in the log.
"""

from typing import NamedTuple

import numpy as np

from kuji.analysis.numerics import IndexArray, divide_or_zero
from kuji.analysis.report.e_values import (
    EFFECT_PRIOR,
    LOG_RATE_RATIOS,
    MIN_EFFECTIVE_SIZE,
    SUCCESS_TEST_WEIGHT,
    WeightedMeans,
)
from kuji.analysis.report.items.log import ChoiceSets, ItemLog
from kuji.analysis.report.pairs import BAND_COUNT
from kuji.analysis.report.sums import WeightedSums
from kuji.arrays import Flags, Floats


class RivalTests(NamedTuple):
    """By rival."""

    log_evidence: Floats  # that the item is better
    is_compared: Flags  # whether the two shared a set


class _Side(NamedTuple):
    """The outcomes of one item of each pair, in groups."""

    rivals: IndexArray  # identifies each group's pair
    overlap_weights: Floats  # the other item's share of the pair's exposure
    sums: WeightedSums


def compare_with_rivals(
    log: ItemLog, sets: ChoiceSets, item: int, *, amounts: bool, minimize: bool
) -> RivalTests:
    item_count, is_item = len(log.item_names), log.items == item
    item_exposures = sets.exposures @ (np.arange(item_count) == item).astype(float)
    shared_sets = np.flatnonzero(item_exposures)
    entries = sets.exposures[shared_sets].tocoo()
    is_rival = (entries.col != item) & (entries.data > 0)
    entry_sets, rivals, exposures = (
        shared_sets[entries.row[is_rival]],
        entries.col[is_rival],
        entries.data[is_rival],
    )
    row_sums = WeightedSums.from_outcomes(log.outcomes, sets.row_weights)

    set_sums = WeightedSums._make(sets.sum_by_set(np.where(is_item, sums, 0)) for sums in row_sums)
    is_shown = set_sums.weights[entry_sets] > 0
    own_sets = entry_sets[is_shown]
    own_side = _Side(
        rivals[is_shown].astype(np.intp),
        exposures[is_shown] / (exposures[is_shown] + item_exposures[own_sets]),
        WeightedSums._make(sums[own_sets] for sums in set_sums),
    )
    rows = np.flatnonzero(~is_item & (item_exposures[sets.row_sets] > 0))
    row_exposures = item_exposures[sets.row_sets[rows]]
    rival_exposures = sets.exposures[sets.row_sets[rows], log.items[rows]] if len(rows) else 0
    rival_side = _Side(
        log.items[rows],
        row_exposures / (row_exposures + rival_exposures),
        WeightedSums._make(sums[rows] for sums in row_sums),
    )

    sides = (rival_side, own_side) if minimize else (own_side, rival_side)
    if sets.expected_weights is not None:
        expected_weights = np.bincount(rivals, sets.expected_weights[entry_sets], item_count)
        log_evidence = _test_means(sides, item_count, np.asarray(expected_weights, dtype=float))
    else:
        log_evidence = _test_means(sides, item_count, None) if amounts else _test_rates(*sides, item_count)
    return RivalTests(log_evidence, np.bincount(rivals, minlength=item_count) > 0)


def _test_rates(higher: _Side, lower: _Side, item_count: int) -> Floats:
    """As `compute_binary_log_e_values`. All row weights are 1."""
    successes = [side.sums.weighted_rewards for side in (higher, lower)]
    failures = [side.sums.weights - side.sums.weighted_rewards for side in (higher, lower)]
    is_tested = np.bincount(np.append(higher.rivals, lower.rivals), minlength=item_count) > 0
    pair_indices, pair_count = is_tested.cumsum() - 1, int(is_tested.sum())
    log_e_values = np.full(pair_count, -np.inf)
    for events, sign, prior in (successes, 1, SUCCESS_TEST_WEIGHT), (failures, -1, 1 - SUCCESS_TEST_WEIGHT):
        bands = [_sum_by_band(side, counts) for side, counts in zip((higher, lower), events, strict=True)]
        for effect, effect_prior in zip(sign * LOG_RATE_RATIOS, EFFECT_PRIOR, strict=True):
            log_ratios = np.full(pair_count, np.log(prior * effect_prior))
            for (rivals, counts, weights), exponent in zip(bands, (-effect, effect), strict=True):
                terms = counts * np.log1p(weights * np.expm1(exponent))
                log_ratios -= np.bincount(pair_indices[rivals], terms, pair_count)
            log_e_values = np.logaddexp(log_e_values, log_ratios)
    log_evidence = np.zeros(item_count)
    log_evidence[is_tested] = log_e_values
    return log_evidence


def _sum_by_band(side: _Side, event_counts: Floats) -> tuple[IndexArray, Floats, Floats]:
    """Return the rival, the number of events and their mean overlap weight, for each band that has events."""
    groups = np.flatnonzero(event_counts > 0)
    weights, counts = side.overlap_weights[groups], event_counts[groups]
    bands = np.minimum(weights * BAND_COUNT, BAND_COUNT - 1).astype(np.intp)
    keys, indices = np.unique_inverse(side.rivals[groups] * BAND_COUNT + bands)
    totals = np.asarray(np.bincount(indices, counts), dtype=float)
    return keys // BAND_COUNT, totals, divide_or_zero(np.bincount(indices, counts * weights), totals)


def _test_means(sides: tuple[_Side, _Side], item_count: int, expected_weights: Floats | None) -> Floats:
    """As `compare_weighted`, a shortfall from `expected_weights` lowers the effective sample size."""
    statistics = []
    for rivals, weights, sums in sides:
        factors = (weights, weights, weights**2, weights**2, weights**2)
        means = WeightedMeans.from_sums(
            WeightedSums._make(
                np.bincount(rivals, factor * values, item_count)
                for factor, values in zip(factors, sums, strict=True)
            )
        )
        size = means.effective_size
        if expected_weights is not None:
            observed = np.bincount(rivals, sums.weights, item_count)
            shortfall = expected_weights - observed
            size = np.where(
                shortfall > 0, np.minimum(size, divide_or_zero(2 * observed, shortfall) ** 2), size
            )
        statistics.append((means.mean, size, means.variance))
    by_statistic = np.array(statistics).swapaxes(0, 1)  # by statistic, side and rival
    is_tested = by_statistic[1].min(axis=0) >= MIN_EFFECTIVE_SIZE
    pairs = WeightedMeans(*(np.repeat(values[:, None, is_tested], 2, axis=1) for values in by_statistic))
    log_evidence = np.zeros(item_count)
    if is_tested.any():
        log_evidence[is_tested] = pairs.compute_log_e_values()[0, 1]
    return log_evidence
