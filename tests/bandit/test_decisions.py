"""Ids, caps, added and retired arms, and decay."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kuji
from kuji import Bandit, KujiError
from kuji.bandit import tracking


def create_bandit(**settings):
    return Bandit(["a", "b"], **{"policy": "epsilon-greedy", "seed": 1} | settings)


def test_a_decision_is_settled_once():
    one = create_bandit()
    first, second, third = one.choose(), one.choose(), one.choose()
    one.learn(str(first.id), True)
    one.cancel(np.int64(second.id))
    assert one.expire() == 1
    for decision in first, second, third, create_bandit(seed=2).choose(), 10**30:
        with pytest.raises(KujiError, match="not pending"):
            one.learn(decision, 1)
    assert one.estimates().select(pl.sum("count"), clicks=(pl.col("count") * pl.col("mean")).sum()).row(
        0
    ) == (2, 1)


@given(
    st.lists(st.tuples(st.integers(0, 400), st.floats(0, 1)), max_size=8), st.randoms(use_true_random=True)
)
def test_outcomes_reach_their_own_arm_and_context_in_any_order(steps, random):
    one, pending = create_bandit(context={"who": str}, reward="amount"), {}
    pay = {("a", "x"): 1.0, ("a", "y"): 2.0, ("b", "x"): 3.0, ("b", "y"): 4.0}
    for count, settled in steps:
        people = random.choices("xy", k=count)
        if count % 2:
            made = one.choose_many({"who": people}).select("id", "arm").rows()
        else:
            made = [(d.id, d.arm) for d in (one.choose({"who": who}) for who in people)]
        pending |= {decision: pay[arm, who] for (decision, arm), who in zip(made, people, strict=True)}
        for decision in random.sample(list(pending), int(settled * len(pending))):
            one.learn(decision, pending.pop(decision))
        assert one.pending == len(pending)
    one.learn_many({"id": list(pending), "reward": list(pending.values())})
    for who in "xy":
        for arm, count, mean, *_ in one.estimates({"who": who}).rows():
            assert count == 0 or mean == pay[arm, who]


def test_a_batch_of_ids_is_all_or_nothing():
    one = create_bandit()
    made = one.choose_many(3).with_columns(reward=1)
    swapped = made.with_columns(pl.col("arm").replace({"a": "b", "b": "a"}))
    for table, cause in (
        (pl.concat([made, made[:1]]), "twice"),
        (made.with_columns(pl.col("id") + 1), "not a pending"),
        (swapped, "that decision's arm"),
    ):
        with pytest.raises(KujiError, match=cause):
            one.learn_many(table)
    assert one.pending == 3
    one.learn_many(made.reverse())
    assert one.pending == 0


def test_caps_count_pending_decisions_and_cancelling_frees_them(policy):
    one = create_bandit(policy=policy, caps={"a": 30, "b": 70})
    with pytest.raises(KujiError, match="requested 101 decisions, but `caps` allows only 100"):
        one.choose_many(101)
    made = one.choose_many(100)
    assert (made["arm"] == "a").sum() == 30
    assert made["probability"][-1] == 1
    with pytest.raises(KujiError, match="at its cap"):
        one.choose()
    one.cancel(made.filter(arm="a")["id"][0])
    assert one.choose().arm == "a"
    one.set_cap("b", None)
    assert one.shares() == {"a": 0, "b": 1}


def test_a_retired_arm_keeps_its_outcomes_and_can_return(policy):
    one = create_bandit(policy=policy)
    decision = one.choose(eligible=["a"])
    one.retire_arm("a")
    one.add_arm("c", cap=2)
    one.learn(decision, 1)
    assert one.arms == list(one.shares()) == ["b", "c"]
    assert one.choose(eligible=["a", "b"]).arm == "b"
    with pytest.raises(KujiError, match="already exists"):
        one.add_arm("b")
    one.add_arm("a")
    assert one.estimates()["count"].to_list() == [1, 0, 0]
    assert one.choose(eligible=["a"]).arm == "a"


def test_pending_decisions_have_a_limit(monkeypatch):
    monkeypatch.setattr(tracking, "MAX_PENDING", 300)
    one = create_bandit()
    for _ in range(300):
        one.choose()
    with pytest.raises(KujiError, match="at most 300 decisions can be pending"):
        one.choose()
    one.expire()
    assert len(one.choose_many(300)) == 300


def test_an_outcome_counts_half_after_a_half_life(adaptive_policy, add_settings):
    one = create_bandit(policy=add_settings(adaptive_policy, "half_life=640"))
    one.learn_many({"arm": ["a"] + ["b"] * 639, "reward": [1] * 640})
    assert one.estimates()["count"][0] == pytest.approx(0.5)


def test_rows_of_counts_decay_equally():
    one = create_bandit(policy="epsilon-greedy:half_life=1000")
    one.learn_many({"arm": ["a", "b"], "reward": [1_000, 2_000], "count": [10_000, 10_000]})
    assert one.estimates()["count"].to_list() == pytest.approx([500 / np.log(2)] * 2, rel=1e-3)
    assert one.estimates()["mean"].to_list() == pytest.approx([0.1, 0.2])


def test_an_ab_test_keeps_its_winner():
    one = create_bandit(policy="ab-test:explore=100")
    made = one.choose_many(100)
    assert set(made["probability"]) == {0.5}
    one.learn_many(made.with_columns(reward=pl.col("arm") == "b"))
    assert set(one.choose_many(1_000)["arm"]) == {"b"}
    one.expire()
    one.learn_many({"arm": ["a"], "reward": [500], "count": [500]})
    assert one.shares() == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"arms": []}, "arms is empty"),
        ({"arms": "abc"}, "arms must be a list"),
        ({"arms": ["a", "a"]}, "listed twice"),
        ({"arms": ["a", 1]}, "all text or all whole numbers"),
        ({"arms": {"a": {"price": 1}, "b": {"price": "low"}}, "policy": "linucb"}, "price of arm 'b'"),
        ({"arms": {"a": {"price": float("nan")}}}, "price of arm 'a'"),
        ({"context": {"age": float}, "policy": "ucb"}, "numeric context field 'age'"),
        ({"context": {"tags": list}}, "'tags' must be str"),
        ({"reward": "revenue"}, "unknown reward"),
        ({"reward": "amount", "policy": "logistic-thompson"}, "needs binary rewards"),
        ({"caps": {"c": 5}}, "unknown arm in caps"),
        ({"caps": {"a": -5}}, "cap of arm 'a'"),
        ({"policy": "linucb", "context": {"who": str}, "terms": ["woh"]}, "did you mean 'who'"),
        ({"policy": "ucb", "terms": ["1"]}, "ucb has none"),
        ({"policy": "linucb", "arms": range(1_000), "context": 1_000}, "the limit for 1,000 arms"),
        ({"policy": "linucb:noise_variance=0"}, "noise_variance"),
        ({"policy": "epsilon-greedy:epsilon=1.5"}, "epsilon"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_settings_are_refused_at_creation(settings, cause):
    with pytest.raises(KujiError, match=cause):
        kuji.Bandit(**{"arms": ["a", "b"]} | settings)


@pytest.mark.parametrize("eligible", [[False, True], np.array([False, True]), {0: False, 1: True}])
def test_a_mask_is_not_taken_for_numbered_arms(eligible):
    with pytest.raises(KujiError, match="not True or False"):
        Bandit(range(2), policy="ucb").choose(eligible=eligible)
