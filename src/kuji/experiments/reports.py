"""An experiment's report: from its aggregates, or with slots, candidates or many arms, from its log."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import polars as pl

from kuji.experiments.projections.aggregates import find_arms_beyond_guardrails
from kuji.experiments.status import read_status
from kuji.experiments.store import ExperimentStore
lazy from kuji.analysis.report import Report, report_log
lazy from kuji.experiments.export import count_row_values, iter_log_pages

MAX_REPORT_DECISIONS = 200_000
MAX_REPORT_VALUES = 10_000_000  # probabilities and context values
_FIRST_RANGE_ALPHA_SHARE = 0.9
_MIN_ALPHA = 1e-9  # the smallest that `report_log` takes


class ReportRange(NamedTuple):
    """The decisions from `start` on, which have a sequential test of their own.

    The values of `alpha_share` add up to at most 1 over all ranges, so by the union bound, `alpha` bounds the
    probability of a false winner in any of them.
    """

    start: int  # the number of decisions that are left out
    alpha_share: float


def select_report_range(decision_count: int, max_count: int) -> ReportRange:
    """Return the longest range of at most `max_count` decisions whose start is a multiple of a fixed step.

    `max_count` may change with the number of candidates, so each possible step has its own share.
    """
    if decision_count <= max_count:
        return ReportRange(0, _FIRST_RANGE_ALPHA_SHARE)
    step = 2 ** (max_count.bit_length() - 2)  # over a quarter of `max_count`, and at most half
    step_number = MAX_REPORT_DECISIONS.bit_length() - max_count.bit_length() + 1
    range_number = math.ceil((decision_count - max_count) / step)
    weight = 1 / (step_number * (step_number + 1) * range_number * (range_number + 1))
    return ReportRange(range_number * step, (1 - _FIRST_RANGE_ALPHA_SHARE) * weight)


def build_report(store: ExperimentStore, control: str | None, *, alpha: float, final: bool) -> Report:
    """Return the result of `Experiment.report`."""
    store.record_stops()
    with store.lock_aggregates() as (transaction, aggregates):
        tallies = read_status(store.record, transaction).get_tallies()
        if aggregates.can_build_report(transaction.experiment_state):
            return aggregates.build_report(transaction, control, tallies, alpha=alpha, final=final)
    return _build_item_report(store, control, tallies, alpha=alpha, final=final)


def _build_item_report(
    store: ExperimentStore, control: str | None, tallies: dict[str, int], *, alpha: float, final: bool
) -> Report:
    """Beyond `MAX_REPORT_DECISIONS` or `MAX_REPORT_VALUES` it covers the latest, as its `reading` says."""
    settings = store.settings
    with store.lock_aggregates() as (transaction, aggregates):
        state, last_key = transaction.experiment_state, transaction.last_closed_key
        max_count = min(MAX_REPORT_DECISIONS, MAX_REPORT_VALUES // count_row_values(transaction, last_key))
        items = transaction.repository.items
        decision_count = items.count_decisions(last_key)
        report_range = select_report_range(decision_count, max_count)
        after_key, skipped_count = items.find_tail(last_key, decision_count - report_range.start)
        outcomes = {"reward": (settings.is_binary, settings.spec.minimize)} | {
            name: (metric.is_binary, metric.minimize) for name, metric in settings.metrics.items()
        }
        lifts = {
            name: aggregates.estimate_holdout_lift(index, is_binary=is_binary, alpha=alpha)
            for index, (name, (is_binary, _)) in enumerate(outcomes.items())
        }
    log = pl.concat(iter_log_pages(store, after_key=after_key, last_key=last_key))
    reading = (
        f"This covers the latest {decision_count - skipped_count:,} of {decision_count:,} closed decisions."
    )

    def judge_outcome(name: str, beyond_guardrail: Collection[str] = ()) -> Report:
        is_binary, minimize = outcomes[name]
        judge_log = partial(
            report_log,
            log,
            reward=name,
            amounts=not is_binary,
            control=control,
            arms=() if state.has_candidates else map(str, state.arm_names),
            retired=[str(arm.name) for arm in state.arms if not arm.is_live],
            stopped=state.stop_reasons,
            beyond_guardrail=beyond_guardrail,
            minimize=minimize,
            final=final,
        )
        report = judge_log(alpha=alpha) if final else _judge_range(judge_log, report_range, alpha)
        return replace(report, holdout=lifts[name], reading=reading if skipped_count else None)

    metric_reports = {name: judge_outcome(name) for name in settings.metrics}
    report = judge_outcome("reward", find_arms_beyond_guardrails(state, metric_reports))
    return replace(report, tallies=tallies, metrics=metric_reports)


def _judge_range(judge_log: Callable[..., Report], report_range: ReportRange, alpha: float) -> Report:
    """A winner needs the range's share of `alpha`. Otherwise a whole log's report equals its export's."""
    whole_report = None if report_range.start else judge_log(alpha=alpha)
    if whole_report is not None and not any(_list_winners(whole_report)):
        return whole_report
    range_alpha = alpha * report_range.alpha_share
    report = judge_log(alpha=max(range_alpha, _MIN_ALPHA))
    report = _restate_verdict(report, alpha, is_valid=range_alpha >= _MIN_ALPHA)
    return whole_report if whole_report and _list_winners(whole_report) == _list_winners(report) else report


def _list_winners(report: Report) -> list[str | None]:
    return [each.winner for each in (report, *report.audiences.values())]


def _restate_verdict(report: Report, alpha: float, *, is_valid: bool) -> Report:
    """Set `alpha`, which must be at least the report's. Unless `is_valid`, remove the verdict."""
    audiences = {
        name: _restate_verdict(each, alpha, is_valid=is_valid) for name, each in report.audiences.items()
    }
    if not is_valid:
        statuses = pl.col("status").replace(["winner", "ruled out"], "running")
        report = replace(report, winner=None, arms=report.arms.with_columns(statuses, ruled_out=False))
    return replace(report, alpha=alpha, audiences=audiences)
