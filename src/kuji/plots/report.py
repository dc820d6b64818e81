"""Figures of a report.

Each function takes one of the report's frames. `title` is the verdict, shown as a subtitle; None omits the
heading too, for a page that has its own. `narrow` selects the layout for a phone.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from kuji.arrays import Floats
from kuji.plots import style
from kuji.plots.numbers import format_percent
from kuji.plots.style import GRID_COLOR, NEUTRAL_COLOR, SMALL_FONT_SIZE, TEXT_COLOR
from kuji.plots.text import truncate_labels, truncate_middle

RATES_HEADING = "How the arms compare"
TRAFFIC_HEADING = "Where the traffic went"
_MAX_LAYERS = 7
_MAX_TICKS = 7
_MAX_NARROW_TICKS = 2
_NARROW_WIDTH = 3.7  # inches


class _Layer(NamedTuple):
    """One band of a stacked chart."""

    label: str
    color: str
    cumulative_shares: Floats


def plot_arm_rates(
    arms: pl.DataFrame,
    *,
    title: str | None,
    amounts: bool = False,
    adjusted: bool = False,
    leader: str | None = None,
    minimize: bool = False,
    confidence: str = "95%",
    is_final: bool = False,
    caveat: str = "",
    narrow: bool = False,
    max_arms: int = 30,
    arm_count: int | None = None,
) -> Figure:
    """Plot each arm's rate and interval beside its probability of being best. Inactive arms are grey.

    It shows at most `max_arms` arms: the `leader`, then those with the highest probability. `arm_count` is
    the number of all arms, if `arms` has only some.
    """
    prefix = "adjusted_" if adjusted else ""
    ranked_arms = arms.sort(
        pl.col("arm").eq_missing(leader),
        "probability_best",
        descending=True,
        nulls_last=True,
        maintain_order=True,
    )
    shown_arms = (
        ranked_arms.head(max_arms)
        .with_columns(rate="adjusted" if adjusted else "rate", low=f"{prefix}low", high=f"{prefix}high")
        .sort("rate", descending=not minimize, nulls_last=True, maintain_order=True)
    )
    is_inactive = shown_arms["status"].is_in(["ruled out", "retired", "stopped"])
    colors = [NEUTRAL_COLOR if inactive else style.SERIES_COLORS[0] for inactive in is_inactive]

    row_height, width = (0.5, _NARROW_WIDTH) if narrow else (0.36, style.FIGURE_WIDTH)
    figure = style.create_figure(0.9 + row_height * len(shown_arms), width)
    if shown_arms["probability_best"].count():
        rate_axes, probability_axes = figure.subplots(1, 2, sharey=True, width_ratios=[2.4, 1])
        style.style_axes(probability_axes, x_label="Chance best" if narrow else "Chance of being best")
        _draw_probability_bars(probability_axes, shown_arms["probability_best"], colors, narrow=narrow)
    else:
        rate_axes = figure.subplots()
    metric = "Mean reward" if amounts else "Rate"
    style.style_axes(rate_axes, x_label=f"{metric}, adjusted" if adjusted else metric)
    _draw_rate_intervals(rate_axes, shown_arms, colors, narrow=narrow)
    if not amounts:
        style.set_percent_formatter(rate_axes.xaxis)

    validity = "for one look" if is_final else "that hold however often you look"
    note = f"Lines are {confidence} intervals {validity}. A winner's can overlap its rivals'."
    if _clip_departed_intervals(rate_axes, shown_arms):
        note += " A line that reaches the edge goes beyond it."
    if minimize:
        note += " Lower is better."
    if shown_arms["rate"].has_nulls():
        note += " The data support no estimate for an arm without a point."
    if is_inactive.any():
        note += f" Grey arms are {' or '.join(shown_arms['status'].filter(is_inactive).unique().sort())}."
    if len(arms) > max_arms:
        note += f" The {max_arms} likeliest of {arm_count or len(arms):,} arms are shown."
    return style.finalize_figure(
        figure, RATES_HEADING if title else "", title or "", note=f"{caveat} {note}".strip()
    )


def plot_traffic_shares(periods: pl.DataFrame, *, title: str | None, narrow: bool = False) -> Figure:
    """Plot each period's shares of traffic by arm, stacked. The least frequent arms share one layer."""
    period_names = periods["period"].unique(maintain_order=True)
    period_count = len(period_names)
    layers = _build_traffic_layers(periods, period_names)

    figure = style.create_figure(2.6, _NARROW_WIDTH) if narrow else style.create_figure(3.2)
    axes = figure.subplots()
    style.style_axes(axes, y_label="" if narrow else "Share of traffic")
    style.set_percent_formatter(axes.yaxis)
    for layer in reversed(layers):
        axes.stairs(layer.cumulative_shares, np.arange(period_count + 1) - 0.5, fill=True, color=layer.color)
    tick_step = math.ceil(period_count / (_MAX_NARROW_TICKS if narrow else _MAX_TICKS))
    ticks = range(0, period_count, tick_step)
    axes.set_xticks(ticks, [_format_period_label(period_names[tick]) for tick in ticks])
    axes.set(xlim=(-0.5, period_count - 0.5), ylim=(0, 1))
    legend: dict[str, Artist] = {layer.label: Patch(color=layer.color) for layer in layers}
    return style.finalize_figure(figure, TRAFFIC_HEADING if title else "", title or "", legend=legend)


def _draw_rate_intervals(axes: Axes, arms: pl.DataFrame, colors: list[str], *, narrow: bool) -> None:
    positions = np.arange(len(arms))
    axes.hlines(positions, arms["low"].to_numpy(), arms["high"].to_numpy(), colors, linewidth=2.5)
    axes.scatter(arms["rate"].to_numpy(), positions, 60, colors, zorder=3)
    labels = truncate_labels(arms["arm"], 2.6, SMALL_FONT_SIZE)
    if narrow:  # each label goes above its interval, since it does not fit beside it
        axes.set_yticks([])
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        transform = axes.get_yaxis_transform()
        for position, label in enumerate(labels):
            axes.text(0, position - 0.22, label, transform=transform, color=TEXT_COLOR, size=SMALL_FONT_SIZE)
    else:
        axes.set_yticks(positions, labels, color=TEXT_COLOR)
    axes.set_ylim(len(arms) - 0.5, -0.7 if narrow else -0.5)
    axes.grid(axis="x", color=GRID_COLOR, linewidth=0.8)


def _clip_departed_intervals(axes: Axes, arms: pl.DataFrame) -> bool:
    """Keep a retired or stopped arm's interval from compressing the others. Return whether one is cut."""
    current_arms = arms.filter(~pl.col("status").is_in(["retired", "stopped"]))
    bounds = pl.concat([current_arms["low"], current_arms["high"], arms["rate"]]).drop_nulls().to_numpy()
    if not current_arms["low"].count() or not 0 < np.ptp(bounds) < np.inf:
        return False
    left, right = bounds.min() - np.ptp(bounds) / 2, bounds.max() + np.ptp(bounds) / 2
    if not ((arms["low"] < left) | (arms["high"] > right)).any():
        return False
    axes.set_xlim(max(axes.get_xlim()[0], left, min(0, bounds.min())), min(axes.get_xlim()[1], right))
    return True


def _draw_probability_bars(
    axes: Axes, probabilities: pl.Series, colors: Sequence[str], *, narrow: bool
) -> None:
    bars = axes.barh(np.arange(len(probabilities)), probabilities.fill_null(0).to_numpy(), 0.6, color=colors)
    labels = list(map(_format_probability, probabilities))
    axes.bar_label(bars, labels, padding=4, color=TEXT_COLOR, fontsize=SMALL_FONT_SIZE)
    axes.set_xlim(0, 1.8 if narrow else 1.25)
    ticks = [0, 1] if narrow else [0, 0.5, 1]
    axes.set_xticks(ticks, [f"{tick:.0%}" for tick in ticks])
    axes.grid(False)


def _format_probability(probability: float | None) -> str:
    """Never return 0% or 100%, because the probability is an estimate."""
    if probability is None:
        return ""
    return ">99%" if probability > 0.99 else format_percent(max(probability, 1e-9))


def _build_traffic_layers(periods: pl.DataFrame, period_names: pl.Series) -> list[_Layer]:
    """Return the layers from the bottom up, by descending total count."""
    arm_totals = periods.group_by("arm", maintain_order=True).agg(pl.sum("count"))
    arm_names = arm_totals.sort("count", descending=True, maintain_order=True)["arm"].to_list()
    arm_indices = periods["arm"].cast(pl.Enum(arm_names)).to_physical().to_numpy()
    period_indices = periods["period"].cast(pl.Enum(period_names)).to_physical().to_numpy()
    counts = np.zeros((len(arm_names), len(period_names)))
    counts[arm_indices, period_indices] = periods["count"].to_numpy()
    cumulative_shares = counts.cumsum(axis=0) / np.maximum(counts.sum(axis=0), 1)

    styles = style.assign_series_styles(arm_names)
    layers = [_Layer(name, styles[name].color, cumulative_shares[index]) for index, name in enumerate(styles)]
    if len(layers) > _MAX_LAYERS:
        label = f"{len(layers) - _MAX_LAYERS + 1} others"
        layers[_MAX_LAYERS - 1 :] = [_Layer(label, NEUTRAL_COLOR, cumulative_shares[-1])]
    return layers


def _format_period_label(period: str) -> str:
    """Put a timestamp's date and time on two lines, since truncation would make it unreadable."""
    if timestamp := re.fullmatch(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d(?::\d\d)?)", period):
        return "\n".join(timestamp.groups())
    return truncate_middle(period, 1.15, SMALL_FONT_SIZE)
