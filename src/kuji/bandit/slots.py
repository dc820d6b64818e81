"""How much each slot of a ranking is seen, and how much an outcome in it counts.

An item's reward in a slot is taken to be its reward in the first slot times the slot's visibility. The
visibilities come from the rankings' own randomization, so they depend on no model of items or contexts.

Take two slots that are filled in turn. The first draws item a with probability p(a), and the second draws b
with q(b). Weighting the first reward by 1 - p(a) and the second by p(b) / q(b) gives both the expectation
Σ p(i) (1 - p(i)) × rate(i), apart from their visibilities. The weights are at most about 1.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats
from kuji.engine.state import Statistics, read_statistic

MAX_LEARNED_SLOTS = 64  # later slots count as much as the last of these
NO_SLOT = -1
# Of `auto`'s temperature and exploration bonus. Swapping good items costs little and measures the slots,
# while trying a doubtful item costs least in the slot that is filled last.
UPPER_SLOT_FACTORS, LAST_SLOT_FACTORS = (1.7, 0.5), (1.3, 0.7)
_MIN_WEIGHT, _MAX_WEIGHT = 2**-6, 2**6
_PRIOR_REWARD_COUNT = 0.5
_REORDER_Z = 2.5  # the evidence that a slot is seen more than an earlier one, at which it is filled first
_PRIOR_PRECISION = 8.0  # of the log ratio of slots n and n + 1, over n
_PRIOR_EXPONENT = -0.8  # before any outcome, the visibility of slot n is n to this power
_OPTIMISM_Z = 0.5  # an item that is credited too much moves up, which corrects the error
_REFIT_GROWTH = 1.03


class Placement(NamedTuple):
    """Where a decision was shown. All of it is fixed when the decision is made. Slots count from 0."""

    slot: int
    weight: float  # the argument of `weigh_sums`
    previous_slot: int  # the slot that was filled before this one, or `NO_SLOT`
    previous_weight: float  # this reward's weight in the comparison with that slot
    next_slot: int
    next_weight: float


def weigh_sums(weights: Any, counts: Any, totals: Any, squares: Any, is_binary: bool) -> tuple[Any, Any, Any]:
    """Return the counts, totals and squares of the first slot that equal these sums of another slot.

    A click counts fully, since its item was seen, and a zero by the probability that its item was seen. An
    amount is scaled up by the visibility, and counts that much less. The result is linear in the sums.
    """
    if is_binary:
        return totals + (counts - totals) * weights, totals, squares
    return counts * weights, totals, squares / weights


class SlotModel:
    def __init__(self, is_binary: bool) -> None:
        self._is_binary = is_binary
        # By slot and compared slot: the sums of the weights, the weighted rewards, and the weighted squares.
        self._sums = np.zeros((1, 1, 3))
        self._fit = np.array([[0.0], [1.0], [0.0]])  # by slot: log visibility, weight, rank in filling order
        self._counts = np.zeros(2)  # outcomes now, and at the last fit

    @property
    def is_used(self) -> bool:
        return len(self._sums) > 1

    @property
    def visibilities(self) -> list[float]:
        """How much each slot that was used so far is seen, relative to the first."""
        return list(map(math.exp, self._compute_fit()[0]))

    def plan_slots(self, slot_count: int) -> list[tuple[int, float]]:
        """Return each slot and its weight in the order of filling, which starts with the most seen."""
        if (size := min(slot_count, MAX_LEARNED_SLOTS)) > len(self._sums):
            self._resize_sums(size)
        elif self._counts[0] > _REFIT_GROWTH * self._counts[1]:
            self.refit()
        _, weights, ranks = self._fit.tolist()
        slots = [*sorted(range(size), key=ranks.__getitem__), *range(size, slot_count)]
        return [(slot, weights[min(slot, size - 1)]) for slot in slots]

    def add_outcomes(self, placement: Placement, count: float, total: float, squares: float) -> None:
        """Add outcomes, or correct them. `total` sums the magnitudes of the rewards."""
        slot = placement.slot
        for other_slot, weight in (placement[2:4], placement[4:6]):
            if other_slot != NO_SLOT and max(slot, other_slot) < MAX_LEARNED_SLOTS:
                if (size := max(slot, other_slot) + 1) > len(self._sums):
                    self._resize_sums(size)
                self._sums[slot, other_slot] += weight * count, weight * total, weight**2 * squares
        self._counts[0] += 1

    def refit(self) -> None:
        """Use all outcomes so far. `plan_slots` does so only whenever their number has grown by 3%."""
        self._fit, self._counts[1] = self._compute_fit(), self._counts[0]

    def _compute_fit(self) -> Floats:
        """Fit the log visibilities to the pairs' ratios and the prior's, by least squares."""
        weights, totals, squares = np.moveaxis(np.maximum(self._sums, 0), 2, 0)
        size = len(weights)
        unit = squares.sum() / totals.sum() if totals.sum() > 0 < squares.sum() else 1.0  # one reward's worth
        reward_counts = totals / unit + _PRIOR_REWARD_COUNT
        is_compared = (weights > 0) & (weights.T > 0)
        log_rates = np.log(reward_counts / np.where(is_compared, weights, 1))
        pair_precisions = is_compared / (1 / reward_counts + 1 / reward_counts.T)
        prior_precisions = np.diag(_PRIOR_PRECISION * np.arange(1, size), 1)
        edges = pair_precisions + prior_precisions + prior_precisions.T
        covariance = np.zeros((size, size))
        covariance[1:, 1:] = np.linalg.inv((np.diag(edges.sum(axis=1)) - edges)[1:, 1:])
        prior = _PRIOR_EXPONENT * np.log(np.arange(1, size + 1))
        residuals = log_rates - prior[:, None]
        log_visibilities = prior + covariance @ (pair_precisions * (residuals - residuals.T)).sum(axis=1)
        visibilities = np.exp(log_visibilities - _OPTIMISM_Z * np.sqrt(np.diag(covariance)))
        if self._is_binary:
            rates = np.minimum(totals.sum(axis=1) / (weights.sum(axis=1) + 1), 0.9 * visibilities)
            visibilities = (visibilities - rates) / (1 - rates)
        mantissas, exponents = np.frexp(np.clip(visibilities, _MIN_WEIGHT, _MAX_WEIGHT))
        slot_weights = np.ldexp(np.round(mantissas * 128) / 128, exponents)  # so that their sums are exact
        return np.array([log_visibilities, slot_weights, _rank_slots(log_visibilities, covariance)])

    def export_statistics(self) -> dict[str, NDArray[Any]]:
        return {"slots.sums": self._sums, "slots.fit": self._fit, "slots.counts": self._counts}

    def import_statistics(self, statistics: Statistics) -> None:
        """Invert `export_statistics`. Raises `KeyError` or `ValueError` for an invalid array."""
        size = len(statistics["slots.sums"])
        shapes = {"slots.sums": (size, size, 3), "slots.fit": (3, size), "slots.counts": (2,)}
        arrays = [
            read_statistic(statistics, name, np.float64, shape).copy() for name, shape in shapes.items()
        ]
        if not (size and all(np.isfinite(array).all() for array in arrays) and (arrays[1][1] > 0).all()):
            raise ValueError("an array of the slots is out of range")
        self._sums, self._fit, self._counts = arrays

    def _resize_sums(self, size: int) -> None:
        padding = (0, size - len(self._sums))
        self._sums = np.pad(self._sums, (padding, padding, (0, 0)))
        self.refit()


def build_placement(
    plan: Sequence[tuple[int, float]], index: int, probability: float, previous_probability: float
) -> Placement:
    """Return the placement of the draw at `index` in the result of `SlotModel.plan_slots`.

    Its item had `probability` in that draw, and `previous_probability` in the one before.
    """
    previous_slot = plan[index - 1][0] if index else NO_SLOT
    next_slot = plan[index + 1][0] if index + 1 < len(plan) else NO_SLOT
    return Placement(
        *plan[index], previous_slot, previous_probability / probability, next_slot, 1 - probability
    )


def _rank_slots(log_visibilities: Floats, covariance: Floats) -> Floats:
    """Return each slot's rank in the order of filling: their own order, unless the evidence is against it."""
    variances = np.diag(covariance)
    margins = _REORDER_Z * np.sqrt(np.maximum(variances[:, None] + variances - 2 * covariance, 0))
    is_seen_more = (log_visibilities[:, None] - log_visibilities > margins).tolist()
    order: list[int] = []
    for slot, row in enumerate(is_seen_more):
        order.insert(next((index for index, other in enumerate(order) if row[other]), slot), slot)
    return np.argsort(order).astype(np.float64)
