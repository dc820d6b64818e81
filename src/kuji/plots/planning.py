"""The figure of a traffic plan."""

import numpy as np
import polars as pl
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from kuji.plots import style
from kuji.plots.style import LABEL_FONT_SIZE, MUTED_COLOR, NEUTRAL_COLOR, SMALL_FONT_SIZE, TEXT_COLOR


def plot_power_curves(
    curves: pl.DataFrame,
    *,
    planned_count: int,
    planned_power: float,
    daily_traffic: float | None,
    title: str | None,
) -> Figure:
    """Plot each `design`'s `power` by `decision_count`, and mark the plan. None omits the heading."""
    figure = style.create_figure(3.8)
    axes = figure.subplots()
    style.style_axes(axes, x_label="Decisions, over all arms", y_label="Chance of naming the best arm")
    style.set_percent_formatter(axes.yaxis)
    styles = style.assign_series_styles(curves["design"])
    for name, series_style in styles.items():
        curve = curves.filter(design=name)
        axes.plot(curve["decision_count"], curve["power"], color=series_style.color, linewidth=2.5)
    axes.plot([0, planned_count, planned_count], [planned_power, planned_power, 0], ":", color=MUTED_COLOR)
    axes.scatter([planned_count], [planned_power], 70, TEXT_COLOR, zorder=3, clip_on=False)
    axes.set(xlim=(0, curves["decision_count"].max()), ylim=(0, 1.02))
    if daily_traffic is not None:
        day_axes = axes.secondary_xaxis(
            "top",
            functions=(
                lambda count: np.divide(count, daily_traffic),
                lambda days: np.multiply(days, daily_traffic),
            ),
        )
        day_axes.set_xlabel("Days", color=MUTED_COLOR, fontsize=LABEL_FONT_SIZE)
        day_axes.tick_params(color=NEUTRAL_COLOR, labelcolor=MUTED_COLOR, labelsize=SMALL_FONT_SIZE)
        day_axes.spines["top"].set_color(NEUTRAL_COLOR)
    legend: dict[str, Artist] = {name: each.create_legend_handle() for name, each in styles.items()}
    heading = "How much traffic a verdict needs" if title else ""
    return style.finalize_figure(figure, heading, title or "", legend=legend, note="The dot is the plan.")
