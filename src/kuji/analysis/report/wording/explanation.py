"""The sentences that explain a report's verdict."""

from dataclasses import asdict

from kuji.analysis.report.changes import ArmChange
from kuji.analysis.report.items import wording as item_wording
from kuji.analysis.report.wording.headline import format_overall_headline, group_audiences_by_winner
from kuji.analysis.report.wording.phrases import (
    MAX_LISTED_DETAILS,
    format_lift,
    format_names,
    format_number,
    format_probability,
    format_tally,
    get_measure_noun,
    has_one_live_arm,
)
from kuji.plots.numbers import count_decimals, format_with_interval
lazy from kuji.analysis.report.result import Report

OBSTACLES = {
    "empty": "There are no outcomes yet.",
    "mismatch": "The traffic does not match the logged probabilities, so the rates may be biased.",
    "retired": "Only retired arms have outcomes, and they cannot win.",
    "one-arm": "Only one arm has outcomes, so there is nothing to compare.",
    "squares": "Summed amounts do not show how much they vary. Give a row an outcome, or add a column "
    "reward_squares with the sum of each amount's square.",
    "rounding": "The amounts are all the same, or differ by so little beside their size that rounding hides "
    "it. Subtract their common part from each.",
    "uneven": "The totals do not fit an even split. If the split moved while rates drifted, they favour "
    "the arm that had its traffic on good days. Give a row a day for each arm (--period), or, if the split "
    "never changed, say so (--fixed-split).",
    "moved": "The arms' shares change along the rows, so the totals favour the arm that had its traffic on "
    "good days. Name a column of periods with one split each (--period), or log each decision's "
    "probability. If the split never changed and the rows are only sorted, say so (--fixed-split).",
    "unrandomised": "The arms never shared traffic at random, so a difference may come from when or to whom "
    "they were shown. Run them side by side: use a policy that draws at random, or give this one a floor.",
    "late": "Counting the late rewards would change the leader. Use a longer window.",
    "guardrail": "The leader's mean of a metric is beyond its guardrail so far, though not yet by enough to "
    "stop it. More traffic will settle that.",
}
_OVERLAP_ADVICE = (
    "Give the policy a floor, use top-two, or keep only the rows in which all arms were on offer."
)


def format_explanation(report: Report) -> list[str]:
    """Return the sentences that follow the headline."""
    first_line, *other_lines = _explain_verdict(report)
    if report.winner is None and group_audiences_by_winner(report):
        first_line = f"For everyone: {format_overall_headline(report).lower()} {first_line}"
    lines = [first_line, *other_lines, *_explain_changes(report), *_explain_outliers(report)]
    return lines + _explain_stops(report) + _explain_holdout(report)


def _explain_changes(report: Report) -> list[str]:
    lines = [_format_change(change, is_rate=not report.amounts) for change in report.changes]
    return lines and [*lines, "The verdict and the rates average over all periods, so they may not hold now."]


def _format_change(change: ArmChange, *, is_rate: bool) -> str:
    before, after = (
        f"{value:.2%}" if is_rate else format_number(value, 3) for value in (change.before, change.after)
    )
    return f"{change.arm} changed by period {change.period}: from {before} to {after}, unlike the other arms."


def _explain_verdict(report: Report) -> list[str]:
    if report.obstacle == "empty" and report.tallies.get("pending"):
        return [
            OBSTACLES["empty"],
            f"{format_tally(report, 'pending')}, and outcomes count once their window closes.",
        ]
    if report.obstacle:
        return [OBSTACLES[report.obstacle]]
    if report.winner is not None:
        return _explain_winner(report)
    if report.leader is not None and item_wording.has_many_items(report):
        return item_wording.explain_leaders(report)
    lines = _explain_leader(report)
    if report.ruled_out:
        lines.append(f"Ruled out: {format_names(report.ruled_out)}.")
    if unsupported_arms := _list_unsupported_rivals(report):
        return [
            *lines,
            f"Much of the traffic had little or no chance of getting {format_names(unsupported_arms)}. "
            "Those adjusted figures are withheld, and a verdict may never come.",
            _OVERLAP_ADVICE,
        ]
    if report.final or report.leader is None or report.outliers or has_one_live_arm(report):
        return lines
    return lines + _format_traffic_projection(report)


def _list_unsupported_rivals(report: Report) -> list[str]:
    return [arm for arm in report.arms.filter(status="running")["arm"] if arm in report.unsupported]


def _explain_winner(report: Report) -> list[str]:
    p_value = "" if report.p_value is None else f" ({_format_p_value(report.p_value)})"
    subject = report.winner if group_audiences_by_winner(report) else "It"
    lines = [f"{subject} beats every other {_format_contender_noun(report)}{p_value}."]
    row = report.arms.filter(arm=report.winner).row(0, named=True)
    if row["lift"] is not None and report.control != report.winner:
        subject = f"Its {get_measure_noun(report)} is" if report.minimize else "It earns"
        lift = format_lift(row["lift"], row["lift_low"], row["lift_high"], _format_baseline(report))
        lines.append(f"{subject} about {lift}.")
    return lines


def _explain_leader(report: Report) -> list[str]:
    if report.leader is None:
        has_rewards = report.arms["reward"].abs().sum() or report.unsupported
        return ["The data support no leader." if has_rewards else "No arm has a reward yet."]
    probability = report.arms.filter(arm=report.leader)["probability_best"].item()
    chance = (
        "" if probability is None else f", and its chance of being best is {format_probability(probability)}"
    )
    if has_one_live_arm(report):
        status = "stopped" if report.stopped else "retired"
        return [
            f"{report.leader} is the only live arm{chance}.",
            f"To win it must beat the {status} arms, which get no more traffic.",
        ]
    if report.p_value is not None:
        return [
            f"{report.leader} leads, but does not beat every other {_format_contender_noun(report)} at "
            f"alpha = {report.alpha:g} ({_format_p_value(report.p_value)}).",
            "That does not show that the arms are equal: see the lifts' intervals.",
        ]
    is_partial = _list_unsupported_rivals(report) or len(report.arms.filter(count=0, status="running"))
    lines = [
        f"{report.leader} leads{' the arms that can be compared' if is_partial and chance else ''}{chance}."
    ]
    if report.expected_loss is not None and not is_partial:
        unit = "in reward" if report.amounts else "rewards"
        if report.minimize:
            unit = "in extra amounts" if report.amounts else "extra events"
        cost = f"{format_number(1000 * report.expected_loss, significant_digits=2)} {unit}"
        lines.append(f"Keeping it now is expected to cost {cost} for every 1,000 decisions.")
    return lines


def _explain_outliers(report: Report) -> list[str]:
    if not report.outliers:
        return []
    if (first := report.outliers[0]).cap is None:
        return [
            f"The amounts of {first.arm} vary far more than the rest, as one outlier of about "
            f"{format_number(first.value, 3)} would make them. No chances are given: check its extremes."
        ]
    values = [f"{format_number(outlier.value, 3)} in {outlier.arm}" for outlier in report.outliers]
    label, pronoun = ("Outlier", "it") if len(values) == 1 else ("Outliers", "them")
    return [
        f"{label}: {format_names(values, MAX_LISTED_DETAILS)}. The means and lifts include {pronoun}; the "
        f"leader and the chances cap {pronoun} at the other amounts' range. A winner must win both ways."
    ]


def _explain_stops(report: Report) -> list[str]:
    stops = list(report.stopped.items())
    lines = [
        f"{arm} is stopped and cannot win: {reason.rstrip('.')}."
        for arm, reason in stops[:MAX_LISTED_DETAILS]
    ]
    if other_arms := [arm for arm, _ in stops[MAX_LISTED_DETAILS:]]:
        lines.append(f"Also stopped: {format_names(other_arms)}.")
    return lines


def _explain_holdout(report: Report) -> list[str]:
    if (holdout := report.holdout) is None or report.obstacle == "empty":
        return []
    results = []
    if holdout.lift is not None and holdout.low is not None and holdout.high is not None:
        subject = f"The policy's {get_measure_noun(report)} is" if report.minimize else "The policy earned"
        results.append(
            f"{subject} about {format_lift(holdout.lift, holdout.low, holdout.high, 'the holdout')}."
        )
    if holdout.gain is not None and holdout.gain_low is not None and holdout.gain_high is not None:
        unit = "" if report.amounts else " events" if report.minimize else " rewards"
        decimals = count_decimals(holdout.gain_high - holdout.gain_low, 2) if report.amounts else 0
        gain = format_with_interval(asdict(holdout), "gain", f"+z,.{decimals}f")
        results.append(f"In all, the policy's difference from the holdout is {gain}{unit}.")
    if not results:
        return [
            f"The holdout's outcomes, {holdout.count:,} so far, are too few to measure the policy's lift."
        ]
    return results


def _format_contender_noun(report: Report) -> str:
    return "live arm" if (report.retired or report.stopped) and not has_one_live_arm(report) else "arm"


def _format_p_value(p_value: float) -> str:
    return "p < 0.0001" if p_value < 1e-4 else f"p = {p_value:.3g}"


def _format_traffic_projection(report: Report) -> list[str]:
    needed, needed_if_even = report.traffic_needed, report.traffic_needed_even
    if arms_without_outcomes := report.arms.filter(count=0, status="running")["arm"].to_list():
        return [
            f"A winner must beat every {_format_contender_noun(report)}, and there are no outcomes for "
            f"{format_names(arms_without_outcomes)}."
        ]
    if report.item_count is not None:
        if not report.uncovered:
            return []
        names = format_names(report.uncovered)
        return [f"A winner must beat every other item, and {report.leader} never competed with {names}."]
    if report.uncovered:
        return [
            f"Much of the traffic had little or no chance of getting {format_names(report.uncovered)}, so a "
            "verdict for everyone may never come.",
            _OVERLAP_ADVICE,
        ]
    if report.starved:
        at_current_shares = f" (at these shares, roughly {needed:,} more decisions)" if needed else ""
        at_even_shares = (
            f" An even split among the contenders needs roughly {needed_if_even:,} more decisions."
            if needed_if_even
            else ""
        )
        return [
            f"The policy sends so little traffic to the leader's rivals that a verdict may never "
            f"come{at_current_shares}.",
            f"For an answer sooner, use the policy top-two.{at_even_shares}",
        ]
    if needed:
        return [f"If the gaps are real, a verdict needs roughly {needed:,} more decisions."]
    if needed_if_even:
        return [
            f"A contender gets no traffic now. Split evenly, a verdict needs roughly {needed_if_even:,} more "
            "decisions."
        ]
    return ["The best arms are too close to say how much more traffic a verdict needs."]


def _format_baseline(report: Report) -> str:
    return "an even split" if report.control is None else report.control
