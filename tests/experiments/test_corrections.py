"""After late rewards and cancellations, the model is the one that the final log gives."""

import contextlib
import uuid
from itertools import product

import numpy as np
import polars as pl
import pytest

import kuji
from kuji.bandit.runtime import BanditRuntime
from kuji.experiments.commands.group_commit import execute_command
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.db.database import Database
from kuji.policies import parse_policy
from kuji.spec import Spec
from kuji.tables import Table

ARMS, HALF_LIFE = ["a", "b", "c"], 64  # at 64, weights decay with every decision


@pytest.fixture(scope="module")
def shared_database(tmp_path_factory):
    with contextlib.closing(Database(tmp_path_factory.mktemp("shared") / "kuji.db", create=True)) as database:
        yield database


def generate_traffic(experiment, clock, fields, is_binary):
    """Make three waves of decisions, each followed by rewards and cancellations for any so far."""
    rng, ids = np.random.default_rng(0), []
    for wave in range(3):
        columns = {"device": rng.choice(["phone", "desktop"], 40), "age": rng.choice([20.0, 30.0, 50.0], 40)}
        ids += experiment.choose_many({name: columns[name] for name in fields} or 40)["id"].to_list()
        clock.advance("40m")
        values = [None, None, 0.0, *([1.0] * 17 if is_binary else rng.exponential(30, 17))]
        events = [FeedbackEvent(rng.choice(ids), None, value, str(wave), clock.now) for value in values]
        execute_command(experiment.store, events)
    clock.advance("1d")
    experiment.shares({name: columns[name][0] for name in fields})
    events = [
        FeedbackEvent(each, None, value) for each, value in zip(ids[::20], [None, 1.0] * 3, strict=True)
    ]
    execute_command(experiment.store, events)


def compute_expected_estimates(log, policy, fields, reward, half_life, context):
    """Return the estimates of a learner that gets each final outcome once, at its closed-form weight."""
    runtime = BanditRuntime(Spec.create(ARMS, context=fields, reward=reward, policy=policy))
    weights = 0.5 ** (np.arange(len(log))[::-1] / (half_life or np.inf))
    log = log.with_columns(weight=weights).filter(decision_status="closed")
    rows = runtime.contexts.encode_table(Table(log))
    weights, rewards = log["weight"].to_numpy().copy(), log["reward"].to_numpy()
    arms = np.array([ARMS.index(arm) for arm in log["arm"]])
    runtime.learn_history(rows, arms, weights, weights * rewards, weights * rewards**2)
    runtime.contexts.set_context(context)
    return runtime.compute_estimates()


def assert_corrections_match_log(db, clock, policy, half_life, has_context, reward):
    parsed_policy = parse_policy(policy)
    fields = (
        ({"device": str, "age": float} if parsed_policy.uses_terms else {"device": str})
        if has_context
        else {}
    )
    context = {name: {"device": "phone", "age": 30}[name] for name in fields}
    policy_with_decay = parse_policy(policy, half_life=half_life) if half_life else policy
    settings = {"policy": policy_with_decay, "context": fields, "reward": reward, "seed": 1}
    experiment = kuji.Experiment.create(uuid.uuid4().hex, ARMS, window="1h", db=db, **settings)
    generate_traffic(experiment, clock, fields, reward == "binary")
    all_estimates = [experiment.estimates(context)]
    experiment.close()
    all_estimates.append(kuji.Experiment.open(experiment.name, db).estimates(context))
    experiment.rebuild()
    all_estimates.append(experiment.estimates(context))
    log = experiment.log()
    assert log["late"].sum() > 5
    expected = (
        compute_expected_estimates(log, policy, fields, reward, half_life, context).drop("arm").to_numpy()
    )
    for estimates in all_estimates:
        assert estimates.drop("arm").to_numpy() == pytest.approx(
            expected, rel=2e-3 if parsed_policy.uses_terms else 1e-9
        )


@pytest.mark.parametrize("has_context", [False, True], ids=["plain", "context"])
def test_every_policy_corrects_its_outcomes(shared_database, clock, policy, has_context):
    parsed_policy = parse_policy(policy)
    rewards = ["binary"] if parsed_policy.name == "logistic-thompson" else ["binary", "amount"]
    for reward, half_life in product(
        rewards, [None, HALF_LIFE] if hasattr(parsed_policy, "half_life") else [None]
    ):
        assert_corrections_match_log(shared_database, clock, policy, half_life, has_context, reward)


@pytest.mark.parametrize(("policy", "reward"), [("thompson", "amount"), ("auto", "binary")])
def test_corrections_match_the_log_on_postgres(postgres, clock, policy, reward):
    with contextlib.closing(Database(postgres, create=True)) as database:
        assert_corrections_match_log(database, clock, policy, HALF_LIFE, True, reward)


def test_logistic_model_learns_a_rate_from_late_clicks_alone(db, clock, create_experiment, reward_decisions):
    experiment = create_experiment(db, ["a"], policy="logistic-thompson")
    ids = experiment.choose_many(1_000)["id"]
    clock.advance("1d")
    for start in range(0, 100, 10):
        experiment.choose()
        reward_decisions(experiment, ids[start : start + 10], [clock.now] * 10)
    assert experiment.estimates()["mean"][0] == pytest.approx(0.1, abs=0.002)


@pytest.mark.parametrize("timely_click_rate", [0, 0.01], ids=["none_in_time", "some_in_time"])
def test_logistic_model_learns_late_clicks_beyond_its_history_capacity(
    sqlite_path, clock, create_experiment, reward_decisions, timely_click_rate, monkeypatch
):
    """With some timely clicks the history is compressed near a rate of 1%, which the late ones then raise."""
    monkeypatch.setattr("kuji.engine.models.history._MAX_INITIAL_ELEMENTS", 2**12)  # for 4,096 rows
    experiment = create_experiment(sqlite_path, ["a"], policy="logistic-thompson", context={"age": float})
    rng = np.random.default_rng(0)
    decisions = experiment.choose_many({"age": rng.normal(40, 10, 5_000)}).with_columns(
        uniform=rng.random(5_000)
    )
    reward_decisions(experiment, decisions.filter(pl.col("uniform") < timely_click_rate)["id"])
    clock.advance("1d")
    with experiment.store.lock_replica() as replica:
        assert replica.runtime._learner.model.history.is_compressed == bool(timely_click_rate)
    for late_clicks in decisions.filter(pl.col("uniform").is_between(timely_click_rate, 0.1)).iter_slices(
        250
    ):
        reward_decisions(experiment, late_clicks["id"], [clock.now] * len(late_clicks))
        experiment.choose({"age": 40})
    assert experiment.estimates({"age": 40})["mean"][0] == pytest.approx(
        (decisions["uniform"] < 0.1).mean(), abs=0.003
    )


@pytest.mark.parametrize("settings", ["", ",floor=0.2", ",half_life=20"])
def test_ab_test_keeps_the_leader_of_its_even_split(db, clock, create_experiment, reward_decisions, settings):
    experiment = create_experiment(db, policy=f"ab-test:explore=100{settings}")
    even_split = experiment.choose_many(100)
    reward_decisions(experiment, even_split.filter(arm="b")["id"][-5:])
    clock.advance("2h")
    reward_decisions(experiment, experiment.choose_many(1_000).filter(arm="a")["id"])
    clock.advance("2h")
    assert experiment.shares()["b"] >= 0.9
    reward_decisions(
        experiment, even_split.filter(arm="a")["id"], [clock.now] * len(even_split.filter(arm="a"))
    )
    assert experiment.shares()["a"] >= 0.9
    experiment.rebuild()
    assert experiment.shares()["a"] >= 0.9


def test_history_trains_the_model_and_is_excluded_from_reports(
    db, clock, create_experiment, open_experiment, get_totals
):
    history = {"arm": ["a", "b"], "count": [1_000, 1_000], "reward": [50, 100]}
    experiment, bandit = create_experiment(db, history=history), kuji.Bandit(["a", "b"], policy="thompson")
    bandit.learn_many(history)
    experiment.rebuild()
    for handle in (experiment, open_experiment(db)):
        assert handle.estimates().equals(bandit.estimates())
        assert (get_totals(handle.report()), len(handle.log())) == ({}, 0)


def test_an_arm_added_later_gets_the_same_estimate_in_every_auto_replica(
    sqlite_path, clock, create_experiment, open_experiment, reward_decisions
):
    experiment = create_experiment(sqlite_path, policy="auto")
    earlier_handle = open_experiment(sqlite_path)
    earlier_handle.shares()
    reward_decisions(experiment, experiment.choose_many(300)["id"][:30])
    clock.advance("2h")
    experiment.add_arm("c")
    reward_decisions(experiment, experiment.choose_many(40, eligible=["c"])["id"][:20])
    clock.advance("2h")
    all_estimates = [
        handle.estimates()["mean"].to_list()
        for handle in (experiment, earlier_handle, open_experiment(sqlite_path))
    ]
    assert all_estimates[1:] == [pytest.approx(all_estimates[0], rel=1e-3)] * 2
    assert all_estimates[0][2] > 0.4
