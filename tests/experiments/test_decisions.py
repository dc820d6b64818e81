"""Sticky units, request keys, waves, arms and phases."""

import datetime as dt
import math
import subprocess
import sys
import uuid

import numpy as np
import pytest

import kuji
from kuji import report
from kuji.errors import ConflictError, KujiError
from kuji.experiments.commands.group_commit import (
    QueuedCommand,
    commit_separately,
    commit_together,
    execute_command,
)
from kuji.experiments.commands.messages import DecisionCommand, FeedbackEvent


def build_command(units, eligible=None, **options):
    return DecisionCommand(list(units), [None] * len(units), [eligible] * len(units), **options)


def test_sticky_units_keep_their_arms_when_the_shares_change(
    db, clock, create_experiment, open_experiment, reward_decisions, get_totals
):
    experiment, units = create_experiment(db, policy="epsilon-greedy"), {"unit": range(200)}
    first = experiment.choose_many(units)
    assert 70 < len(first.filter(arm="a")) < 130
    reward_decisions(experiment, first.filter(arm="b")["id"])
    clock.advance("2h")
    experiment.close()
    experiment = open_experiment(db)
    assert experiment.shares() == pytest.approx({"a": 0.05, "b": 0.95})
    assert experiment.choose_many(units).equals(first)
    assert experiment.choose(unit=17).id == first["id"][17]
    clock.advance("2h")
    assert sum(count for count, _ in get_totals(experiment.report()).values()) == 200


@pytest.mark.parametrize(
    ("sticky", "expected_counts"), [(True, [1, 1, 1]), ("1d", [1, 1, 2]), (False, [2, 3, 4])]
)
def test_how_long_a_unit_keeps_its_decision(db, clock, create_experiment, sticky, expected_counts):
    experiment = create_experiment(db, sticky=sticky)
    id_sets = [set(experiment.choose_many({"unit": ["u", "u"]})["id"])]
    for duration in ("23h", "2h"):
        clock.advance(duration)
        id_sets.append(id_sets[-1] | {experiment.choose(unit="u").id})
    assert list(map(len, id_sets)) == expected_counts


def test_a_unit_keeps_its_arm_only_while_it_is_live_and_eligible(db, create_experiment):
    experiment = create_experiment(db, list("abc"), caps={"a": 1})
    first = experiment.choose(eligible=["a"], unit="u")
    assert experiment.choose(unit="u") == first  # though the arm is now at its cap
    second = experiment.choose(eligible=["b"], unit="u")
    assert (second.arm, experiment.choose(unit="u")) == ("b", second)
    experiment.retire_arm("b")
    third = experiment.choose(unit="u")
    assert (third.arm, experiment.cancel(unit="u")) == ("c", "cancelled")
    assert experiment.choose(unit="u").id > third.id


def test_a_request_key_repeats_its_response(db, create_experiment, open_experiment):
    experiment = create_experiment(db)
    single, batch = experiment.choose(request="one"), experiment.choose_many(5, request="many")
    assert experiment.choose_many(0, request="none").is_empty()
    experiment.pause()
    other_handle = open_experiment(db)
    assert other_handle.choose(request="one") == single
    assert other_handle.choose_many(5, request="many").equals(batch)
    assert other_handle.choose_many(0, request="none").is_empty()
    with pytest.raises(ConflictError, match="another request"):
        other_handle.choose(unit="u", request="one")
    assert other_handle.status().decisions == 6


def test_waves_reach_each_unit_once_in_random_order(db, create_experiment):
    experiment, units = create_experiment(db), [str(number) for number in range(100)] * 2
    waves = [
        execute_command(experiment.store, build_command(units, wave_size=40, request_digest=str(wave)))
        for wave in range(4)
    ]
    assert [(wave.new_count, wave.remaining_count) for wave in waves] == [(40, 60), (40, 20), (20, 0), (0, 0)]
    assert sorted(row for wave in waves for row in wave.row_indices) == list(range(100))
    assert 30 < np.mean(waves[0].row_indices) < 70
    repeated = execute_command(experiment.store, build_command(units, wave_size=40, request_digest="1"))
    assert (repeated.row_indices, repeated.ids, repeated.is_repeated) == (
        waves[1].row_indices,
        waves[1].ids,
        True,
    )


def test_a_rejected_command_does_not_affect_the_others_in_its_commit(db, create_experiment, open_experiment):
    experiment = create_experiment(db, policy="ucb", caps={"a": 3})
    deleted = create_experiment(experiment.store.database, name="gone")
    deleted.delete()
    earlier = experiment.choose(eligible=["b"])
    partly_valid = DecisionCommand(["p", "q", "r"], [None] * 3, [("a",), ("b",), ()])
    commands = [
        build_command("uv", ("a",)),
        build_command("wx", ("a",)),
        partly_valid,
        build_command("y", ("typo",)),
        build_command("u"),
    ]
    commands += [
        build_command("z", ("a",), request_digest="key"),
        build_command("z", ("a",), request_digest="key"),
        [FeedbackEvent(earlier.id, None, 1.0)],
    ]
    batch = [
        *(QueuedCommand(experiment.store, each) for each in commands),
        QueuedCommand(deleted.store, build_command("u")),
    ]
    experiment.store.load_model()
    commit_together(batch)
    commit_separately(batch[-1:])
    results = [queued.result for queued in batch]
    assert [index for index, each in enumerate(results) if isinstance(each, KujiError)] == [1, 2, 3, 8]
    assert (results[4].ids, results[6].ids, results[7]) == (results[0].ids[:1], results[5].ids, ["counted"])
    assert experiment.log()["unit"].to_list() == [None, "u", "v", "z"]
    for handle in (experiment, open_experiment(db)):
        with handle.store.lock_replica() as replica:
            learner = replica.runtime._learner
            assert learner.arms.decision_counts.tolist() == learner.model.pending_counts[0].tolist() == [3, 1]


def test_a_cap_reached_inside_a_batch_shows_in_the_log(db, create_experiment):
    experiment = create_experiment(db, list("abc"), policy="random", caps={"a": 5, "b": 10})
    assert experiment.choose_many(200)["arm"].value_counts().sort("arm")["count"].to_list() == [5, 10, 185]
    remaining_capacity = {"a": 5, "b": 10, "c": math.inf}
    for arm, probability, eligible in experiment.log()["arm", "probability", "eligible"].rows():
        assert [name for name in remaining_capacity if name in eligible] == [
            name for name in remaining_capacity if remaining_capacity[name]
        ]
        assert probability == pytest.approx(1 / sum(map(bool, remaining_capacity.values())))
        remaining_capacity[arm] -= 1


def test_a_pause_refuses_decisions_but_takes_rewards(db, create_experiment, open_experiment):
    experiment = create_experiment(db)
    decision = experiment.choose()
    open_experiment(db).pause()
    with pytest.raises(ConflictError, match="paused"):
        experiment.choose()
    assert experiment.reward(decision) == "counted"
    experiment.resume()
    assert experiment.choose().id > decision.id


def test_decisions_after_the_finish_are_excluded_from_reports(
    db, clock, create_experiment, reward_decisions, get_totals
):
    experiment = create_experiment(db)
    experiment.choose(eligible=["a"], unit="u")
    experiment.finish("b")
    after_finish = experiment.choose_many({"unit": ["u", "v"]})
    assert after_finish["arm", "probability"].rows() == [("b", 1)] * 2
    for conflicting_call in (lambda: experiment.retire_arm("b"), lambda: experiment.choose(eligible=["a"])):
        with pytest.raises(ConflictError, match="finished"):
            conflicting_call()
    reward_decisions(experiment, after_finish["id"])
    clock.advance("2h")
    assert (get_totals(experiment.report()), len(experiment.log())) == ({"a": (1, 0)}, 3)
    assert experiment.log()["decision_status"].to_list() == ["closed", "finished", "finished"]
    assert report(experiment.log()).arms["arm", "count"].rows() == [("a", 1)]


def test_arms_may_be_numbers(db, clock, create_experiment, open_experiment, get_totals):
    create_experiment(db, [10, 20], caps={10: 1}).add_arm(30)
    experiment = create_experiment(db, [10, 20], caps={10: 1}, exist_ok=True)
    assert [experiment.choose(eligible=[arm]).arm for arm in (10, "20", 30)] == [10, 20, 30]
    assert list(open_experiment(db).shares()) == experiment.log()["arm"].to_list() == [10, 20, 30]
    clock.advance("2h")
    assert get_totals(experiment.report(control=10)) == dict.fromkeys(["10", "20", "30"], (1, 0))


def test_more_arms_than_a_report_allows_still_learn(db, clock, create_experiment, reward_decisions):
    experiment = create_experiment(db, range(302), policy="epsilon-greedy", caps={0: 1, 1: 1, 2: 1})
    decisions = experiment.choose_many(600)
    reward_decisions(experiment, decisions.filter(arm=301)["id"])
    clock.advance("2h")
    experiment.rebuild()
    assert experiment.shares()[301] > 0.9
    assert experiment.log()["probabilities"].is_null().gather([0, -1]).to_list() == [True, False]
    with pytest.raises(ConflictError, match="at most 300 arms"):
        experiment.report()


def test_ids_are_uuids_that_contain_their_timestamp(sqlite_path, clock, create_experiment):
    ids = create_experiment(sqlite_path).choose_many(1_500)["id"].to_list()
    assert ids == sorted(set(ids))
    first = uuid.UUID(ids[0])
    assert (first.version, first.int >> 80) == (7, clock.now // 1_000)


def test_a_seed_repeats_the_draws_but_two_handles_never_share_them(
    sqlite_path, create_experiment, open_experiment
):
    first = create_experiment(sqlite_path).choose_many(60)["arm"].to_list()
    assert create_experiment(sqlite_path, name="same seed").choose_many(60)["arm"].to_list() == first
    assert open_experiment(sqlite_path).choose_many(60)["arm"].to_list() != first


VALID_CONTEXT = {"age": 30, "device": "phone"}
INVALID_CALLS = [
    *(
        (lambda experiment, value=value: experiment.reward(unit="u", value=value), "reward")
        for value in (math.nan, math.inf, "x", 5, -1)
    ),
    *(
        (lambda experiment, age=age: experiment.choose(VALID_CONTEXT | {"age": age}), "age")
        for age in (math.inf, "old")
    ),
    *(
        (lambda experiment, unit=unit: experiment.choose(VALID_CONTEXT, unit=unit), "unit")
        for unit in ("", "x" * 513, 1.5, "\0", "\ud800")
    ),
    *(
        (lambda experiment, at=at: experiment.reward(unit="u", at=at), "at")
        for at in ("yesterday", 1.9e12, math.nan, dt.time())
    ),
    (lambda experiment: experiment.choose({"agee": 30, "device": "phone"}), "agee"),
    (lambda experiment: experiment.choose(VALID_CONTEXT | {"device": "x" * 300_000}), "context"),
    (lambda experiment: experiment.choose(VALID_CONTEXT, ["a", "typo"]), "typo"),
    (lambda experiment: experiment.choose(VALID_CONTEXT, []), "eligible"),
    (lambda experiment: experiment.choose_many({"age": [1, math.inf], "device": ["x", "y"]}), "age"),
    (lambda experiment: experiment.choose_many(-1, VALID_CONTEXT), "number"),
    (lambda experiment: experiment.reward("id", unit="u"), "not both"),
    (lambda experiment: experiment.cancel(), "id or a unit"),
    (lambda experiment: experiment.add_arm("a"), "'a'"),
    (lambda experiment: experiment.retire_arm("typo"), "typo"),
    (lambda experiment: experiment.finish("typo"), "typo"),
    (lambda experiment: experiment.set_cap("a", -1), "cap"),
]


def test_invalid_input_is_rejected_by_name_and_changes_nothing(db, clock, create_experiment):
    experiment = create_experiment(db, policy="random", context={"age": float, "device": str})
    experiment.choose(VALID_CONTEXT, unit="u")
    status, log = experiment.status(), experiment.log()
    for call, field in INVALID_CALLS:
        with pytest.raises(KujiError, match=field):
            call(experiment)
    assert experiment.status() == status
    assert experiment.log().equals(log)


def test_a_vector_of_the_wrong_length_is_refused_by_linucb(sqlite_path, clock, create_experiment):
    experiment = create_experiment(sqlite_path, policy="linucb", context=2)
    with pytest.raises(KujiError, match="context"):
        experiment.choose(np.ones(3))
    experiment.choose(np.ones(2))
    experiment.choose_many(np.eye(2))
    clock.advance("2h")
    assert experiment.estimates(np.ones(2))["count"].sum() == 3


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        *(({"window": window}, "window") for window in (None, 0, "1M", "soon", math.nan, "11000w")),
        ({"sticky": "always"}, "sticky"),
        ({"name": "a/b"}, "name"),
        ({"context": {"unit": str}}, "unit"),
        ({"context": {"age": float}}, "age"),
        ({"history": {"arm": ["typo"], "reward": [1]}}, "typo"),
    ],
)
def test_invalid_settings_create_no_database(sqlite_path, create_experiment, tmp_path, settings, field):
    with pytest.raises(kuji.KujiError, match=field):
        create_experiment(sqlite_path, **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("field", ["time", "*", "^a$"])
def test_a_field_must_be_a_valid_name_for_a_column_of_the_log(sqlite_path, create_experiment, field):
    with pytest.raises(KujiError, match="column of the log"):
        create_experiment(sqlite_path, context={field: str})


def test_deciding_and_rewarding_do_not_import_polars(sqlite_path, create_experiment):
    create_experiment(sqlite_path, context={"device": str}).choose({"device": "phone"})
    code = f"""
import sys, kuji
with kuji.Experiment.open("test", {sqlite_path!r}) as experiment:
    decision = experiment.choose({{"device": "phone"}}, unit="u", request="key")
    print(experiment.reward(decision, at="2199-01-31T09:30:00Z"), experiment.cancel(decision))
print("polars" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["late", "cancelled", "False"]
