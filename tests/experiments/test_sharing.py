"""Many threads and processes on one experiment."""

import os
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

import kuji
from kuji.errors import ConflictError
from kuji.experiments.commands.group_commit import execute_command
from kuji.experiments.commands.messages import DecisionCommand, FeedbackEvent
from kuji.experiments.commands.reward import record_feedback
from kuji.experiments.projections import replica

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_four_processes_keep_a_cap_and_one_arm_per_unit(db, create_experiment, run_in_forks):
    experiment = create_experiment(db, policy="random", caps={"a": 500})
    experiment.shares()

    def choose_for_units(number):
        units, responses = random.Random(number).sample([f"u{index}" for index in range(1_400)], 1_000), []
        for start in range(0, len(units), 25):
            batch = execute_command(
                experiment.store, DecisionCommand(units[start : start + 25], [None] * 25, [None] * 25)
            )
            responses += zip(batch.ids, batch.arms, strict=True)
        return dict(zip(units, responses, strict=True))

    responses_by_unit = defaultdict(set)
    for responses in run_in_forks(choose_for_units, 4):
        for unit, response in responses.items():
            responses_by_unit[unit].add(response)
    log = experiment.log()
    assert responses_by_unit == {
        unit: {(key, "ab".index(arm))} for unit, key, arm in log["unit", "id", "arm"].rows()
    }
    assert (len(log.filter(arm="a")), len(log)) == (500, len(responses_by_unit))


def test_callers_in_one_process_lose_no_update(db, create_experiment, small_batches, get_totals):
    experiment = create_experiment(db, window="1ms", policy="random", caps={"a": 10})
    start_time = time.time()  # before every decision, so no reward is late

    def choose_and_reward(number):
        decision = experiment.choose(unit=number // 2)
        if number % 40 == 0:
            (experiment.report, experiment.rebuild, experiment.shares)[number % 3]()
        return decision, experiment.reward(decision, at=start_time)

    with ThreadPoolExecutor(8) as pool:
        decisions, statuses = zip(*pool.map(choose_and_reward, range(120)), strict=True)
    assert decisions[::2] == decisions[1::2]
    assert Counter(statuses) == {"counted": 60, "duplicate": 60}
    while experiment.status().pending:
        time.sleep(0.001)
    assert get_totals(experiment.report()) == {"a": (10, 10), "b": (50, 50)}
    assert experiment.estimates()["count", "mean"].rows() == [(10, 1), (50, 1)]


def test_a_transaction_that_starts_first_and_commits_last_is_learned(
    postgres, clock, create_experiment, open_experiment
):
    slow = create_experiment(postgres, ["a"], policy="random")
    fast = open_experiment(postgres)
    reader = open_experiment(postgres)
    first, second = slow.choose_many(2)["id"]
    clock.advance("2h")
    with slow.store.database.begin_write() as connection:
        connection.exec_driver_sql("SELECT pg_current_xact_id()")
        fast.reward(second)
        assert reader.estimates()["mean"][0] == 0.5
        transaction = slow.store.open_transaction(connection, lock=True)
        record_feedback(transaction, [FeedbackEvent(first, None, 1.0)])
        transaction.write_head()
        assert reader.estimates()["mean"][0] == 0.5
    assert reader.estimates()["count", "mean"].row(0) == (2, 1)


def test_a_decision_that_commits_after_a_later_one_is_learned_once(
    db, clock, create_experiment, open_experiment, monkeypatch
):
    """The slow handle has read the clock and loaded its model before the fast one commits."""
    slow = create_experiment(db, ["a"], policy="random", caps={"a": 2})
    fast = open_experiment(db)
    reader = open_experiment(db)
    connection = slow.store.database.group_connection
    started, released, lock_heads = threading.Event(), threading.Event(), connection.lock_heads

    def lock_heads_when_released(*arguments, **options):
        started.set()
        released.wait(60)
        return lock_heads(*arguments, **options)

    monkeypatch.setattr(connection, "lock_heads", lock_heads_when_released)
    with ThreadPoolExecutor(1) as pool:
        slow_call = pool.submit(slow.choose)
        started.wait(60)
        earlier_decision = fast.choose()
        clock.advance("2h")
        assert reader.estimates()["count"][0] == 1
        clock.now -= 3 * 3_600 * 10**6  # the slow handle's clock is behind, too
        released.set()
        assert slow_call.result().id > earlier_decision.id
    clock.advance("4h")
    assert [handle.estimates()["count"][0] for handle in (slow, fast, reader)] == [2, 2, 2]
    with pytest.raises(ConflictError):
        slow.choose()


def test_forks_draw_differently_and_do_not_deadlock_in_polars(
    db, clock, create_experiment, run_in_forks, monkeypatch
):
    monkeypatch.setattr(replica, "_AGGREGATION_INTERVAL_OUTCOMES", 10)
    experiment = create_experiment(db, policy="random", seed=None)
    experiment.choose_many(20)
    experiment.report()
    clock.advance("2h")
    draws = run_in_forks(
        lambda _: execute_command(experiment.store, DecisionCommand(*[[None] * 60] * 3)).arms, 2
    )
    assert draws[0] != draws[1]
    experiment.choose()
    assert experiment.status().decisions == 141


def test_processes_create_one_new_database_at_once(db, run_in_forks, create_experiment, tmp_path):
    create_experiment(tmp_path / "warm.db", policy="random").choose()

    def create_and_choose(number):
        settings = {"window": "1h", "policy": "random", "exist_ok": True}
        with kuji.Experiment.create("shared", ["a", "b"], db=db, **settings) as experiment:
            return experiment.choose(unit="u"), os.getpid()

    decisions, process_ids = zip(*run_in_forks(create_and_choose, 4), strict=True)
    assert (len(set(decisions)), len(set(process_ids))) == (1, 4)
    assert [status.decisions for status in kuji.Experiment.all(db)] == [1]
