"""The IPS, SNIPS, direct and doubly robust estimates, and the checks that a log supports them."""

from typing import NamedTuple

import numpy as np

from kuji.analysis.evaluate.intervals import (
    MIN_EFFECTIVE_SIZE,
    Z_MISMATCH,
    Estimate,
    Interval,
    compute_margin_of_error,
)
from kuji.analysis.evaluate.log import Log
from kuji.analysis.evaluate.reward_model import describe_reward_model
from kuji.analysis.evaluate.sums import ImportanceSums
from kuji.analysis.evaluate.targets import StaticTarget
from kuji.analysis.numerics import compute_min_variance

_MAX_UNSUPPORTED_FRACTION = 0.025  # of the target's traffic. Less, as from rounding, only widens the interval
_MAX_HARMLESS_WEIGHT = 2  # up to this weight, a small effective sample size only means a short log
_MAX_LISTED_ARMS = 3
# In a uniform log, an arm may be absent by chance if its expected count is below this,
_MAX_COUNT_FOR_CHANCE_ABSENCE = 15
# and arms are absent if the propensities of the others sum to less than this.
_MIN_COMPLETE_MASS = 0.97
_NEEDS_DISTRIBUTIONS = "it needs the target's share for every arm, and a column gives only the logged arm's"


class _Margins(NamedTuple):
    lower: float
    upper: float

    def center_on(self, value: float) -> Interval:
        return Interval(value, value - self.lower, value + self.upper)


def compute_estimates(
    log: Log, target: StaticTarget, sums: ImportanceSums, estimators: list[str], mismatch: str | None
) -> list[Estimate]:
    """`mismatch` is from `describe_traffic_mismatch`."""
    effective_size = sums.effective_size
    unsupported_fraction = _compute_unsupported_fraction(log, sums)
    if obstacle := _find_obstacle(log, target, sums, unsupported_fraction) or mismatch:
        reason = f"the log cannot answer: {obstacle}"
        return [Estimate(name, effective_rows=effective_size, reason=reason) for name in estimators]

    intervals = _compute_intervals(
        log, sums, max(unsupported_fraction, _compute_mean_weight_excess(log, sums))
    )
    model_note = f"Depends on its model, {describe_reward_model(log)}."
    estimates = []
    for name in estimators:
        if name in ("dm", "dr") and target.compute_distributions is None:
            estimates.append(Estimate(name, effective_rows=effective_size, reason=_NEEDS_DISTRIBUTIONS))
        else:
            interval = intervals[name].clip_to_unit_range() if log.is_binary else intervals[name]
            note = model_note if name == "dm" else target.note
            estimates.append(Estimate(name, *interval, effective_size, note=note))
    return estimates


def _compute_intervals(log: Log, sums: ImportanceSums, unsupported_fraction: float) -> dict[str, Interval]:
    """Return them by estimator. Those of "dm" and "dr" are meaningful only if a reward model was fitted."""
    count, (low_reward, high_reward) = log.outcome_count, log.reward_range
    ips, snips = sums.weighted_rewards / count, sums.weighted_rewards / sums.weights
    direct, doubly_robust = sums.direct_terms / count, sums.doubly_robust_terms / count
    # Only the side of the rarer outcome is narrowed: there the bound of one heavy row is far too wide.
    is_reward_rare = snips - low_reward < high_reward - snips
    lower_weight = sums.dominant_weight if is_reward_rare else sums.pooled_weight
    upper_weight = sums.pooled_weight if is_reward_rare else sums.dominant_weight
    min_variance = float(compute_min_variance(snips, count)) / sums.effective_size
    # The traffic outside the log's support could earn any reward in the range.
    lower_bias = unsupported_fraction * max(snips - low_reward, abs(snips))
    upper_bias = unsupported_fraction * max(high_reward - snips, abs(high_reward))

    def compute_margins(variance: float, lower_influence: float, upper_influence: float) -> _Margins:
        variance = max(variance, min_variance)
        return _Margins(
            compute_margin_of_error(variance, lower_influence) + lower_bias,
            compute_margin_of_error(variance, upper_influence) + upper_bias,
        )

    squared_residuals = (
        sums.squared_weight_squares
        - 2 * snips * sums.squared_weight_rewards
        + snips**2 * sums.squared_weights
    )
    lower_influence = lower_weight * (snips - low_reward) / sums.weights
    upper_influence = upper_weight * (high_reward - snips) / sums.weights
    snips_margins = compute_margins(squared_residuals / sums.weights**2, lower_influence, upper_influence)
    if not log.is_uniform:
        # A shortfall of weight belongs to the rarest choices, which may earn nothing, or twice the mean.
        shortfall_bias = max(1 - sums.weights / count, 0) * (snips - low_reward)
        snips_margins = _Margins(
            snips_margins.lower + shortfall_bias,
            snips_margins.upper + min(shortfall_bias, high_reward - snips),
        )
    snips_interval = snips_margins.center_on(snips)

    ips_interval = compute_margins(
        (sums.squared_weight_squares / count - ips**2) / count,
        (ips - lower_weight * low_reward) / count,
        (upper_weight * high_reward - ips) / count,
    ).center_on(ips)
    doubly_robust_variance = (sums.doubly_robust_squares / count - doubly_robust**2) / count
    doubly_robust_margins = compute_margins(doubly_robust_variance, lower_influence, upper_influence)
    doubly_robust_interval = doubly_robust_margins.center_on(doubly_robust)
    return {
        # Without the rare rows of large weight, both IPS and its variance are too low, so include SNIPS's.
        "ips": ips_interval.include_interval(snips_interval),
        "snips": snips_interval,
        # The difference between the two estimates measures the reward model's bias.
        "dm": doubly_robust_margins.center_on(direct).include_interval(doubly_robust_interval),
        "dr": doubly_robust_interval,
    }


def _compute_unsupported_fraction(log: Log, sums: ImportanceSums) -> float:
    """Return the fraction of the target's traffic that is outside the logging policy's support."""
    propensity = log.propensities[0]
    are_arms_absent_by_chance = (
        log.is_uniform
        and log.support.is_possible is None
        and log.support.lists is None
        and log.slots is None
        and log.has_outcomes.sum() * propensity < _MIN_COMPLETE_MASS
        and log.outcome_count * propensity < _MAX_COUNT_FOR_CHANCE_ABSENCE
    )
    if are_arms_absent_by_chance and sums.weights:
        return 0.0
    return float(sums.unsupported_mass.sum() + sums.unassigned_mass) / log.outcome_count


def _compute_mean_weight_excess(log: Log, sums: ImportanceSums) -> float:
    """Return how much further than chance allows the mean weight is from 1, its value under full support."""
    count = log.outcome_count
    mean_weight = sums.weights / count
    variance = (sums.squared_weights / count - mean_weight**2) / count
    return abs(mean_weight - 1) - compute_margin_of_error(variance, sums.max_weight / count, Z_MISMATCH)


def _find_obstacle(
    log: Log, target: StaticTarget, sums: ImportanceSums, unsupported_fraction: float
) -> str | None:
    """Return the reason why the log supports no estimate for the target, if any."""
    if unsupported_fraction > _MAX_UNSUPPORTED_FRACTION:
        mass = sums.unsupported_mass
        names = [
            *target.unlogged_arms,
            *(log.arm_names[arm] for arm in np.argsort(-mass)[: _MAX_LISTED_ARMS + 1] if mass[arm]),
        ]
        if not names:
            return f"in {unsupported_fraction:.0%} of the rows, none of the target's arms is eligible"
        examples = ", ".join(map(repr, names[:_MAX_LISTED_ARMS]))
        if len(names) > _MAX_LISTED_ARMS:
            examples += ", ..."
        return (
            f"{unsupported_fraction:.0%} of the target's traffic goes where the log never went ({examples})"
        )
    if not sums.weights:
        return "the target would have chosen none of the logged arms"
    if (
        sums.effective_size < MIN_EFFECTIVE_SIZE
        and not log.is_uniform
        and sums.max_weight > _MAX_HARMLESS_WEIGHT
    ):
        return (
            f"its rows count as only {sums.effective_size:.1f} for this target, "
            f"and one of them weighs {sums.max_weight:,.0f}"
        )
    if _compute_mean_weight_excess(log, sums) > _MAX_UNSUPPORTED_FRACTION:
        mean_weight = sums.weights / log.outcome_count
        cause = "the target favours arms that the log seldom or never tried, or " if mean_weight < 1 else ""
        return (
            f"the weights average {mean_weight:.2g} where they should average 1, so "
            f"{cause}the probabilities are wrong or rows are missing"
        )
    return None
