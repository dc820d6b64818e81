import math

import numpy as np
import polars as pl
import pytest

import kuji


class Always:
    def __init__(self, arm):
        self.arm = self.name = arm

    def choose(self, context, eligible, rng):
        return self.arm if self.arm in eligible else eligible[0]

    def learn(self, arm, context, reward):
        pass


def measure_regret(scenario, arm, horizon):
    return kuji.simulate(scenario, Always(arm), runs=1, horizon=horizon, seed=1).summary["regret"][0]


def test_a_jump_takes_effect_in_its_round():
    scenario = kuji.Scenario(arms={"a": 0.5, "b": 0.2}, changes=[{"round": 60, "rates": {"b": 0.9}}])
    assert measure_regret(scenario, "a", 100) == pytest.approx(40 * 0.4)
    assert measure_regret(scenario, "b", 100) == pytest.approx(60 * 0.3)


def test_drifts_are_straight_and_may_overlap():
    changes = [{"round": 0, "over": 100, "rates": {"b": 1.0}}, {"round": 50, "rates": {"a": 0.1}}]
    scenario = kuji.Scenario(arms={"a": 0.0, "b": 0.0}, changes=changes)
    assert measure_regret(scenario, "a", 200) == pytest.approx(sum(range(100)) / 100 + 100 - 150 * 0.1)


def test_a_swing_scales_all_rates():
    scenario = kuji.Scenario([0.1, 0.3], swing={"amplitude": 0.5, "period": 200})
    expected = sum(0.2 * (1 + 0.5 * math.sin(math.pi * round_index / 100)) for round_index in range(100))
    assert measure_regret(scenario, "0", 100) == pytest.approx(expected)


def test_regret_is_against_the_best_arm_that_is_eligible():
    arms = {"a": 0.1, "b": {"rate": 0.5, "start": 20, "end": 50}, "c": {"rate": 0.2, "cap": 7}}
    assert measure_regret(kuji.Scenario(arms=arms), "a", 100) == pytest.approx(30 * 0.4 + 70 * 0.1)
    assert measure_regret(kuji.Scenario(arms=arms), "c", 100) == pytest.approx(30 * 0.4)


def test_amounts_have_the_stated_mean_and_spread():
    scenario = kuji.Scenario(arms={"a": {"rate": 1, "amount": 40}}, amount_spread=0.5)
    rewards = kuji.simulate(scenario, "random", runs=20_000, horizon=1, seed=1).runs["reward"]
    assert rewards.mean() == pytest.approx(40, rel=0.02)
    assert rewards.std() == pytest.approx(20, rel=0.05)


def test_an_ab_test_has_the_regret_of_its_closed_form():
    result = kuji.simulate([0.0, 1.0], "ab-test:explore=100", runs=2_000, horizon=1_000, seed=1)
    assert result.summary["regret"][0] == pytest.approx(50, abs=0.6)


@pytest.mark.parametrize("policy", ["epsilon-greedy:epsilon=0.3", "ucb"])
def test_skipping_repeated_selections_changes_no_result(policy):
    """A floor turns the shortcut off, and this one is never reached."""
    floored = policy + ("," if ":" in policy else ":") + "floor=1e-300"
    result = kuji.simulate([0.3, 0.35, 0.4], [policy, floored], runs=20_000, horizon=300, seed=1)
    gain, low, _ = result.differences.select("gain", "gain_low", "gain_high").row(0)
    assert gain < 2.2 * (gain - low)


def test_from_counts():
    table = {"Headline": ["x", "y"], "Impressions": [1_000, 3_000], "Clicks": [10, 60]}
    scenario = kuji.Scenario.from_counts(table)
    assert scenario.rates.rows() == [("x", 0.01), ("y", 0.02)]
    assert measure_regret(scenario, "x", None) == pytest.approx(40)


def test_from_labels_shows_each_row_once_a_pass():
    table = pl.DataFrame(
        {"size": np.arange(50.0), "hue": ["red", None] * 25, "Label": ["big"] * 20 + ["small"] * 30}
    )
    result = kuji.simulate(kuji.Scenario.from_labels(table), Always("big"), runs=3, horizon=100, seed=1)
    assert result.runs["reward"].to_list() == [40] * 3


def test_a_file_with_a_byte_order_mark_loads(tmp_path):
    path = tmp_path / "launch.toml"
    path.write_text('policies = ["ucb"]\nhorizon = 50\n[arms]\n"赤" = 0.1\nblue = 0.2\n', "utf-8-sig")
    result = kuji.simulate(path, runs=2)
    assert result.arms["arm"].to_list() == ["赤", "blue"]
    assert result.arms["pulls"].sum() == 50


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rates": [0.1, 1.2]}, r"rate of arm '1' is 1\.2"),
        ({"rates": [0.1, math.nan]}, "nan"),
        ({"rates": []}, "no arms"),
        ({"rates": [0.1], "horizn": 5}, "horizn"),
        ({"rates": [0.1], "horizon": 0}, "horizon"),
        ({"arms": {"a": {"rat": 0.1}}}, "rat"),
        ({"arms": {"a": {"cap": 3}}}, "'a' has no rate"),
        ({"arms": {"a": {"rate": 0.1, "start": 5, "end": 5}}}, "not after its start"),
        ({"arms": {"a": {"rate": 0.1, "amount": 5}}, "reward": "binary"}, "amount"),
        ({"rates": [0.8], "swing": {"amplitude": 0.5, "period": 9}}, "above 1"),
        ({"arms": {"red": 0.1}, "changes": [{"round": 5, "rates": {"rde": 0.2}}]}, "did you mean 'red'"),
        ({"context": {"d": ["x", "y"]}, "arms": {"a": {"rate": {"x": 0.1}}}}, "no rate for 'y'"),
        ({"attributes": {"font": ["a"]}, "effects": {"font": {"b": 1}}}, "unknown font"),
        ({"attributes": {"font": ["a"]}, "effects": {"fnot": {"a": 1}}}, "did you mean 'font'"),
    ],
)
def test_a_bad_scenario_names_its_cause(settings, cause):
    with pytest.raises(kuji.KujiError, match=cause):
        kuji.Scenario(**settings)


def test_running_out_of_arms_is_an_error():
    with pytest.raises(kuji.KujiError, match="no arm is eligible in round 11"):
        kuji.simulate(kuji.Scenario(arms={"a": {"rate": 0.1, "cap": 10}}), "ucb", horizon=20)


def test_using_a_cap_up_early_is_no_gain():
    scenario = kuji.Scenario(arms={"a": {"rate": 0.5, "cap": 100}, "b": 0.1}, horizon=1e3)
    result = kuji.simulate(scenario, ["random", "thompson"], runs=20, seed=1)
    assert result.differences.select("gain", "verdict").row(0) == (0, "not distinguishable")


def test_thompson_finds_an_arm_that_sells_rarely_at_a_high_price():
    arms = {"cheap": {"rate": 0.05, "amount": 10}, "dear": {"rate": 0.002, "amount": 500}}
    result = kuji.simulate(kuji.Scenario(arms=arms), "thompson", runs=60, horizon=100_000, seed=1)
    assert result.summary["best_arm_rate"][0] > 0.8


def test_a_jump_can_follow_a_drift_at_once():
    changes = [{"round": 0, "over": 10, "rates": {"b": 1}}, {"round": 10, "rates": {"b": 0.5}}]
    assert measure_regret(kuji.Scenario({"a": 0, "b": 0}, changes=changes), "a", 12) == pytest.approx(4.5 + 1)


def test_true_rates_include_the_swing():
    scenario = kuji.Scenario([0.2], swing={"amplitude": 0.5, "period": 40})
    assert kuji.simulate(scenario, "ucb", runs=1, horizon=11).arms["rate"][0] == pytest.approx(0.3)


def test_arms_add_to_their_attributes():
    scenario = kuji.Scenario(
        attributes={"new": [True, False]},
        arms={"True": {"attributes": {"price": 3}}},
        effects={"new": {"true": 100}},
    )
    assert scenario.truth.arms["True"].attributes == {"new": True, "price": 3}
    assert scenario.rates["rate"].to_list() == [1, 0.5]


def test_gap_markers_in_a_labelled_table_are_missing_numbers():
    scenario = kuji.Scenario.from_labels({"size": ["1.5", "NA", "?", "4"], "label": list("abab")})
    assert scenario.truth.contexts["size"].to_list() == [1.5, None, None, 4]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"test_id": [1, 2], "clicks": [1, 2]}, "several tests"),
        ({"revenue": [5, 7]}, "holds amounts"),
        ({"clicks": [0.5, 2]}, "not a whole number"),
    ],
)
def test_counts_that_are_not_one_tests_clicks_are_refused(columns, cause):
    with pytest.raises(kuji.KujiError, match=cause):
        kuji.Scenario.from_counts({"arm": ["a", "b"], "visitors": [100, 100]} | columns)
