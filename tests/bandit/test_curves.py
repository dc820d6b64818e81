"""Curves and pairs of fields under `auto`: admitted when the data supports them, and only then."""

import io

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.special import expit

import kuji
from kuji import Bandit
from kuji.engine.dispatcher import COMPRESS_HISTORY

FIELDS = {"age": float, "noise": float, "device": str, "audience": str}
ATTRIBUTES = {"a": {"design": "x"}, "b": {"design": "y"}}
ARMS = pytest.mark.parametrize("arms", [["a", "b"], ATTRIBUTES], ids=["plain", "attributes"])
REWARDS = pytest.mark.parametrize("reward", ["binary", "amount"])
MIDDLE = {"age": 45, "noise": 0.0, "device": "0", "audience": "0"}
# Each is where arm "a" has the rate 0.7 and not 0.2, then one context of each kind.
PATTERNS = {
    "curve": (pl.col("age").is_between(35, 55), {}, {"age": 65}),
    "categories": (pl.col("device") == pl.col("audience"), {}, {"device": "1"}),
    "numbers": (
        (pl.col("age") - 45) * pl.col("noise") > 0,
        {"age": 30, "noise": -1},
        {"age": 30, "noise": 1},
    ),
    "mixed": ((pl.col("age") > 45) == (pl.col("device") == "0"), {"age": 62}, {"age": 28}),
}


def sample_history(pattern, row_count=4_000, seed=0):
    rng = np.random.default_rng(seed)
    rows = pl.DataFrame(
        {
            "arm": rng.choice(["a", "b"], row_count),
            "age": rng.uniform(20, 70, row_count),
            "noise": rng.normal(size=row_count),
            "device": rng.choice(["0", "1"], row_count),
            "audience": rng.choice(["0", "1"], row_count),
        }
    )
    rate = pl.when(pl.col("arm") == "b").then(0.45).when(PATTERNS[pattern][0]).then(0.7).otherwise(0.2)
    return rows.with_columns(reward=(rate > pl.Series(rng.random(row_count))).cast(float))


def train_bandit(*batches, arms=("a", "b"), context=FIELDS, **settings):
    bandit = Bandit(arms, context=context, seed=1, **settings)
    for batch in batches:
        bandit.learn_many(batch)
    return bandit


def get_model(bandit):
    return bandit._runtime._learner.model


def assert_pattern_is_learned(bandit, pattern, fields=FIELDS):
    for changes, expected in zip(PATTERNS[pattern][1:], [[0.7, 0.45], [0.2, 0.45]], strict=True):
        context = {name: (MIDDLE | changes)[name] for name in fields}
        assert bandit.estimates(context)["mean"].to_list()[:2] == pytest.approx(expected, abs=0.13)


@ARMS
@REWARDS
@pytest.mark.parametrize("pattern", PATTERNS)
def test_an_effect_that_no_sum_of_linear_terms_describes_is_learned(pattern, arms, reward):
    assert_pattern_is_learned(train_bandit(sample_history(pattern), arms=arms, reward=reward), pattern)


@REWARDS
def test_linear_effects_admit_no_terms(reward):
    rows, rng = sample_history("curve"), np.random.default_rng(1)
    slopes = np.where(rows["arm"] == "a", 0.01, -0.01)
    rates = expit(slopes * (rows["age"].to_numpy() - 45) + 0.3 * (rows["device"] == "0").to_numpy())
    bandit = train_bandit(rows.with_columns(reward=(rng.random(len(rows)) < rates) * 1.0), reward=reward)
    assert get_model(bandit).design.expansion.function_count == 0


@pytest.mark.parametrize("settings", [{"terms": ["1", *FIELDS]}, {"policy": "logistic-thompson"}])
def test_explicit_terms_and_other_policies_stay_linear(settings):
    bandit = train_bandit(sample_history("curve"), **settings)
    rates = np.array([bandit.estimates(MIDDLE | {"age": age})["mean"][0] for age in (25, 45, 65)])
    assert np.diff(np.log(rates / (1 - rates)), 2) == pytest.approx(0, abs=1e-9)


@ARMS
@REWARDS
@pytest.mark.parametrize("pattern", ["curve", "categories"])
def test_an_exact_fit_depends_on_neither_order_nor_batches(pattern, arms, reward):
    rows = sample_history(pattern, 1_500)
    expected, *others = (
        train_bandit(*batches, arms=arms, reward=reward).estimates(MIDDLE)
        for batches in ([rows], [rows[:40], rows[40:700], rows[700:]], [rows.sort("device", "reward", "age")])
    )
    for estimates in others:
        assert_frame_equal(estimates, expected, rel_tol=1e-4)


def test_single_decisions_admit_a_curve():
    bandit, rng = Bandit(["a", "b"], context={"age": float}, seed=1), np.random.default_rng(0)
    for age in rng.uniform(20, 70, 3_000).tolist():
        decision = bandit.choose({"age": age})
        bandit.learn(
            decision, rng.random() < (0.45 if decision.arm == "b" else 0.7 if 35 < age < 55 else 0.2)
        )
    assert [bandit.shares({"age": age})["a"] > 0.5 for age in (25, 45, 65)] == [False, True, False]


@ARMS
@REWARDS
def test_a_compressed_curve_survives_new_categories_arms_and_a_save(arms, reward, tmp_path):
    bandit = train_bandit(sample_history("curve"), arms=arms, reward=reward)
    bandit._runtime._dispatch(COMPRESS_HISTORY, 0, 0.0)
    expected = bandit.estimates(MIDDLE)
    for index in range(6):
        bandit.choose(MIDDLE | {"device": f"new{index}"})
    bandit.add_arm("c", {"design": "z"} if arms is ATTRIBUTES else None)
    assert_frame_equal(bandit.estimates(MIDDLE)[:2], expected, rel_tol=0.02)

    bandit.save(tmp_path / "curve.kuji")
    loaded = Bandit.load(tmp_path / "curve.kuji")
    for each in bandit, loaded:
        each.learn_many(sample_history("curve", 300, seed=1))
    assert_frame_equal(loaded.estimates(MIDDLE), bandit.estimates(MIDDLE), check_exact=True)
    assert_pattern_is_learned(loaded, "curve")


def test_a_term_is_admitted_after_compression():
    bandit = train_bandit(sample_history("curve", 60))
    bandit._runtime._dispatch(COMPRESS_HISTORY, 0, 0.0)
    bandit.learn_many(sample_history("categories"))
    assert_pattern_is_learned(bandit, "categories")


def test_large_batches_of_numbers_learn_and_apply_a_curve():
    fields = {"age": float, "noise": float}
    rows = sample_history("curve", 50_000).drop("device", "audience")
    batched, single = (train_bandit(rows, context=fields, reward="amount") for _ in range(2))
    assert get_model(batched).history.is_compressed
    assert batched.estimates({"age": 45, "noise": 0})["count"].sum() == len(rows)
    assert_pattern_is_learned(batched, "curve", fields)
    contexts = rows.select(*fields)[:300]
    expected = [single.choose(context).probability for context in contexts.to_dicts()]
    assert batched.choose_many(contexts)["probability"].to_list() == pytest.approx(expected, rel=0.01)


def test_missing_tied_and_extreme_numbers_keep_a_curve():
    index = pl.int_range(pl.len())
    age = (
        pl.when(index % 10 == 0)
        .then(None)
        .when(index == 1)
        .then(1e200)
        .otherwise((pl.col("age") + 5) // 10 * 10)
    )
    bandit = train_bandit(sample_history("curve").with_columns(age=age, noise=1.0))
    means = [bandit.estimates(MIDDLE | {"age": age})["mean"][0] for age in (20, 40, 50, 70, -1e250)]
    assert [mean > 0.45 for mean in means[:4]] == [False, True, True, False]
    assert 0 < means[4] < 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("function_count", 10**6), ("function_count", 1), ("columns", 4), ("columns", -2), ("indices", 99)],
)
def test_a_saved_expansion_with_an_invalid_index_is_refused(name, value, tmp_path):
    path = tmp_path / "curve.kuji"
    train_bandit(sample_history("curve", 1_000)).save(path)
    arrays = dict(np.load(io.BytesIO(path.read_bytes())))
    arrays[f"expansion.{name}"][0] = value
    with path.open("wb") as file:
        np.savez(file, **arrays)
    with pytest.raises(kuji.KujiError, match="damaged"):
        Bandit.load(path)
