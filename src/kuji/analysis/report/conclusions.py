"""Draws the winner, the leader and the figures that the data support from an `Analysis`."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np
import polars as pl

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report.analysis import Analysis
from kuji.analysis.report.arms_frame import build_arms_frame
from kuji.analysis.report.e_values import MIN_EFFECTIVE_SIZE
from kuji.analysis.report.lifts import Lifts, compute_allocation_lift, compute_lifts
from kuji.analysis.report.mismatch import find_traffic_mismatches
from kuji.analysis.report.options import ReportOptions
from kuji.analysis.report.outliers import apply_inferred_outlier
from kuji.analysis.report.overlap import flag_rare_arms
from kuji.analysis.report.periods import sum_by_period
from kuji.analysis.report.ranking import Ranking
from kuji.analysis.report.result import Report
from kuji.analysis.report.sample_size import add_traffic_projection
from kuji.arrays import Flags, Floats

_COLUMNS_NEEDING_OUTCOMES = r"^(rate|low|high|probability_best|adjusted.*|lift.*)$"
_COLUMNS_NEEDING_VARIANCE = r"^(.*low|.*high|probability_best|lift)$"
_COLUMNS_NEEDING_OVERLAP = r"^(adjusted.*|lift.*)$"


def build_report(analysis: Analysis, options: ReportOptions, shares: Mapping[str, float] | None) -> Report:
    arm_names, comparison, is_live = (
        analysis.strata.arm_names,
        analysis.comparison,
        analysis.candidates.is_live,
    )
    criterion, ranking = analysis.criterion, _rank_arms(analysis)
    threshold = criterion.compute_winner_threshold(len(arm_names))
    leader = winner = comparison.find_winner(threshold, analysis.candidates)
    if leader is None:
        scores = (
            criterion.sign * analysis.shrinkage.pooled_mean
            if analysis.shrinkage
            else ranking.probability_best
        )
        leader = _find_best_arm(scores, analysis.is_ranked & is_live)
    mismatches = find_traffic_mismatches(analysis.strata)
    obstacle = _find_obstacle(analysis, leader, has_mismatch=bool(mismatches))
    if not obstacle and winner is not None and arm_names[winner] in options.beyond_guardrail:
        obstacle = "guardrail"
    if obstacle:
        winner, is_ruled_out = None, np.zeros_like(is_live)
    elif winner is None:
        elimination_threshold = criterion.compute_elimination_threshold(len(arm_names))
        is_ruled_out = is_live & (comparison.log_evidence[is_live] >= elimination_threshold).any(axis=0)
    else:
        is_ruled_out = is_live & (np.arange(len(is_live)) != winner)
    has_leader = winner is not None or _supports_leader(analysis, leader, is_ruled_out)
    has_chances = has_leader and obstacle != "unrandomised" and _supports_chances(analysis, options)
    traffic_lift, traffic_lift_low, traffic_lift_high = (
        None if obstacle else _compute_traffic_lift(analysis)
    ) or (None, None, None)
    report = Report(
        winner=None if winner is None else arm_names[winner],
        leader=arm_names[leader] if has_leader else None,
        arms=_tabulate_arms(analysis, ranking if has_chances else None, winner, is_ruled_out, options),
        periods=sum_by_period(analysis.strata.summary.cells),
        method=comparison.method,
        amounts=options.amounts,
        control=options.control,
        obstacle=obstacle,
        mismatches=mismatches,
        uncovered=tuple(
            arm_names[arm] for arm in comparison.uncovered_arms if analysis.candidates.is_contender[arm]
        ),
        unsupported=tuple(compress(arm_names, analysis.is_unsupported)),
        expected_loss=float(ranking.expected_loss[leader]) if has_chances and not obstacle else None,
        traffic_lift=traffic_lift,
        traffic_lift_low=traffic_lift_low,
        traffic_lift_high=traffic_lift_high,
        minimize=criterion.minimize,
        alpha=criterion.alpha,
        final=criterion.is_final,
        p_value=_compute_p_value(analysis, leader) if criterion.is_final and not obstacle else None,
        stopped=options.stopped,
    )
    if options.amounts and options.infer_outliers:
        report = apply_inferred_outlier(report, analysis.strata.summary.cells)
    is_open = has_leader and winner is None and is_live.sum() > 1 and not (obstacle or criterion.is_final)
    if not is_open or report.outliers or (analysis.is_unsupported & is_live & ~is_ruled_out).any():
        return report
    return add_traffic_projection(
        report,
        comparison,
        replace(analysis.adjusted, mean=analysis.reported_means),
        log_e_threshold=threshold,
        is_live=is_live,
        shares_by_arm=shares,
    )


def _supports_leader(analysis: Analysis, leader: int, is_ruled_out: Flags) -> bool:
    """A leader needs a reward, and more traffic and a better raw rate than any frequent unsupported arm."""
    totals, is_live = analysis.totals, analysis.candidates.is_live
    if not ((totals.rewards.any() or totals.reward_squares.any()) and (analysis.is_ranked & is_live).any()):
        return False
    is_unknown_rival = analysis.is_unsupported & is_live & ~is_ruled_out & ~flag_rare_arms(totals.counts)
    scores = analysis.criterion.sign * analysis.observed.mean
    is_behind = (totals.counts < totals.counts[leader]) & (scores < scores[leader])
    return bool(is_behind[is_unknown_rival].all())


def _supports_chances(analysis: Analysis, options: ReportOptions) -> bool:
    """Chances need two arms that could be chosen, a known variance, and more than a first few outcomes."""
    counts, is_ranked = analysis.totals.counts, analysis.is_ranked
    is_stopped = np.isin(analysis.strata.arm_names, list(options.stopped))
    needs_more_outcomes = options.amounts or (analysis.candidates.is_live & ~analysis.has_outcomes).any()
    is_too_early = needs_more_outcomes and counts.sum() - is_ranked.sum() < MIN_EFFECTIVE_SIZE
    return bool(is_ranked.sum() > 1 and not (is_ranked & is_stopped).any() and not is_too_early)


def _rank_arms(analysis: Analysis) -> Ranking:
    """Return the ranking, with zeros for the arms that are not ranked."""
    is_ranked = analysis.is_ranked
    probability_best, expected_loss = np.zeros((2, len(is_ranked)))
    if is_ranked.any():
        probability_best[is_ranked], expected_loss[is_ranked] = (
            analysis.shrinkage.rank_arms(is_ranked, minimize=analysis.criterion.minimize)
            if analysis.shrinkage
            else analysis.adjusted.rank_arms(is_ranked)
        )
    return Ranking(probability_best, expected_loss)


def _compute_p_value(analysis: Analysis, leader: int) -> float:
    """Return the largest two-sided p-value of `leader` against a rival, in a final test."""
    is_rival = analysis.candidates.is_contender & (np.arange(len(analysis.has_outcomes)) != leader)
    return min(2 * float(np.exp(-analysis.comparison.log_evidence[leader, is_rival].min())), 1.0)


def _find_best_arm(scores: Floats, is_included: Flags) -> int:
    return int(np.where(is_included, scores, -np.inf).argmax())


def _find_obstacle(analysis: Analysis, leader: int, *, has_mismatch: bool) -> str | None:
    """Return the key in `wording.explanation.OBSTACLES` of the first reason to give no verdict, if any."""
    counts, comparison, means = analysis.totals.counts, analysis.comparison, analysis.adjusted.mean
    best_without_late, best_with_late = (
        _find_best_arm(analysis.criterion.sign * (means + late_means), analysis.is_ranked)
        for late_means in (0, divide_or_zero(analysis.late_rewards, counts))
    )
    conditions = {
        "empty": not counts.any(),
        "mismatch": has_mismatch,
        "retired": not (analysis.has_outcomes & analysis.candidates.is_live).any(),
        "one-arm": np.count_nonzero(counts) < 2,
        "squares": analysis.lacks_reward_squares,
        "rounding": analysis.observed.is_lost_to_rounding(),
        "uneven": comparison.is_split_unknown,
        "moved": comparison.has_split_changed,
        "unrandomised": not comparison.means.compute_information().any() or analysis.strata.is_deterministic,
        "late": analysis.late_rewards.any() and best_with_late not in (leader, best_without_late),
    }
    return next((key for key, is_met in conditions.items() if is_met), None)


def _tabulate_arms(
    analysis: Analysis,
    ranking: Ranking | None,
    winner: int | None,
    is_ruled_out: Flags,
    options: ReportOptions,
) -> pl.DataFrame:
    arm_names, totals = analysis.strata.arm_names, analysis.totals
    observed, adjusted = analysis.observed, analysis.adjusted
    lift = _compute_arm_lifts(analysis, options.control)
    probability_best = np.full(len(arm_names), np.nan)
    if ranking is not None:
        probability_best[analysis.is_ranked] = ranking.probability_best[analysis.is_ranked]
    frame = build_arms_frame(
        arm_names,
        totals,
        analysis.late_rewards,
        rates=(observed.mean, *observed.interval),
        adjusted_rates=(analysis.reported_means, *adjusted.interval),
        lifts=(lift.value, lift.low, lift.high),
        probability_best=probability_best,
        is_winner=np.arange(len(arm_names)) == winner,
        is_ruled_out=is_ruled_out,
        options=options,
    )
    has_variance = not (analysis.lacks_reward_squares or observed.is_lost_to_rounding())
    return (
        frame.with_columns(pl.when(pl.col("count") > 0).then(pl.col(_COLUMNS_NEEDING_OUTCOMES)))
        .with_columns(pl.when(pl.Series(~analysis.is_unsupported)).then(pl.col(_COLUMNS_NEEDING_OVERLAP)))
        .with_columns(pl.when(has_variance).then(pl.col(_COLUMNS_NEEDING_VARIANCE)))
    )


def _compute_arm_lifts(analysis: Analysis, control: str | None) -> Lifts:
    """Lifts are NaN if the baseline includes an arm whose rate is unknown."""
    if control is None:
        is_baseline = analysis.has_outcomes & analysis.candidates.is_live
        is_baseline = is_baseline if is_baseline.sum() > 1 else analysis.has_outcomes
    else:
        is_baseline = np.array(analysis.strata.arm_names) == control
    is_known = analysis.has_outcomes & ~analysis.is_unsupported
    has_overlap = analysis.comparison.means.compute_information().any()
    if not (has_overlap and is_baseline.any() and is_known[is_baseline].all()):
        return Lifts(*np.full((3, len(is_baseline)), np.nan))
    baseline_shares = is_baseline / is_baseline.sum()
    return compute_lifts(analysis.adjusted, analysis.reported_means, baseline_shares, analysis.comparison)


def _compute_traffic_lift(analysis: Analysis) -> tuple[float, float, float] | None:
    """Return the lift of the actual allocation over an even split of the arms with outcomes, with bounds."""
    if analysis.is_unsupported.any():
        return None
    counts, has_outcomes = analysis.totals.counts, analysis.has_outcomes
    return compute_allocation_lift(
        analysis.adjusted, analysis.reported_means, counts / counts.sum(), has_outcomes / has_outcomes.sum()
    )
