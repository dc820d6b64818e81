import polars as pl
import pytest

from kuji.plots.numbers import format_number, format_percent
from kuji.plots.report import plot_arm_rates
from kuji.plots.text import estimate_width, truncate_labels, truncate_middle, wrap_text


def test_labels_wrap_between_settings_and_not_inside_numbers():
    assert wrap_text("linucb:alpha=1,noise_variance=600", 2, 10) == "linucb:alpha=1,\nnoise_variance=600"
    assert wrap_text("runs of 10,000", 1, 10) == "runs of\n10,000"


def test_text_without_spaces_wraps_by_its_drawn_width():
    assert wrap_text("春のセール開催中", 0.7, 10) == "春のセー\nル開催中"


def test_truncation_keeps_both_ends():
    assert truncate_middle("headline for the spring sale 17", 1, 10) == "headl…le 17"
    assert truncate_middle("c/a/b", 1, 10) == "c/a/b"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (
            "Order before Friday and get {} on everything in the spring collection",
            ["10% off", "20% off", "gifts"],
        ),
        ("春の新作コレクションが今なら{}で手に入る特別なキャンペーンを実施中", ["半額", "無料"]),
    ],
)
def test_labels_show_where_their_names_differ(template, words):
    labels = truncate_labels(["short", *map(template.format, words)], 2.6, 10)
    assert all(word in label for word, label in zip(["short", *words], labels, strict=True))
    assert max(estimate_width(label, 10) for label in labels) <= 2.6


def test_labels_are_distinct_even_if_no_one_difference_suffices():
    padding = "x" * 40
    names = [f"{padding}{first}{padding}{second}{padding}" for first in "ab" for second in "cd"]
    assert len(set(truncate_labels([*names, "a  b", "a b"], 2.6, 10))) == 6


@pytest.mark.parametrize(("value", "expected"), [(1602.4, "1,602"), (0.03917, "0.0392"), (-0.0, "0")])
def test_format_number(value, expected):
    assert format_number(value) == expected


@pytest.mark.parametrize(
    ("fraction", "expected"), [(0, "0%"), (0.0002, "<0.1%"), (0.043, "4.3%"), (0.86, "86%")]
)
def test_format_percent(fraction, expected):
    assert format_percent(fraction) == expected


@pytest.mark.parametrize(("status", "is_clipped"), [("stopped", True), ("running", False)])
def test_only_a_departed_arm_has_its_interval_clipped_and_the_note_says_so(status, is_clipped):
    arms = pl.DataFrame(
        {
            "arm": ["a", "b"],
            "rate": [0.1, 0.05],
            "low": [0.08, 0.0],
            "high": [0.12, 1.0],
            "probability_best": [0.9, 0.1],
            "status": ["running", status],
        }
    )
    figure = plot_arm_rates(arms, title=None)
    assert (figure.axes[0].get_xlim()[1] < 0.2) == is_clipped
    assert ("reaches the edge" in " ".join(figure.texts[0].get_text().split())) == is_clipped
