import contextlib
import functools
import multiprocessing

import pytest
import sqlalchemy as sa

import kuji
from kuji.experiments import store
from kuji.experiments.commands.group_commit import execute_command
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.db import log_reader, queries
from kuji.experiments.projections import snapshots

FORK_TIMEOUT_SECONDS = 300


@pytest.fixture
def sqlite_path(tmp_path):
    """In place of `db`, for tests that do not depend on the database backend."""
    return str(tmp_path / "kuji.db")


@pytest.fixture
def exit_stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def create_experiment(exit_stack):
    """Creates an experiment with default settings, and closes it after the test."""

    def create_with_defaults(db, arms=("a", "b"), name="test", **settings):
        settings = {"window": "1h", "policy": "thompson", "seed": 1} | settings
        return exit_stack.enter_context(kuji.Experiment.create(name, arms, db=db, **settings))

    return create_with_defaults


@pytest.fixture
def open_experiment(exit_stack):
    """Opens another handle, with its own connections and model, as another process would."""
    return lambda db, name="test": exit_stack.enter_context(kuji.Experiment.open(name, db=db))


@pytest.fixture
def reward_decisions():
    """Rewards many decisions in one commit, each with its own timestamp or with none."""

    def commit_rewards(experiment, ids, timestamps=None, value=1.0):
        timestamps = [None] * len(ids) if timestamps is None else timestamps
        events = [
            FeedbackEvent(id=decision_id, unit=None, value=value, at=timestamp)
            for decision_id, timestamp in zip(ids, timestamps, strict=True)
        ]
        return execute_command(experiment.store, events)

    return commit_rewards


@pytest.fixture
def get_totals():
    """Returns the outcome count and the reward of each arm in a report that has outcomes."""

    def get_totals_by_arm(report):
        rows = report.arms.select("arm", "count", "reward").iter_rows()
        return {arm: (count, round(reward, 9)) for arm, count, reward in rows if count}

    return get_totals_by_arm


@pytest.fixture
def execute_sql():
    """Runs SQL in an experiment's database, and returns the rows."""

    def execute_statement(experiment, statement, **parameters):
        with experiment.store.database.begin_write() as connection:
            result = connection.execute(sa.text(statement), parameters)
            return result.all() if result.returns_rows else None

    return execute_statement


@pytest.fixture
def small_batches(monkeypatch):
    """Saves snapshots and reads pages every few rows, so that a short log has many of both."""
    monkeypatch.setattr(store, "_SNAPSHOT_INTERVAL_ROWS", 20)
    monkeypatch.setattr(store, "_MIN_SNAPSHOT_ROWS", 1)
    monkeypatch.setattr(snapshots, "_BYTES_PER_LOG_ROW", 10**9)
    monkeypatch.setattr(log_reader, "_PAGE_ROWS", 7)
    for name in ("get_model_reader", "get_report_reader"):  # the cached statements contain the page size
        monkeypatch.setattr(queries, name, functools.cache(getattr(queries, name).__wrapped__))


@pytest.fixture
def start_fork():
    """Starts a function in a fork, which inherits the compiled code. It must not use Polars."""
    processes = []

    def start_process(target, *arguments):
        process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
        processes.append(process)
        process.start()
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.join()
        process.close()


@pytest.fixture
def run_in_forks(start_fork):
    """Runs `target(index)` in `process_count` concurrent forks, and returns their results."""

    def run_concurrently(target, process_count):
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(process_count)
        pipes = [context.Pipe(duplex=False) for _ in range(process_count)]

        def run_and_send(index, sender):
            barrier.wait()
            try:
                sender.send((target(index), None))
            except (Exception, pytest.fail.Exception) as error:
                sender.send((None, error if isinstance(error, Exception) else AssertionError(str(error))))

        for index, (_, sender) in enumerate(pipes):
            start_fork(run_and_send, index, sender)
        results = []
        for receiver, _ in pipes:
            assert receiver.poll(FORK_TIMEOUT_SECONDS), "a process timed out"
            result, error = receiver.recv()
            if error:
                raise error
            results.append(result)
        return results

    return run_concurrently
