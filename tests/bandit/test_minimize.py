import numpy as np
import pytest

import kuji


def run_rounds(bandit, sample_reward, round_count=300):
    arms = []
    for index in range(round_count):
        decision = bandit.choose()
        bandit.learn(decision, sample_reward(decision.arm, index))
        arms.append(decision.arm)
    return arms


@pytest.mark.parametrize("reward", ["binary", "amount"])
def test_minimizing_equals_maximizing_the_inverted_rewards(reward):
    offset = reward == "binary"
    rng = np.random.default_rng(1)
    costs = {"low": rng.random(300) < 0.1, "high": rng.random(300) < 0.5}
    scale = 1 if offset else 7.5
    minimizer = kuji.Bandit(list(costs), reward=reward, policy="thompson", minimize=True, seed=1)
    maximizer = kuji.Bandit(list(costs), reward=reward, policy="thompson", seed=1)
    arms = run_rounds(minimizer, lambda arm, index: costs[arm][index] * scale)
    assert arms == run_rounds(maximizer, lambda arm, index: offset - costs[arm][index] * scale)
    assert arms.count("low") > 240
    expected = offset - maximizer.estimates()["mean", "high", "low"].to_numpy()
    assert minimizer.estimates()["mean", "low", "high"].to_numpy() == pytest.approx(expected)


def test_minimize_applies_to_tables_expiry_priors_and_saved_files(tmp_path):
    bandit = kuji.Bandit(["a", "b"], policy="thompson:prior=[1,9]", minimize=True)
    bandit.learn_many({"arm": ["a", "b"], "count": [90, 90], "reward": [4, 39]})
    bandit.learn_many({"id": bandit.choose_many(10, eligible=["b"])["id"], "reward": [1] * 10})
    bandit.choose_many(25, eligible=["a"])
    bandit.save(tmp_path / "bandit.kuji")
    loaded = kuji.Bandit.load(tmp_path / "bandit.kuji")
    loaded.expire()
    assert loaded.estimates()["mean"].to_list() == pytest.approx([5 / 125, 50 / 110])
    assert loaded.shares()["a"] > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(("reward", "scale"), [("binary", 1), ("amount", 40)])
def test_auto_minimizes(reward, scale):
    rng, rates = np.random.default_rng(1), {"low": 0.05, "high": 0.3}
    bandit = kuji.Bandit(list(rates), reward=reward, minimize=True, seed=1)
    arms = run_rounds(bandit, lambda arm, _: scale * (rng.random() < rates[arm]), 2000)
    assert arms.count("low") > 1700
    assert bandit.estimates()["mean"][0] == pytest.approx(0.05 * scale, rel=0.4)


def test_minimize_must_be_a_boolean():
    with pytest.raises(kuji.KujiError, match="minimize is 'yes'"):
        kuji.Bandit(["a", "b"], policy="thompson", minimize="yes")
