"""The leader of a log in which a bandit gave most arms little traffic."""

import json

import numpy as np
import polars as pl
import pytest

import kuji


def build_log(*stages):
    """Each stage is an audience, and a mapping from each arm to its share, count and clicks."""
    rows = []
    for audience, arms in stages:
        shares = json.dumps({arm: share for arm, (share, *_) in arms.items()})
        rows += [(audience, arm, *values, shares) for arm, values in arms.items()]
    return pl.DataFrame(
        rows, ["audience", "arm", "probability", "count", "reward", "probabilities"], orient="row"
    )


@pytest.mark.parametrize("audiences", [["x"], ["x", "y"]])
def test_one_click_with_a_large_weight_does_not_decide_the_leader(audiences):
    even_stage = {"a": (0.5, 300, 30), "b": (0.5, 300, 15)}
    skewed_stage = {"a": (0.9995, 4_000, 400), "b": (0.0005, 2, 1)}
    report = kuji.report(
        build_log(*((name, stage) for name in audiences for stage in (even_stage, skewed_stage)))
    )
    a, b = report.arms.iter_rows(named=True)
    assert (report.leader, a["probability_best"] > 0.8) == ("a", True)
    assert b["adjusted_low"] <= b["adjusted"] == pytest.approx(0.05, abs=0.02)


def test_the_highest_rate_among_many_small_arms_does_not_lead():
    clicks = np.random.default_rng(0).binomial(40, 0.03, 40)
    assert clicks.max() / 40 > 0.07
    rivals = {f"rival{index}": (0.005, 40, int(count)) for index, count in enumerate(clicks)}
    even_stage = dict.fromkeys(["known", *rivals], (1 / 41, 10, 0))
    assert (
        kuji.report(build_log(("x", even_stage), ("x", {"known": (0.8, 6_400, 290), **rivals}))).leader
        == "known"
    )


def test_the_overall_estimate_weights_audiences_by_size():
    """The policy shows a to the audience with the higher rates, which inflates its observed rate."""
    high_rate = {"a": (0.9, 9_000, 2_700), "b": (0.1, 1_000, 280)}
    low_rate = {"a": (0.1, 1_000, 20), "b": (0.9, 9_000, 900)}
    report = kuji.report(build_log(("high_rate", high_rate), ("low_rate", low_rate)))
    assert report.leader == "b"
    assert report.arms["adjusted"].to_list() == pytest.approx([0.16, 0.19], abs=0.002)
