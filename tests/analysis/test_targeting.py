import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import kuji
from kuji.analysis.targeting.fields import CategoricalField, NumericField
from kuji.analysis.targeting.rules import Rule, merge_rules

FIELDS = ["age", "city", "score", "device"]
PLANTED_CONDITION = "age < 40 and city in ('Nara', 'Osaka')"


def sample_log(row_count=8_000, *, seed=0, planted_rate=0.8, compute_probabilities=None):
    """Arm a has the rate 0.3. Arm b has 0.15, but `planted_rate` for those under 40 in Nara and Osaka."""
    rng = np.random.default_rng(seed)
    ages, cities = rng.choice([20, 30, 40, 50], row_count), rng.choice(["Nara", "Osaka", "Tokyo"], row_count)
    people = pl.DataFrame(
        {
            "age": ages,
            "city": cities,
            "score": rng.normal(size=row_count),
            "device": rng.choice(["phone", "tablet"], row_count),
        }
    )
    probabilities = compute_probabilities(people) if compute_probabilities else np.full(row_count, 0.5)
    is_b = rng.random(row_count) < probabilities
    rates = np.where(is_b, np.where((ages < 40) & (cities != "Tokyo"), planted_rate, 0.15), 0.3)
    return people.with_columns(
        arm=np.where(is_b, "b", "a"),
        probability=np.where(is_b, probabilities, 1 - probabilities),
        reward=(rng.random(row_count) < rates).astype(int),
    )


def assert_planted_rule(targeting, expected_gain=(0.3 - 0.15) * 2 / 3):
    """Always b has the rate 0.367 and is the best single arm, so the rules gain where they select a."""
    assert set(targeting.rules["condition"][0].split(" and ")) == set(PLANTED_CONDITION.split(" and "))
    assert targeting.rules["arm"].to_list() == ["b", "a"]
    assert targeting.gain == pytest.approx(expected_gain, rel=0.3)
    assert 0 < targeting.gain_low < targeting.gain < targeting.gain_high


@pytest.fixture(scope="module")
def targeting():
    return kuji.learn_targeting(sample_log(), context=FIELDS)


def test_a_planted_rule_and_its_fields_are_found(targeting):
    assert_planted_rule(targeting)
    assert targeting.best_arm == "b"
    assert targeting.rules["share"].to_list() == pytest.approx([1 / 3, 2 / 3], abs=0.02)
    assert set(targeting.importances.filter(pl.col("importance") > 0)["field"]) == {"age", "city"}
    assert targeting.importances["importance"].sum() == pytest.approx(1)
    assert dict(targeting.arms.select("arm", "mean").rows()) == pytest.approx(
        {"a": 0.3, "b": 0.367}, abs=0.025
    )


def test_the_gain_agrees_with_an_independent_estimate_of_the_same_rules(targeting):
    log = sample_log()
    is_followed = log["arm"] == targeting.assign_arms(log)
    expected_gain = log.filter(is_followed)["reward"].mean() - log.filter(arm="b")["reward"].mean()
    assert targeting.gain == pytest.approx(expected_gain, abs=0.01)


def test_unseen_and_missing_values_get_the_last_rule(targeting):
    people = pd.DataFrame(
        {"Age": [25, 25, np.nan, 39.5, 40], "city": ["Nara", "Paris", "Nara", "Osaka", "Nara"]}
    )
    assert targeting.assign_arms(people).to_list() == ["b", "a", "a", "b", "a"]
    with pytest.raises(kuji.KujiError, match="unknown column 'city'"):
        targeting.assign_arms({"age": [25]})


def test_without_an_interaction_the_only_rule_is_the_best_arm():
    targeting = kuji.learn_targeting(sample_log(planted_rate=0.15), context=FIELDS)
    assert not targeting.has_gain
    assert targeting.rules.rows() == [("everyone", "a", 1.0)]
    assert targeting.verdict.startswith("Targeting shows no gain over giving everyone the leading arm, 'a'.")
    assert targeting.assign_arms({"other": [1, 2]}).to_list() == ["a", "a"]
    assert targeting.importances["importance"].sum() == 0


def test_minimize_on_complementary_rewards_gives_the_same_rules(targeting):
    log = sample_log().with_columns(reward=1 - pl.col("reward"))
    minimized = kuji.learn_targeting(log, context=FIELDS, minimize=True)
    assert minimized.rules.equals(targeting.rules)
    assert minimized.gain == pytest.approx(targeting.gain)
    assert minimized.arms["mean"].to_list() == pytest.approx((1 - targeting.arms["mean"]).to_list())


def test_amounts_scale_the_gain():
    log = sample_log().with_columns(reward=pl.col("reward") * 12.5)
    assert_planted_rule(kuji.learn_targeting(log, context=FIELDS), expected_gain=1.25)


def test_logged_probabilities_remove_the_confounding_of_an_adaptive_log():
    """Later rows have higher rewards, and there b gets most of the phones and a most of the tablets."""
    is_late = np.arange(8_000) >= 4_000
    log = sample_log(
        compute_probabilities=lambda people: np.where(
            (people["device"] == "phone").to_numpy() == is_late, 0.8, 0.2
        )
    ).with_columns(reward=np.random.default_rng(1).binomial(1, np.where(is_late, 0.6, 0.1)))
    assert not kuji.learn_targeting(log, context=FIELDS).has_gain
    assert kuji.learn_targeting(log.with_columns(probability=0.5), context=FIELDS).has_gain


@pytest.mark.parametrize("probability", [0.0, 1e-6])
def test_a_log_without_overlap_is_refused(probability):
    log = sample_log(
        compute_probabilities=lambda people: np.where(people["city"] == "Nara", probability, 0.5)
    )
    with pytest.raises(kuji.KujiError, match="cannot evaluate targeting: arm 'b' has weights that do not"):
        kuji.learn_targeting(log, context=FIELDS)


def test_without_probabilities_only_a_random_assignment_is_accepted():
    assert_planted_rule(kuji.learn_targeting(sample_log().drop("probability"), context=FIELDS))
    log = sample_log(compute_probabilities=lambda people: np.where(people["score"] > 0, 0.8, 0.2))
    with pytest.raises(kuji.KujiError, match="values of 'score': it was not assigned at random"):
        kuji.learn_targeting(log.drop("probability"), context=FIELDS)


def test_a_rare_arm_is_excluded_and_named():
    log = sample_log()
    targeting = kuji.learn_targeting(
        pl.concat([log, log.head(8).with_columns(arm=pl.lit("c"), probability=0.001)]), context=FIELDS
    )
    assert_planted_rule(targeting)
    assert targeting.excluded_arms == {"c": "has fewer than 50 effective outcomes"}


def test_totals_of_clicks_are_read_as_their_outcomes():
    totals = sample_log().group_by("age", "city", "arm").agg(count=pl.len(), clicks=pl.sum("reward"))
    assert_planted_rule(kuji.learn_targeting(totals.sort("age", "city", "arm"), context=["age", "city"]))


def test_missing_values_can_be_a_rule():
    log = sample_log().with_columns(
        score=pl.when((pl.col("age") >= 40) | (pl.col("city") == "Tokyo")).then("score")
    )
    targeting = kuji.learn_targeting(log, context="score")
    assert targeting.assign_arms({"score": [None, 0.3]}).to_list() == ["b", "a"]
    assert targeting.rules["condition"][0] == "score is missing"


@pytest.mark.slow
def test_an_experiment_supplies_its_fields_direction_and_live_arms(tmp_path, clock):
    with kuji.Experiment.create(
        "page",
        ["a", "b", "c"],
        db=str(tmp_path / "kuji.db"),
        context={"plan": str},
        policy="random",
        window="1h",
        sticky=False,
        minimize=True,
        metrics={"sale": {}},
        holdout={"arm": "a", "share": 0.1},
        seed=1,
    ) as experiment:
        with pytest.raises(kuji.KujiError, match="no decisions yet"):
            kuji.learn_targeting(experiment)
        for _ in range(2):
            wave = experiment.assign({"unit": range(600), "plan": ["1", "2"] * 300})
            rewarded = wave.filter((pl.col("plan") == "1") == (pl.col("arm") == "a")).select("decision_id")
            experiment.reward_many(rewarded)
            experiment.reward_many(rewarded, metric="sale")
        experiment.retire_arm("c")
        clock.advance("2h")
        targeting, by_sales = (kuji.learn_targeting(experiment, reward=name) for name in (None, "sale"))
        with pytest.raises(kuji.KujiError, match="'holdout' was unknown before the decision"):
            kuji.learn_targeting(experiment, context="holdout")
    assert targeting.assign_arms({"plan": ["1", "2"]}).to_list() == ["b", "a"]
    assert by_sales.assign_arms({"plan": ["1", "2"]}).to_list() == ["a", "b"]
    assert targeting.excluded_arms == {"c": "is retired or stopped"}
    assert "repeated decisions in the holdout" in targeting.reading
    assert "context 'plan'" in targeting.reading


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "name the columns to target on"),
        ({"context": "cty"}, "did you mean 'city'"),
        ({"context": {"city": float}}, "is not a number"),
        ({"context": {"city": int}}, "must be str or float"),
        ({"context": "age", "max_depth": 0}, "max_depth is 0"),
        ({"context": "age", "where": "arm=a"}, "only 'a' has any"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(kuji.KujiError, match=message):
        kuji.learn_targeting(sample_log(500), **arguments)


@pytest.mark.parametrize(
    ("field", "bins", "expected"),
    [
        (NumericField("x", (1.0, 2.5)), [1], "1 <= x < 2.5"),
        (NumericField("x", (1.0, 2.5)), [1, 2, 3], "(x >= 1 or missing)"),
        (NumericField("x", (1.0, 2.5)), [0, 1, 2], "x is not missing"),
        (CategoricalField("x", ("p", "q")), [0], "x = 'p'"),
        (CategoricalField("x", ("p", "q")), [0, 2], "x != 'q'"),
        (CategoricalField("x", ("p", "q")), [2, 3], "(x not in ('p', 'q') or missing)"),
    ],
)
def test_conditions_describe_their_bins(field, bins, expected):
    assert field.format_condition(np.isin(np.arange(4), bins)) == expected


def test_rules_merge_only_if_their_ranges_are_adjacent():
    fields = [NumericField("x", (1.0, 2.0, 3.0))]
    rules = [Rule({0: np.arange(5) == bin_index}, arm) for bin_index, arm in [(0, 0), (1, 0), (2, 1), (3, 0)]]
    conditions = [rule.format_condition(fields) for rule in merge_rules(rules, fields)]
    assert conditions == ["x < 2", "2 <= x < 3", "x >= 3"]


def test_an_arm_that_was_added_late_is_compared_from_then_on():
    early = sample_log(2_000, seed=1, compute_probabilities=lambda people: np.zeros(len(people)))
    log = pl.concat(
        [
            early.with_columns(probabilities=pl.lit('{"a": 1}')),
            sample_log().with_columns(probabilities=pl.lit('{"a": 0.5, "b": 0.5}')),
        ]
    )
    targeting = kuji.learn_targeting(log, context=FIELDS)
    assert_planted_rule(targeting)
    assert (targeting.outcome_count, targeting.skipped_count) == (8_000, 2_000)


@pytest.mark.slow
def test_output_is_serializable_and_escapes_names():
    log = sample_log().with_columns(pl.col("arm").replace({"b": "<b>$x$"}))
    targeting = kuji.learn_targeting(log, context=["age", "city"])
    assert json.loads(json.dumps(targeting.to_dict(), allow_nan=False))["best_arm"] == "<b>$x$"
    html = targeting._repr_html_()
    assert "data:image/png" in html
    assert "&lt;b&gt;$x$" in html
    assert "<b>" not in html
