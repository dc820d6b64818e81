"""The style that all figures share. It is set on each figure, never in Matplotlib's global settings.

Lengths are in inches, and font sizes in points.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import offset_copy
from matplotlib.typing import LineStyleType

from kuji.plots.fonts import select_font_families
from kuji.plots.numbers import format_number
from kuji.plots.text import estimate_width, wrap_text

TEXT_COLOR = "#1f2933"
MUTED_COLOR = "#5f6b76"
NEUTRAL_COLOR = "#a7b0b8"
GRID_COLOR = "#e6e9ec"
# Okabe and Ito's colour-blind-safe palette, without the yellow, which has low contrast on white.
SERIES_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
FIGURE_WIDTH = 10.0
LABEL_FONT_SIZE = 11
SMALL_FONT_SIZE = 10

_LINE_STYLES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")
_MARGIN = 0.2
_PARAGRAPH_SPACING = 0.08
_LEGEND_HANDLE_WIDTH = 0.75  # includes the gap after the label


@dataclass(frozen=True)
class SeriesStyle:
    color: str
    line_style: LineStyleType

    def create_legend_handle(self) -> Line2D:
        return Line2D([], [], color=self.color, linestyle=self.line_style, linewidth=2.5)


def assign_series_styles(names: Iterable[str]) -> dict[str, SeriesStyle]:
    """Return a style for each distinct name, by position. Each cycle of colours has its own line style."""
    styles = {}
    for index, name in enumerate(dict.fromkeys(names)):
        cycle, color_index = divmod(index, len(SERIES_COLORS))
        styles[name] = SeriesStyle(SERIES_COLORS[color_index], _LINE_STYLES[cycle % len(_LINE_STYLES)])
    return styles


def create_figure(height: float, width: float = FIGURE_WIDTH) -> Figure:
    """Return an empty figure. `height` is for the panels alone; `finalize_figure` adds to it."""
    figure = Figure(figsize=(width, height), facecolor="white")
    FigureCanvasAgg(figure)
    return figure


def style_axes(axes: Axes, *, x_label: str = "", y_label: str = "", title: str = "") -> None:
    """Set labels, plain number ticks and horizontal grid lines. Call it before setting custom ticks."""
    axes.set_facecolor("white")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(NEUTRAL_COLOR)
    axes.grid(False)
    axes.grid(axis="y", color=GRID_COLOR, linewidth=0.8)
    axes.tick_params(
        which="both", color=NEUTRAL_COLOR, labelcolor=MUTED_COLOR, labelsize=SMALL_FONT_SIZE, left=False
    )
    for axis, label in ((axes.xaxis, x_label), (axes.yaxis, y_label)):
        axis.set_label_text(label, color=MUTED_COLOR, fontsize=LABEL_FONT_SIZE)
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: format_number(round(value, 12), digits=8)))
    axes.set_title(title, loc="left", color=TEXT_COLOR, fontsize=LABEL_FONT_SIZE)


def set_percent_formatter(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{100 * fraction:g}%"))


def finalize_figure(
    figure: Figure, heading: str, subtitle: str, *, legend: Mapping[str, Artist] | None = None, note: str = ""
) -> Figure:
    """Enlarge the figure by a header with `heading` and `subtitle`, and a footer with `legend` and `note`."""
    width, panels_height = figure.get_size_inches()
    weight = "bold" if heading.isascii() else "normal"  # Matplotlib logs each fallback font without a bold

    header_height = _MARGIN
    header_height += _add_paragraph(figure, heading, header_height, 17, color=TEXT_COLOR, weight=weight)
    header_height += _add_paragraph(figure, subtitle, header_height, 12) + _PARAGRAPH_SPACING
    footer_height = _MARGIN / 2
    footer_height += _add_paragraph(figure, note, footer_height, 9, from_top=False)
    if legend:
        footer_height += _add_legend(figure, legend, footer_height)

    height = header_height + panels_height + footer_height
    figure.set_size_inches(width, height)
    side_fraction = _MARGIN / 2 / width
    panel_area = (side_fraction, footer_height / height, 1 - 2 * side_fraction, panels_height / height)
    figure.set_layout_engine(ConstrainedLayoutEngine(rect=panel_area, w_pad=0.1, h_pad=0.07, hspace=0))
    _configure_literal_text(figure)
    return figure


def _add_paragraph(
    figure: Figure,
    text: str,
    offset: float,
    font_size: float,
    *,
    color: str = MUTED_COLOR,
    weight: str = "normal",
    from_top: bool = True,
) -> float:
    """Add `text` at `offset` from the top or bottom edge, and return its height with the spacing after it."""
    if not text:
        return 0.0
    paragraph = figure.text(
        0,
        1 if from_top else 0,
        wrap_text(text, figure.get_figwidth() - 2 * _MARGIN, font_size),
        transform=offset_copy(figure.transFigure, figure, _MARGIN, -offset if from_top else offset),
        verticalalignment="top" if from_top else "bottom",
        fontsize=font_size,
        fontweight=weight,
        color=color,
    )
    return _measure_height(figure, paragraph) + _PARAGRAPH_SPACING


def _add_legend(figure: Figure, handles: Mapping[str, Artist], offset: float) -> float:
    """Add a legend at `offset` from the bottom edge, in as many columns as fit, and return its height."""
    max_width = figure.get_figwidth() - 2 * _MARGIN
    labels = [wrap_text(label, max_width - _LEGEND_HANDLE_WIDTH, LABEL_FONT_SIZE) for label in handles]
    entry_widths = [estimate_width(label, LABEL_FONT_SIZE) + _LEGEND_HANDLE_WIDTH for label in labels]

    def compute_legend_width(column_count: int) -> float:
        return float(sum(column.max() for column in np.array_split(entry_widths, column_count)))

    column_count = len(labels)
    while column_count > 1 and compute_legend_width(column_count) > max_width:
        column_count -= 1
    legend = figure.legend(
        list(handles.values()),
        labels,
        ncols=column_count,
        loc="lower center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=offset_copy(figure.transFigure, figure, 0, offset),
        borderaxespad=0,
        frameon=False,
        fontsize=LABEL_FONT_SIZE,
        labelcolor=TEXT_COLOR,
    )
    return _measure_height(figure, legend)


def _measure_height(figure: Figure, artist: Artist) -> float:
    _configure_literal_text(artist)
    return float(artist.get_window_extent().height / figure.dpi)


def _configure_literal_text(artist: Artist) -> None:
    """Disable mathtext and select fonts for all text in `artist`, since it may hold user-supplied names."""
    for label in artist.findobj(Text):
        label.set(parse_math=False, usetex=False, fontfamily=select_font_families(label.get_text()))
