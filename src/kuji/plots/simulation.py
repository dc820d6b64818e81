"""Figures of a simulation's results.

Every function takes `title`, the scenario's description, shown as a subtitle, and `policies`, all policy
labels in display order. The latter keeps a policy's colour the same in a figure that lacks other policies.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from kuji.plots import style
from kuji.plots.numbers import format_number, format_percent
from kuji.plots.style import (
    FIGURE_WIDTH,
    GRID_COLOR,
    LABEL_FONT_SIZE,
    MUTED_COLOR,
    NEUTRAL_COLOR,
    SMALL_FONT_SIZE,
    TEXT_COLOR,
    SeriesStyle,
)
from kuji.plots.text import estimate_width, truncate_labels, wrap_text

_MAX_ARM_LABELS = 50  # that fit along an axis
_TOP_ARM_COUNT = 30  # shown when there are more arms than that
_MAX_LABELLED_BARS = 16
_MAX_POINTS_WITH_ERROR_BARS = 250
_CONTEXT_MARKERS = "os^Dvp"
_MIN_LOG_SCALE_RATIO = 50
_AXIS_LABELS = {
    "regret": "Cumulative regret",
    "reward": "Cumulative reward",
    "best_arm_rate": "Share of runs on the best arm",
}


class _Series(NamedTuple):
    """One policy's rows of a frame."""

    policy: str
    rows: pl.DataFrame
    style: SeriesStyle


class _PanelGrid(NamedTuple):
    figure: Figure
    panels: list[Axes]
    max_title_width: float  # inches


def plot_regret(curves: pl.DataFrame, *, title: str, policies: Sequence[str] = ()) -> Figure:
    """Plot the mean cumulative regret by round."""
    return _plot_curves(curves, "regret", "Regret: reward lost to the best arm", title, policies)


def plot_cumulative_reward(curves: pl.DataFrame, *, title: str, policies: Sequence[str] = ()) -> Figure:
    """Plot the mean cumulative reward by round."""
    return _plot_curves(curves, "reward", "Reward earned so far", title, policies)


def plot_best_arm_rate(curves: pl.DataFrame, *, title: str, policies: Sequence[str] = ()) -> Figure:
    """Plot the fraction of runs that chose the best arm, by round."""
    return _plot_curves(curves, "best_arm_rate", "How often the best arm is chosen", title, policies)


def plot_total_reward(summary: pl.DataFrame, *, title: str, policies: Sequence[str] = ()) -> Figure:
    """Plot a bar of mean total reward for each policy."""
    figure = style.create_figure(_compute_bar_chart_height(summary))
    _draw_reward_bars(figure.subplots(), _split_by_policy(summary, policies))
    note = _format_interval_note(summary, "reward", "Whiskers")
    return style.finalize_figure(figure, "Total reward", title, note=note)


def plot_overview(
    summary: pl.DataFrame, curves: pl.DataFrame, *, title: str, policies: Sequence[str] = ()
) -> Figure:
    """Plot regret curves, best-arm curves and reward bars in one figure."""
    policy_order = [*policies, *summary["policy"]]
    all_series = _split_by_policy(curves, policy_order)
    heights = [3.7, _compute_bar_chart_height(summary)]
    figure = style.create_figure(sum(heights), width=12)
    # Subfigures have independent layouts, so the bars' long labels do not narrow the curves.
    upper, lower = figure.subfigures(2, 1, squeeze=False, height_ratios=heights, facecolor="none").flat
    regret_axes, best_arm_axes = upper.subplots(1, 2)
    _draw_curves(regret_axes, all_series, "regret", title="Regret (lower is better)")
    _draw_curves(best_arm_axes, all_series, "best_arm_rate", title="Best arm chosen (higher is better)")
    _draw_reward_bars(lower.subplots(), _split_by_policy(summary, policy_order))
    note = _format_interval_note(summary, "reward", "Bands and whiskers")
    legend = _build_legend(all_series)
    return style.finalize_figure(figure, "How the policies compare", title, legend=legend, note=note)


def plot_arm_pulls(arms: pl.DataFrame, *, title: str, policies: Sequence[str] = ()) -> Figure:
    """Plot each policy's share of decisions by arm, below the arms' true rates, best arm first."""
    all_series = _split_by_policy(arms, policies)
    shown_arms = _select_shown_arms(arms)
    shown_count, total_count = shown_arms.height, arms["arm"].n_unique()
    omitted_count = total_count - shown_count
    arm_labels = truncate_labels(shown_arms["arm"], 2.4, SMALL_FONT_SIZE)
    max_label_width = max(estimate_width(label, SMALL_FONT_SIZE) for label in arm_labels)
    has_horizontal_labels = max_label_width < (FIGURE_WIDTH - 1.5) / shown_count
    has_bar_labels = shown_count <= _MAX_LABELLED_BARS
    share_limit = (1.3 if has_bar_labels else 1.05) * shown_arms["max_share"].to_numpy().max()

    labels_height = 0.6 if has_horizontal_labels else 0.4 + max_label_width
    figure = style.create_figure(1.15 * (len(all_series) + 1) + labels_height)
    rate_axes, *share_panels = panels = figure.subplots(len(all_series) + 1, sharex=True)
    bars = _draw_arm_bars(rate_axes, shown_arms["rate"], NEUTRAL_COLOR, "True mean reward")
    if has_bar_labels:
        _label_arm_bars(rate_axes, bars, list(map(format_number, shown_arms["rate"].fill_null(math.nan))))
    for axes, series in zip(share_panels, all_series, strict=True):
        shown_rows = shown_arms.join(series.rows, on="arm", how="left", maintain_order="left")
        shares = shown_rows["share"].fill_null(0)
        panel_title = wrap_text(series.policy, FIGURE_WIDTH - 3.5, LABEL_FONT_SIZE)
        bars = _draw_arm_bars(axes, shares, series.style.color, panel_title)
        axes.set_ylim(0, share_limit)
        style.set_percent_formatter(axes.yaxis)
        if has_bar_labels:
            _label_arm_bars(axes, bars, list(map(format_percent, shares)))
        if omitted_count:
            # As text, because one bar for thousands of arms would dominate the axis.
            omitted_share = series.rows.join(shown_arms, on="arm", how="anti")["share"].to_numpy().sum()
            caption = f"the other {omitted_count:,} arms: {format_percent(omitted_share)}"
            axes.set_title(caption, loc="right", color=MUTED_COLOR, fontsize=SMALL_FONT_SIZE)
    rotation = 0 if has_horizontal_labels else 90
    panels[-1].set_xticks(range(shown_count), arm_labels, rotation=rotation, color=TEXT_COLOR)
    panels[-1].set_xlim(-0.7, shown_count - 0.3)
    subject = f"The {shown_count} most chosen of {total_count:,} arms" if omitted_count else "Arms"
    note = f"{subject}, from the highest true mean reward down. Coloured bars are shares of decisions."
    return style.finalize_figure(figure, "How often each arm was chosen", title, note=note)


def plot_predicted_rates(predictions: pl.DataFrame, *, title: str, policies: Sequence[str] = ()) -> Figure:
    """Plot predicted against true rates, in a panel for each policy, with the diagonal."""
    heading = "Predicted against true rates"
    if predictions.is_empty():
        note = "No policy here predicts rates."
        return style.finalize_figure(style.create_figure(0.3), heading, title, note=note)
    all_series = _split_by_policy(predictions, policies)
    contexts = predictions["context"].unique(maintain_order=True)
    has_context_markers = 1 < len(contexts) <= len(_CONTEXT_MARKERS)
    markers = dict(zip(contexts, _CONTEXT_MARKERS, strict=False)) if has_context_markers else {}
    has_few_points = max(series.rows.height for series in all_series) <= _MAX_POINTS_WITH_ERROR_BARS
    has_error_bars = has_few_points and bool((predictions["spread"].fill_nan(0) > 0).any())
    grid = _create_panel_grid(len(all_series))
    for axes, series in zip(grid.panels, all_series, strict=True):
        panel_title = wrap_text(series.policy, grid.max_title_width, LABEL_FONT_SIZE)
        style.style_axes(axes, x_label="True", y_label="Predicted", title=panel_title)
        _draw_predictions(axes, series, markers, has_error_bars)
    legend: dict[str, Artist] = {
        context: Line2D([], [], color=MUTED_COLOR, marker=marker, linestyle="")
        for context, marker in markers.items()
    }
    note = "A point is an arm's mean prediction over runs; on the diagonal it is right."
    if has_error_bars:
        note += " Lines are ± one standard deviation."
    return style.finalize_figure(grid.figure, heading, title, legend=legend, note=note)


def plot_sweep(sweep: pl.DataFrame, *, title: str, policies: Sequence[str] = ()) -> Figure:
    """Plot regret against a setting's value, in a panel for each setting."""
    policy_order = [*policies, *sweep["policy"]]
    setting_frames = sweep.partition_by("setting", maintain_order=True)
    grid = _create_panel_grid(len(setting_frames))
    for axes, rows in zip(grid.panels, setting_frames, strict=True):
        style.style_axes(axes, x_label=rows["setting"][0], y_label="Regret")
        _configure_sweep_axis(axes, rows["value"])
        for series in _split_by_policy(rows.sort("value"), policy_order):
            _draw_line_with_band(axes, series, "value", "regret", marker="o")
    heading = f"Regret by {sweep['setting'][0]}" if len(setting_frames) == 1 else "Regret by setting"
    note = f"Lower is better. {_format_interval_note(sweep, 'regret', 'Bands')}"
    legend = _build_legend(_split_by_policy(sweep, policy_order))
    return style.finalize_figure(grid.figure, heading, title, legend=legend, note=note)


def _split_by_policy(frame: pl.DataFrame, policy_order: Sequence[str]) -> list[_Series]:
    frames = {rows["policy"][0]: rows for rows in frame.partition_by("policy", maintain_order=True)}
    styles = style.assign_series_styles([*policy_order, *frames])
    return [_Series(policy, frames[policy], styles[policy]) for policy in styles if policy in frames]


def _select_shown_arms(arms: pl.DataFrame) -> pl.DataFrame:
    """Return `arm`, `rate` and `max_share` by descending rate: for all arms, or the most often chosen."""
    by_arm = arms.group_by("arm", maintain_order=True).agg(pl.mean("rate"), max_share=pl.max("share"))
    if by_arm.height > _MAX_ARM_LABELS:
        by_arm = by_arm.sort("max_share", descending=True, maintain_order=True).head(_TOP_ARM_COUNT)
    return by_arm.sort("rate", descending=True, nulls_last=True, maintain_order=True)


def _build_legend(all_series: Sequence[_Series]) -> dict[str, Artist]:
    return {series.policy: series.style.create_legend_handle() for series in all_series}


def _has_interval(frame: pl.DataFrame, metric: str) -> bool:
    return frame[f"{metric}_low"].is_not_null().any()


def _format_interval_note(frame: pl.DataFrame, metric: str, mark_name: str) -> str:
    if _has_interval(frame, metric):
        return f"{mark_name} are 95% intervals for the mean over runs."
    return "A single run, so there are no intervals."


def _create_panel_grid(panel_count: int) -> _PanelGrid:
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    row_count = math.ceil(panel_count / column_count)
    figure = style.create_figure(4.4 if row_count == 1 and column_count < 3 else 3.5 * row_count)
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    return _PanelGrid(figure, panels, max_title_width=FIGURE_WIDTH / column_count - 0.9)


def _plot_curves(
    curves: pl.DataFrame, metric: str, heading: str, title: str, policies: Sequence[str]
) -> Figure:
    all_series = _split_by_policy(curves, policies)
    figure = style.create_figure(4.3)
    _draw_curves(figure.subplots(), all_series, metric)
    note = _format_interval_note(curves, metric, "Bands")
    return style.finalize_figure(figure, heading, title, legend=_build_legend(all_series), note=note)


def _draw_curves(axes: Axes, all_series: Sequence[_Series], metric: str, title: str = "") -> None:
    style.style_axes(axes, x_label="Round", y_label=_AXIS_LABELS[metric], title=title)
    for series in all_series:
        _draw_line_with_band(axes, series, "round", metric, marker="o" if series.rows.height == 1 else "")
    axes.set_xlim(0, axes.dataLim.x1 * 1.01)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    if metric == "best_arm_rate":
        axes.set_ylim(0, min(axes.get_ylim()[1], 1.02))
        style.set_percent_formatter(axes.yaxis)
    elif all((series.rows[metric] >= 0).all() for series in all_series):
        axes.set_ylim(bottom=0)


def _draw_line_with_band(axes: Axes, series: _Series, x_column: str, metric: str, marker: str) -> None:
    rows, color, line_style = series.rows, series.style.color, series.style.line_style
    if _has_interval(rows, metric):
        low, high = rows[f"{metric}_low"], rows[f"{metric}_high"]
        axes.fill_between(rows[x_column], low, high, color=color, alpha=0.18, linewidth=0)
    axes.plot(rows[x_column], rows[metric], color=color, linestyle=line_style, linewidth=2, marker=marker)


def _compute_bar_chart_height(summary: pl.DataFrame) -> float:
    line_count = max(_wrap_policy_label(policy).count("\n") + 1 for policy in summary["policy"])
    return 0.9 + summary.height * max(0.42, 0.1 + 0.2 * line_count)


def _wrap_policy_label(policy: str) -> str:
    return wrap_text(policy, 3.6, LABEL_FONT_SIZE)


def _draw_reward_bars(axes: Axes, all_series: Sequence[_Series]) -> None:
    style.style_axes(axes, x_label="Mean total reward")
    for position, series in enumerate(all_series):
        reward, low, high = series.rows.select("reward", "reward_low", "reward_high").row(0)
        axes.barh(position, reward, height=0.66, color=series.style.color)
        if low is None:
            high = reward
        else:
            axes.plot([low, high], [position] * 2, color=TEXT_COLOR, linewidth=1.2, marker="|", markersize=8)
        axes.annotate(
            format_number(reward, digits=4 if abs(reward) >= 100 else 3),
            (max(high, 0), position),
            xytext=(6, 0),
            textcoords="offset points",
            verticalalignment="center",
            fontsize=LABEL_FONT_SIZE,
            color=TEXT_COLOR,
        )
    labels = [_wrap_policy_label(series.policy) for series in all_series]
    axes.set_yticks(range(len(all_series)), labels, color=TEXT_COLOR, fontsize=LABEL_FONT_SIZE)
    axes.set_ylim(len(all_series) - 0.4, -0.6)
    axes.margins(x=0.12)
    axes.grid(False)
    axes.grid(axis="x", color=GRID_COLOR)


def _draw_arm_bars(axes: Axes, heights: pl.Series, color: str, title: str) -> BarContainer:
    style.style_axes(axes, title=title)
    bars = axes.bar(range(len(heights)), heights.to_numpy(), width=0.75, color=color)
    axes.margins(y=0.3)
    axes.locator_params(axis="y", nbins=4)
    axes.tick_params(bottom=False)
    return bars


def _label_arm_bars(axes: Axes, bars: BarContainer, labels: list[str]) -> None:
    axes.bar_label(bars, labels, padding=2, fontsize=9, color=TEXT_COLOR)


def _draw_predictions(axes: Axes, series: _Series, markers: dict[str, str], has_error_bars: bool) -> None:
    rows, color = series.rows, series.style.color
    size, alpha = (28, 0.8) if rows.height <= _MAX_POINTS_WITH_ERROR_BARS else (7, 0.35)
    for group in rows.partition_by("context", maintain_order=True) if markers else [rows]:
        marker = markers.get(group["context"][0], "o")
        axes.scatter(
            group["rate"], group["predicted"], s=size, color=color, marker=marker, alpha=alpha, linewidths=0
        )
    if has_error_bars:
        low, high = rows["predicted"] - rows["spread"], rows["predicted"] + rows["spread"]
        axes.vlines(rows["rate"], low, high, color=color, alpha=0.25, linewidth=1, zorder=0.9)
    # The y axis includes the range of true rates, which exposes predictions that remain at the prior.
    axes.update_datalim([(rate, rate) for rate in rows["rate"]])
    axes.autoscale_view()
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    axes.axline((0, 0), slope=1, color=MUTED_COLOR, linestyle="--", linewidth=1)
    axes.locator_params(nbins=5)


def _configure_sweep_axis(axes: Axes, setting_values: pl.Series) -> None:
    """Use a log scale if the values span orders of magnitude, and a tick at each value if the labels fit."""
    values = np.unique(setting_values.to_numpy())
    positive_values = values[values > 0]
    if len(positive_values) and positive_values[-1] >= _MIN_LOG_SCALE_RATIO * positive_values[0]:
        formatter = axes.xaxis.get_major_formatter()
        if len(positive_values) == len(values):
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=positive_values[0])  # a log scale cannot show 0
        axes.xaxis.set_major_formatter(formatter)
        axes.xaxis.set_minor_locator(NullLocator())
    positions = axes.xaxis.get_transform().transform(values)
    if np.all(np.diff(positions) >= np.ptp(positions) / 8):
        axes.set_xticks(values)
