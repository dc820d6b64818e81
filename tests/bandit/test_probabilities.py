import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import kuji
from kuji import Bandit

ADS = kuji.combinations(design=["x", "y", "z"], font=["p", "q"])


def get_thompson_shares(clicks, trials, prior=(1, 1)):
    bandit = Bandit(range(len(clicks)), policy=kuji.Thompson(prior))
    bandit.learn_many({"arm": range(len(clicks)), "reward": clicks, "count": trials})
    return bandit, np.array(list(bandit.shares().values()))


def compute_exact_probabilities(a, b):
    def compute_probability(arm):
        def compute_other_cdfs(quantile):
            return np.delete(special.betainc(a, b, special.betaincinv(a[arm], b[arm], quantile)), arm).prod()

        return integrate.quad(
            compute_other_cdfs, 0, 1, epsabs=1e-5, points=[1e-3, 0.1, 0.5, 0.9, 0.999], full_output=True
        )[0]

    return [compute_probability(arm) for arm in range(len(a))]


def test_thompson_logs_the_probability_of_being_best():
    bandit, shares = get_thompson_shares([30, 20], [100, 100])
    assert shares[0] == pytest.approx(0.9476, abs=3e-4)
    decisions = [bandit.choose() for _ in range(5_000)]
    assert np.mean([decision.arm == 0 for decision in decisions]) == pytest.approx(0.948, abs=0.012)
    assert sum(1 / d.probability for d in decisions if d.arm == 1) == pytest.approx(5_000, rel=0.2)


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 5, 40, 3_000, 10**6]), st.sampled_from([0, 0.001, 0.05, 0.055, 1])),
        min_size=2,
        max_size=6,
    ),
    st.sampled_from([(1, 1), (0.5, 0.5), (2, 98)]),
)
def test_the_argmax_quadrature_agrees_with_adaptive_quadrature(arms, prior):
    trials = np.array([count for count, _ in arms])
    clicks = np.round(trials * [rate for _, rate in arms])
    _, shares = get_thompson_shares(clicks, trials, prior)
    assert shares == pytest.approx(
        compute_exact_probabilities(prior[0] + clicks, prior[1] + trials - clicks), abs=1e-3
    )


def test_the_argmax_quadrature_holds_for_many_arms():
    clicks = np.array([8] + [5] * 999)
    _, shares = get_thompson_shares(clicks, [100] * 1_000)
    exact = stats.beta(9, 93).expect(lambda rate: stats.beta(6, 96).cdf(rate) ** 999, points=[0.15, 0.2])
    assert shares[0] == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("policy", ["linear-thompson", "logistic-thompson"])
@pytest.mark.parametrize("arms", [ADS, list(ADS)])
def test_shares_are_those_of_drawing_from_the_posterior(policy, arms):
    history = {
        "arm": list(ADS),
        "reward": [9, 12, 6, 10, 2, 1],
        "count": [50, 60, 40, 45, 30, 4],
        "who": ["x"] * 6,
    }
    drawn, weighed = (
        Bandit(arms, context={"who": str}, policy=policy, seed=1, probabilities=p) for p in (False, True)
    )
    for bandit in drawn, weighed:
        bandit.learn_many(history)
    chosen = drawn.choose_many(100_000, {"who": "x"})["arm"]
    shares = weighed.shares({"who": "x"})
    assert shares == pytest.approx({arm: (chosen == arm).mean() for arm in ADS}, abs=0.015)
    decision = weighed.choose({"who": "x"})
    assert decision.probability == shares[decision.arm]


@pytest.mark.parametrize("arms", [ADS, list(ADS)])
def test_inverse_probability_estimates_are_unbiased(policy, add_settings, arms):
    """The floor keeps every probability above zero, and the weights small enough to test."""
    rates = dict(zip(ADS, [0.2, 0.3, 0.25, 0.35, 0.1, 0.3], strict=True))
    rng, errors = np.random.default_rng(0), {arm: [] for arm in ADS}
    for seed in range(8):
        bandit = Bandit(arms, policy=add_settings(policy, "floor=0.05"), seed=seed)
        for _ in range(2_500):
            decision = bandit.choose()
            bandit.learn(decision, reward := rng.random() < rates[decision.arm])
            for arm, rate in rates.items():
                errors[arm].append((decision.arm == arm) * reward / decision.probability - rate)
    for arm in ADS:
        assert abs(np.mean(errors[arm])) < 4.5 * stats.sem(errors[arm])


@pytest.mark.parametrize("attributes", [{}, {"design": ["x", "y"], "font": ["p", "q"]}])
def test_a_bandit_earns_what_the_simulator_says(policy, play_rounds, attributes):
    rates = dict(zip(["x/p", "x/q", "y/p", "y/q"], [0.2, 0.3, 0.35, 0.45], strict=True))
    scenario = kuji.Scenario(attributes=attributes, arms=rates)
    simulated = kuji.simulate(scenario, policy, runs=2_000, horizon=700, seed=1).runs["regret"].to_numpy()
    arms, regrets = kuji.combinations(**attributes) if attributes else list(rates), []
    for seed in range(100):
        log = play_rounds(Bandit(arms, policy=policy, seed=seed), 700, lambda arm, _: rates[arm], seed=seed)
        regrets.append(sum(0.45 - rates[decision.arm] for _, decision in log))
    assert abs(np.mean(regrets) - simulated.mean()) < 4 * math.hypot(
        simulated.std() / 10, stats.sem(simulated)
    )


def test_epsilon_greedy_after_eligibility_and_floor():
    bandit = Bandit(list("abcd"), policy="epsilon-greedy:epsilon=0.3,floor=0.1")
    bandit.learn_many({"arm": list("abcd"), "reward": [9, 5, 5, 1], "count": [10] * 4})
    explored = (0.1 + 0.9 * 0.3) / 3
    expected = {"a": 0, "b": explored + 0.9 * 0.7 / 2, "c": explored + 0.9 * 0.7 / 2, "d": explored}
    assert bandit.shares(eligible=["b", "c", "d"]) == pytest.approx(expected)


def test_rank_gives_each_probability_after_the_positions_before(policy):
    bandit = Bandit(list("abcd"), policy=policy, seed=1)
    bandit.learn_many({"arm": list("abcd"), "reward": [9, 5, 6, 1], "count": [30] * 4})
    counts, probabilities = Counter(), {}
    for _ in range(600):
        ranking = bandit.rank(3)
        arms = tuple(decision.arm for decision in ranking)
        assert len(set(arms)) == 3
        counts[arms] += 1
        probabilities[arms] = math.prod(decision.probability for decision in ranking)
        for decision in ranking:
            bandit.cancel(decision)
    assert {arms: count / 600 for arms, count in counts.items()} == pytest.approx(probabilities, abs=0.07)
    with pytest.raises(kuji.KujiError, match="only 2 are eligible"):
        bandit.rank(3, eligible=["a", "b"])
    assert bandit.pending == 0


def test_queries_change_no_decision(policy, play_rounds):
    watched, plain = (Bandit(list("abc"), policy=policy, seed=1) for _ in range(2))

    def query_bandit(rng):
        watched.shares()
        watched.estimates()

    assert play_rounds(watched, 400, lambda *_: 0.3, query_bandit) == play_rounds(plain, 400, lambda *_: 0.3)
