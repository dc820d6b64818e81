"""A report's alarm, and the notes on what its numbers mean and assume."""

import polars as pl

from kuji.analysis.report.items import wording as item_wording
from kuji.analysis.report.wording.phrases import (
    TALLY_PHRASES,
    format_confidence,
    format_lift,
    format_names,
    format_tally,
    get_measure_noun,
    has_one_live_arm,
)
lazy from kuji.analysis.report.result import Report

UNADJUSTED_NOTE = "The arms reached different people, so their unadjusted rates cannot be compared."
_METHOD_NOTES = {
    "probabilities": "Arms are compared by every arm's logged probability, taken not to differ among people.",
    "periods": "Arms are compared within each period, in which the split is taken to be the same for all.",
    "fixed": "The split is taken to be the same throughout, and for everyone.",
    "weighted": "Shares may have depended on the person, so outcomes are weighted to stand for everyone. "
    "That needs more traffic.",
}


def format_alarm(report: Report) -> str | None:
    if not report.mismatches:
        return None
    arms = format_names([f"{arm} got {ratio:.1%}" for arm, ratio in report.mismatches.items()])
    return (
        f"Traffic mismatch: of the traffic that the probabilities promise, {arms}. "
        "Look for lost or repeated rows, or an arm that fails to show."
    )


def format_notes(report: Report) -> list[str]:
    """Return sentences on what the numbers mean and assume."""
    intervals = f"{format_confidence(report)} intervals"
    if report.obstacle == "empty":
        lines = []
    elif report.obstacle:
        lines = [
            f"Brackets hold {intervals}. What stands in the way of a verdict can distort these numbers too."
        ]
    elif report.final:
        test = "the t-test" if report.amounts else "the z-test, or Fisher's for small counts"
        lines = [
            f"The verdict and the {intervals} in brackets hold for one look at a finished test, by {test}."
        ]
    else:
        lines = [f"The verdict and the {intervals} in brackets hold however often you look."]
        if report.holdout:
            lines.append("The intervals against the holdout are the exception: they hold for one look.")
        lines.append(
            (_METHOD_NOTES if report.item_count is None else item_wording.METHOD_NOTES)[report.method]
        )
    if report.minimize:
        lines.append(f"A lower {get_measure_noun(report)} is better, and so is a negative lift.")
    if (
        not report.obstacle
        and not report.unsupported
        and len(report.arms.filter(pl.col("count") > 0, pl.col("lift").is_null()))
    ):
        lines.append("A lift is left out where the data give it no finite interval.")
    if report.item_count is not None:
        lines += item_wording.format_item_notes(report)
    elif is_adjusted(report) and report.arms["adjusted"].count():
        lines.append("Adjusted rates allow for when and to whom arms were shown. Chances and lifts use them.")
    if report.unsupported:
        lines.append(UNADJUSTED_NOTE)
    lift, low, high = report.traffic_lift, report.traffic_lift_low, report.traffic_lift_high
    if report.ruled_out and lift and abs(lift) >= 0.01 and low is not None and high is not None:
        subject = (
            f"the traffic's {get_measure_noun(report)} is" if report.minimize else "the traffic has earned"
        )
        lines.append(f"So far {subject} about {format_lift(lift, low, high, 'an even split')}.")
    if report.arms["late_share"].sum():
        lines.append("Late rewards are not counted. Late is their share of each arm's reward.")
    if report.retired:
        requirement = (
            "The last live arm must beat them" if has_one_live_arm(report) else "A winner need not beat them"
        )
        lines.append(f"Retired arms cannot win or lead: {format_names(report.retired)}. {requirement}.")
    if tallies := [format_tally(report, name) for name in TALLY_PHRASES if report.tallies.get(name)]:
        *leading, last = tallies
        lines.append(f"{', '.join(leading)} and {last}." if leading else f"{last}.")
    return lines


def is_adjusted(report: Report) -> bool:
    """Whether some adjusted rate differs from the observed one by enough to be displayed, or is withheld."""
    rate, adjusted = report.arms["rate"], report.arms["adjusted"]
    return bool(report.unsupported or ((adjusted - rate).abs() > 0.005 * rate.abs()).any())
