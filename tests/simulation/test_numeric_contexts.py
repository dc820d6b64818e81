"""Scenarios with numbers in the context."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import kuji

AGE = {"age": {"uniform": [20, 70]}}


def test_fields_follow_their_distributions_in_every_instance():
    context = AGE | {"score": {"normal": [5, 2]}, "device": {"phone": 3, "desktop": 1}}
    rates, repeated = (kuji.Scenario([0.1], context=context, samples=20_000).rates for _ in range(2))
    assert rates.equals(repeated)
    assert len(rates) == 20_000
    assert [rates["age"].min(), rates["age"].max()] == pytest.approx([20, 70], abs=0.1)
    assert [rates["score"].mean(), rates["score"].std()] == pytest.approx([5, 2], abs=0.05)
    assert (rates["device"] == "phone").mean() == pytest.approx(0.75, abs=0.01)


def test_effects_of_numbers_are_slopes_curves_and_steps():
    effects = {
        "age": 0.01,
        "arm:age": {"a": [[30, 0], [50, 1]]},
        "age:device": {"phone": [[40, 0], [40, -2]]},
    }
    context = AGE | {"device": ["phone", "desktop"]}
    rates = kuji.Scenario(arms={"a": {}, "b": {}}, context=context, effects=effects, samples=500).rates
    age, is_phone = pl.col("age"), pl.col("device") == "phone"
    log_odds = (
        0.01 * age + (pl.col("arm") == "a") * ((age - 30) / 20).clip(0, 1) - 2.0 * (is_phone & (age > 40))
    )
    np.testing.assert_allclose(rates["rate"], expit(rates.select(log_odds).to_series().to_numpy()))


def test_rates_by_category_and_changes_ignore_the_numbers():
    scenario = kuji.Scenario(
        arms={"a": {"rate": {"phone": 0.1, "desktop": 0.3}}},
        context=AGE | {"device": ["phone", "desktop"]},
        changes=[{"round": 5, "rates": {"a": 0.5}}],
        samples=50,
    )
    assert set(scenario.rates.select("device", "rate").rows()) == {("phone", 0.1), ("desktop", 0.3)}
    assert (scenario.compute_true_means(5) == 0.5).all()


def test_auto_beats_its_linear_terms_on_a_curve():
    settings = {
        "arms": {"middle": {}, "ends": {}},
        "context": AGE,
        "effects": {"1": -1.5, "arm:age": {"middle": [[20, -1], [45, 1], [70, -1]]}},
        "samples": 5_000,
    }
    curved, linear = (
        kuji.simulate(kuji.Scenario(**settings, **extra), "auto", runs=9, seed=1).runs["regret"].median()
        for extra in ({}, {"terms": ["1", "age"]})
    )
    assert curved < 0.4 * linear


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context": {"age": {"unifrom": [0, 1]}}}, "did you mean 'uniform'"),
        ({"context": {"age": {"uniform": [2, 1]}}}, "minimum, maximum"),
        ({"context": {"age": {"uniform": [1]}}}, "uniform in context field 'age'"),
        ({"context": {"age": {"normal": [0, 0]}}}, "positive standard deviation"),
        ({"context": {"age": {"normal": [0, 1], "uniform": [0, 1]}}}, "one distribution"),
        ({"context": {"device": {"phone": -1}}}, "share of 'phone'"),
        ({"context": {"device": ["phone"]}, "samples": 5}, "samples needs a number"),
        ({"effects": {"age": [[5, 0], [1, 1]]}}, "ascending"),
        ({"effects": {"age": [[5, 0]]}}, "two or more points"),
        ({"effects": {"age": {"20": 1}}}, "effect 'age'"),
        ({"effects": {"age:age": 1}}, "more than one context number"),
    ],
)
def test_an_invalid_number_or_curve_names_its_cause(settings, cause):
    with pytest.raises(kuji.KujiError, match=cause):
        kuji.Scenario(**{"arms": {"a": {}}, "context": AGE, "effects": {"1": 0}, "samples": 9} | settings)
