"""`report`: from a table to a verdict."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Unpack

import polars as pl

from kuji.analysis.direction import resolve_minimize
from kuji.analysis.propensities import DistributionError
from kuji.analysis.report.criterion import Criterion
from kuji.analysis.report.e_values import ALPHA
from kuji.analysis.report.items.detection import is_item_log
from kuji.analysis.report.options import ReportOptions
from kuji.analysis.report.outliers import cap_outliers, merge_capped_report
from kuji.analysis.report.reading import read_report_input
from kuji.analysis.report.result import Report
from kuji.analysis.report.summary import Summary, summarize
from kuji.analysis.report.verdict import judge_summary
from kuji.analysis.slots import read_slots
from kuji.tables import ReadOptions, Table, TableLike
from kuji.tables.long_logs import read_for_analysis
from kuji.tables.outcomes import ColumnChoice, OutcomeOptions, Outcomes, read_outcomes
from kuji.tables.parallel import map_in_threads
from kuji.validation import to_list
lazy from kuji.analysis.report.items.api import build_empty_report, report_items

_MAX_BATCH_ROWS = 2**18
_MAX_BATCH_PROBABILITIES = 2**22
_RECENT_FRACTION = 0.05  # of a log's rows, from which the running policy's shares are estimated


def report(
    table: TableLike,
    *,
    arm: str | None = None,
    reward: str | None = None,
    count: ColumnChoice = None,
    unit: ColumnChoice = None,
    probability: str | None = None,
    period: str | None = None,
    slot: ColumnChoice = None,
    context: str | Iterable[str] | None = None,
    control: str | int | None = None,
    amounts: bool | None = None,
    cumulative: bool | None = None,
    fixed_split: bool = False,
    minimize: bool | None = None,
    alpha: float = ALPHA,
    final: bool = False,
    progress: Callable[[int, int], None] | None = None,
    **read_options: Unpack[ReadOptions],
) -> Report:
    """Estimate each arm's rate, and test for a winner. The test stays valid however often it is repeated.

    It is a sequential test with confidence sequences, and allows for a split that adapted to the results. For
    that it uses the logged propensities or, without them, compares the arms within each period.

    >>> report({"arm": ["a", "b"], "reward": [200, 320], "count": [10_000, 10_000]}).winner
    'b'

    Args:
        table: A table of outcomes, events or totals, in any form that `read_table` takes.
        arm: The column of arm names. By default, each column is found by its usual names.
        reward: The column of rewards or rates or, if the rows are events, the rewarded event.
        count: The column with each row's number of outcomes, or False if each row is one.
        unit: The column of people's ids, each of which counts once, or False to count every row.
        probability: The column of propensities: the probability with which each row's arm was chosen.
        period: The column of periods, such as days, within each of which the split was constant.
        slot: The column with each row's slot on the page, or False if there is none.
        context: The columns on which the shares depended. Each audience gets its own verdict. An empty list
            states that there are none. By default they are inferred.
        control: The arm against which lifts are computed. By default, lifts are over an even split.
        amounts: Whether the rewards are amounts, not 0 or 1. By default it is inferred.
        cumulative: Whether the rows are running totals. By default, rows that look so are an error.
        fixed_split: Whether the split is known never to have changed. It allows a verdict on uneven totals.
        minimize: Whether the best arm is the one with the lowest rate, as for bounces or costs.
            By default, only for the log of an experiment that minimizes.
        alpha: The bound on the probability of a false winner. Intervals have the confidence 1 - `alpha`.
        final: Whether this is the only look at a finished test with a fixed split. The test is then the
            usual z-test or t-test, which needs less traffic but is invalid if repeated.
        progress: Called with the number of rows processed and the total.
        read_options: `where`, `encoding`, `timezone`, `hidden_rows` and `percent`, as for `read_table`.

    Returns:
        The report. If the data allow no verdict, its `obstacle` gives the reason.

    Raises:
        KujiError: The table or an argument is invalid, there are over 200 audiences, or `final`
            is set and the split was not fixed.
    """
    context = None if context is None else to_list(context)
    options = OutcomeOptions(
        arm=arm,
        reward=reward,
        count=count,
        unit=unit,
        period=period,
        slot=slot,
        probability=probability,
        context=context,
        is_binary=None if amounts is None else not amounts,
        is_cumulative=cumulative,
    )
    outcomes = read_outcomes(read_for_analysis(table, options.list_named_columns(), **read_options), options)
    judge_options = ReportOptions(
        criterion=Criterion(resolve_minimize(outcomes, minimize), alpha, final),
        amounts=not outcomes.is_binary,
        control=None if control is None else str(control),
        fixed_split=fixed_split,
    )
    return _report_outcomes(outcomes, judge_options, progress)


def report_log(
    frames: pl.DataFrame | Iterable[pl.DataFrame],
    *,
    reward: str = "reward",
    amounts: bool = False,
    control: str | None = None,
    arms: Iterable[str] = (),
    retired: Collection[str] = (),
    stopped: Mapping[str, str] | None = None,
    beyond_guardrail: Collection[str] = (),
    minimize: bool = False,
    alpha: float = ALPHA,
    final: bool = False,
) -> Report:
    """Build the report for the rows of an experiment's log, which may have slots or candidates.

    Args:
        frames: The rows of `Experiment.log`, in one frame or in pages. They are held in memory.
        reward: The column of the objective or of a metric.
        amounts: Whether that column holds amounts, not 0 or 1.
        control: As for `judge`.
        arms: The declared arms. Without any, each row has its own candidates.
        retired: As for `judge`.
        stopped: As for `judge`.
        beyond_guardrail: As for `judge`.
        minimize: As for `judge`.
        alpha: As for `judge`.
        final: As for `judge`.

    Returns:
        The report, without `reading`. Without closed rows, its `obstacle` is "empty".

    Raises:
        KujiError: An argument is invalid, or `final` is set and the split was not fixed.
    """
    options = ReportOptions(
        criterion=Criterion(minimize, alpha, final),
        amounts=amounts,
        control=control,
        retired=retired,
        stopped=dict(stopped or {}),
        beyond_guardrail=beyond_guardrail,
    )
    pages = [frames] if isinstance(frames, pl.DataFrame) else frames
    closed_pages = [page.filter(decision_status="closed") for page in pages]
    arm_names = list(arms)
    if not any(map(len, closed_pages)):
        return build_empty_report(arm_names, options)
    table = Table(pl.concat(closed_pages, how="diagonal_relaxed"), "the log", has_candidates=not arm_names)
    outcomes = read_outcomes(
        table, OutcomeOptions(reward=reward, count=False, unit=False, is_binary=not amounts)
    )
    return replace(_report_outcomes(outcomes, options, None), reading=None)


def _report_outcomes(
    outcomes: Outcomes, options: ReportOptions, progress: Callable[[int, int], None] | None
) -> Report:
    slots = read_slots(outcomes)
    has_items = is_item_log(outcomes, slots)
    data = read_report_input(outcomes, fixed_split=options.fixed_split, has_items=has_items)
    options = replace(options, hidden_context=data.has_hidden_context, moved_split=data.has_split_changed)
    if has_items:
        result = report_items(outcomes, data.rows, slots, options)
        if progress:
            progress(len(data.rows), len(data.rows))
    else:
        result = _report_arms(outcomes, data.rows, options, progress)
    return replace(result, reading=outcomes.format_reading(data.audience_fields))


def _report_arms(
    outcomes: Outcomes,
    rows: pl.DataFrame,
    options: ReportOptions,
    progress: Callable[[int, int], None] | None,
) -> Report:
    batch_size = _MAX_BATCH_ROWS
    if "probabilities" in rows.columns:
        batch_size = min(batch_size, _MAX_BATCH_PROBABILITIES // rows["arm"].n_unique())
    summary = _summarize_in_batches(rows, batch_size, outcomes.table, progress)
    shares, retired_arms = _estimate_recent_shares(rows, batch_size), list(options.retired)
    if outcomes.live_arms is not None:
        shares = dict.fromkeys(outcomes.live_arms, 0.0) | (shares or {})
        retired_arms += [name for name in summary.cells["arm"].unique() if name not in outcomes.live_arms]
    has_single_outcomes = outcomes.counts is None or (outcomes.counts <= 1).all()
    options = replace(options, retired=retired_arms, infer_outliers=not has_single_outcomes)
    result = judge_summary(summary, options, shares)
    if has_single_outcomes and not outcomes.is_binary:
        capped_rows, outliers = cap_outliers(rows)
        if outliers:
            capped_summary = _summarize_in_batches(capped_rows, batch_size, outcomes.table, None)
            capped = judge_summary(capped_summary, options, shares)
            result = replace(merge_capped_report(result, capped), outliers=outliers)
    return result


def _summarize_in_batches(
    rows: pl.DataFrame, batch_size: int, table: Table, progress: Callable[[int, int], None] | None
) -> Summary:
    """`table` is the source of `rows`, for the location of an error."""

    def summarize_batch(start: int) -> Summary:
        try:
            return summarize(rows.slice(start, batch_size))
        except DistributionError as error:
            error.raise_with_location(table, start)

    summary, starts = Summary(), range(0, len(rows), batch_size)
    for start, batch_summary in zip(starts, map_in_threads(summarize_batch, starts), strict=True):
        summary += batch_summary
        if progress:
            progress(min(start + batch_size, len(rows)), len(rows))
    return summary


def _estimate_recent_shares(rows: pl.DataFrame, max_rows: int) -> dict[str, float] | None:
    """Return each arm's expected traffic in the last rows, or None without `probabilities`."""
    if "probabilities" not in rows.columns:
        return None
    recent_rows = rows.tail(min(int(len(rows) * _RECENT_FRACTION) + 1, max_rows))
    return dict(summarize(recent_rows).cells.group_by("arm").agg(pl.sum("expected")).iter_rows())
