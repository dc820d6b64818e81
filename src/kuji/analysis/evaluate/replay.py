"""The replay estimator: a policy learns from the logged rows in which it chooses the logged arm."""

from collections.abc import Callable, Iterator

import numpy as np

from kuji.analysis.evaluate.intervals import (
    MIN_EFFECTIVE_SIZE,
    RELATIVE_TOLERANCE,
    Z_MISMATCH,
    Estimate,
    Interval,
    compute_margin_of_error,
)
from kuji.analysis.evaluate.log import Log
from kuji.analysis.evaluate.mismatch import describe_traffic_mismatch
from kuji.analysis.evaluate.runtimes import create_runtime, encode_contexts
from kuji.analysis.numerics import IndexArray, compute_min_variance
from kuji.bandit.runtime import BanditRuntime, ReplayTotals
from kuji.policies import Policy
from kuji.tables.periods import read_period_ranks

_MIN_RUNS, _MAX_RUNS = 5, 20
_ROW_BUDGET = 1_000_000  # over all runs


def estimate_by_replay(
    log: Log,
    policy: Policy,
    period: str | None,
    seed: int,
    advance_progress: Callable[[float], None],
    *,
    minimize: bool,
) -> Estimate:
    """Estimate the mean reward over the first `effective_rows` decisions of the untrained `policy`."""
    min_probability = min(float(log.propensities.min()), log.support.min_probability)
    if reason := _find_obstacle(log, min_probability):
        return Estimate("replay", reason=f"the log cannot answer: {reason}")
    is_tabular = policy.uses_context and not policy.uses_terms
    context = {
        name: field_type
        for name, field_type in log.context.items()
        if policy.uses_context and not (is_tabular and field_type is float)
    }
    runtime = create_runtime(log, policy, context, minimize=minimize)
    runs = _run_replays(log, runtime, period, min_probability, seed, advance_progress)
    mean_totals = ReplayTotals(*map(float, np.mean(runs, axis=0)))

    accepted_count, expected_count = mean_totals.row_count, len(log) * min_probability
    margin_of_error = compute_margin_of_error(expected_count * (1 - min_probability), 0.0, Z_MISMATCH)
    tolerance = margin_of_error + RELATIVE_TOLERANCE * expected_count
    if abs(accepted_count - expected_count) > tolerance or not accepted_count:
        reason = (
            f"the log cannot answer: replay kept {accepted_count:,.0f} rows where {expected_count:,.0f} were "
            "due, so the policy chooses arms that the log lacks, or the probabilities are wrong"
        )
        return Estimate("replay", effective_rows=accepted_count, reason=reason)

    context_note = f", knowing {', '.join(context)}" if context else ""
    arm_count = len(log.arm_names)
    note = f"The mean over its first {accepted_count:,.0f} decisions among {arm_count:,} arms{context_note}."
    if is_tabular and (ignored_fields := [name for name in log.context if name not in context]):
        note += f" It keeps tables, so it ignores the numbers in {', '.join(ignored_fields)}."
    return Estimate("replay", *_compute_interval(log, runs, mean_totals), accepted_count, note=note)


def _run_replays(
    log: Log,
    runtime: BanditRuntime,
    period: str | None,
    min_probability: float,
    seed: int,
    advance_progress: Callable[[float], None],
) -> list[ReplayTotals]:
    contexts = encode_contexts(runtime, log)
    order = _find_row_order(log, period)
    is_eligible = None if log.support.is_eligible is None else log.support.is_eligible[order]
    contexts, arms = contexts[order], log.arms[order].astype(np.int64)
    rewards, propensities = log.rewards[order], log.propensities[order]
    run_count = min(max(_ROW_BUDGET // len(log), _MIN_RUNS), _MAX_RUNS)

    def iter_chunks() -> Iterator[slice]:
        for rows in log.iter_chunks():
            yield rows
            advance_progress((rows.stop - rows.start) / run_count)

    return [
        runtime.replay_log(
            contexts,
            is_eligible,
            arms=arms,
            rewards=rewards,
            probabilities=propensities,
            min_probability=min_probability,
            random_state=int(random_state),
            chunks=iter_chunks(),
        )
        for random_state in np.random.default_rng(seed).integers(2**63, size=run_count)
    ]


def _compute_interval(log: Log, runs: list[ReplayTotals], mean_totals: ReplayTotals) -> Interval:
    count = mean_totals.row_count
    value = mean_totals.reward_total / count
    reward_variance = max(
        mean_totals.reward_squares / count - value**2, float(compute_min_variance(value, count))
    )
    # The variance among the runs adds the randomness of the policy's own learning.
    run_values = [run.reward_total / max(run.row_count, 1) for run in runs]
    variance = reward_variance / count + float(np.var(run_values, ddof=1))
    interval = Interval(
        value,
        low=value - compute_margin_of_error(variance, (value - log.reward_range.low) / count),
        high=value + compute_margin_of_error(variance, (log.reward_range.high - value) / count),
    )
    return interval.clip_to_unit_range() if log.is_binary else interval


def _find_row_order(log: Log, period: str | None) -> slice | IndexArray:
    if period is None:
        return slice(None)
    period_ranks = read_period_ranks(log.table, period).to_numpy()
    return np.argsort(period_ranks, kind="stable")


def _find_obstacle(log: Log, min_probability: float) -> str | None:
    """Return the reason why the log cannot be replayed, if any."""
    is_eligible, is_possible = log.support.is_eligible, log.support.is_possible
    if log.counts is not None:
        return "replay needs a row for each outcome, in order, and these rows are sums"
    if log.slots is not None:
        return (
            "replay makes one decision at a time, and these are rankings; --where slot=1 keeps the first slot"
        )
    if log.support.lists is not None:
        return (
            f"its {len(log.arm_names):,} candidates come and go, so a policy would learn from their "
            "attributes, and the log has only those of the items that were shown"
        )
    if len(log.arm_names) == 1:
        return f"it shows only the arm {log.arm_names[0]!r}"
    if (
        is_possible is not None
        and (~is_possible if is_eligible is None else is_eligible & ~is_possible).any()
    ):
        return "it gave some eligible arms no chance, and a policy that learns may choose them"
    if (expected_count := len(log) * min_probability) < MIN_EFFECTIVE_SIZE:
        return (
            f"replay would keep {expected_count:.2g} of its {len(log):,} rows, as the smallest "
            f"probability is {min_probability:.2g}; it needs a longer log, or one nearer to an even split"
        )
    return describe_traffic_mismatch(log)
