"""Contexts, attributes and batches, against plain NumPy fits."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.special import expit

import kuji
from kuji import Bandit, KujiError
from kuji.engine import dense

Z95 = 1.959964


def standardise_contexts(bandit, contexts):
    scaler = bandit._runtime._learner.model.design.scaler
    return np.column_stack([np.ones(len(contexts)), (contexts - scaler.centres) * scaler.inverse_scales])


@pytest.mark.parametrize("method", ["one by one", "small batches", "one batch"])
def test_the_linear_posterior_agrees_with_a_direct_solve(method):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (12_000, 3)) * [1, 100, 1e-3] + [0, 1e6, 0]
    y = 5 + x @ [1, 0, 900] + rng.normal(size=len(x))
    bandit = Bandit(["a"], context=3, reward="amount", policy="linucb:prior_variance=0.01,noise_variance=2")
    if method == "one by one":
        for context, reward in zip(x, y, strict=True):
            bandit.learn(bandit.choose(context), reward)
    else:
        for part in np.array_split(np.arange(len(x)), 300 if method == "small batches" else 1):
            bandit.learn_many({"arm": ["a"] * len(part), "reward": y[part], "context": x[part]})
    z = standardise_contexts(bandit, x)
    covariance = np.linalg.inv(z.T @ z / 2 + np.eye(4) / 0.01)
    _, count, mean, _, high = bandit.estimates(x[0]).row(0)
    assert count == len(x)
    assert mean == pytest.approx(z[0] @ covariance @ z.T @ y / 2, rel=1e-9)
    assert high - mean == pytest.approx(Z95 * np.sqrt(z[0] @ covariance @ z[0]), rel=1e-6)


@pytest.mark.parametrize("order", ["as it came", "sorted by reward"])
def test_a_compressed_logistic_history_stays_near_the_exact_fit(order):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(110_000, 5))
    y = rng.random(len(x)) < expit(x @ [1, -0.5, 0.2, 0, 0] - 3)
    rows = np.argsort(y) if order == "sorted by reward" else np.arange(len(x))
    bandit = Bandit(["a"], context=5, policy="logistic-thompson:prior_variance=1")
    for part in np.array_split(rows, 1 if order == "sorted by reward" else 20):
        bandit.learn_many({"arm": ["a"] * len(part), "reward": y[part], "context": x[part]})
    z, mode = standardise_contexts(bandit, x), np.zeros(6)
    for _ in range(12):
        rate = expit(z @ mode)
        covariance = np.linalg.inv((z.T * rate * (1 - rate)) @ z + np.eye(6))
        mode += covariance @ (z.T @ (y - rate) - mode)
    for row in range(20):
        score, _, high = (np.log(p / (1 - p)) for p in bandit.estimates(x[row]).row(0)[2:])
        deviation = np.sqrt(z[row] @ covariance @ z[row])
        assert abs(score - z[row] @ mode) < 0.25 * deviation
        assert (high - score) / Z95 == pytest.approx(deviation, rel=0.05)


def test_a_batch_decides_as_single_calls_do(regression_policy, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_500, 4))
    history = {"arm": rng.integers(3, size=len(x)), "reward": rng.random(len(x)) < 0.3, "context": x}
    monkeypatch.setattr(dense, "_TILE_ELEMENTS", 1)
    batched, single = (
        Bandit(range(3), context=4, policy=regression_policy, seed=1, caps={0: 200}) for _ in range(2)
    )
    for bandit in batched, single:
        bandit.learn_many(history)
    frame, decisions = batched.choose_many(x), [single.choose(context) for context in x]
    assert frame["arm"].to_list() == [decision.arm for decision in decisions]
    assert frame["probability"].to_list() == pytest.approx([d.probability for d in decisions], rel=1e-3)
    assert batched.expire() == single.expire()
    assert_frame_equal(batched.estimates(x[0]), single.estimates(x[0]))


def test_polars_pandas_dicts_and_single_calls_agree(regression_policy):
    columns = {
        "city": ["x", None, "y", "x"],
        "zip": [7, 8, 7, 7],
        "vip": [True, False, True, True],
        "age": [1.0, 2.0, None, 4.0],
    }
    history = columns | {"arm": ["a", "b", "a", "b"], "reward": [1, 0, 1, 1]}
    rows = pl.DataFrame(columns).to_dicts()
    results = []
    for kind in pl.DataFrame, lambda table: pd.DataFrame(table).convert_dtypes(), dict:
        bandit = Bandit(
            ["a", "b"],
            context={"city": str, "zip": str, "vip": bool, "age": float},
            policy=regression_policy,
            seed=1,
        )
        bandit.learn_many(kind(history))
        expected = [bandit.shares(row) for row in rows]
        frame = bandit.choose_many(kind(columns))
        assert frame["probability"][0] == expected[0][frame["arm"][0]]
        assert [len(category.codes) for category in bandit._runtime._layout.encoder.categories] == [3, 2, 2]
        results.append(frame)
    assert results[0].equals(results[1])
    assert results[0].equals(results[2])


def test_attributes_predict_an_arm_that_was_never_shown(regression_policy):
    arms = {
        f"{design}{price}": {"design": design, "price": price} for design in "xy" for price in (5, 10, 15)
    }
    rates = [0.5 - 0.02 * arm["price"] + 0.1 * (arm["design"] == "y") for arm in arms.values()]
    bandit = Bandit(arms, policy=regression_policy)
    bandit.learn_many({"arm": list(arms), "reward": np.round(5_000 * np.array(rates)), "count": [5_000] * 6})
    bandit.add_arm("new", {"design": "y", "price": 7.5})
    assert bandit.estimates()["mean"][-1] == pytest.approx(0.45, abs=0.015)
    with pytest.raises(KujiError, match="did you mean 'price'"):
        bandit.add_arm("typo", {"prise": 1})
    assert len(bandit.arms) == 7


def test_arms_with_the_same_attributes_are_told_apart(regression_policy):
    bandit = Bandit({"a": {"design": "x"}, "b": {"design": "y"}}, policy=regression_policy)
    bandit.add_arm("twin", {"design": "x"})
    bandit.learn_many({"arm": ["a", "b", "twin"], "reward": [500, 1_000, 2_000], "count": [5_000] * 3})
    assert bandit.estimates()["mean"].to_list() == pytest.approx([0.1, 0.2, 0.4], abs=0.01)


def test_terms_name_the_features_exactly():
    arms = kuji.combinations(design=["x", "y"], font=["p", "q"])
    bandit = Bandit(arms, context={"who": str}, policy="linear-thompson", terms=["design"])
    bandit.learn_many(
        {"arm": list(arms), "who": list("mmff"), "reward": [100, 300, 0, 0], "count": [1_000] * 4}
    )
    assert bandit.estimates({"who": "f"})["mean"].to_list() == pytest.approx([0.2, 0.2, 0, 0], abs=0.001)
    assert list(bandit.shares({"who": "f"}).values()) == pytest.approx([0.5, 0.5, 0, 0], abs=0.02)


def test_many_categories_stop_growing_the_model(regression_policy):
    bandit = Bandit(["a", "b"], context={"user": str, "device": str}, policy=regression_policy, seed=1)
    rng = np.random.default_rng(0)
    arms, devices = rng.choice(["a", "b"], 20_000), rng.choice(["a", "b"], 20_000)
    bandit.learn_many({"arm": arms, "user": np.arange(20_000), "device": devices, "reward": arms == devices})
    assert bandit._runtime._learner.model.design.declared_feature_count == 1 + 256 + 2
    assert bandit.shares({"user": "stranger", "device": "b"})["b"] > 0.9


def test_summed_amounts_need_their_squares(amount_policy):
    rows = pl.DataFrame({"arm": list("aabbb"), "reward": [0, 30, -5, 0, 7]})
    summed = rows.group_by("arm").agg(
        pl.sum("reward"), count=pl.len(), reward_squares=(pl.col("reward") ** 2).sum()
    )
    first, second = (Bandit(["a", "b"], reward="amount", policy=amount_policy) for _ in range(2))
    with pytest.raises(KujiError, match="reward_squares"):
        first.learn_many(summed.drop("reward_squares"))
    first.learn_many(summed)
    second.learn_many(rows)
    assert_frame_equal(first.estimates(), second.estimates(), rel_tol=1e-4)


@pytest.mark.parametrize("first", [0, 1])
def test_clicks_and_zeros_may_come_in_separate_calls(first, tmp_path):
    rng = np.random.default_rng(0)
    bandit = Bandit(["a"], context=1, policy="logistic-thompson", seed=1)
    made = bandit.choose_many(rng.normal(size=(150_000, 1))).with_columns(reward=rng.random(150_000) < 0.3)
    for decision in made.filter(reward=first)["id"]:
        bandit.learn(decision, first)
    bandit.save(tmp_path / "halfway")
    bandit = Bandit.load(tmp_path / "halfway")
    bandit.learn_many(made.filter(reward=1 - first))
    assert bandit.estimates([0.0])["mean"][0] == pytest.approx(made["reward"].mean(), abs=0.002)
    bandit.learn_many(
        {"arm": ["a"] * 20_000, "reward": made["reward"][:20_000], "x0": rng.normal(size=20_000)}
    )
    assert len(bandit._runtime._learner.model.history.counts) == 2**15
    assert bandit.estimates([0.0])["mean"][0] == pytest.approx(0.3, abs=0.005)


@pytest.mark.parametrize("rows_a_call", [50, 5_000])
def test_a_number_may_drift_or_start_out_missing(rows_a_call):
    day = np.arange(60_000) / 1_000
    year = np.where(day < 6, np.nan, 2015 + np.arange(len(day)) % 11)
    table = pl.DataFrame({"arm": "a", "day": day, "year": year}).fill_nan(None)
    table = table.with_columns(reward=pl.col("day") + pl.col("year").fill_null(2020) - 2020)
    bandit = Bandit(["a"], context={"day": float, "year": float}, reward="amount", policy="linucb")
    for part in table.iter_slices(rows_a_call):
        bandit.learn_many(part)
    assert bandit.estimates({"day": 59, "year": 2024})["mean"][0] == pytest.approx(63, abs=0.5)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (["TRUE"], True),
        ([1], np.True_),
        (np.array([0.1], np.float32), np.float32(0.1)),
        (pd.to_datetime(["2026-01-05"]), datetime.date(2026, 1, 5)),
        (pd.to_datetime(["2026-01-05 10:30"]), pd.Timestamp("2026-01-05 10:30")),
        ([None], pd.NA),
    ],
)
def test_a_category_is_the_same_in_a_table_and_a_dict(column, value):
    bandit = Bandit(["a"], context={"field": str}, policy="ucb")
    bandit.learn_many(pd.DataFrame({"arm": ["a"], "reward": [1], "field": column}))
    assert bandit.estimates({"field": value})["count"][0] == 1


def test_queries_and_refused_batches_use_up_no_categories():
    bandit = Bandit(["a", "b"], context={"field": str}, policy="linucb")
    with pytest.raises(KujiError, match="eligible"):
        bandit.choose_many({"field": np.arange(300)}, eligible=[])
    for value in range(300):
        bandit.shares({"field": value})
    bandit.learn_many({"arm": ["a", "a"], "field": ["x", "y"], "reward": [900, 100], "count": [1_000] * 2})
    assert bandit.estimates({"field": "x"})["mean"][0] == pytest.approx(0.9, abs=0.01)


def test_an_attribute_may_be_called_arm():
    assert kuji.Bandit({"a": {"arm": 1}, "b": {}}).choose().arm in "ab"
