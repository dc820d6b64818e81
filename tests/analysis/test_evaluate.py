import json
import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kuji
from kuji import KujiError, evaluate

ONLY_A_IS_REWARDED = {"arm": list("ABCD") * 1000, "reward": [1, 0, 0, 0] * 1000, "probability": [0.25] * 4000}
WEIGHTING_ESTIMATORS = ["ips", "snips"]


def get_values_by_estimator(estimates):
    return dict(estimates.select("estimator", "value").rows())


def sample_arms(rng, shares):
    return (rng.random((len(shares), 1)) > shares.cumsum(axis=1)[:, :-1]).sum(axis=1)


def build_uniform_log(rng, rates, row_count):
    arms = rng.integers(len(rates), size=row_count)
    rewards = rng.random(row_count) < np.array(rates)[arms]
    return {"arm": arms, "reward": rewards, "probability": np.full(row_count, 1 / len(rates))}


@pytest.fixture(scope="module")
def device_log():
    """Phones click a at 80% and b at 10%, desktops the reverse; the log favours a on phones."""
    rng = np.random.default_rng(0)
    is_phone = rng.random(6000) < 0.5
    share = np.where(is_phone, 0.7, 0.5)
    is_a = rng.random(6000) < share
    return pl.DataFrame(
        {
            "device": np.where(is_phone, "phone", "desktop"),
            "arm": np.where(is_a, "a", "b"),
            "probability": np.where(is_a, share, 1 - share),
            "reward": rng.random(6000) < np.where(is_phone == is_a, 0.8, 0.1),
        }
    )


def build_kuji_log(eligible, shares, row_count=400):
    """Return a log in kuji's format, with each arm's rows in proportion to its share. Only b has rewards."""
    arms = [arm for arm, share in shares.items() for _ in range(round(row_count * share))]
    return pl.DataFrame({"arm": arms}).select(
        id=pl.int_range(pl.len()),
        visits=pl.lit("few"),
        arm="arm",
        probability=pl.col("arm").replace_strict(shares),
        reward=(pl.col("arm") == "b").cast(pl.Float64),
        eligible=pl.lit(json.dumps(eligible)),
        probabilities=pl.lit(json.dumps(shares)),
        late=False,
    )


@pytest.mark.parametrize(("target", "true_value"), [("random", 0.25), ({"A": 1}, 1), ({"B": 1.0}, 0)])
def test_a_log_in_which_one_arm_is_always_rewarded(target, true_value):
    estimates = evaluate(ONLY_A_IS_REWARDED, target)
    assert get_values_by_estimator(estimates) == pytest.approx(
        dict.fromkeys(["ips", "snips", "dm", "dr"], true_value)
    )
    assert (estimates["low"] <= true_value).all()
    assert (estimates["high"] >= true_value).all()
    assert "Depends on its model" in estimates.filter(estimator="dm")["note"].item()


def test_an_arm_that_was_never_logged_gets_a_reason_and_no_number():
    log = {"arm": ["A"] * 500, "reward": [1, 0] * 250, "probability": [1.0] * 500, "b": [0.0] * 500}
    estimates = evaluate(log, [{"B": 1}, {"A": 0.5, "B": 0.5}, "thompson"], target_probability="b")
    assert estimates.select("value", "low", "high").null_count().row(0) == (13, 13, 13)
    assert estimates["reason"].str.contains("cannot answer").all()


def test_probabilities_that_do_not_fit_the_rows_are_detected():
    estimates = evaluate(ONLY_A_IS_REWARDED | {"probability": [0.5] * 4000}, "random")
    assert estimates["reason"].str.contains("weights average 0.5").all()


@pytest.mark.parametrize("invalid", [0, -0.2, 1.4])
def test_impossible_probabilities_are_rejected(invalid):
    with pytest.raises(KujiError, match=r"row 2, column 'probability'.*1 more row"):
        evaluate({"arm": list("aba"), "reward": [1, 0, 0], "probability": [0.5, invalid, invalid]}, "random")


@pytest.mark.parametrize(
    ("changes", "options", "problem"),
    [
        ({"impressions": [2, 2], "clicks": [1, 4]}, {}, "row 2, column 'clicks': 4 is more than"),
        ({"clicks": [1, None]}, {}, "row 2, column 'clicks': an empty cell"),
        ({"eligible": ['["a"]', '["a"]']}, {}, "row 2, column 'arm': 'b' is not among"),
        ({"eligible": ['["a"]', "a,b"]}, {}, "row 2, column 'eligible': 'a,b' is not a list"),
        ({}, {"target": {"a": 0.5}}, "add up to 1"),
        ({}, {"target": {"a": 1.5, "b": -0.5}}, "from 0 to 1"),
        ({}, {"target": {"a": [1.0]}}, "1 rows of shares and the log 2"),
        ({}, {"target": np.eye(2)}, "which arm each column"),
        ({}, {"target": None}, "give a target"),
        ({}, {"estimators": "snip"}, "did you mean 'snips'"),
        ({}, {"arms": ["a"]}, "row 2, column 'arm'"),
    ],
)
def test_invalid_input_is_rejected(changes, options, problem):
    log = {"arm": ["a", "b"], "clicks": [1, 0], "probability": [0.5, 0.5]} | changes
    with pytest.raises(KujiError, match=problem):
        evaluate(log, **{"target": "random"} | options)


def test_every_way_of_stating_a_target_agrees_with_the_formulas():
    rng, row_count = np.random.default_rng(1), 70_000  # several chunks
    logged, target = rng.dirichlet([9, 9, 9], row_count), rng.dirichlet([1, 2, 3], row_count)
    arms = sample_arms(rng, logged)
    propensities, target_probabilities = (
        logged[np.arange(row_count), arms],
        target[np.arange(row_count), arms],
    )
    rewards, weights = rng.normal(arms, 1), target_probabilities / propensities
    log = {"arm": arms, "reward": rewards, "propensity": propensities, "new": target_probabilities}
    targets = {"array": target, "frame": pl.DataFrame(target[:, ::-1], ["2", "1", "0"])}
    estimates = evaluate(log, targets, target_probability="new")
    for name in ("array", "frame", "new"):
        values = get_values_by_estimator(estimates.filter(target=name))
        assert values["ips"] == pytest.approx(np.mean(weights * rewards))
        assert values["snips"] == pytest.approx(np.average(rewards, weights=weights))
        assert values["dr"] == (None if name == "new" else pytest.approx(4 / 3, abs=0.03))
    assert estimates["effective_rows"].to_numpy() == pytest.approx(weights.sum() ** 2 / (weights**2).sum())


def test_sums_give_the_same_estimates_as_their_rows():
    sums = {"arm": list("ABCDE"), "count": [1000] * 4 + [0], "reward": [1000, 0, 0, 0, 0]}
    sums["probability"] = [0.25] * 4 + [0]
    from_sums, from_rows = (
        evaluate(log, {"A": 0.7, "B": 0.3}).select(pl.col(pl.Float64)) for log in (sums, ONLY_A_IS_REWARDED)
    )
    assert from_sums.to_numpy() == pytest.approx(from_rows.to_numpy())
    assert "a row for each outcome" in evaluate(sums, "thompson")["reason"].item()


def test_context_selects_shares_by_audience_and_narrows_the_doubly_robust_interval(device_log):
    target = {"device": ["phone", "desktop"], "arm": ["a", "b"], "share": [1, 1]}
    estimates = evaluate(device_log, target, context="device")
    assert estimates["value"].to_numpy() == pytest.approx(0.8, abs=0.04)
    uniform = evaluate(device_log, "random", context="device", estimators=["snips", "dr"])
    snips_width, dr_width = uniform["high"] - uniform["low"]
    assert dr_width < 0.8 * snips_width


def test_the_model_is_not_fitted_on_the_rows_that_it_predicts():
    """With so many contexts, a fit that saw the rows would explain their noise and shrink the interval."""
    rng = np.random.default_rng(2)
    log = build_uniform_log(rng, [0.5, 0.5], 400) | {"shop": rng.integers(200, size=400)}
    estimates = evaluate(log, "random", context={"shop": str}, estimators=["snips", "dr"])
    snips_width, dr_width = estimates["high"] - estimates["low"]
    assert dr_width > 0.97 * snips_width


def test_a_bandit_is_evaluated_by_its_shares_and_not_modified(device_log):
    bandit = kuji.Bandit(["b", "a"], context={"device": str}, policy="thompson:floor=0.2", seed=1)
    bandit.learn_many(device_log.head(8))
    shares = {device: bandit.shares({"device": device}) for device in ("phone", "desktop")}
    rows = device_log.rows()
    expected = np.mean(
        [shares[device][arm] / propensity * reward for device, arm, propensity, reward in rows]
    )
    assert get_values_by_estimator(evaluate(device_log, bandit))["ips"] == pytest.approx(expected)
    assert bandit.shares({"device": "phone"}) == shares["phone"]
    assert bandit.pending == 0


@pytest.mark.parametrize("form", ["text", "nested", "file"])
def test_a_kuji_log_needs_no_flags(form, tmp_path):
    parts = (
        build_kuji_log(["a", "b"], {"a": 0.75, "b": 0.25, "c": 0.0}),
        build_kuji_log(["a", "c"], {"a": 0.5, "c": 0.5}),
    )
    log = pl.concat([*parts, parts[0].head(50).with_columns(reward=None)])
    if form == "nested":
        log = log.with_columns(
            pl.col("eligible").str.json_decode(pl.List(pl.String)),
            pl.col("probabilities").str.json_decode(pl.Struct(dict.fromkeys("abc", pl.Float64))),
        )
    elif form == "file":
        log.write_csv(tmp_path / "log.csv")
        log = tmp_path / "log.csv"
    assert get_values_by_estimator(evaluate(log, "random", estimators=WEIGHTING_ESTIMATORS)) == pytest.approx(
        {"ips": 0.25, "snips": 0.25}
    )
    assert "in 50% of the rows, none" in evaluate(log, {"b": 1}, estimators="ips")["reason"].item()


def test_an_arm_with_probability_zero_in_some_rows_is_detected():
    log = pl.concat(
        [build_kuji_log(None, {"a": 0.5, "b": 0.5}), build_kuji_log(None, {"a": 1.0, "b": 0.0}, row_count=40)]
    )
    reasons = evaluate(log, [{"b": 1}, "thompson"], estimators=["ips", "replay"])["reason"]
    assert "9% of the target's traffic" in reasons[0]
    assert "no chance" in reasons[-1]


@pytest.mark.parametrize("skew", [1, 30])
def test_intervals_cover_at_low_click_rates(skew):
    rng, rates, row_count = np.random.default_rng(3), np.array([0.016, 0.008, 0.01]), 1500
    shares = np.array([1, skew, skew]) / (1 + 2 * skew)
    results = []
    for _ in range(300):
        arms = rng.choice(3, row_count, p=shares)
        log = {"arm": arms, "probability": shares[arms], "reward": rng.random(row_count) < rates[arms]}
        results.append(evaluate(log, "random", estimators=["ips", "snips", "dr"]))
    for estimates in pl.concat(results).partition_by("estimator"):
        assert estimates["value"].null_count() == 0
        assert ((estimates["low"] <= rates.mean()) & (estimates["high"] >= rates.mean())).mean() >= 0.93
        assert (
            skew > 1 or (estimates["high"] - estimates["low"]).mean() < 1.5 * 3.92 * estimates["value"].std()
        )


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.8, 0.2]])
def test_replay_agrees_with_a_direct_run_of_the_policy(shares):
    rng, rates = np.random.default_rng(4), np.array([0.2, 0.6])
    arms = rng.choice(2, 30_000, p=shares)
    log = {"arm": arms, "probability": np.array(shares)[arms], "reward": rng.random(30_000) < rates[arms]}
    (row,) = evaluate(log, "epsilon-greedy:epsilon=0.5").to_dicts()
    assert row["estimator"] == "replay"
    assert row["value"] == pytest.approx(0.75 * 0.6 + 0.25 * 0.2, abs=0.02)
    assert row["effective_rows"] == pytest.approx(30_000 * min(shares), rel=0.05)


def test_replay_uses_context_and_eligibility(device_log):
    with_context, without_context = (
        evaluate(device_log, "thompson", context=fields)["value"].item() for fields in ("device", None)
    )
    assert (with_context, without_context) == pytest.approx((0.79, 0.45), abs=0.04)
    log = pl.concat(
        [build_kuji_log(["a", "b"], {"a": 0.5, "b": 0.5}), build_kuji_log(["a", "c"], {"a": 0.5, "c": 0.5})]
        * 5
    )
    assert evaluate(log.sample(fraction=1, shuffle=True, seed=0), "thompson")[
        "value"
    ].item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("lost_fraction", [0, 0.3])
def test_every_arms_probability_shows_rows_lost_from_an_uneven_log(lost_fraction):
    """The running policy's own weights are all 1, whatever was lost."""
    log = build_kuji_log(None, {"a": 0.8, "b": 0.2}, row_count=5_000)
    log = log.filter((pl.col("arm") == "a") | (pl.col("id") % 10 >= 10 * lost_fraction))
    reasons = evaluate(log, [{"a": 0.8, "b": 0.2}, "thompson"])["reason"]
    assert reasons.str.contains("'b' has 700 outcomes where 940 were due").all()
    assert reasons.null_count() == (0 if lost_fraction else 5)


def test_progress_is_monotonic_and_reaches_the_total():
    calls = []
    evaluate(ONLY_A_IS_REWARDED, ["random", "thompson"], progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1] == (8000, 8000)


@pytest.mark.skipif(not Path(os.environ.get("KUJI_DATA", "-"), "obd").is_dir(), reason="KUJI_DATA is not set")
def test_the_open_bandit_dataset():
    """The values of Open Bandit Pipeline and vw-estimators."""
    directory = Path(os.environ["KUJI_DATA"], "obd")
    shares = directory / "bts_action_dist_all.csv"
    for name, target, expected, effective_rows in [
        ("bts_all", "random", [0.00235964, 0.00233371], 340.4),
        ("random_all", shares, [0.00455288, 0.00477583], 1639.5),
    ]:
        estimates = evaluate(directory / f"{name}.csv.gz", target, estimators=WEIGHTING_ESTIMATORS)
        assert estimates["value"].to_list() == pytest.approx(expected, abs=5e-9)
        assert estimates["effective_rows"][0] == pytest.approx(effective_rows, abs=0.05)
    women = evaluate(directory / "bts_women.csv.gz", "random")
    assert women["value"].is_null().all()
    assert women["reason"].str.contains("only 2.1 .* weighs 21,739").all()


@pytest.mark.parametrize(("counts", "has_estimate"), [([9000, 1000], False), ([5080, 4920], True)])
def test_an_even_log_that_lost_rows_cannot_answer_for_an_even_target(counts, has_estimate):
    log = {"arm": ["a", "b"], "count": counts, "reward": [900, 10], "probability": [0.5, 0.5]}
    result = kuji.evaluate(log, "random")
    assert result["value"].is_not_null().to_list() == [has_estimate] * 4
    assert has_estimate or "'a' got 90.0% of the traffic" in result["reason"][0]


def test_a_variance_lost_to_rounding_leaves_intervals_that_cover():
    for seed in range(5):
        rewards = np.random.default_rng(seed).normal(1e8, 1, 4_000)
        estimates = evaluate({**ONLY_A_IS_REWARDED, "reward": rewards}, [{"A": 1}, "epsilon-greedy"])
        assert ((estimates["low"] < 1e8) & (estimates["high"] > 1e8)).all()


def test_heavy_weights_spread_over_many_arms_leave_a_useful_interval():
    rng, shares = np.random.default_rng(0), np.geomspace(1, 300, 80)
    shares /= shares.sum()
    arms = rng.choice(80, 10_000, p=shares)
    log = {
        "arm": arms,
        "probability": shares[arms],
        "reward": rng.random(10_000) < 0.004 * (shares[arms] > 0.001),
    }
    row = evaluate(log, "random", estimators="snips").row(0, named=True)
    wilson_margin = 1.96**2 / row["effective_rows"]
    assert row["value"] + wilson_margin < row["high"] < row["value"] + 1.6 * wilson_margin


def test_a_randomised_test_needs_no_probabilities():
    readings, totals = [], {"arm": ["a", "b"], "count": [5_020, 4_980], "reward": [251, 498]}
    estimates = evaluate(totals, {"b": 1}, on_read=readings.append)
    assert estimates["value"].to_list() == pytest.approx([0.1] * 4)
    assert "assigned at random" in readings[0]
    uneven = totals | {"count": [9_000, 1_000]}
    with pytest.raises(KujiError, match="fixed_split=True"):
        evaluate(uneven, {"b": 1})
    assert evaluate(uneven, {"b": 1}, fixed_split=True)["value"][0] == pytest.approx(0.498)


@pytest.mark.parametrize("stratum", ["day", "segment"])
def test_inferred_probabilities_follow_periods_and_audiences(stratum):
    totals = {stratum: [1, 1, 2, 2], "arm": list("abab"), "count": [1_000, 1_000, 200, 1_800]}
    estimates = evaluate(totals | {"reward": [100, 100, 40, 360]}, [{"a": 1}, {"b": 1}], fixed_split=True)
    assert estimates.filter(estimator="snips")["value"].to_list() == pytest.approx([0.15, 0.15])


def test_an_adaptive_log_still_needs_probabilities():
    is_second = np.random.default_rng(0).random(4_000) < np.linspace(0.1, 0.9, 4_000)
    with pytest.raises(KujiError, match="probability"):
        evaluate({"arm": is_second * 1, "reward": [0, 1] * 2_000}, "random")


@pytest.mark.parametrize(
    "shares",
    [
        {"arm": ["a", "b"], "device_phone": [1, 0], "device_desktop": [0.25, 0.75]},
        {"arm": ["a", "b"], "phone": [1, 0], "desktop": [0.25, 0.75]},
        {"device": ["phone", "desktop"], "a": [1, 0.25], "b": [0, 0.75]},
    ],
)
def test_shares_may_be_a_cross_table(device_log, shares):
    rows = {"device": ["phone", "desktop", "desktop"], "arm": list("aab"), "share": [1, 0.25, 0.75]}
    assert evaluate(device_log, shares)["value"].equals(evaluate(device_log, rows)["value"])


def test_a_replayed_policy_can_minimize():
    log = build_uniform_log(np.random.default_rng(0), [0.2, 0.6], 4_000)
    assert evaluate(log, "thompson", minimize=True)["value"].item() == pytest.approx(0.2, abs=0.04)


def test_the_direct_methods_interval_includes_its_models_bias():
    # Arm b goes mostly to the audience that clicks, which the log does not name.
    rng = np.random.default_rng(0)
    is_eager = rng.random(20_000) < 0.5
    b_probabilities = np.where(is_eager, 0.9, 0.1)
    is_b = rng.random(20_000) < b_probabilities
    log = {
        "arm": np.where(is_b, "b", "a"),
        "probability": np.where(is_b, b_probabilities, 1 - b_probabilities),
        "reward": rng.random(20_000) < np.where(is_eager, 0.5, 0.1),
    }
    row = kuji.evaluate(log, {"b": 1}, estimators="dm").row(0, named=True)
    assert row["low"] < 0.3 < row["high"]
