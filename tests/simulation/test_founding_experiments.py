"""Regret against separate plain implementations, each value with its own standard error."""

import math

import pytest

import kuji

LINUCB = "linucb:alpha=1,prior_variance=1e-4,noise_variance=600"
LINEAR = "linear-thompson:prior_variance=1e-3,noise_variance=1e-4"


def assert_agrees(values, expected, error):
    own_error = values.std() / math.sqrt(len(values))
    assert abs(values.mean() - expected) < 4 * math.hypot(own_error, error)


@pytest.mark.parametrize(
    ("policy", "reward", "regret", "error", "best_arm_rate"),
    [
        ("random", 1125, 615, 0, 0.10),
        ("epsilon-greedy:epsilon=0.2", 1551, 189.3, 1.1, 0.68),
        ("ucb", 1468, 272.3, 0.5, 0.60),
        ("thompson", 1602, 137.7, 0.5, 0.86),
    ],
)
def test_ten_arms(policy, reward, regret, error, best_arm_rate):
    runs = kuji.simulate("ten-arms", policy, runs=2_000, seed=1).runs
    assert_agrees(runs["regret"], regret, error)
    assert_agrees(runs["reward"], reward, error + 0.3)
    assert_agrees(runs["best_arm_rate"], best_arm_rate, 0.007)


@pytest.mark.parametrize(
    ("policy", "at_5_000", "at_50_000"),
    [
        ("random", (67.5, 0), (675, 0)),
        ("epsilon-greedy:epsilon=0.1", (58.6, 0.2), (417, 4)),
        (LINUCB, (59.3, 0.4), (600, 10)),
        (LINEAR, (60.8, 0.4), (589, 11)),
        ("logistic-thompson:prior_variance=0.1", (62.9, 0.2), (412, 7)),
        ("logistic-thompson:prior_variance=1", (59.2, 0.3), (356, 11)),
    ],
)
def test_ads(policy, at_5_000, at_50_000):
    assert_agrees(kuji.simulate("ads", policy, runs=200, horizon=5_000, seed=1).runs["regret"], *at_5_000)
    assert_agrees(kuji.simulate("ads", policy, runs=30, seed=1).runs["regret"], *at_50_000)


def test_the_true_rates_of_ads():
    rates = kuji.Scenario.load("ads").rates
    assert rates.filter(audience="men_20", arm="e/b/b")["rate"].item() == pytest.approx(0.0241270214177)
    best = rates.group_by("audience", maintain_order=True).max()["rate"]
    assert best.to_list() == pytest.approx([0.039166, 0.047426, 0.035571, 0.043107], abs=1e-6)
