"""The posteriors that the simulator ends with, against plain NumPy fits of the same history."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import kuji
from kuji.engine.jit import bind
from kuji.policies import parse_policy
from kuji.simulation.job import Job
from kuji.simulation.policy_runner import PolicyRunner


def train_model(policy, horizon):
    scenario = kuji.Scenario.load("ads")
    runner = PolicyRunner(Job(scenario, {}, 1, horizon, 5, 0, 1), parse_policy(policy))
    runner.execute_runs(range(1))
    return runner.simulator.learner.model


def read_history(model):
    design, rows = model.design, model.history.table
    features = np.zeros((rows.row_count, model.weights.shape[1]))
    for row, (context, arm) in enumerate(zip(rows.contexts[: rows.row_count], rows.tags, strict=False)):
        levels = design.first_levels + np.where(design.category_columns >= 0, int(context[0]), 0)
        indices = design.feature_indices[np.ix_(levels, design.arm_levels[:, arm])]
        features[row, indices[indices >= 0]] = 1
    return features, model.history.counts[: rows.row_count], model.history.totals[: rows.row_count]


def test_the_ads_terms_make_34_features_of_rank_25_with_four_on():
    features, counts, _ = read_history(train_model("logistic-thompson:prior_variance=1", 5_000))
    assert features.shape[1] == 34
    assert np.linalg.matrix_rank(features) == 25
    assert set(features.sum(axis=1)) == {4}
    assert counts.sum() == 5_000


def test_rank_one_updates_agree_with_a_direct_solve():
    model = train_model("linear-thompson:prior_variance=1e-3,noise_variance=1e-2", 4_321)
    x, counts, totals = read_history(model)
    covariance = np.linalg.inv((x.T * counts) @ x / 1e-2 + np.eye(34) / 1e-3)
    np.testing.assert_allclose(model.weights[0], covariance @ x.T @ totals / 1e-2, atol=1e-10)
    np.testing.assert_allclose(
        1e-2 * model.covariance_factor[0] @ model.covariance_factor[0].T, covariance, atol=1e-12
    )


@pytest.mark.parametrize("prior_variance", [0.1, 100])
def test_the_laplace_posterior_agrees_with_newton(prior_variance):
    model = train_model(f"logistic-thompson:prior_variance={prior_variance}", 20_000)
    x, counts, totals = read_history(model)
    mode = np.zeros(34)
    for _ in range(50):
        rate = expit(x @ mode)
        hessian = (x.T * counts * rate * (1 - rate)) @ x + np.eye(34) / prior_variance
        mode += np.linalg.solve(hessian, x.T @ (totals - counts * rate) - mode / prior_variance)
    covariance = np.linalg.inv(hessian)
    deviations = np.sqrt(np.einsum("ij,jk,ik->i", x, covariance, x))
    assert np.median(np.abs(x @ (model.weights[0] - mode)) / deviations) < 0.1  # between refits
    bind(model.refit)()
    np.testing.assert_allclose(model.weights[0], mode, atol=1e-6)
    np.testing.assert_allclose(
        model.covariance_factor[0] @ model.covariance_factor[0].T, covariance, rtol=1e-3, atol=1e-5
    )


def test_numbers_in_any_unit_give_the_same_regret():
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 60, 2_000)
    tables = [
        pl.DataFrame({"age": age * unit, "label": np.where(age > 40, "old", "young")}) for unit in (1, 3.2e7)
    ]
    years, seconds = (
        kuji.simulate(kuji.Scenario.from_labels(table), "logistic-thompson", runs=2, seed=1).summary[
            "regret"
        ][0]
        for table in tables
    )
    assert years == pytest.approx(seconds, rel=0.05)
    assert years < 200
