"""Renders targeting rules as text, a figure and the sections of a page."""

import polars as pl
lazy from matplotlib.figure import Figure

from kuji.analysis.targeting.gain import FOLD_COUNT
from kuji.plots.numbers import count_decimals, format_percent
from kuji.tables.outcomes.roles import format_count, format_names
lazy from kuji.analysis.targeting.result import Targeting
lazy from kuji.plots.page import Section, render_png
lazy from kuji.plots.targeting import plot_targeting_gain


def format_headline(targeting: Targeting) -> str:
    if not targeting.has_gain:
        return f"Targeting shows no gain: give everyone {targeting.best_arm!r}."
    fields = targeting.importances.filter(pl.col("importance") > 0)["field"].to_list()
    return f"Targeting by {format_names(fields)} beats the best single arm, {targeting.best_arm!r}."


def format_explanation(targeting: Targeting) -> str:
    gains = targeting.gain, targeting.gain_low, targeting.gain_high
    if not any(gains):
        return "It led in every group that was tried."
    scale, unit = (1, "a decision") if targeting.amounts else (100, "percentage points")
    decimals = count_decimals(scale * (targeting.gain_high - targeting.gain_low), 2)
    gain, low, high = (f"{scale * value:z,.{decimals}f}" for value in gains)
    subject = "the rules" if targeting.has_gain else "the best rules that were found"
    text = (
        f"Out of sample, {subject} {'save' if targeting.minimize else 'gain'} {gain} [{low}, {high}] {unit}"
    )
    mean = targeting.arms.filter(arm=targeting.best_arm)["mean"].item()
    if targeting.amounts:
        text += f", on its mean of {mean:,.{count_decimals(mean, 3)}f}."
    else:
        text += f", on its rate of {mean:z.{count_decimals(100 * max(mean, 1e-6), 3)}%}."
    if not targeting.has_gain and targeting.gain_high > 0:
        text += " A small gain may show with more outcomes."
    return text


def format_notes(targeting: Targeting) -> list[str]:
    notes = [
        f"Arm {name!r} was not considered: it {reason}." for name, reason in targeting.excluded_arms.items()
    ]
    if targeting.skipped_count:
        skipped = format_count(targeting.skipped_count, "outcome")
        notes.append(f"Skipped {skipped} from before the last arm was added.")
    if not targeting.has_logged_probabilities:
        notes.append("There are no logged probabilities, so this assumes that arms were assigned at random.")
    notes.append(
        f"The gain and its 95% interval are from {FOLD_COUNT}-fold cross-validation on "
        f"{targeting.outcome_count:,} outcomes, and are valid for one look."
    )
    return notes


def build_rules_table(targeting: Targeting) -> pl.DataFrame:
    rules = targeting.rules
    shares = [format_percent(share) for share in rules["share"]]
    return pl.DataFrame({"Condition": rules["condition"], "Arm": rules["arm"], "Share": shares})


def format_importances(targeting: Targeting) -> str:
    """Return "" if no field matters."""
    rows = targeting.importances.filter(pl.col("importance") > 0).rows()
    items = ", ".join(f"{field} {format_percent(importance)}" for field, importance in rows)
    return items and f"Importance of the fields: {items}."


def draw_figure(targeting: Targeting, *, titled: bool = True) -> Figure:
    return plot_targeting_gain(
        targeting.arms,
        targeting.importances,
        title=format_headline(targeting) if titled else None,
        amounts=targeting.amounts,
        minimize=targeting.minimize,
    )


def build_sections(targeting: Targeting) -> list[Section]:
    return [
        Section("Rules", table=build_rules_table(targeting), text_columns=["Arm"]),
        Section(
            "Gain over each single arm",
            format_importances(targeting),
            image=render_png(draw_figure(targeting, titled=False)),
        ),
        Section("How to read this", [*format_notes(targeting), targeting.reading]),
    ]
