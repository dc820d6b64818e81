"""`judge_items`: from an `ItemLog` to a report."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import polars as pl

from kuji.analysis.numerics import IndexArray
from kuji.analysis.report.arms_frame import build_arms_frame
from kuji.analysis.report.candidates import CandidateArms
from kuji.analysis.report.comparison import fits_even_split
from kuji.analysis.report.estimates import RateEstimates
from kuji.analysis.report.items.effects import ItemEffects, fit_item_effects
from kuji.analysis.report.items.log import ChoiceSets, ItemLog, build_choice_sets
from kuji.analysis.report.items.magnitudes import RewardScale
from kuji.analysis.report.items.pooling import Evidence
from kuji.analysis.report.items.rivals import compare_with_rivals
from kuji.analysis.report.mismatch import ArmTraffic, select_mismatches
from kuji.analysis.report.options import ReportOptions
from kuji.analysis.report.pairs import MAX_ARMS
from kuji.analysis.report.ranking import rank_normal_posteriors
from kuji.analysis.report.result import Report
from kuji.arrays import Flags, Floats

LEADER_COUNT = 100  # the rows of `Report.arms`, where there are more than `MAX_ARMS` items
_TESTED_LEADER_COUNT = 3


@dataclass(frozen=True)
class _Analysis:
    log: ItemLog
    options: ReportOptions
    sets: ChoiceSets
    scale: RewardScale
    effects: ItemEffects
    candidates: CandidateArms

    @property
    def is_ranked(self) -> Flags:
        return (self.log.totals.counts > 0) & (self.effects.evidence.exposures > 0)

    def sort_items(self) -> IndexArray:
        """Return the items from the best estimate to the worst. Those that cannot lead come last."""
        scores = self.options.criterion.sign * self.scale.sign * self.effects.posterior.means
        return np.lexsort(
            (-self.log.totals.counts, -scores * self.is_ranked, ~self.is_ranked, ~self.candidates.is_live)
        )


def judge_items(log: ItemLog, options: ReportOptions, listed_items: IndexArray | None = None) -> Report:
    """Build the report, without periods, audiences, slots or attributes.

    `listed_items` are the rows of `arms`: by default all items or, above `MAX_ARMS`, the leaders.
    """
    names, criterion, analysis = log.item_names, options.criterion, _analyze_log(log, options)
    candidates, order = analysis.candidates, analysis.sort_items()
    leaders = [
        item for item in order[:_TESTED_LEADER_COUNT] if analysis.is_ranked[item] and candidates.is_live[item]
    ]
    test_sets = analysis.sets
    if options.hidden_context or log.audiences.min() < log.audiences.max():
        test_sets = build_choice_sets(log, for_everyone=True)
    threshold = criterion.compute_winner_threshold(len(names))
    winner, is_beaten, is_uncompared = None, np.zeros(len(names), np.bool_), np.zeros(len(names), np.bool_)
    for item in leaders:
        tests = compare_with_rivals(
            log, test_sets, item, amounts=options.amounts, minimize=criterion.minimize
        )
        is_rival = candidates.is_contender & (np.arange(len(names)) != item)
        is_beaten |= tests.log_evidence >= threshold
        if item == leaders[0]:
            is_uncompared = is_rival & ~tests.is_compared
        if is_rival.any() and (tests.log_evidence >= threshold)[is_rival].all():
            winner, is_beaten, is_uncompared = item, is_rival, np.zeros_like(is_rival)
            break

    mismatches = _find_mismatches(log)
    obstacle = "mismatch" if mismatches else _find_obstacle(analysis, order[0] if winner is None else winner)
    if not obstacle and winner is not None and names[winner] in options.beyond_guardrail:
        obstacle = "guardrail"
    leader = winner if winner is not None else next(iter(leaders), None)
    if obstacle:
        winner, is_beaten = None, np.zeros_like(is_beaten)
    if listed_items is None:
        listed_items = _list_items(log, order, leader, options.control)
    is_ruled_out = is_beaten & candidates.is_live
    arms = _tabulate_items(analysis, listed_items, winner, is_ruled_out)
    # Items that never competed have no common scale, so neither is known to be likelier to be the best.
    has_chances = (
        leader is not None and len(names) <= MAX_ARMS and not (is_uncompared & analysis.is_ranked).any()
    )
    expected_loss = None
    if has_chances and (is_included := analysis.is_ranked & candidates.is_contender).sum() > 1:
        probability_best, losses = _rank_items(analysis, is_included)
        arms = arms.with_columns(probability_best=pl.Series(probability_best).fill_nan(None))
        expected_loss = None if obstacle else float(losses[leader])
    return Report(
        winner=None if winner is None else names[winner],
        leader=None if leader is None else names[leader],
        arms=arms,
        periods=arms.select(pl.lit("").alias("period"), "arm", pl.col("count").cast(pl.Float64), "reward"),
        method="weighted" if test_sets.is_weighted else "periods" if log.lists is None else "probabilities",
        amounts=options.amounts,
        control=options.control,
        obstacle=obstacle,
        mismatches=mismatches,
        uncovered=tuple(compress(arms["arm"], is_uncompared[listed_items])),
        expected_loss=expected_loss,
        minimize=criterion.minimize,
        alpha=criterion.alpha,
        stopped=options.stopped,
        item_count=len(names),
    )


def _analyze_log(log: ItemLog, options: ReportOptions) -> _Analysis:
    sets, scale = build_choice_sets(log), RewardScale.from_outcomes(log.outcomes)
    is_live = options.flag_live_arms(log.item_names)
    effects = fit_item_effects(log, sets, scale.to_magnitudes(log.outcomes))
    return _Analysis(
        log, options, sets, scale, effects, CandidateArms.from_flags(is_live, log.totals.counts > 0)
    )


def _list_items(log: ItemLog, order: IndexArray, leader: int | None, control: str | None) -> IndexArray:
    if len(order) <= MAX_ARMS:
        return np.arange(len(order))
    first_items = [] if leader is None else [leader]
    last_items = [] if control is None else [log.item_names.index(control)]
    return np.array(list(dict.fromkeys([*first_items, *order[:LEADER_COUNT], *last_items])))


def _find_mismatches(log: ItemLog) -> dict[str, float]:
    if log.lists is None or not log.has_distributions:
        return {}
    expected, variance = log.lists.compute_traffic_moments(log.outcomes.counts, len(log.item_names))
    return select_mismatches(log.item_names, ArmTraffic(log.totals.counts, expected, variance))


def _find_obstacle(analysis: _Analysis, leader: int) -> str | None:
    """Return the key in `wording.explanation.OBSTACLES` of the first reason to give no verdict, if any."""
    log, options, counts = analysis.log, analysis.options, analysis.log.totals.counts
    is_deterministic = log.propensities is not None and bool((log.propensities >= 1).all())
    conditions = {
        "retired": not ((counts > 0) & analysis.candidates.is_live).any(),
        "one-arm": np.count_nonzero(counts) < 2,
        "squares": bool(np.isnan(log.totals.reward_squares).any()),
        "unrandomised": is_deterministic or np.diff(analysis.sets.exposures.indptr).max() < 2,
        "uneven": log.propensities is None
        and not (options.fixed_split or log.periods.any() or fits_even_split(counts[None])),
        "moved": options.moved_split,
    }
    if obstacle := next((key for key, is_met in conditions.items() if is_met), None):
        return obstacle
    if not log.late_rewards.any():
        return None
    outcomes = log.outcomes._replace(
        rewards=log.outcomes.rewards + log.late_rewards,
        reward_squares=log.outcomes.reward_squares + log.late_rewards**2,
    )
    best_with_late = _analyze_log(replace(log, outcomes=outcomes), options).sort_items()[0]
    return None if best_with_late in (leader, analysis.sort_items()[0]) else "late"


def _rank_items(analysis: _Analysis, is_included: Flags) -> tuple[Floats, Floats]:
    """Return each item's probability of being best and its expected loss, or NaN if it is not included."""
    effects, results = analysis.effects, np.full((2, len(is_included)), np.nan)
    results[:, is_included] = rank_normal_posteriors(
        analysis.scale.to_rewards(effects.baseline * effects.posterior.means[is_included]),
        effects.baseline * effects.posterior.standard_deviations[is_included],
        minimize=analysis.options.criterion.minimize,
    )
    return results[0], results[1]


def _tabulate_items(
    analysis: _Analysis, items: IndexArray, winner: int | None, is_ruled_out: Flags
) -> pl.DataFrame:
    log, options = analysis.log, analysis.options
    criterion, names = options.criterion, [log.item_names[item] for item in items]
    # The leaders were selected from all items, so their intervals must hold for all at once.
    alpha = criterion.alpha / (len(log.item_names) if len(log.item_names) > MAX_ARMS else 1)
    totals, late_rewards = log.totals.select_rows(items), log.sum_by_item(log.late_rewards)[items]
    observed = RateEstimates.from_sums(totals, options.amounts, criterion)
    adjusted = _estimate_rates(analysis, items, alpha)
    lifts = _compute_lifts(analysis, items, adjusted, alpha)
    frame = build_arms_frame(
        names,
        totals,
        late_rewards,
        rates=np.where(totals.counts > 0, [observed.mean, *observed.interval], np.nan),
        adjusted_rates=adjusted,
        lifts=lifts,
        probability_best=np.full(len(items), np.nan),
        is_winner=items == winner,
        is_ruled_out=is_ruled_out[items],
        options=options,
    )
    has_variance = not np.isnan(log.totals.reward_squares).any()
    return frame.with_columns(pl.when(has_variance).then(pl.col("^.*(low|high)$")))


def _estimate_rates(analysis: _Analysis, items: IndexArray, alpha: float) -> Floats:
    """Return the rates in the first slot and their lower and upper bounds, stacked."""
    effects = analysis.effects
    low, high = Evidence._make(values[items] for values in effects.evidence).compute_interval(alpha)
    values = np.array([effects.posterior.means[items].clip(low, high), low, high])
    rates = analysis.scale.to_rewards(effects.baseline * values)
    rates = rates if analysis.scale.sign > 0 else rates[[0, 2, 1]]
    return np.where(
        analysis.is_ranked[items], rates if analysis.options.amounts else rates.clip(0, 1), np.nan
    )


def _compute_lifts(analysis: _Analysis, items: IndexArray, rates: Floats, alpha: float) -> Floats:
    """Return lifts and bounds, stacked: over the average item, or over the control where the two competed."""
    log, control_name = analysis.log, analysis.options.control
    if control_name is None:
        baseline = analysis.scale.to_rewards(np.array(analysis.effects.baseline))
        return (rates - baseline) / abs(baseline) if baseline else np.full_like(rates, np.nan)
    control = log.item_names.index(control_name)
    baseline, low, high = _estimate_rates(analysis, np.array([control]), alpha)[:, 0]
    if not low * high > 0:
        return np.full_like(rates, np.nan)
    # The extreme ratios of the two intervals, which is conservative.
    extremes = np.array([(rates[1:] - bound) / abs(bound) for bound in (low, high)])
    lifts = np.array(
        [(rates[0] - baseline) / abs(baseline), extremes.min(axis=(0, 1)), extremes.max(axis=(0, 1))]
    )
    tests = compare_with_rivals(log, analysis.sets, control, amounts=True, minimize=False)
    return np.where(items == control, 0, np.where(tests.is_compared[items], lifts, np.nan))
