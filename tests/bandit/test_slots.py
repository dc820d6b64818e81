import pickle

import numpy as np
import pytest

import kuji
from kuji.bandit.slots import weigh_sums

RATES = [0.6, 0.45, 0.3, 0.15]


def run_pages(bandit, visibilities, page_count, amount=1, seed=1):
    rng = np.random.default_rng(seed)
    for uniforms in rng.random((page_count, len(visibilities))).tolist():
        ranking = bandit.rank(len(visibilities))
        for decision, visibility, uniform in zip(ranking, visibilities, uniforms, strict=True):
            bandit.learn(decision, amount * (uniform < visibility * RATES[decision.arm]))
    return ranking


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"minimize": True}, {"reward": "amount"}], ids=str)
def test_visibilities_and_first_slot_rates_are_recovered(settings):
    amount = 25 if "reward" in settings else 1
    bandit = kuji.Bandit(range(4), policy="epsilon-greedy:epsilon=0.6", seed=1, **settings)
    run_pages(bandit, [1, 0.5, 0.25], 10_000, amount)
    assert bandit.slot_visibilities == pytest.approx([1, 0.5, 0.25], rel=0.15)
    assert (bandit.estimates()["mean"] / amount).to_list() == pytest.approx(RATES, abs=0.06)


@pytest.mark.slow
def test_the_best_arm_goes_to_the_most_seen_slot():
    bandit = kuji.Bandit(range(4), policy="thompson", seed=1)
    ranking = run_pages(bandit, [0.3, 1], 3_000)
    assert [decision.arm for decision in ranking] == [1, 0]
    assert ranking[1].id < ranking[0].id


def test_a_loaded_bandit_keeps_the_slots_of_pending_decisions():
    bandit = kuji.Bandit(range(4), policy="thompson", seed=1)
    run_pages(bandit, [1, 0.5], 100)
    pending = bandit.rank(3)
    loaded = pickle.loads(pickle.dumps(bandit))
    for each in (bandit, loaded):
        each.learn_many({"id": [pending[1].id, each.choose().id], "reward": [0, 1]})
        each.cancel(pending[0])
        assert each.expire() == 1
    assert run_pages(loaded, [1, 0.5], 50) == run_pages(bandit, [1, 0.5], 50)
    assert loaded.estimates().equals(bandit.estimates())


def test_weighted_sums_have_the_first_slots_mean():
    rate, visibility, amount = 0.4, 0.25, 30
    seen_probability = visibility * (1 - rate) / (1 - visibility * rate)  # given no click
    count, total, _ = weigh_sums(seen_probability, 1, visibility * rate, visibility * rate, is_binary=True)
    assert total / count == pytest.approx(rate)
    count, total, _ = weigh_sums(visibility, 1, visibility * rate * amount, 0, is_binary=False)
    assert total / count == pytest.approx(rate * amount)
