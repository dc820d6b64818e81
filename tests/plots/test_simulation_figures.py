import subprocess
import sys

import matplotlib as mpl
import numpy as np
import polars as pl
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text

from kuji.plots import fonts, simulation, style

LONG_LABEL = "linucb:alpha=1,prior_variance=0.0001,noise_variance=600"
METRICS = ("reward", "regret", "best_arm_rate")


def add_intervals(frame, is_single_run=False):
    return frame.with_columns(
        (pl.lit(None) if is_single_run else pl.col(metric) * factor).alias(f"{metric}_{bound}")
        for metric in METRICS
        for bound, factor in (("low", 0.9), ("high", 1.1))
    )


def build_curves(policies=("ucb", "thompson"), is_single_run=False):
    rows = [
        (policy, 1000 * step, 600.0 * step * rank, 50.0 * step / rank, 0.3 * step / rank)
        for rank, policy in enumerate(policies, 1)
        for step in (1, 2)
    ]
    return add_intervals(pl.DataFrame(rows, ["policy", "round", *METRICS], orient="row"), is_single_run)


def build_summary(policies=("ucb", "thompson"), is_single_run=False):
    return build_curves(policies, is_single_run).filter(round=2000).drop("round")


def build_arms(names, rates, shares, policy="ucb"):
    return pl.DataFrame({"policy": policy, "arm": names, "rate": rates, "share": shares})


def build_predictions(policy="thompson", contexts=("", "")):
    rates = {"rate": [0.1, 0.2], "predicted": [0.12, 0.17], "spread": [0.01, 0.02]}
    return pl.DataFrame({"policy": policy, "context": contexts, "arm": ["a", "b"], **rates})


def build_sweep(values, policy="linucb", setting="alpha", is_single_run=False):
    metrics = {metric: np.arange(1.0, len(values) + 1) for metric in METRICS}
    frame = pl.DataFrame({"policy": policy, "setting": setting, "value": values, **metrics})
    return add_intervals(frame, is_single_run)


def list_visible_text(figure):
    figure.draw_without_rendering()
    return [label.get_text() for label in figure.findobj(Text) if label.get_visible()]


@pytest.mark.parametrize(
    ("plot_function", "expected"),
    [
        (simulation.plot_regret, [25, 50]),
        (simulation.plot_cumulative_reward, [1200, 2400]),
        (simulation.plot_best_arm_rate, [0.15, 0.3]),
    ],
)
def test_curves_show_means_and_bands(plot_function, expected):
    figure = plot_function(build_curves(), title="ten-arms")
    (axes,) = figure.axes
    assert axes.lines[1].get_xydata().T.tolist() == [[1000, 2000], expected]
    band = axes.collections[1].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((0.9 * expected[0], 1.1 * expected[1]))
    assert {"ten-arms", "2,000", "ucb", "thompson"} <= set(list_visible_text(figure))


def test_reward_bars_show_means_and_whiskers():
    figure = simulation.plot_total_reward(build_summary(), title="")
    (axes,) = figure.axes
    assert [bar.get_width() for bar in axes.patches] == [1200, 2400]
    assert axes.lines[0].get_xdata() == pytest.approx([1080, 1320])
    assert [label.get_text() for label in axes.texts] == ["1,200", "2,400"]


def test_a_single_run_has_no_intervals():
    figure = simulation.plot_overview(
        build_summary(is_single_run=True), build_curves(is_single_run=True), title=""
    )
    regret_axes, best_arm_axes, bar_axes = figure.axes
    assert not [*regret_axes.collections, *best_arm_axes.collections, *bar_axes.lines]
    assert "A single run, so there are no intervals." in list_visible_text(figure)


def test_a_policy_keeps_its_colour_where_others_are_absent():
    line = simulation.plot_regret(build_curves(), title="").axes[0].lines[1]
    panel = simulation.plot_predicted_rates(build_predictions(), title="", policies=["ucb", "thompson"]).axes[
        0
    ]
    assert to_hex(panel.collections[0].get_facecolor()[0]) == to_hex(line.get_color())


def test_twelve_long_labels_differ_and_their_legend_overlaps_nothing():
    policies = [f"{LONG_LABEL}{index}" for index in range(12)]
    assert len(set(style.assign_series_styles(policies).values())) == 12
    figure = simulation.plot_regret(build_curves(policies), title="")
    figure.draw_without_rendering()
    legend = figure.legends[0].get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in legend.corners())
    assert not legend.overlaps(figure.axes[0].get_tightbbox())


def test_arms_are_ordered_by_true_rate():
    figure = simulation.plot_arm_pulls(
        build_arms(["a", "b", "c"], [0.2, 0.1, 0.3], [0.3, 0.1, 0.6]), title=""
    )
    rate_axes, share_axes = figure.axes
    assert [label.get_text() for label in share_axes.get_xticklabels()] == ["c", "a", "b"]
    assert [bar.get_height() for bar in rate_axes.patches] == [0.3, 0.2, 0.1]
    assert [bar.get_height() for bar in share_axes.patches] == [0.6, 0.3, 0.1]


def test_many_arms_show_the_most_chosen_and_the_rest_together():
    shares = np.r_[np.full(30, 0.02), np.full(2000, 0.0002)]
    frame = build_arms([str(index) for index in range(2030)], np.linspace(0, 1, 2030), shares)
    axes = simulation.plot_arm_pulls(frame, title="").axes[1]
    assert [int(label.get_text()) for label in axes.get_xticklabels()] == list(range(29, -1, -1))
    assert axes.get_title("right") == "the other 2,000 arms: 40%"


def test_predictions_have_a_panel_per_policy_with_the_diagonal():
    figure = simulation.plot_predicted_rates(
        pl.concat([build_predictions("ucb"), build_predictions()]), title=""
    )
    assert [axes.get_title("left") for axes in figure.axes] == ["ucb", "thompson"]
    axes = figure.axes[0]
    assert axes.collections[0].get_offsets().tolist() == [[0.1, 0.12], [0.2, 0.17]]
    assert (axes.lines[0].get_xy1(), axes.lines[0].get_slope()) == ((0, 0), 1)


def test_an_empty_predictions_frame_gets_a_note():
    assert "No policy here predicts rates." in list_visible_text(
        simulation.plot_predicted_rates(pl.DataFrame(), title="")
    )


@pytest.mark.parametrize(
    ("values", "scale"),
    [([0.3, 0.1, 0.2], "linear"), ([50, 0.5, 1], "log"), ([0, 0.001, 0.1], "symlog"), ([5], "linear")],
)
def test_sweep_axis_suits_the_values(values, scale):
    figure = simulation.plot_sweep(build_sweep(np.array(values)), title="")
    (axes,) = figure.axes
    assert axes.get_xscale() == scale
    assert axes.lines[0].get_xydata().tolist() == sorted([x, y] for y, x in enumerate(values, 1))
    assert {f"{value:g}" for value in values} <= set(list_visible_text(figure))


def test_sweep_has_a_panel_per_setting():
    frame = pl.concat([build_sweep([1, 2]), build_sweep([3, 4], "ab-test", "explore")])
    assert [axes.get_xlabel() for axes in simulation.plot_sweep(frame, title="").axes] == [
        "alpha",
        "explore",
    ]


@pytest.mark.parametrize(
    "plot_function",
    [
        lambda name: simulation.plot_overview(build_summary([name]), build_curves([name]), title=name),
        lambda name: simulation.plot_arm_pulls(
            build_arms([name, "b"], [0.2, 0.1], [1.0, 0.0], name), title=name
        ),
        lambda name: simulation.plot_predicted_rates(build_predictions(name, (name, "b")), title=name),
        lambda name: simulation.plot_sweep(build_sweep([1, 100], name), title=name),
    ],
)
def test_names_are_not_parsed_as_mathtext(plot_function, caplog):
    name = "_春 $x^$"  # invalid as mathtext, so drawing would raise
    original_settings = mpl.rcParams.copy()
    figure = plot_function(name)
    assert list_visible_text(figure).count(name) >= 2
    assert all(legend.texts[0].get_text() == name for legend in figure.legends)
    assert not caplog.records
    assert mpl.rcParams.copy() == original_settings  # reading the original would select a backend


def test_japanese_without_a_font_logs_nothing(monkeypatch, caplog):
    monkeypatch.setattr(fonts, "_CJK_FAMILIES", ())
    monkeypatch.setattr(fonts, "_find_fallback_families", fonts._find_fallback_families.__wrapped__)
    monkeypatch.setattr(fonts.font_manager, "findSystemFonts", list)
    assert "自作の方策" in list_visible_text(
        simulation.plot_regret(build_curves(["自作の方策"]), title="広告")
    )
    assert not caplog.records


def test_pyplot_is_not_loaded():
    code = "import sys, kuji.plots.simulation, kuji.plots.page; assert 'matplotlib.pyplot' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
