import numpy as np
import pytest

import kuji


def compute_regret_ratio(scenario, policy="auto", reference_policy="thompson", **options):
    ours, theirs = kuji.simulate(scenario, [policy, reference_policy], seed=1, **options).summary["regret"]
    return ours / theirs


def test_it_is_the_default_and_shuts_no_arm_out():
    bandit = kuji.Bandit(["a", "b"])
    bandit.learn_many({"arm": ["a", "b"], "reward": [9_000, 10], "count": [10_000] * 2})
    assert bandit.policy == kuji.Auto()
    assert bandit.shares() == pytest.approx({"a": 0.9995, "b": 0.0005})


def test_it_loses_far_less_than_thompson():
    assert compute_regret_ratio("ten-arms", runs=300) < 0.78


def test_it_pools_what_audiences_have_in_common():
    groups = dict(zip("uvwxyz", [0.5, 0.7, 1, 1.3, 1.6, 2], strict=True))
    arms = {
        str(rate): {"rate": {who: rate * lift for who, lift in groups.items()}}
        for rate in (0.03, 0.04, 0.05, 0.06)
    }
    assert compute_regret_ratio(kuji.Scenario(context={"who": list(groups)}, arms=arms), runs=60) < 0.6


def test_it_stops_exploring_as_the_horizon_nears():
    history = {"arm": ["known", "doubtful"], "reward": [1_000, 8], "count": [10_000, 100]}
    shares = []
    for horizon in (10, 10**6):
        bandit = kuji.Bandit(history["arm"], policy=kuji.Auto(horizon))
        bandit.learn_many(history)
        shares.append(bandit.shares()["doubtful"])
    assert shares[0] < 0.1
    assert shares[1] > 0.9


@pytest.mark.parametrize("spread", [0.1, 1.0])
def test_it_learns_how_far_the_arms_spread(spread):
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-2, spread, 400)
    bandit = kuji.Bandit(range(400))
    clicks = rng.binomial(2_000, 1 / (1 + np.exp(-log_odds)))
    bandit.learn_many({"arm": range(400), "reward": clicks, "count": [2_000] * 400})
    assert np.sqrt(bandit._runtime._learner.model.prior.term_variances[0]) == pytest.approx(
        log_odds.std(), rel=0.15
    )


def test_it_learns_the_noise_that_the_context_leaves():
    rng = np.random.default_rng(0)
    size, arm = rng.uniform(0, 1_000, 6_000), rng.integers(2, size=6_000)
    bandit = kuji.Bandit(range(2), context={"size": float}, reward="amount")
    bandit.learn_many({"arm": arm, "size": size, "reward": size + arm + rng.normal(size=6_000)})
    expected_noise = np.sqrt(1 + size.var() / 6_000)  # one outcome's worth of the total variance stays in
    assert bandit._runtime._learner.model.get_noise_scale() == pytest.approx(expected_noise, rel=0.05)
    assert bandit.shares({"size": 500})[1] > 0.99
