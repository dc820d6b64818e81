"""Each item's effect from its observed rewards, without the logged probabilities.

A confident policy rarely randomizes between two items, which leaves little to compare them on. Their observed
rates, adjusted for where and when they were shown, are then the best guess, though they may be confounded.
"""

import numpy as np
from scipy.sparse import csr_array

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report.items.log import ItemLog
from kuji.analysis.report.items.magnitudes import compute_residuals
from kuji.analysis.report.items.pooling import Evidence, Posterior
from kuji.analysis.report.sums import OutcomeSums
from kuji.arrays import Floats

_STEP_COUNT, _PRIOR_FIT_STEPS = 10, (0, 2, 5)
_PRIOR_LEVEL_EVENTS = 4  # with which the level of an item's requests is shrunk toward 1
_MIN_RELATIVE_VARIANCE = 1e-6


def compute_expected_rewards(
    log: ItemLog, magnitudes: OutcomeSums, row_effects: Floats | float = 1.0
) -> Floats:
    """Return each row's expected reward for an effect of 1, from its slot, period and audience."""
    exposures, groups = magnitudes.counts * log.visibilities[log.slots.indices], log.period_audience_codes
    levels = divide_or_zero(
        np.bincount(groups, magnitudes.rewards), np.bincount(groups, exposures * row_effects)
    )
    return exposures * levels[groups]


def estimate_observed_effects(log: ItemLog, magnitudes: OutcomeSums, typical_deviation: float) -> Posterior:
    """Compare each item's rewards with those of all the draws in which it was a candidate."""
    assert log.lists is not None
    item_count, rewards = len(log.item_names), magnitudes.rewards
    min_squares = _MIN_RELATIVE_VARIANCE * magnitudes.reward_squares.sum()
    event_size = max(compute_residuals(log, magnitudes)[1].sum(), min_squares) / rewards.sum()
    candidacies = csr_array(
        (np.ones(len(log.lists.arms)), log.lists.arms, log.lists.offsets), (len(log), item_count)
    )
    events, candidacy_events = log.sum_by_item(rewards) / event_size, rewards @ candidacies / event_size
    effects, prior_shape = np.ones(item_count), 0.0
    for step_index in range(_STEP_COUNT):
        expected = compute_expected_rewards(log, magnitudes, effects[log.items]) / event_size
        candidacy_expected = (expected * effects[log.items]) @ candidacies
        levels = (_PRIOR_LEVEL_EVENTS + candidacy_events) / (_PRIOR_LEVEL_EVENTS + candidacy_expected)
        evidence = Evidence(events, log.sum_by_item(expected) * levels)
        if step_index in _PRIOR_FIT_STEPS:
            prior_shape = evidence.fit_prior_shape(typical_deviation)
        means, standard_deviations = evidence.compute_posterior(prior_shape)
        effects = means / means[evidence.exposures > 0].mean()
    return Posterior(effects, standard_deviations)
