"""The figure of targeting rules."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kuji.plots import style
from kuji.plots.style import GRID_COLOR, NEUTRAL_COLOR, SERIES_COLORS, SMALL_FONT_SIZE, TEXT_COLOR
from kuji.plots.text import truncate_labels

_MAX_ARMS = 15


def plot_targeting_gain(
    arms: pl.DataFrame, importances: pl.DataFrame, *, title: str | None, amounts: bool, minimize: bool
) -> Figure:
    """Plot the rules' gain over the best arms, beside the fields' importances. None omits the heading."""
    shown_arms = arms.sort("gain", maintain_order=True).head(_MAX_ARMS)
    fields = importances.filter(pl.col("importance") > 0)
    row_count = max(len(shown_arms), len(fields))
    figure = style.create_figure(1.1 + 0.36 * row_count)
    gain_axes, *other_axes = figure.subplots(
        1, 2 if len(fields) else 1, squeeze=False, width_ratios=[2, 1] if len(fields) else None
    )[0]

    scale, unit = (1, "a decision") if amounts else (100, "in percentage points")
    style.style_axes(gain_axes, x_label=f"{'Saving' if minimize else 'Gain'} {unit}", title="Rules against")
    gains, lows, highs = (scale * shown_arms[name].to_numpy() for name in ("gain", "gain_low", "gain_high"))
    positions = np.arange(len(shown_arms))
    colors = [SERIES_COLORS[0] if low > 0 else NEUTRAL_COLOR for low in lows]
    gain_axes.axvline(0, color=TEXT_COLOR, linewidth=1)
    gain_axes.hlines(positions, lows, highs, colors, linewidth=2.5)
    gain_axes.scatter(gains, positions, 60, colors, zorder=3)
    _label_rows(gain_axes, [f"always {name}" for name in shown_arms["arm"]], row_count)
    for field_axes in other_axes:
        style.style_axes(field_axes, x_label="Importance", title="Fields")
        style.set_percent_formatter(field_axes.xaxis)
        field_axes.barh(np.arange(len(fields)), fields["importance"], 0.55, color=SERIES_COLORS[0])
        field_axes.set_xlim(0, 1)
        _label_rows(field_axes, fields["field"].to_list(), row_count)

    note = "Lines are 95% intervals, out of sample. Targeting gains only if all of them are above 0."
    if len(arms) > _MAX_ARMS:
        note += f" The best {_MAX_ARMS} of {len(arms)} arms are shown."
    return style.finalize_figure(figure, "What targeting gains" if title else "", title or "", note=note)


def _label_rows(axes: Axes, names: list[str], row_count: int) -> None:
    labels = truncate_labels(names, 2.2, SMALL_FONT_SIZE)
    axes.set_yticks(range(len(names)), labels, color=TEXT_COLOR)
    axes.set_ylim(row_count - 0.5, -0.5)
    axes.grid(axis="x", color=GRID_COLOR, linewidth=0.8)
    axes.grid(axis="y", visible=False)
