import numpy as np
import pytest

import kuji


class FirstEligible:
    def choose(self, context, eligible, rng):
        return eligible[0]

    def learn(self, arm, context, reward):
        pass


def test_regret_with_slots_has_its_closed_form():
    scenario = kuji.Scenario([0.1, 0.2, 0.4], slots=[0.5, 1], horizon=300)
    result = kuji.simulate(scenario, [FirstEligible, "random"], runs=2, seed=1)
    fixed, random = result.summary["regret"] / 300
    assert fixed == pytest.approx((0.4 + 0.5 * 0.2) - (0.5 * 0.1 + 0.2))
    assert random == pytest.approx(0.5 - 1.5 * 0.7 / 3, abs=0.02)
    assert result.arms.filter(policy="FirstEligible")["share"].to_list() == [0.5, 0.5, 0]


def test_caps_starts_and_delays_hold_with_slots():
    arms = {"a": {"rate": 0.9, "cap": 10}, "b": 0.1, "c": 0.1, "d": {"rate": 0.9, "start": 80}}
    scenario = kuji.Scenario(arms=arms, slots=[1, 0.5], horizon=100, delay=3, batch=7)
    pulls = kuji.simulate(scenario, "thompson", runs=2, seed=1).arms["pulls"]
    assert (pulls[0], pulls.sum()) == (10, 200)
    assert 0 < pulls[3] <= 20


def test_news_keeps_its_definition():
    truth = kuji.Scenario.load("news").truth
    live_counts = [sum(arm.start <= t < arm.end for arm in truth.arms.values()) for t in (0, 25_000, 49_999)]
    assert live_counts == pytest.approx([3_000 * 5_000 / 55_000] * 3, abs=1)
    assert (truth.rates.shape, truth.embeddings.shape) == ((1, 6, 3_000), (3_000, 384))
    singular_values = np.linalg.svd(truth.embeddings[:300] - truth.embeddings.mean(axis=0), compute_uv=False)
    assert singular_values[6] > 2 * singular_values[7]  # eight shares that sum to 1


@pytest.mark.slow
def test_auto_learns_the_audiences_tastes_on_news(tmp_path):
    result = kuji.simulate("news", ["random", "auto"], runs=1, horizon=12_000, seed=1)
    random, auto = result.summary["regret"]
    assert auto < 0.55 * random
    result.save(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rates": [0.1, 0.2], "slots": [1, 1, 1]}, "2 eligible arms for 3 slots"),
        ({"rates": [0.1, 0.2], "slots": [1, 1], "window": 5}, "no window"),
        ({"rates": [0.1], "candidates": {"count": 5}}, "give no rates"),
        ({"candidates": {"count": 5, "embeding": 3}}, "embeding"),
    ],
)
def test_an_invalid_scenario_is_refused(settings, message):
    with pytest.raises(kuji.KujiError, match=message):
        kuji.simulate(kuji.Scenario(**settings), "random", runs=1)
