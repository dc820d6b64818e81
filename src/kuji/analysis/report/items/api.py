"""`report_items`: from outcomes to the whole report on items."""

from dataclasses import replace

import numpy as np
import polars as pl

from kuji.analysis.numerics import IndexArray
from kuji.analysis.report.items.attributes import build_attributes_frame
from kuji.analysis.report.items.log import ItemLog, read_item_log, replace_rewards
from kuji.analysis.report.items.verdict import judge_items
from kuji.analysis.report.items.visibility import build_slots_frame, complete_visibilities
from kuji.analysis.report.options import ReportOptions
from kuji.analysis.report.outliers import cap_outliers, merge_capped_report
from kuji.analysis.report.pairs import MAX_ARMS
from kuji.analysis.report.periods import sum_by_period
from kuji.analysis.report.result import Report
from kuji.analysis.report.summary import Summary
from kuji.analysis.report.verdict import judge
from kuji.analysis.slots import Slots
from kuji.errors import KujiError
from kuji.tables.outcomes import Outcomes


def report_items(
    outcomes: Outcomes, rows: pl.DataFrame, slots: Slots | None, options: ReportOptions
) -> Report:
    """`rows` is from `read_report_input`.

    Raises:
        KujiError: A list of candidates is invalid, the control is unknown, or the criterion is final.
    """
    if options.criterion.is_final:
        raise KujiError(
            f"final=True (--final) is not available for slots, changing candidates or more than {MAX_ARMS} "
            "arms: omit it, since the default verdict is valid for these"
        )
    log = read_item_log(outcomes, rows, slots)
    if outcomes.live_arms:
        options = replace(
            options, retired={*options.retired, *set(log.item_names).difference(outcomes.live_arms)}
        )
    options = options.resolve_control(log.item_names)
    alpha, slots_frame = options.criterion.alpha, None
    if slots is not None:
        slots_frame = build_slots_frame(log, alpha)
        log = replace(log, visibilities=complete_visibilities(log, slots_frame))
    has_single_amounts = options.amounts and (log.outcomes.counts <= 1).all()
    capped_rows, outliers = cap_outliers(rows) if has_single_amounts else (rows, ())
    if outliers:
        capped = _judge_audiences(replace_rewards(log, capped_rows["reward"].to_numpy()), rows, options)
        listed_items = _find_items(log, capped)
        report = merge_capped_report(_judge_audiences(log, rows, options, listed_items), capped)
    else:
        report = _judge_audiences(log, rows, options)
    if "period" in rows.columns and len(log.item_names) <= MAX_ARMS:
        cells = rows.select(pl.col("period", "arm").cast(pl.String), "reward", count=log.outcomes.counts)
        report = replace(report, periods=sum_by_period(cells))
    return replace(
        report,
        outliers=outliers,
        slots=slots_frame,
        attributes=build_attributes_frame(outcomes.table, log, alpha, hidden_context=options.hidden_context),
    )


def build_empty_report(arm_names: list[str], options: ReportOptions) -> Report:
    """Return the report on a log without outcomes. With candidates, `arm_names` is empty."""
    listed_names = arm_names[:MAX_ARMS]
    report = judge(
        Summary(),
        amounts=options.amounts,
        shares=dict.fromkeys(listed_names or [""], 0.0),
        retired=[name for name in listed_names if name in options.retired],
        minimize=options.criterion.minimize,
        alpha=options.criterion.alpha,
    )
    return replace(report, arms=report.arms.head(len(listed_names)), item_count=len(arm_names))


def _judge_audiences(
    log: ItemLog, rows: pl.DataFrame, options: ReportOptions, listed_items: IndexArray | None = None
) -> Report:
    """Above `MAX_ARMS` items, the audiences get no reports of their own."""
    report, audience_count = judge_items(log, options, listed_items), int(log.audiences.max()) + 1
    if audience_count == 1 or len(log.item_names) > MAX_ARMS:
        return report
    options = replace(options, criterion=replace(options.criterion, audience_count=audience_count))
    audiences = {}
    for audience in range(audience_count):
        indices = np.flatnonzero(log.audiences == audience)
        audiences[rows["audience"][int(indices[0])]] = judge_items(log.select_rows(indices), options)
    return replace(report, audiences=dict(sorted(audiences.items())))


def _find_items(log: ItemLog, report: Report) -> IndexArray:
    return report.arms["arm"].cast(pl.Enum(log.item_names)).to_physical().to_numpy().astype(np.intp)
