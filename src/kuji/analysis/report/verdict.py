"""`judge`: from a summary to a report for everyone and for each audience."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from kuji.analysis.report.analysis import analyze_strata
from kuji.analysis.report.changes import find_arm_changes
from kuji.analysis.report.comparison import (
    check_fixed_split,
)
from kuji.analysis.report.conclusions import build_report
from kuji.analysis.report.criterion import Criterion
from kuji.analysis.report.e_values import ALPHA, MIN_EFFECTIVE_SIZE
from kuji.analysis.report.options import ReportOptions
from kuji.analysis.report.result import Report
from kuji.analysis.report.shrinkage import ShrinkageEstimate
from kuji.analysis.report.strata import Strata
from kuji.analysis.report.summary import Summary
from kuji.errors import KujiError

_MIN_AUDIENCE_COVERAGE = 0.9  # of all outcomes, for the audiences' estimates to be combined into one


def judge(
    summary: Summary,
    *,
    amounts: bool = False,
    control: str | None = None,
    fixed_split: bool = False,
    hidden_context: bool = False,
    moved_split: bool = False,
    shares: Mapping[str, float] | None = None,
    retired: Collection[str] = (),
    stopped: Mapping[str, str] | None = None,
    beyond_guardrail: Collection[str] = (),
    minimize: bool = False,
    alpha: float = ALPHA,
    final: bool = False,
    infer_outliers: bool = True,
) -> Report:
    """Build the report for a summary.

    Args:
        summary: The aggregated outcomes. It may be empty if `shares` names the arms.
        amounts: Whether the rewards are amounts. Those whose `reward_squares` are NaN get no verdict.
        control: The arm against which lifts are computed. By default, lifts are over an even split.
        fixed_split: Whether the split is known never to have changed.
        hidden_context: Whether the probabilities may depend on more than the audience.
        moved_split: Whether the split is known to have changed within a period, which prevents a verdict.
        shares: The running policy's shares by arm, for `traffic_needed`. By default, the last period's.
            Arms that are only in `shares` are added to the report.
        retired: Arms that cannot win or lead. They are reported and count in the correction for multiple
            comparisons, but only a last live arm has to beat them.
        stopped: For each arm that a guardrail stopped, the reason, as a phrase. They count as retired.
        beyond_guardrail: Arms that a guardrail may yet stop. If one of them would win, there is no verdict.
        minimize: Whether the best arm is the one with the lowest rate.
        alpha: The bound on the probability of a false winner. Intervals have the confidence 1 - `alpha`.
        final: Whether this is the only look at a finished test with a fixed split.
        infer_outliers: Whether to look for a sum whose variance suggests an extreme amount.

    Returns:
        The report, with one for each audience if there are several.

    Raises:
        KujiError: There are no arms or more than 300, `control` is not one of them, `alpha` is out of range,
            or `final` is set and the split was not fixed.
    """
    options = ReportOptions(
        criterion=Criterion(minimize, alpha, final),
        amounts=amounts,
        control=control,
        fixed_split=fixed_split,
        hidden_context=hidden_context,
        moved_split=moved_split,
        retired=retired,
        stopped=dict(stopped or {}),
        beyond_guardrail=beyond_guardrail,
        infer_outliers=infer_outliers,
    )
    return judge_summary(summary, options, shares)


def judge_summary(summary: Summary, options: ReportOptions, shares: Mapping[str, float] | None) -> Report:
    """As `judge`, with its other arguments in `options`."""
    criterion = options.criterion
    arm_names = list(
        dict.fromkeys([*summary.cells["arm"], *(shares or ()), *options.retired, *options.stopped])
    )
    if not arm_names:
        raise KujiError("there are no outcomes to report on yet")
    options = options.resolve_control(arm_names)
    strata = Strata.from_summary(summary, arm_names)
    if criterion.is_final:
        check_fixed_split(strata, fixed_split=options.fixed_split, moved_split=options.moved_split)
    audiences = strata.list_audiences()

    audience_reports, audience_estimates, outcome_counts = {}, [], []
    # By arm, the outcomes of the audiences that estimate its rate.
    supported_counts = np.zeros(len(arm_names))
    for audience in sorted(audiences) if len(audiences) > 1 else ():
        audience_criterion = replace(criterion, audience_count=len(audiences))
        analysis = analyze_strata(strata.select_audience(audience), audience_criterion, options)
        report = audience_reports[audience] = build_report(analysis, options, shares=None)
        if analysis.shrinkage:
            audience_estimates.append(analysis.shrinkage)
            outcome_counts.append(float(report.arms["count"].sum()))
            is_supported = (analysis.adjusted.effective_size >= MIN_EFFECTIVE_SIZE) & ~analysis.is_unsupported
            supported_counts += outcome_counts[-1] * is_supported

    analysis = analyze_strata(strata, criterion, options)
    min_covered_count = _MIN_AUDIENCE_COVERAGE * strata.outcomes.counts.sum()
    if sum(outcome_counts) > min_covered_count and analysis.comparison.method == "weighted":
        shrinkage = ShrinkageEstimate.combine_audiences(audience_estimates, np.array(outcome_counts))
        is_unsupported = analysis.is_unsupported & (supported_counts <= min_covered_count)
        analysis = replace(analysis, shrinkage=shrinkage, is_unsupported=is_unsupported)
    report = replace(build_report(analysis, options, shares), audiences=audience_reports)
    # A change could be one of who was shown an arm.
    if options.hidden_context or options.moved_split or report.mismatches:
        return report
    return replace(
        report,
        changes=find_arm_changes(
            summary.cells, report.periods["period"].unique(maintain_order=True).to_list()
        ),
    )
