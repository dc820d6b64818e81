"""An undo gives the log, the model and the report of an experiment that never had the import."""

import os
import random
import signal

import polars as pl
import pytest

from kuji.errors import ConflictError, NotFoundError
from kuji.experiments import chunks
from kuji.experiments.commands import undo
from kuji.experiments.commands.imports import execute_import
from kuji.experiments.ingest.feedback_tables import RewardOptions, read_rewards
from kuji.experiments.store import ExperimentStore
from kuji.experiments.transaction import Transaction

UNITS = [f"user-{number}" for number in range(40)]


def describe_experiment(experiment, context=None):
    report = experiment.report()
    return {
        "log": experiment.log().drop("id").rows(),
        "estimates": experiment.estimates(context).with_columns(pl.col(pl.Float64).round(6)).rows(),
        "report": report.arms.with_columns(pl.col(pl.Float64).round(6)).rows(),
        "tallies": report.tallies,
    }


def generate_step(rng, start_time, is_binary):
    """Return a function that sends a random import or single event to an experiment."""
    units = rng.sample(UNITS, rng.randint(4, 15))
    kind = rng.choices(["rewards", "cancellations", "reward", "cancel"], [4, 1, 6, 1])[0]
    times = [start_time / 1e6 + rng.choice([60, 5_000]) for _ in units]  # timely or late
    events = [None if is_binary else f"order-{rng.randrange(3)}" for _ in units]
    values = [rng.choice([0, 1, 1]) * (1 if is_binary else rng.randint(1, 50)) for _ in units]
    table = {
        "unit": [*units, "nobody"],
        "reward": [*values, 1],
        "at": [*times, None],
        "order": [*events, None],
    }
    return {
        "rewards": lambda experiment: experiment.reward_many(table, event="order"),
        "cancellations": lambda experiment: experiment.cancel_many({"unit": units[:4]}),
        "reward": lambda experiment: experiment.reward(unit=units[0], value=1, event=events[0], at=times[0]),
        "cancel": lambda experiment: experiment.cancel(unit=units[0]),
    }[kind]


@pytest.mark.parametrize("reward", ["binary", "amount"])
@pytest.mark.parametrize("seed", range(3))
def test_undoing_any_imports_equals_never_having_them(
    db, clock, create_experiment, open_experiment, monkeypatch, reward, seed
):
    monkeypatch.setattr(chunks, "_CHUNK_SIZE", 7)
    rng, start_time = random.Random(seed), clock.now
    experiment, reference = (
        create_experiment(db, name=name, reward=reward) for name in ("test", "reference")
    )
    for each in (experiment, reference):
        each.assign({"unit": UNITS})
    clock.advance("2h")
    other_process, mistaken_ids = open_experiment(db), []
    for step in (generate_step(rng, start_time, reward == "binary") for _ in range(30)):
        if isinstance(step(experiment), list) and rng.random() < 0.5:
            mistaken_ids.append(experiment.list_imports()["id"][-1])
        else:
            step(reference)
        other_process.estimates()
    assert mistaken_ids
    for import_id in rng.sample(mistaken_ids, len(mistaken_ids)):
        experiment.undo_import(import_id)
    actual, expected = describe_experiment(other_process), describe_experiment(reference)
    for description in (actual, expected):  # a 0 is a duplicate of any reward, and is not logged
        del description["tallies"]["duplicate"], description["tallies"]["unknown"]
    assert actual == expected


def test_an_undo_restores_the_tallies_and_allows_the_file_again(db, clock, create_experiment):
    experiment = create_experiment(db, policy="auto", context={"device": str})
    experiment.assign({"unit": UNITS, "device": ["phone", "tv"] * 20})
    experiment.reward(unit="user-0")
    clock.advance("2h")
    before = describe_experiment(experiment, {"device": "tv"})
    table = {"unit": [*UNITS, "nobody"], "clicked": [1, 1, 0, 0] * 10 + [1]}
    statuses = experiment.reward_many(table)
    after = describe_experiment(experiment, {"device": "tv"})
    experiment.reward_many(table)
    assert experiment.list_imports().drop("time").rows() == [
        (1, "reward", "table", 41, 39, 0, 0, 41, 2, False)
    ]
    assert experiment.undo_import().undone
    assert describe_experiment(experiment, {"device": "tv"}) == before
    assert experiment.reward_many(table) == statuses
    assert describe_experiment(experiment, {"device": "tv"}) == after
    assert experiment.list_imports()["id", "undone"].rows() == [(1, True), (2, False)]


def test_a_duplicate_counts_once_its_original_is_undone(db, clock, create_experiment):
    experiment = create_experiment(db)
    experiment.assign({"unit": UNITS})
    experiment.reward_many({"unit": UNITS[:3]})
    experiment.cancel_many({"unit": UNITS[3:4]})
    assert [experiment.reward(unit=unit) for unit in ("user-0", "user-3")] == ["duplicate", "unknown"]
    assert experiment.reward_many({"unit": UNITS[2:3]}) == ["duplicate"]
    experiment.undo_import(1)
    experiment.undo_import(2)
    assert experiment.log()["reward_so_far"][:5].to_list() == [1, 0, 1, 1, 0]
    assert experiment.status().get_tallies() == dict.fromkeys(
        ["cancelled", "late", "duplicate", "unknown"], 0
    ) | {"pending": 40}


def test_an_undo_does_not_restore_an_erased_unit(db, clock, create_experiment, get_totals):
    experiment = create_experiment(db, ["a"])
    experiment.assign({"unit": UNITS})
    experiment.cancel_many({"unit": UNITS[:2]})
    experiment.erase("user-0")
    experiment.undo_import()
    clock.advance("2h")
    assert experiment.log()["unit"].to_list() == UNITS[1:]
    assert get_totals(experiment.report()) == {"a": (39, 0)}


def test_invalid_undos_are_refused(sqlite_path, create_experiment):
    experiment = create_experiment(sqlite_path)
    assert experiment.list_imports().is_empty()
    with pytest.raises(NotFoundError, match="no import to undo"):
        experiment.undo_import()
    experiment.reward_many({"unit": ["nobody"]})
    with pytest.raises(NotFoundError, match="no import 2: the ids are 1 to 1"):
        experiment.undo_import(2)
    experiment.undo_import(1)
    with pytest.raises(ConflictError, match="already undone"):
        experiment.undo_import(1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_leaves_all_of_an_import_or_undo_or_none(
    db, clock, create_experiment, start_fork, monkeypatch
):
    experiment = create_experiment(db)
    experiment.assign({"unit": UNITS})
    clock.advance("2h")
    command = read_rewards(experiment.store, {"unit": UNITS[:20]}, RewardOptions(), {}).command
    monkeypatch.setattr(
        undo, "check_polars_usable", lambda _: None
    )  # the fork is killed before it uses Polars

    def run_and_kill(action, owner, method):
        def run_in_fork():
            setattr(owner, method, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
            action()

        process = start_fork(run_in_fork)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        return describe_experiment(experiment)

    before = describe_experiment(experiment)
    assert (
        run_and_kill(lambda: execute_import(experiment.store, command), Transaction, "write_head") == before
    )
    assert experiment.list_imports().is_empty()
    execute_import(experiment.store, command)
    after = describe_experiment(experiment)
    assert run_and_kill(experiment.undo_import, Transaction, "write_head") == after != before
    assert run_and_kill(experiment.undo_import, ExperimentStore, "replace_snapshots") == before
