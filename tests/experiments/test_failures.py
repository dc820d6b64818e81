"""Kills, full disks and lost connections. KUJI_TEST_KILLS sets the number of kills."""

import itertools
import os
import random
import resource
import select
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import sqlalchemy as sa

import kuji
from kuji.errors import StorageError
from kuji.experiments.db.repository import ExperimentRepository
from kuji.experiments.transaction import Transaction

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
KILL_COUNT = int(os.environ.get("KUJI_TEST_KILLS", "8"))


def run_client(database, journal_path, ready_writer, seed):
    """Decide and reward until killed. Record each reward before it is sent, and each response after."""
    experiment, rng, ids = kuji.Experiment.open("test", database), random.Random(seed), []
    with journal_path.open("a", buffering=1) as journal:
        for step in itertools.count():
            decision = experiment.choose(unit=f"{seed}-{step}")
            ids.append(decision.id)
            journal.write(f"decided {decision.id} {decision.arm}\n")
            target, event = rng.choice(ids), f"{seed}-{step}"
            journal.write(f"sent {target} {event}\n")
            assert experiment.reward(target, 1, event=event) in ("counted", "late")
            journal.write(f"acknowledged {target} {event}\n")
            if step == 0:
                os.write(ready_writer, b".")


def test_kills_lose_nothing_and_double_nothing(
    db, create_experiment, open_experiment, start_fork, small_batches, tmp_path, get_totals
):
    experiment, rng = create_experiment(db, window="10ms", reward="amount"), random.Random(0)
    experiment.cancel(experiment.choose())
    (ready_reader, ready_writer), clients = os.pipe(), []
    for seed in range(KILL_COUNT):  # two at a time, so that one continues when the other is killed
        journal_path = tmp_path / f"{seed}.journal"
        clients.append(start_fork(run_client, experiment.store.database, journal_path, ready_writer, seed))
        assert select.select([ready_reader], [], [], 120)[0]
        os.read(ready_reader, 1)
        time.sleep(rng.random() * 0.02)
        for client in clients[-2:] if seed == KILL_COUNT - 1 else clients[-2:-1]:
            client.kill()
            client.join()
    os.close(ready_reader)
    os.close(ready_writer)
    assert [client.exitcode for client in clients] == [-signal.SIGKILL] * KILL_COUNT
    journal_entries = {"decided": set(), "sent": set(), "acknowledged": set()}
    for path in tmp_path.glob("*.journal"):
        for kind, *entry in map(str.split, path.read_text().split("\n")[:-1]):
            journal_entries[kind].add(tuple(entry))
    print({kind: len(each) for kind, each in journal_entries.items()})  # the load, shown by pytest -s
    log = experiment.log()
    assert journal_entries["decided"] <= set(log["id", "arm"].rows())
    assert 0 <= log["reward_so_far"].sum() - len(journal_entries["acknowledged"]) <= KILL_COUNT
    unacknowledged = journal_entries["sent"] - journal_entries["acknowledged"]
    for target, event in unacknowledged:  # retry, as a client without a response would
        experiment.reward(target, 1, event=event)
    while experiment.status().pending:
        time.sleep(0.01)
    log = experiment.log().filter(decision_status="closed")
    assert dict(log.filter(log["reward"] > 0)["id", "reward"].rows()) == Counter(
        key for key, _ in journal_entries["sent"]
    )
    handles = experiment, open_experiment(db)
    results = [(each.estimates().drop("arm").to_numpy(), get_totals(each.report())) for each in handles]
    experiment.rebuild()
    assert experiment.estimates()["count"].sum() == len(log)
    for estimates, report in results:
        assert estimates == pytest.approx(experiment.estimates().drop("arm").to_numpy())
        assert report == get_totals(experiment.report()) == get_totals(kuji.report(log))


def assert_only_these_decisions(experiment, open_experiment, db, clock, ids):
    """Assert that the log and every model contain exactly these decisions."""
    clock.advance("2h")
    assert experiment.log()["id"].to_list() == ids
    for handle in (experiment, open_experiment(db)):
        assert handle.estimates()["count"].sum() == len(ids)


def test_a_full_file_system_acknowledges_nothing(
    sqlite_path, clock, create_experiment, open_experiment, run_in_forks
):
    experiment = create_experiment(sqlite_path)
    first = experiment.choose().id

    def exceed_file_size_limit(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        original_limits, ids, failure_count = resource.getrlimit(resource.RLIMIT_FSIZE), [], 0
        max_size = Path(sqlite_path).stat().st_size + 2**16
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, original_limits[1]))
        for unit in range(30):
            try:
                ids.append(experiment.choose(unit=unit).id)
            except StorageError:
                failure_count += 1
        with pytest.raises(StorageError):
            experiment.reward(first)
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        ids.append(experiment.choose().id)
        return (
            ids,
            failure_count,
            experiment.reward(first),
            experiment.store.model_cache.projection.runtime._learner.pending_count,
        )

    [(ids, failure_count, status, pending_count)] = run_in_forks(exceed_file_size_limit, 1)
    assert 0 < failure_count < 30
    assert (status, pending_count) == ("counted", 1 + len(ids))
    assert_only_these_decisions(experiment, open_experiment, sqlite_path, clock, [first, *ids])


@pytest.mark.parametrize("failure_point", ["statement", "commit"])
def test_a_full_postgres_acknowledges_nothing(
    postgres, clock, create_experiment, open_experiment, execute_sql, failure_point
):
    """A trigger raises the error that a full disk does."""
    experiment = create_experiment(postgres)
    first = experiment.choose().id
    timing = {"statement": "IMMEDIATE", "commit": "DEFERRED"}[failure_point]
    execute_sql(
        experiment,
        "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';"
        f"CREATE CONSTRAINT TRIGGER fail AFTER UPDATE ON kuji_heads DEFERRABLE INITIALLY {timing}"
        " FOR EACH ROW EXECUTE FUNCTION fail()",
    )
    for call in (experiment.choose, lambda: experiment.reward(first), lambda: experiment.add_arm("c")):
        with pytest.raises(StorageError, match="disk_full"):
            call()
    execute_sql(experiment, "DROP TRIGGER fail ON kuji_heads")
    assert (experiment.reward(first), list(experiment.shares())) == ("counted", ["a", "b"])
    assert_only_these_decisions(experiment, open_experiment, postgres, clock, [first, experiment.choose().id])


def test_a_lost_connection_acknowledges_nothing(
    postgres, clock, create_experiment, open_experiment, execute_sql, monkeypatch
):
    experiment, admin_handle = create_experiment(postgres), open_experiment(postgres)
    write_head = ExperimentRepository.write_head
    first = experiment.choose().id

    def terminate_backend(process_id):
        execute_sql(admin_handle, "SELECT pg_terminate_backend(:process_id, 60000)", process_id=process_id)

    def write_head_and_disconnect(repository, head):
        write_head(repository, head)
        terminate_backend(repository._connection.scalar(sa.func.pg_backend_pid()))

    with monkeypatch.context() as patch:
        patch.setattr(ExperimentRepository, "write_head", write_head_and_disconnect)
        for call in (experiment.choose, lambda: experiment.reward(first)):
            with pytest.raises(StorageError):
                call()
    with experiment.store.database.begin_read() as connection:
        idle_process_id = connection.scalar(sa.func.pg_backend_pid())
    terminate_backend(idle_process_id)  # the pool replaces an idle connection without an error
    assert experiment.reward(first) == "counted"
    assert_only_these_decisions(experiment, open_experiment, postgres, clock, [first, experiment.choose().id])


def test_an_interrupted_call_changes_nothing(db, clock, create_experiment, open_experiment, monkeypatch):
    experiment = create_experiment(db)

    def raise_keyboard_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Transaction, "write_head", raise_keyboard_interrupt)
        with pytest.raises(KeyboardInterrupt):
            experiment.choose_many(10)
    assert_only_these_decisions(experiment, open_experiment, db, clock, [experiment.choose().id])
