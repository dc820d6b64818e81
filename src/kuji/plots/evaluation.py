"""The figure of an off-policy evaluation."""

import numpy as np
import polars as pl
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from kuji.plots import style
from kuji.plots.text import truncate_labels

_MAX_TARGETS = 20
_GROUP_HEIGHT = 0.7  # of one target's intervals, as a fraction of its row


def plot_target_values(estimates: pl.DataFrame, *, title: str | None) -> Figure:
    """Plot a row for each target, with an interval for each estimator. Without `title`, omit the heading."""
    all_targets = estimates["target"].unique(maintain_order=True).to_list()
    targets = all_targets[:_MAX_TARGETS]
    rows = estimates.filter(pl.col("target").is_in(targets)).drop_nulls("value")
    styles = style.assign_series_styles(rows["estimator"])
    figure = style.create_figure(0.8 + len(targets) * (0.3 + 0.08 * len(styles)))
    axes = figure.subplots()
    style.style_axes(axes, x_label="Mean reward")
    for index, target in enumerate(targets):
        target_rows = rows.filter(target=target)
        if target_rows.is_empty():
            transform = axes.get_yaxis_transform()
            axes.text(0.01, index, "No estimate", transform=transform, color=style.MUTED_COLOR, va="center")
            continue
        offsets = (np.arange(len(target_rows)) + 0.5) / len(target_rows) - 0.5
        positions = index + _GROUP_HEIGHT * offsets
        colors = [styles[name].color for name in target_rows["estimator"]]
        axes.hlines(positions, target_rows["low"], target_rows["high"], colors, linewidth=2)
        axes.scatter(target_rows["value"], positions, 30, colors, zorder=3)
    labels = truncate_labels(targets, 2.6, style.SMALL_FONT_SIZE)
    axes.set_yticks(range(len(targets)), labels, color=style.TEXT_COLOR)
    axes.set_ylim(len(targets) - 0.5, -0.5)
    axes.grid(False)
    axes.grid(axis="x", color=style.GRID_COLOR, linewidth=0.8)
    legend: dict[str, Artist] = {name: each.create_legend_handle() for name, each in styles.items()}
    note = f"The first {len(targets)} of {len(all_targets)} targets are shown." * (targets != all_targets)
    heading = "What each target would have earned" if title else ""
    return style.finalize_figure(figure, heading, title or "", legend=legend, note=note)
