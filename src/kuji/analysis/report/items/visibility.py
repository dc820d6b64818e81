"""How much each slot is seen: the reward of an item there, relative to the same item's in the first slot."""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri

from kuji.analysis.numerics import IndexArray, divide_or_zero
from kuji.analysis.report.items.log import ItemLog, combine_codes
from kuji.analysis.report.items.magnitudes import RewardScale, compute_residuals
from kuji.arrays import Floats

_MIN_RELATIVE_VARIANCE = 1e-12


class _WeightedRows(NamedTuple):
    """Rows whose weighted rewards are comparable with those in `other_slots` that name their slot."""

    rows: IndexArray
    other_slots: IndexArray
    weights: Floats


def build_slots_frame(log: ItemLog, alpha: float) -> pl.DataFrame:
    """Return `slot`, `count`, `reward`, `rate` and `visibility`, which is null if it is not identified."""
    slot_count, scale = len(log.slots.numbers), RewardScale.from_outcomes(log.outcomes)
    magnitudes = scale.to_magnitudes(log.outcomes)
    _, squares = compute_residuals(log, magnitudes)
    weight_sums, sums, variances = np.zeros((3, slot_count, slot_count))
    if not scale.offset:  # a ratio of means has no meaning for rewards of both signs
        has_draws = log.has_distributions and log.slots.rankings is not None
        for rows, other_slots, weights in (
            _weight_consecutive_draws(log) if has_draws else _weight_same_items(log)
        ):
            pairs = log.slots.indices[rows], other_slots
            np.add.at(weight_sums, pairs, weights * magnitudes.counts[rows])
            np.add.at(sums, pairs, weights * magnitudes.rewards[rows])
            np.add.at(variances, pairs, weights**2 * squares[rows])
    log_visibilities, errors = _solve_log_ratios(
        divide_or_zero(sums, weight_sums), divide_or_zero(variances, weight_sums**2)
    )
    margins = ndtri(1 - alpha / 2) * errors
    counts, totals = (np.bincount(log.slots.indices, values, slot_count) for values in log.outcomes[:2])
    columns = {
        "slot": log.slots.numbers,
        "count": counts.round().astype(int),
        "reward": totals,
        "rate": divide_or_zero(totals, counts),
        "visibility": np.exp(log_visibilities),
        "visibility_low": np.exp(log_visibilities - margins),
        "visibility_high": np.exp(log_visibilities + margins),
    }
    return pl.DataFrame(columns).fill_nan(None)


def complete_visibilities(log: ItemLog, slots: pl.DataFrame) -> Floats:
    """Return the visibilities in `slots`. Where one is null, the slots' mean magnitudes stand in."""
    counts, rewards, _ = RewardScale.from_outcomes(log.outcomes).to_magnitudes(log.outcomes)
    means = divide_or_zero(np.bincount(log.slots.indices, rewards), np.bincount(log.slots.indices, counts))
    visibilities = slots["visibility"].to_numpy()
    return np.where(np.isnan(visibilities), divide_or_zero(means, means[0] or means.max()), visibilities)


def _weight_consecutive_draws(log: ItemLog) -> list[_WeightedRows]:
    """Weight two consecutive draws so that in both, an item's expected weight is p (1 - p).

    Here p is its probability in the earlier draw. That holds for each request, whatever the policy knew.
    """
    assert log.lists is not None
    assert log.propensities is not None
    later = np.flatnonzero((log.slots.previous_rows >= 0) & log.slots.is_complete)
    if not len(later):
        return []
    earlier, lists = log.slots.previous_rows[later], log.lists
    distributions = csr_array(
        (lists.probabilities, lists.arms, lists.offsets), (len(log), len(log.item_names))
    )
    earlier_probabilities = distributions[earlier, log.items[later]] * (
        log.items[earlier] != log.items[later]
    )
    return [
        _WeightedRows(earlier, log.slots.indices[later], 1 - log.propensities[earlier]),
        _WeightedRows(later, log.slots.indices[earlier], earlier_probabilities / log.propensities[later]),
    ]


def _weight_same_items(log: ItemLog) -> list[_WeightedRows]:
    """Compare adjacent slots within each item, period and audience, with Mantel and Haenszel's weights."""
    slots, slot_count = log.slots.indices, len(log.slots.numbers)
    groups = combine_codes(log.items, log.periods, log.audiences)
    counts = csr_array((log.outcomes.counts, (groups, slots)), (groups.max() + 1, slot_count))
    weighted_rows = []
    for other_slots in slots - 1, slots + 1:
        rows = np.flatnonzero((other_slots >= 0) & (other_slots < slot_count))
        if len(rows):
            own, other = (counts[groups[rows], columns[rows]] for columns in (slots, other_slots))
            weighted_rows.append(_WeightedRows(rows, other_slots[rows], divide_or_zero(other, own + other)))
    return weighted_rows


def _solve_log_ratios(means: Floats, variances: Floats) -> tuple[Floats, Floats]:
    """Fit log(means / means.T) by weighted least squares. Return each slot's value and standard error."""
    is_compared = (means > 0) & (means.T > 0)
    relative_variances = np.maximum(divide_or_zero(variances, means**2), _MIN_RELATIVE_VARIANCE)
    precisions = divide_or_zero(is_compared, relative_variances + relative_variances.T)
    log_means = np.log(np.where(is_compared, means, 1))
    components = connected_components(csr_array(is_compared), directed=False)[1]
    linked = np.flatnonzero(components == components[0])[1:]
    covariance = np.linalg.inv((np.diag(precisions.sum(axis=1)) - precisions)[np.ix_(linked, linked)])
    values, errors = np.full((2, len(means)), np.nan)
    values[linked] = covariance @ (precisions * (log_means - log_means.T)).sum(axis=1)[linked]
    errors[linked] = np.sqrt(np.diag(covariance))
    values[0] = errors[0] = 0
    return values, errors
