"""The sentences that differ in a report on items."""

import polars as pl

from kuji.analysis.report.pairs import MAX_ARMS
lazy from kuji.analysis.report.result import Report

METHOD_NOTES = {
    "probabilities": "Two items are compared only where either could have been drawn for the same slot.",
    "periods": "Two items are compared within each slot and period, where the split is taken to be the "
    "same for all.",
    "weighted": "Two items are compared only where both were candidates, with outcomes weighted to stand for "
    "everyone. That needs more traffic.",
}


def has_many_items(report: Report) -> bool:
    """Whether `report.arms` has only the leaders."""
    return (report.item_count or 0) > MAX_ARMS


def explain_leaders(report: Report) -> list[str]:
    """For a report with many items, a leader and no winner."""
    is_better = pl.col("lift_high") < 0 if report.minimize else pl.col("lift_low") > 0
    better_count, baseline = len(report.arms.filter(is_better)), report.control or "the average item"
    lead = f"{report.leader} leads among {report.item_count:,} items."
    if not better_count:
        return [lead, f"Among so many, that may be chance: no item is known to beat {baseline}."]
    verb = "beats" if better_count == 1 else "beat"
    return [lead, f"{better_count} of the {len(report.arms)} leaders {verb} {baseline} by more than chance."]


def format_item_notes(report: Report) -> list[str]:
    lines = []
    if report.arms["adjusted"].count():
        slot = "" if report.slots is None else " They are for the first slot."
        lines.append(
            "Adjusted rates compare each item with those that it competed with, and lean toward the average "
            f"where outcomes are few.{slot}"
        )
        if has_many_items(report):
            lines.append(f"Their intervals hold for all {report.item_count:,} items at once.")
    return lines
