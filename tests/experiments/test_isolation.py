"""A long or failing operation on one experiment delays no other, and is still all or nothing."""

import contextlib
import os
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kuji
from kuji.errors import StorageError
from kuji.experiments.commands.group_commit import QueuedCommand, commit_separately, commit_together
from kuji.experiments.commands.messages import DecisionCommand, FeedbackEvent
from kuji.experiments.db import compaction, leases, schema, snapshot_repository, statements, steps, wal
from kuji.experiments.transaction import Transaction

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
TIMEOUT_SECONDS = 60
UNITS = {"unit": [f"u{index}" for index in range(30)]}
OPERATIONS = {
    "assign": lambda experiment: experiment.assign({"unit": list(range(30))}, request="wave"),
    "import": lambda experiment: experiment.reward_many({"unit": UNITS["unit"][5:15]}),
    "import a metric": lambda experiment: experiment.reward_many({"unit": ["u1", "u2"]}, metric="other"),
    "cancel": lambda experiment: experiment.cancel_many({"unit": UNITS["unit"][:8]}),
    "undo": lambda experiment: experiment.undo_import(1),
    "erase": lambda experiment: experiment.erase(UNITS["unit"][:8]),
    "rebuild": lambda experiment: experiment.rebuild(),
    "add an arm": lambda experiment: experiment.add_arm("c"),
}


@pytest.fixture(autouse=True)
def _lower_shared_row_limit(monkeypatch):
    monkeypatch.setattr("kuji.experiments.commands.group_commit._MAX_SHARED_ROWS", 20)


@pytest.fixture
def short_steps(monkeypatch):
    """Commits a step every few rows."""
    monkeypatch.setattr(steps, "_STEP_SECONDS", 0)
    monkeypatch.setattr(steps, "_CHUNK_ROWS", 20)
    monkeypatch.setattr(statements, "_STEP_CHUNK_ROWS", 4)
    monkeypatch.setattr(compaction, "_MAX_VACUUM_BYTES", 0)


def create_pair(create_experiment, db):
    """Return an experiment with a log, and another one that shares its connections."""
    experiment = create_experiment(db, metrics={"other": {}})
    other = create_experiment(experiment.store.database, name="other")
    experiment.assign(UNITS)
    experiment.reward_many({"unit": UNITS["unit"][:10]})
    experiment.reward(unit="u1", metric="other")
    return experiment, other


def read_tables(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return {name: set(connection.execute(f"SELECT * FROM {name}")) for name in schema.metadata.tables}


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["assign", "import", "undo", "erase"])
def test_other_experiments_decide_during_a_write(db, create_experiment, monkeypatch, operation):
    experiment, other = create_pair(create_experiment, db)
    has_written, may_finish = threading.Event(), threading.Event()

    def wait_before_last_step(connection):
        has_written.set()
        assert may_finish.wait(TIMEOUT_SECONDS)
        leases.begin_last_step(connection)

    other.shares()
    monkeypatch.setattr("kuji.experiments.store.begin_last_step", wait_before_last_step)
    with ThreadPoolExecutor(2) as executor:
        write = executor.submit(OPERATIONS[operation], experiment)
        try:
            assert has_written.wait(TIMEOUT_SECONDS)
            with kuji.Experiment.open("test", db) as handle:  # as another process would
                own_reward = executor.submit(handle.reward, unit="u20")
                assert other.reward(other.choose()) == "counted"
                assert [status.decisions for status in kuji.Experiment.all(db)] == [30, 1]
                assert not own_reward.done()
                may_finish.set()
                assert own_reward.result() == "counted"
        finally:
            may_finish.set()
        write.result()


def test_a_failed_write_restores_every_row(sqlite_path, create_experiment, short_steps, monkeypatch):
    experiment, _ = create_pair(create_experiment, sqlite_path)
    experiment.erase("u29")  # which replaces the tables under the connections' triggers
    expected = read_tables(sqlite_path)

    def raise_storage_error(*_):
        assert read_tables(sqlite_path) | {"kuji_leases": set()} != expected  # some steps are committed
        raise StorageError("the disk is full")

    monkeypatch.setattr(Transaction, "write_head", raise_storage_error)
    for name, run_operation in OPERATIONS.items():
        with pytest.raises(StorageError):
            run_operation(experiment)
        assert read_tables(sqlite_path) == expected, name
    assert not list(Path(sqlite_path).parent.glob("*-lock-[0-9]*"))


@pytest.mark.parametrize("step_number", [1, 3, 6])
def test_a_killed_write_is_rolled_back_by_the_next_access(
    sqlite_path, create_experiment, short_steps, start_fork, step_number
):
    experiment, other = create_pair(create_experiment, sqlite_path)
    expected = read_tables(sqlite_path)
    events = [FeedbackEvent(None, unit, 1.0) for unit in UNITS["unit"]]
    commands = [events, DecisionCommand(list("abcdefghij"), [None] * 10, [None] * 10, "digest")]

    def write_until_killed():
        step_numbers = iter(range(1, step_number))
        wal.WriteAheadLog.checkpoint_if_due = lambda _: (
            next(step_numbers, None) or os.kill(os.getpid(), signal.SIGKILL)
        )
        commit_separately([QueuedCommand(experiment.store, command) for command in commands])

    process = start_fork(write_until_killed)
    process.join(TIMEOUT_SECONDS)
    assert process.exitcode == -signal.SIGKILL
    assert read_tables(sqlite_path)["kuji_decisions"] != expected["kuji_decisions"]
    assert other.status().decisions == 0
    assert experiment.status().decisions == 30
    assert read_tables(sqlite_path) == expected


def test_an_experiment_that_fails_in_a_shared_commit_fails_alone(db, clock, create_experiment, execute_sql):
    intact = create_experiment(db)
    damaged = create_experiment(intact.store.database, name="damaged", context={"town": str})
    intact.choose(), damaged.choose({"town": "x"})
    execute_sql(intact, "UPDATE kuji_decisions SET context = '[' WHERE context IS NOT NULL")
    clock.advance("2h")
    for expected_results in (2, 1):  # the second time, only the damaged one is left out
        batch = [
            QueuedCommand(intact.store, DecisionCommand([None], [None], [None])),
            QueuedCommand(damaged.store, DecisionCommand([None], ['["x"]'], [None])),
        ]
        commit_together(batch)
        assert [queued.result for queued in batch].count(None) == expected_results
        if batch[0].result is None:
            commit_separately(batch[:1])
        assert batch[0].result.ids == intact.log()["id"][-1:].to_list()
    clock.advance("2h")
    assert intact.estimates()["count"].sum() == 3


def test_slow_work_is_left_out_of_a_shared_commit(sqlite_path, clock, create_experiment):
    experiment = create_experiment(sqlite_path, context={"town": str})

    def is_shared(town):
        batch = [QueuedCommand(experiment.store, DecisionCommand([None], [f'["{town}"]'], [None]))]
        commit_together(batch)
        return batch[0].result is not None

    assert not is_shared("x")  # the model is not loaded
    experiment.choose_many(2_100, {"town": "x"})
    assert is_shared("x")
    assert not is_shared("y")  # the model must grow
    clock.advance("2h")
    assert not is_shared("x")  # many windows have closed
    experiment.choose({"town": "x"})
    assert is_shared("x")


def test_the_short_path_stores_what_a_batch_would(sqlite_path, clock, create_experiment, monkeypatch):
    logs = []
    for name in ("short", "batch"):
        experiment = create_experiment(
            sqlite_path, range(9), name=name, context={"town": str}, caps={0: 2, 1: 3}
        )
        for index in range(40):
            eligible = [0, 1, 2] if index % 3 else None
            request = f"request-{index}" if index % 2 else None
            decision = experiment.choose(
                {"town": "xy"[index % 2]}, eligible, unit=index % 25, request=request
            )
            assert experiment.reward(decision, decision.arm % 2) != "unknown"
            clock.advance("10m")
        experiment.finish(4)
        experiment.choose({"town": "x"})
        logs.append(experiment.log().drop("id", "time").rows())
        monkeypatch.setattr("kuji.experiments.commands.group_commit.try_single_decisions", lambda *_: None)
    assert logs[0] == logs[1]


def test_a_large_snapshot_is_stored_in_parts(
    db, create_experiment, open_experiment, execute_sql, monkeypatch
):
    monkeypatch.setattr(snapshot_repository, "SNAPSHOT_PART_BYTES", 500)
    experiment = create_experiment(db)
    experiment.choose_many(5)
    experiment.rebuild(), experiment.rebuild()
    assert execute_sql(experiment, "SELECT count(*) FROM kuji_snapshots WHERE kind LIKE 'model%'")[0][0] > 10
    handle = open_experiment(db)
    handle.store.load_model()
    assert handle.store.model_cache.projection.unsaved_row_count == 0  # it read no row of the log


@pytest.mark.slow
def test_a_file_is_compacted_while_another_experiment_writes(
    sqlite_path, create_experiment, short_steps, monkeypatch
):
    experiment = create_experiment(sqlite_path)
    other, ids = create_experiment(sqlite_path, name="other"), []
    experiment.choose_many({"unit": [f"secret-{index * 7 % 150}-{'x' * 400}" for index in range(150)]})
    ids.append(other.choose().id)
    checkpoint_if_due = wal.WriteAheadLog.checkpoint_if_due

    def write_between_steps(log):
        if log is experiment.store.database._wal:
            ids.append(other.choose(unit=len(ids)).id)
            assert other.reward(ids[len(ids) // 2]) != "unknown"
        checkpoint_if_due(log)

    experiment.store.database.purge_deleted_data()  # which moves the rows into the file
    initial_size = Path(sqlite_path).stat().st_size
    monkeypatch.setattr(wal.WriteAheadLog, "checkpoint_if_due", write_between_steps)
    experiment.delete()
    monkeypatch.undo()
    assert not any(b"secret-" in path.read_bytes() for path in Path(sqlite_path).parent.iterdir())
    assert Path(sqlite_path).stat().st_size < initial_size / 2
    log = other.log()
    assert log["id"].to_list() == ids
    assert log["reward_so_far"].sum() == (len(ids) // 2)
    assert other.choose(unit=1).id == ids[1]
    create_experiment(sqlite_path).assign(UNITS)  # a stepped transaction on the new tables
    with contextlib.closing(sqlite3.connect(sqlite_path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert not connection.execute("SELECT name FROM sqlite_master WHERE name LIKE '%copy%'").fetchall()


def test_an_erasure_that_waits_for_a_reader_delays_no_writer(sqlite_path, create_experiment):
    experiment, other = create_pair(create_experiment, sqlite_path)
    with contextlib.closing(sqlite3.connect(sqlite_path)) as reader, ThreadPoolExecutor(1) as executor:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM kuji_decisions").fetchall()
        erasure = executor.submit(experiment.erase, "u1")
        while experiment.log().height == 30:
            assert not erasure.done()
        assert len({other.choose().id for _ in range(50)}) == 50
        assert not erasure.done()
        reader.rollback()
        assert erasure.result() == 1
