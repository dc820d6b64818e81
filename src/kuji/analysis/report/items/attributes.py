"""The lift of each attribute's values over the average of the same slot, period and audience."""

import math
from itertools import pairwise

import numpy as np
import polars as pl
from scipy.special import ndtri

from kuji.analysis.numerics import IndexArray, divide_or_zero
from kuji.analysis.report.items.log import ItemLog, combine_codes, truncate_weights
from kuji.analysis.report.items.magnitudes import RewardScale, compute_residuals
from kuji.analysis.report.items.observed import compute_expected_rewards
from kuji.arrays import Floats
from kuji.tables import Table
from kuji.tables.logs import ATTRIBUTE_PREFIX, list_attribute_columns

MAX_VALUES = 20  # of one attribute; the rarer ones are merged
_MIN_EFFICIENCY = 0.1  # the effective sample size under weights, as a fraction of the outcomes
_QUANTILES = (0.25, 0.5, 0.75)
_MAX_UNBINNED_NUMBERS = 8
_OTHER_VALUES, _MISSING_VALUE = "(other)", "(none)"


def build_attributes_frame(
    table: Table, log: ItemLog, alpha: float, *, hidden_context: bool
) -> pl.DataFrame | None:
    """Return `attribute`, `value`, `count`, `reward`, `rate`, and `lift` with simultaneous intervals.

    With `weighted`, the rows stand for all candidates. Where the weights would leave little of the data, and
    no context is hidden, they stand for the items as they were shown. Return None if no attribute varies.
    """
    levels = {column: _read_levels(table, column) for column in list_attribute_columns(table)}
    levels = {column: (names, codes) for column, (names, codes) in levels.items() if len(names) > 1}
    if not levels:
        return None
    z_score = ndtri(1 - alpha / 2 / sum(len(names) for names, _ in levels.values()))
    scale = RewardScale.from_outcomes(log.outcomes)
    counts, rewards, _ = magnitudes = scale.to_magnitudes(log.outcomes)
    _, squares = compute_residuals(log, magnitudes)
    weights = _compute_uniform_weights(log)
    efficiency = (weights @ counts) ** 2 / (weights**2 @ counts) / counts.sum()
    is_weighted = log.propensities is not None and bool(hidden_context or efficiency >= _MIN_EFFICIENCY)
    if is_weighted:
        strata = log.compute_strata()
        means = divide_or_zero(np.bincount(strata, weights * rewards), np.bincount(strata, weights * counts))
        expected = weights * counts * means[strata]
    else:
        weights, expected = np.ones(len(log)), compute_expected_rewards(log, magnitudes)
    observed = weights * rewards
    mean = observed.sum() / (weights @ counts)
    event_size = float(divide_or_zero(weights**2 @ squares, observed.sum()))

    frames = []
    for column, (names, codes) in levels.items():
        ratios = _estimate_ratios(
            codes, log.items, observed, expected, weights**2 * squares, event_size, z_score
        )
        baseline = mean - scale.offset
        lifts = (ratios * mean - scale.offset) / baseline - 1 if baseline > 0 else ratios * np.nan
        # For costs, a larger magnitude is a lower reward.
        lift, low, high = lifts if scale.sign > 0 else -lifts[[0, 2, 1]]
        level_counts, totals = (np.bincount(codes, values) for values in log.outcomes[:2])
        columns = {
            "attribute": column.removeprefix(ATTRIBUTE_PREFIX),
            "value": names,
            "count": level_counts.round().astype(int),
            "reward": totals,
            "rate": divide_or_zero(totals, level_counts),
            "lift": lift,
            "lift_low": low,
            "lift_high": high,
            "weighted": is_weighted,
        }
        frames.append(pl.DataFrame(columns).fill_nan(None))
    return pl.concat(frames)


def _compute_uniform_weights(log: ItemLog) -> Floats:
    """Return weights under which each row's item stands for a uniform draw from its candidates."""
    if log.propensities is None:
        return np.ones(len(log))
    return truncate_weights(1 / (log.propensities * (1 if log.lists is None else log.lists.lengths)))


def _estimate_ratios(
    codes: IndexArray,
    items: IndexArray,
    observed: Floats,
    expected: Floats,
    squares: Floats,
    event_size: float,
    z_score: float,
) -> Floats:
    """Return observed / expected by level and its score interval, stacked, or NaN where nothing is expected.

    The variance is the largest of three: by row, at the log's `event_size`, and clustered by item, so that
    one exceptional item does not pass for an effect of its attributes.
    """
    totals, exposures = np.bincount(codes, observed), np.bincount(codes, expected)
    ratios = divide_or_zero(totals, exposures)
    clusters = combine_codes(codes, items)
    cluster_levels = np.zeros(clusters.max() + 1, np.intp)
    cluster_levels[clusters] = codes
    cluster_counts = np.bincount(cluster_levels)
    residuals = np.bincount(clusters, observed - ratios[codes] * expected)
    clustered = np.bincount(cluster_levels, residuals**2) * divide_or_zero(cluster_counts, cluster_counts - 1)
    sizes = np.maximum(divide_or_zero(np.maximum(clustered, np.bincount(codes, squares)), totals), event_size)
    shifts = z_score**2 * sizes / 2
    margins = np.sqrt(shifts**2 + 2 * shifts * totals)
    bounds = np.array([totals, totals + shifts - margins, totals + shifts + margins])
    return np.where(exposures > 0, divide_or_zero(bounds, exposures), np.nan)


def _read_levels(table: Table, column: str) -> tuple[list[str], IndexArray]:
    """Return the levels' names and each row's level: quartiles of numbers, or frequent categories."""
    cells = table.text(column)
    numbers = cells.cast(pl.Float64, strict=False)
    is_numeric = numbers.is_finite().sum() == cells.count() > 0
    if is_numeric and numbers.n_unique() > _MAX_UNBINNED_NUMBERS:
        values = numbers.to_numpy()
        edges = np.unique([*np.nanquantile(values, _QUANTILES, method="lower"), np.nanmax(values)])
        labels = [f"{edge:.6g}" for edge in edges]
        names = [f"up to {labels[0]}", *(f"{low} to {high}" for low, high in pairwise(labels))]
        codes = np.searchsorted(edges, values)  # NaN sorts last
        return names + [_MISSING_VALUE] * cells.has_nulls(), codes
    cells = cells.fill_null(_MISSING_VALUE).alias("value")
    frequencies = cells.value_counts().sort("count", "value", descending=[True, False])
    frequent = frequencies["value"].head(MAX_VALUES)
    names = frequent.to_list()
    if is_numeric:
        names.sort(key=lambda name: math.inf if name == _MISSING_VALUE else float(name))
    codes = cells.cast(pl.Enum(names), strict=False).to_physical().fill_null(len(names)).to_numpy()
    return names + [_OTHER_VALUES] * (len(frequencies) > MAX_VALUES), codes.astype(np.intp)
