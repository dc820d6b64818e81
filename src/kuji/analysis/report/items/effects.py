"""Each item's multiplicative effect on the reward, from a conditional logit model of the choice sets.

A set's reward falls to item i in proportion to exposure · effect. Whatever scales all rewards of a set, such
as its slot, its time or its visitor, cancels. Where the sets are single draws, the prior is centred on the
observed effects, and its fitted width is the size of their bias.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report.items.log import ChoiceSets, ItemLog, truncate_weights
from kuji.analysis.report.items.magnitudes import compute_residuals
from kuji.analysis.report.items.observed import estimate_observed_effects
from kuji.analysis.report.items.pooling import MIN_EVENTS, Evidence, Posterior
from kuji.analysis.report.sums import OutcomeSums
from kuji.arrays import Floats

_TYPICAL_DEVIATION, _TYPICAL_BIAS = 0.3, 0.1  # of the effects, and of the observed ones, for rare rewards
_PRIOR_FIT_STEPS = (1, 2, 4, 6)
_MAX_NEWTON_STEPS, _MAX_CG_STEPS = 30, 50
_TOLERANCE = 0.01  # of a log effect, relative to the prior's typical standard deviation
_MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO = 1e-6, 0.8  # of the rewards' variance to their mean square


class ItemEffects(NamedTuple):
    evidence: Evidence  # from the choice sets alone
    posterior: Posterior
    baseline: float  # the mean magnitude in the first slot, for an effect of 1


def fit_item_effects(log: ItemLog, sets: ChoiceSets, magnitudes: OutcomeSums) -> ItemEffects:
    """Time and memory are linear in the entries of the sets that have a reward."""
    weights = truncate_weights(sets.row_weights)
    rewards = log.sum_by_item(weights * magnitudes.rewards)
    if not rewards.any():
        return ItemEffects(Evidence(rewards, rewards), Posterior(rewards + 1, rewards), 0.0)
    exposures = sets.exposures
    if log.lists is None and sets.is_weighted:  # they are sums of the weights, so truncate them alike
        exposures = csr_array((weights * magnitudes.counts, (sets.row_sets, log.items)), exposures.shape)
    slot_means, residual_squares = compute_residuals(log, magnitudes)
    squares, variance_ratio = log.sum_by_item(weights**2 * magnitudes.reward_squares), 1.0
    if (
        centered := log.sum_by_item(weights**2 * residual_squares)
    ).sum() < _MAX_VARIANCE_RATIO * squares.sum():
        # Where rewards are rarely 0, most of their noise is that of which item was drawn. The slots' means
        # share that noise and have a known expectation, so they are a control variate.
        typical_rewards = weights * magnitudes.counts * slot_means
        expected = divide_or_zero(sets.sum_by_set(typical_rewards), exposures.sum(axis=1)) @ exposures
        rewards = np.maximum(rewards - log.sum_by_item(typical_rewards) + expected, 0)
        variance_ratio = max(centered.sum() / squares.sum(), _MIN_VARIANCE_RATIO)
    event_size = variance_ratio * squares.sum() / rewards.sum()  # in this unit, a sum's variance is its mean
    squares = squares if variance_ratio == 1 else centered
    set_events = sets.sum_by_set(weights * magnitudes.rewards) / event_size
    rewarded_sets = np.flatnonzero(set_events)
    exposures, deviation = exposures[rewarded_sets], _TYPICAL_DEVIATION * variance_ratio**0.5
    observed = Posterior(np.ones(len(rewards)), np.zeros(len(rewards)))
    if log.lists is not None:
        observed = estimate_observed_effects(log, magnitudes, deviation)
        exposures.data *= observed.means[exposures.indices]
        deviation *= _TYPICAL_BIAS / _TYPICAL_DEVIATION
    model = _ConditionalLogit(exposures, set_events[rewarded_sets], rewards / event_size, deviation)
    corrections, prior_shape = model.fit_effects()

    events, item_exposures = model.compute_evidence(corrections)
    # An item whose reward comes from few heavy rows has fewer effective events.
    totals = np.where(rewards > 0, rewards, item_exposures * event_size)
    excess_size = np.maximum(divide_or_zero(squares, totals) / event_size, 1)
    events, item_exposures = events / excess_size, item_exposures / excess_size
    means, deviations = Evidence(events, item_exposures).compute_posterior(prior_shape)
    posterior = Posterior(
        observed.means * means, np.hypot(observed.means * deviations, observed.standard_deviations * means)
    )
    is_first_slot = log.slots.indices == log.slots.indices[magnitudes.rewards > 0].min()
    first_exposure = (posterior.means[log.items] * magnitudes.counts)[is_first_slot].sum()
    baseline = float(magnitudes.rewards[is_first_slot].sum() / first_exposure)
    return ItemEffects(Evidence(events, item_exposures / observed.means), posterior, baseline)


@dataclass(frozen=True)
class _ConditionalLogit:
    exposures: csr_array  # by set and item
    set_events: Floats
    item_events: Floats
    typical_deviation: float  # of the effects

    def fit_effects(self) -> tuple[Floats, float]:
        """Return the posterior mode of the effects, by Newton's method, and the prior's shape."""
        effects, prior_shape = np.ones(len(self.item_events)), self.typical_deviation**-2
        for step_index in range(_MAX_NEWTON_STEPS):
            if step_index in _PRIOR_FIT_STEPS:
                prior_shape = self.compute_evidence(effects).fit_prior_shape(self.typical_deviation)
            step = self._compute_newton_step(effects, prior_shape)
            effects *= np.exp(step / max(abs(step).max(), 1))
            if abs(step).max() < self.typical_deviation * _TOLERANCE and step_index >= _PRIOR_FIT_STEPS[-1]:
                break
        return effects, prior_shape

    def compute_evidence(self, effects: Floats) -> Evidence:
        """Return events and exposures, less the part in which an item had the set to itself."""
        _, expected_events, information = self._compute_moments(effects)
        fractions = divide_or_zero(information, expected_events)
        fractions[fractions < MIN_EVENTS] = 0
        return Evidence(fractions * self.item_events, fractions * expected_events / effects)

    def _compute_moments(self, effects: Floats) -> tuple[csr_array, Floats, Floats]:
        """Return the items' shares of each set, and the mean and the variance of each item's events."""
        matrix = self.exposures
        totals = np.repeat(matrix @ effects, np.diff(matrix.indptr))
        values = divide_or_zero(matrix.data * effects[matrix.indices], totals)
        shares, variances = (
            csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
            for data in (values, values * (1 - values))
        )
        return shares, self.set_events @ shares, self.set_events @ variances

    def _compute_newton_step(self, effects: Floats, prior_shape: float) -> Floats:
        shares, expected_events, information = self._compute_moments(effects)
        curvatures, transposed = expected_events + prior_shape * effects, shares.T
        diagonal, shape = information + prior_shape * effects, (len(effects), len(effects))
        hessian = LinearOperator(
            shape,
            lambda vector: curvatures * vector - transposed @ (self.set_events * (shares @ vector)),
            dtype=float,
        )
        preconditioner = LinearOperator(shape, lambda vector: vector / diagonal, dtype=float)
        gradient = self.item_events + prior_shape - curvatures
        return np.asarray(cg(hessian, gradient, rtol=0.01, maxiter=_MAX_CG_STEPS, M=preconditioner)[0])
