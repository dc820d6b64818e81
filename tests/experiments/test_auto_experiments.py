"""`auto` in an experiment: pending decisions, change, and the agreement of processes."""

import numpy as np
import pytest

from kuji.experiments.times import MINUTE


def test_auto_learns_from_pending_decisions_but_the_verdict_waits(
    db, clock, create_experiment, reward_decisions
):
    experiment = create_experiment(db, policy="auto", window="2d")
    decisions = experiment.choose_many(4_000)
    clock.advance("1h")
    assert experiment.choose_many(2_000).filter(arm="a").height == pytest.approx(1_000, abs=100)
    for arm, click_count in (("a", 60), ("b", 140)):
        reward_decisions(experiment, decisions.filter(arm=arm)["id"][:click_count])
    assert experiment.shares()["b"] > 0.95
    assert experiment.report().obstacle == "empty"


def test_auto_compares_only_decisions_of_the_same_age(
    sqlite_path, clock, create_experiment, reward_decisions
):
    experiment = create_experiment(sqlite_path, policy="auto", window="2d")
    older = experiment.choose_many(4_096, eligible=["a"])
    clock.advance("1d")
    experiment.choose_many(4_096, eligible=["b"])
    reward_decisions(experiment, older["id"][::10])
    assert experiment.estimates()["mean"][0] == pytest.approx(experiment.estimates()["mean"][1])


@pytest.mark.parametrize("reward", ["binary", "amount"])
def test_auto_notices_a_break_and_every_process_agrees(
    db, clock, create_experiment, open_experiment, reward_decisions, reward
):
    experiment = create_experiment(db, ["a", "b", "c"], policy="auto", context={"device": str}, reward=reward)
    other_process, rng, rates = open_experiment(db), np.random.default_rng(0), {"a": 0.3, "b": 0.2, "c": 0.1}
    for step in range(40):
        rates["a"] = 0.3 if step < 25 else 0.0
        decisions = experiment.choose_many({"device": rng.choice(["phone", "tv"], 300)})
        clicked_ids = decisions.filter(rng.random(300) < decisions["arm"].replace_strict(rates).to_numpy())[
            "id"
        ]
        value = 1 if reward == "binary" else rng.integers(20, 60)
        reward_decisions(experiment, clicked_ids, value=float(value))
        clock.now += 25 * MINUTE
        if step % 3 == 0:
            other_process.shares({"device": "tv"})
        if step == 10 and reward == "amount":
            experiment.reward(clicked_ids[1], 1e5, event="outlier")
        experiment.cancel(decisions["id"][0])
    results = [
        each.estimates({"device": "tv"}).drop("arm").to_numpy() for each in (experiment, other_process)
    ]
    experiment.rebuild()
    for result in results:
        assert result == pytest.approx(
            experiment.estimates({"device": "tv"}).drop("arm").to_numpy(), rel=1e-3, abs=1e-4
        )
    assert experiment.shares({"device": "tv"})["a"] < 0.05
    if reward == "binary":
        [change] = experiment.report().changes
        assert (change.arm, change.period[:13], change.after) == (
            "a",
            "2030-01-07 20",
            pytest.approx(0, abs=0.1),
        )
