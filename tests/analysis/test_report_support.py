"""A report gives only the figures that its data support, and they agree with its verdict."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from kuji import report
from kuji.analysis.report import HoldoutLift, judge, summarize


def build_contextual_log(shares_by_segment):
    """Segments have base rates of 5% and 20%, which arms a, b and c multiply by 1, 1.4 and 1.2."""
    rng = np.random.default_rng(0)
    segments = rng.integers(2, size=20_000)
    shares = np.array(shares_by_segment)[segments]
    arms = (rng.random((20_000, 1)) > shares.cumsum(axis=1)[:, :-1]).sum(axis=1)
    rates = np.array([0.05, 0.2])[segments] * np.array([1, 1.4, 1.2])[arms]
    propensities = shares[np.arange(20_000), arms]
    return {
        "arm": np.array(list("abc"))[arms],
        "probability": propensities,
        "reward": rng.random(20_000) < rates,
    }


def build_amounts(**extremes):
    rng = np.random.default_rng(0)
    rewards = rng.normal([50, 50.4, 50], 10, (3_000, 3))
    for arm, values in extremes.items():
        rewards[: len(values), "abc".index(arm)] = values
    return pl.DataFrame({"arm": list("abc") * 3_000, "reward": rewards.ravel()})


def test_arms_that_reached_different_people_get_no_leader_or_lift():
    result = report(build_contextual_log([[0.002, 0.9975, 0.0005], [0.002, 0.0005, 0.9975]]), control="a")
    assert (result.leader, result.expected_loss, result.traffic_lift) == (None, None, None)
    assert {"b", "c"} <= set(result.unsupported)
    assert result.arms.filter(pl.col("arm") != "a")["lift"].count() == 0
    assert result.arms["probability_best"].count() == 0
    assert result.arms["rate"].count() == 3
    assert "withheld" in result.verdict


def test_the_leader_of_a_policy_that_abandoned_its_rival_is_still_named():
    stages = {
        "arm": list("abab"),
        "probability": [0.5, 0.5, 0.99999, 0.00001],
        "count": [2_000, 2_000, 8_000, 0],
    }
    result = report(stages | {"reward": [200, 150, 800, 0]})
    assert (result.leader, result.unsupported, result.arms["probability_best"].count()) == ("a", ("b",), 0)


def test_a_starved_arm_does_not_hide_the_others_comparison():
    log = build_contextual_log([[0.0005, 0.6, 0.3995], [0.001, 0.4, 0.599]])
    result = report(log, control="c")
    assert (result.leader, result.unsupported) == ("b", ("a",))
    row = result.arms.filter(arm="b").row(0, named=True)
    assert row["lift_low"] < 1.4 / 1.2 - 1 < row["lift_high"]
    assert result.arms.filter(arm="a").select("adjusted", "probability_best", "lift").row(0) == (None,) * 3
    assert report(log).arms["lift"].count() == 0  # an even split would include a


@pytest.mark.parametrize(
    ("counts", "rewards"),
    [
        ([1, 0, 0], [0, 0, 0]),
        ([1, 0, 0], [1, 0, 0]),
        ([1, 1, 0], [1, 0, 0]),
        ([40] * 3, [0] * 3),
        ([1] * 3, [9.5, 3, 0]),
    ],
)
def test_the_first_outcomes_give_no_chances(counts, rewards):
    totals = {"arm": list("abc"), "count": counts, "reward": rewards, "probability": [1 / 3] * 3}
    result = report(totals, amounts=max(rewards) > 1)
    assert result.arms["probability_best"].count() == 0
    assert result.expected_loss is None
    assert "%" not in result.verdict


@pytest.mark.parametrize("options", [{}, {"final": True}, {"minimize": True}])
@pytest.mark.parametrize("amounts", [False, True])
def test_a_lift_excludes_zero_exactly_when_there_is_a_winner(amounts, options):
    winners = []
    for sale_count in 100, 125, 140, 155, 170, 220:
        totals = pl.DataFrame({"arm": ["a", "b"], "count": 4_000, "sales": [100, sale_count]})
        rows = totals.with_columns(reward="sales", reward_squares=pl.col("sales") * (1.5 if amounts else 1))
        result = judge(summarize(rows), amounts=amounts, control="a", **options)
        lift, low, high = result.arms.select("lift", "lift_low", "lift_high").row(1)
        assert low < lift < high
        assert (low > 0) == (result.winner is not None)
        winners.append(result.winner)
    assert len(set(winners)) == 2


def test_a_final_lift_has_the_usual_interval_of_a_risk_ratio():
    result = report(
        {"arm": ["a", "b"], "count": [10_000] * 2, "reward": [1_000, 1_200]}, control="a", final=True
    )
    margin_of_error = 1.96 * np.sqrt(1 / 1_000 + 1 / 1_200 - 2 / 10_000)
    expected = 1.2 * np.exp([-margin_of_error, margin_of_error]) - 1
    assert result.arms.select("lift_low", "lift_high").row(1) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("table", [{"count": [500] * 2, "reward": [0, 9]}, {"reward": [-1.5, 1.6] * 2}])
def test_a_lift_without_a_finite_interval_is_withheld(table):
    result = report({"arm": ["a", "b"] * (len(table["reward"]) // 2)} | table, control="a")
    assert result.arms["lift"].count() == 0


@pytest.mark.parametrize("extremes", [{"a": [9_854]}, {"b": [-9_854]}, {"a": [9_854, 7_000], "c": [8_000]}])
def test_outliers_are_named_and_do_not_decide_the_leader(extremes):
    rows = build_amounts(**extremes)
    result, expected = report(rows), report(build_amounts())
    assert {(outlier.arm, outlier.value) for outlier in result.outliers} == {
        (arm, value) for arm, values in extremes.items() for value in values
    }
    assert "9,854" in result.verdict
    assert (result.leader, expected.leader, expected.outliers) == ("b", "b", ())
    assert result.arms["probability_best"][1] == pytest.approx(expected.arms["probability_best"][1], abs=0.06)
    assert result.arms["reward"].sum() == pytest.approx(rows["reward"].sum())


def test_an_outlier_is_inferred_from_sums():
    result = judge(summarize(build_amounts(a=[9_854])), amounts=True)
    (outlier,) = result.outliers
    assert (outlier.arm, outlier.value) == ("a", pytest.approx(9_854, rel=0.01))
    assert (result.leader, result.arms["probability_best"].count()) == (None, 0)
    assert judge(summarize(build_amounts()), amounts=True).outliers == ()


def test_ordinary_sales_are_no_outliers():
    rng = np.random.default_rng(0)
    sales = rng.lognormal(3, 1, 6_000) * (rng.random(6_000) < 0.05)
    assert report({"arm": ["a", "b"] * 3_000, "reward": sales}).outliers == ()


def test_an_overall_winner_does_not_hide_an_audiences_winner():
    totals = {"who": ["new", "new", "old", "old"], "arm": list("abab"), "count": [9_000, 9_000, 1_000, 1_000]}
    result = report(totals | {"reward": [500, 1_500, 200, 50]})
    assert result.verdict.startswith("b is the winner overall, but not in every audience: a for who=old.")


def test_the_headline_names_what_a_winners_audiences_share():
    totals = {
        "who": ["new"] * 4 + ["old"] * 4,
        "shop": list("xxyy") * 2,
        "arm": list("ab") * 4,
        "count": [2_000] * 8,
    }
    result = report(totals | {"reward": [300, 100] * 2 + [100, 300] * 2}, context=["who", "shop"])
    assert "a for 2 audiences with who=new; b for 2 audiences with who=old." in result.verdict


def test_metrics_and_the_holdout_are_in_the_text_the_data_and_the_page():
    totals = {"arm": ["a", "<b>"], "count": [10_000] * 2}
    result = replace(
        report(totals | {"reward": [200, 320]}),
        metrics={"unsubscribe": report(totals | {"reward": [20, 80]}, minimize=True)},
        holdout=HoldoutLift(0.25, 0.05, 0.5, 104.0, 25.0, 170.0, 2_000),
    )
    assert "25.0% more than the holdout [+5.0%, +50.0%]" in result.verdict
    assert "+104 [+25, +170]" in result.verdict
    document = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (document["metrics"]["unsubscribe"]["winner"], document["holdout"]["gain"]) == ("a", 104)
    page = result.html()
    assert "Metric unsubscribe" in page
    assert '0.800% <span class="interval">[' in page
    assert "<b>" not in page
    assert "too few" in replace(result, holdout=HoldoutLift(*[None] * 6, 3)).verdict


def test_traffic_lift_is_within_the_range_that_any_rates_allow():
    """Arm a is stopped after the first period, so its rate is uncertain."""
    counts = [50, 50, 50, 2_000, 18_000]
    result = report(
        {"arm": list("abcbc"), "period": [1, 1, 1, 2, 2], "count": counts, "reward": [1, 0, 1, 20, 360]}
    )
    assert result.traffic_lift_low == pytest.approx(3 * counts[0] / sum(counts) - 1)
    assert result.traffic_lift_low < result.traffic_lift < result.traffic_lift_high
