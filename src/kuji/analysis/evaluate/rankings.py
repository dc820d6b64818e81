"""Estimates for a log of rankings, whose probabilities are conditional on the earlier slots.

A row's own weight corrects only its own draw, among the items that the logging policy had left. The target
would have left other items, so the row also carries the weights of the earlier rows of its ranking. This is
per-decision importance sampling (Precup, Sutton and Singh 2000). It assumes that a slot's reward does not
depend on the items that were drawn after it.
"""

from dataclasses import replace

import numpy as np

from kuji.analysis.evaluate.estimators import compute_estimates
from kuji.analysis.evaluate.intervals import Estimate
from kuji.analysis.evaluate.log import Log
from kuji.analysis.evaluate.mismatch import describe_traffic_mismatch
from kuji.analysis.evaluate.sums import ImportanceSums
from kuji.analysis.evaluate.targets import StaticTarget
from kuji.analysis.evaluate.terms import RowTerms
from kuji.analysis.numerics import IndexArray
from kuji.analysis.propensities import MIN_PROPENSITY
from kuji.arrays import Floats

_NOTE = "The value is the mean over all slots."


def compute_ranking_estimates(
    log: Log, target: StaticTarget, terms: RowTerms, estimators: list[str]
) -> list[Estimate]:
    """Estimate each slot on its own, and average them. `terms` has all rows of the log."""
    assert log.slots is not None
    previous_rows, propensities = log.slots.previous_rows, np.maximum(log.propensities, MIN_PROPENSITY)
    prefix_weights = _multiply_earlier_rows(terms.probabilities / propensities, previous_rows)
    if log.sampling_weights is not None:
        prefix_weights *= log.sampling_weights
    joint_propensities = propensities * _multiply_earlier_rows(propensities, previous_rows)
    terms = _scale_predictions(log, terms)
    estimates_by_slot, mismatch = [], describe_traffic_mismatch(log)
    for slot_index, slot in enumerate(log.slots.numbers):
        rows = np.flatnonzero(log.slots.indices == slot_index)
        slot_log, sums = log.select_rows(rows), ImportanceSums()
        sums.add_chunk(slot_log, slice(0, len(rows)), terms.select_rows(rows), prefix_weights[rows])
        slot_log = replace(slot_log, propensities=joint_propensities[rows])
        estimates = compute_estimates(slot_log, target, sums, estimators, mismatch)
        if all(estimate.reason for estimate in estimates):
            if not slot_index:
                return estimates
            advice = "--where slot=1 evaluates the first slot alone"
            return [replace(each, reason=f"in slot {slot}, {each.reason}; {advice}") for each in estimates]
        estimates_by_slot.append(estimates)
    shares = np.bincount(log.slots.indices, log.counts) / log.outcome_count
    return [_average_slots(estimates, shares) for estimates in zip(*estimates_by_slot, strict=True)]


def _multiply_earlier_rows(values: Floats, previous_rows: IndexArray) -> Floats:
    """Return the product of `values` over the earlier rows of each row's ranking, by pointer doubling."""
    products = np.where(previous_rows >= 0, values[previous_rows], 1.0)
    ancestors = previous_rows.copy()
    while len(rows := np.flatnonzero(ancestors >= 0)):
        products[rows] = np.minimum(products[rows] * products[ancestors[rows]], 1 / MIN_PROPENSITY)
        ancestors[rows] = ancestors[ancestors[rows]]
    return products


def _scale_predictions(log: Log, terms: RowTerms) -> RowTerms:
    """The reward model pools the slots, so scale its predictions by each slot's share of the mean reward."""
    assert log.slots is not None
    if terms.direct is None or terms.predicted is None or log.rewards.min() * log.rewards.max() < 0:
        return terms
    slot_means = np.bincount(log.slots.indices, log.rewards) / np.bincount(log.slots.indices, log.counts)
    factors = (slot_means / (log.mean_reward or 1))[log.slots.indices]
    return terms._replace(direct=terms.direct * factors, predicted=terms.predicted * factors)


def _average_slots(estimates: tuple[Estimate, ...], shares: Floats) -> Estimate:
    """The slots share their weights, so their margins of error add up, as if fully correlated."""
    first = estimates[0]
    if first.reason:
        return first
    value, low, high = (shares @ np.array([(each.value, each.low, each.high) for each in estimates])).tolist()
    effective_rows = 1 / float(shares**2 @ (1 / np.array([each.effective_rows for each in estimates])))
    note = f"{first.note} {_NOTE}" if first.note else _NOTE
    return Estimate(first.estimator, value, low, high, effective_rows, note=note)
