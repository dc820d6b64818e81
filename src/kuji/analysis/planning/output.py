"""Renders a traffic plan as text, a figure and the sections of a page."""

import polars as pl
lazy from matplotlib.figure import Figure

from kuji.plots.numbers import format_number
from kuji.tables.outcomes.roles import format_count
lazy from kuji.analysis.planning.result import TrafficPlan
lazy from kuji.plots.page import Section, render_png
lazy from kuji.plots.planning import plot_power_curves

_LABELS_BY_DESIGN = {
    "sequential": "Even split, look at any time",
    "final": "Even split, one look at the end",
    "bandit": "Bandit, look at any time",
}


def format_headline(plan: TrafficPlan) -> str:
    traffic = format_count(plan.decision_count, "decision")
    if plan.day_count is not None:
        traffic += f" ({format_count(plan.day_count, 'day')})"
    change = f"{'decrease' if plan.minimize else 'lift'} of {_format_percent(plan.lift)}"
    if plan.solved_for == "decision_count":
        return f"A {change} needs {traffic}."
    if plan.solved_for == "lift":
        return f"{traffic} can detect a {change}."
    return f"{traffic} detect a {change} with a chance of {_format_power(plan.power)}."


def format_explanation(plan: TrafficPlan) -> str:
    means = plan.baseline, plan.best_mean
    if plan.standard_deviation is None:
        baseline, best_mean = (_format_percent(mean, digits=5) for mean in means)
    else:
        baseline, best_mean = (format_number(mean, digits=5) for mean in means)
    return (
        f"If one of {plan.arm_count} arms has a {'rate' if plan.standard_deviation is None else 'mean'} of "
        f"{best_mean} against {baseline}, the {'final' if plan.final else 'sequential'} report on "
        f"{plan.decision_count // plan.arm_count:,} outcomes an arm names it with a chance of "
        f"{_format_power(plan.power)}. The chance of a false winner is at most {_format_percent(plan.alpha)}."
    )


def format_bandit_comparison(plan: TrafficPlan) -> str:
    bandit = plan.bandit
    gain = format_number(float(f"{bandit.gain:.2g}"))
    difference = "less" if plan.minimize else "more"
    if plan.standard_deviation is None:
        difference = "fewer events" if plan.minimize else "more events"
    text = (
        f"A bandit ({bandit.policy}) would send {bandit.best_arm_share:.0%} of the same decisions to the "
        f"best arm, for about {gain} {difference} in all than the even split."
    )
    even_count = plan.designs.filter(design="final" if plan.final else "sequential")["decision_count"].item()
    if bandit.decision_count is None or even_count is None:
        return f"{text} Its verdict would need far more traffic than this."
    return f"{text} Its verdict would take {bandit.decision_count / even_count:.1f} times as long."


def format_notes(plan: TrafficPlan) -> list[str]:
    if plan.final:
        notes = [
            "Report once, at the end, with final=True (--final): stopping early makes that test invalid."
        ]
    else:
        notes = ["You may stop at the first report that names a winner, which is usually sooner."]
    if plan.arm_count > 2:
        notes.append("A winner must beat every arm, so a runner-up above the baseline needs more traffic.")
    return notes


def build_designs_table(plan: TrafficPlan) -> pl.DataFrame:
    designs = plan.designs
    columns = {
        f"For a chance of {_format_power(plan.compared_power)}": designs["design"].replace(_LABELS_BY_DESIGN),
        "Decisions": ["too many" if count is None else f"{count:,}" for count in designs["decision_count"]],
    }
    if plan.daily_traffic is not None:
        columns["Days"] = ["" if count is None else f"{count:,}" for count in designs["day_count"]]
    return pl.DataFrame(columns)


def draw_figure(plan: TrafficPlan, *, titled: bool = True) -> Figure:
    return plot_power_curves(
        plan.curves.with_columns(pl.col("design").replace(_LABELS_BY_DESIGN)),
        planned_count=plan.decision_count,
        planned_power=plan.power,
        daily_traffic=plan.daily_traffic,
        title=format_headline(plan) if titled else None,
    )


def build_sections(plan: TrafficPlan) -> list[Section]:
    image = render_png(draw_figure(plan, titled=False))
    return [
        Section(
            "Designs", format_bandit_comparison(plan), build_designs_table(plan), image=image, alt="Power"
        ),
        Section("How to read this", format_notes(plan)),
    ]


def _format_percent(fraction: float, digits: int = 3) -> str:
    return f"{format_number(100 * fraction, digits)}%"


def _format_power(power: float) -> str:
    if power > 0.995:
        return "over 99%"
    return "under 1%" if power < 0.005 else f"{power:.0%}"
