"""Databases written by each release open whole, on SQLite and PostgreSQL.

To add the fixtures of a new schema, run this file with its number and the URL of an empty PostgreSQL
database. It uses only the public API, so that it also runs under an earlier release. Run it again with
NUMBER/features and another empty database, for the features that schema 2 added.
"""

import contextlib
import datetime as dt
import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import sqlalchemy as sa

import kuji

FIXTURE_DIRECTORY = Path(__file__).parent / "databases"
START = dt.datetime(2030, 1, 7, 9, tzinfo=dt.UTC)
PHONE = {"device": "phone", "age": 31.5}
RECIPIENTS = {"unit": [f"00{number}" for number in range(12)]}
ARTICLES = {f"記事-{number}": {"section": "ab"[number % 2], "vector": [number, 0.5]} for number in range(5)}
STATUS_FIELDS = "state final window sticky policy decisions pending cancelled late duplicate unknown"


def set_time(patch, hours):
    nanoseconds = int((START + dt.timedelta(hours=hours)).timestamp()) * 10**9
    patch.setattr(time, "time_ns", lambda: nanoseconds)


def create_experiments(db, patch):
    set_time(patch, 0)
    with kuji.Experiment.create("finished", [1, 2, 3], window="1h", policy="thompson", db=db) as experiment:
        for decision_id in experiment.choose_many(40, request="batch")["id"][:9]:
            experiment.reward(decision_id)
        experiment.finish(2)
        experiment.choose(unit="after the finish")
    with kuji.Experiment.create(
        "waves", ["件名", "b"], window="2d", sticky="30d", seed=4, db=db
    ) as experiment:
        experiment.assign(RECIPIENTS, size=5, request="wave")
        experiment.assign(RECIPIENTS, size=3)
    with kuji.Experiment.create("paused", ["a", "b"], window="1h", policy="ucb", db=db) as experiment:
        experiment.pause()
    arms, history = {"a": {"price": 1}, "b": {"price": 2.5}}, [PHONE | {"arm": "a", "reward": 30}]
    settings = {"reward": "amount", "context": {"device": str, "age": float}, "caps": {"a": 50}}
    with kuji.Experiment.create(
        "revenue", arms, window="1h", history=history, db=db, **settings
    ) as experiment:
        for number in range(30):
            experiment.choose({"device": ["phone", "desktop", None][number % 3], "age": number}, unit=number)
            experiment.reward(unit=number, value=number % 4 * 7.5, event="order")
        set_time(patch, 2)
        experiment.erase(3)  # writes both snapshots, so the rest of the log is their tail
        experiment.reward(unit=1, value=12, event="second order")
        experiment.cancel(unit=2)
        experiment.add_arm("c", {"price": 4}, cap=7)
        experiment.retire_arm("b")
        experiment.reward(experiment.choose(PHONE, ["c"], unit="pending", request="single"), 40)


def describe_experiment(experiment, context=None):
    status = experiment.status()
    return {
        "status": {name: getattr(status, name) for name in STATUS_FIELDS.split()},
        "arms": [[arm.name, arm.attributes, arm.cap, arm.live] for arm in status.arms],
        "log": [
            {name: value for name, value in row.items() if name != "live_arms"}
            for row in experiment.log().to_dicts()
        ],
        "counts": experiment.estimates(context)["count"].to_list(),
        "report": experiment.report().arms.select("arm", "count", "reward").rows(),
    }


def use_experiments(db, patch):
    """Returns what a program sees of the stored data, and the answers to its retries."""
    set_time(patch, 2.5)
    with contextlib.ExitStack() as stack:
        finished, waves, paused, revenue = (
            stack.enter_context(kuji.Experiment.open(status.name, db)) for status in kuji.Experiment.all(db)
        )
        observed = {each.name: describe_experiment(each) for each in (finished, waves, paused)}
        observed["revenue"] = describe_experiment(revenue, PHONE)
        observed["answers"] = [
            finished.choose_many(40, request="batch").rows(),
            finished.choose_many(50)["arm"].unique().to_list(),
            finished.estimates()["mean"].round(9).to_list(),
            waves.assign(RECIPIENTS, size=5, request="wave").rows(),
            waves.assign(RECIPIENTS, rest=True)["unit"].to_list(),
            revenue.choose(PHONE, ["c"], unit="pending", request="single").id,
            revenue.choose(PHONE, unit="pending").id,
            revenue.reward(unit=1, value=12, event="second order"),
            revenue.reward(unit=1, value=12, event="third order"),
        ]
        with pytest.raises(kuji.ConflictError):
            finished.choose_many(41, request="batch")
        set_time(patch, 72)
        observed["final reports"] = [
            each.report().arms.select("arm", "count", "reward").rows() for each in (finished, revenue)
        ]
    return json.loads(json.dumps(observed, default=str))


def create_feature_experiments(db, patch):
    """Fills the tables and columns of metrics, a holdout, imports, revisions, rankings and candidates."""
    set_time(patch, 0)
    metrics = {"revenue": {"type": "amount"}, "unsubscribe": {"minimize": True, "guardrail": 0.01}}
    settings = {"window": "1h", "seed": 1, "db": db}
    with kuji.Experiment.create(
        "metrics", ["a", "b"], metrics=metrics, holdout={"share": 0.3}, policy="random", **settings
    ) as experiment:
        wave = experiment.assign({"unit": [f"u{number}" for number in range(40)]})
        experiment.reward_many(wave[:9].select("decision_id"))
        experiment.reward_many(wave[9:12].select("decision_id"))
        experiment.undo_import(2)
        experiment.reward(unit="u1", value=24.5, metric="revenue", event="order")
        experiment.reward_many(wave.filter(arm="b")[:8].select("decision_id"), metric="unsubscribe")
        set_time(patch, 2)
        experiment.update_settings(policy="thompson", holdout={"share": 0.2})
        experiment.choose(unit="after the stop")
    attributes = {"section": str, "vector": 2}
    with kuji.Experiment.create("rankings", attributes=attributes, policy="random", **settings) as experiment:
        for number in range(6):
            ranking = experiment.rank(2, unit=number, candidates=ARTICLES, request=f"page {number}")
            experiment.reward(ranking[number % 2].id)
        experiment.retire_arm("記事-4")


def use_feature_experiments(db, patch):
    """As `use_experiments`, for the result of `create_feature_experiments`."""
    set_time(patch, 72)
    with kuji.Experiment.open("metrics", db) as metrics, kuji.Experiment.open("rankings", db) as rankings:
        report = metrics.report()
        observed = {
            "metrics": describe_experiment(metrics),
            "totals": {name: each.arms["arm", "reward"].rows() for name, each in report.metrics.items()},
            "stopped arms": list(report.stopped),
            "holdout count": report.holdout.count,
            "changes": metrics.list_changes().select("setting", "target", "old", "new").rows(),
            "import ids": metrics.list_imports()["id"].to_list(),
            "duplicate": metrics.reward(unit="u1", value=24.5, metric="revenue", event="order"),
            "rankings": rankings.log().to_dicts(),
            "retry": [each.id for each in rankings.rank(2, unit=0, candidates=ARTICLES, request="page 0")],
            "eligible": [arm for arm, share in rankings.shares(candidates=ARTICLES).items() if share],
        }
        metrics.undo_import(1)
        observed["reward after the undo"] = metrics.report().arms["reward"].sum()
    return json.loads(json.dumps(observed, default=str))


def connect_database(db):
    if not db.startswith("postgresql"):
        return contextlib.closing(sqlite3.connect(db, autocommit=True))
    import psycopg

    return psycopg.connect(db, autocommit=True)


def restore_fixture(db, version):
    """Returns the expected result of `use_experiments`."""
    path = FIXTURE_DIRECTORY / version / ("postgresql.sql" if db.startswith("postgresql") else "sqlite.sql")
    with connect_database(db) as connection:
        getattr(connection, "executescript", connection.execute)(path.read_text("utf-8"))
    return json.loads(path.with_suffix(".json").read_text("utf-8"))


@pytest.mark.parametrize("snapshots", ["kept", "dropped"])
@pytest.mark.parametrize("version", sorted(path.name for path in FIXTURE_DIRECTORY.iterdir()))
def test_experiments_open_whole_with_auto_and_request_keys(db, version, snapshots, monkeypatch):
    expected = restore_fixture(db, version)
    if snapshots == "dropped":
        with connect_database(db) as connection:
            connection.execute("UPDATE kuji_snapshots SET data = NULL")
    assert use_experiments(db, monkeypatch) == expected


@pytest.mark.slow
@pytest.mark.parametrize("version", sorted(path.parent.name for path in FIXTURE_DIRECTORY.glob("*/features")))
def test_metrics_imports_and_rankings_open_whole(db, version, monkeypatch):
    expected = restore_fixture(db, f"{version}/features")
    assert use_feature_experiments(db, monkeypatch) == expected


def open_and_kill(db, statement_number):
    """In a fork: send SIGKILL to this process before that statement. Exit with 0 if there are fewer."""
    statements = []

    @sa.event.listens_for(sa.Engine, "before_cursor_execute")
    def count_statement(*_):
        statements.append(None)
        if len(statements) == statement_number:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        kuji.Experiment.all(db)
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_migration_leaves_the_old_data_whole_with_auto(db, monkeypatch):
    expected = restore_fixture(db, "1")
    query = "SELECT version_num, (SELECT count(*) FROM kuji_1_decisions) FROM kuji_version"
    for statement_number in range(8, 48, 8):  # from the first new table to the last experiment's copy
        if not (process_id := os.fork()):
            open_and_kill(db, statement_number)
        assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == -signal.SIGKILL
        with connect_database(db) as connection:
            assert connection.execute(query).fetchall() == [("1", 41)]
    assert use_experiments(db, monkeypatch) == expected


def test_migrated_waves_and_rewards_work_with_imports_and_auto(db, monkeypatch):
    restore_fixture(db, "1")
    set_time(monkeypatch, 2.5)
    with kuji.Experiment.open("waves", db) as waves, pytest.raises(kuji.KujiError, match="--value 1"):
        waves.reward_many({"unit": waves.log()["unit"]})
    with kuji.Experiment.open("revenue", db) as revenue:
        expected = describe_experiment(revenue, PHONE)
        orders = {"unit": [1, 1, 5], "order": ["second order", "new", "new"], "revenue": [12, 5, 6]}
        assert revenue.reward_many(orders, event="order") == ["duplicate", "counted", "counted"]
        revenue.cancel_many({"unit": [1, 2, 6]})
        revenue.undo_import(1)
        revenue.undo_import(2)
        assert describe_experiment(revenue, PHONE) == expected


def dump_database(db):
    if not db.startswith("postgresql"):
        with connect_database(db) as connection:
            return "\n".join([*connection.iterdump(), ""])
    dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", "--no-privileges", db], text=True)
    session_lines = ("--", "SET ", "SELECT pg_catalog.set_config", "\\")
    statements = [line for line in dump.splitlines() if line and not line.startswith(session_lines)]
    return "\n".join([*statements, ""]).replace("public.", "")  # so that it restores into any schema


def write_fixture(db, path):
    has_features = path.parent.name == "features"
    with pytest.MonkeyPatch.context() as patch:
        (create_feature_experiments if has_features else create_experiments)(db, patch)
        path.write_text(dump_database(db), "utf-8")
        observed = (use_feature_experiments if has_features else use_experiments)(db, patch)
        path.with_suffix(".json").write_text(json.dumps(observed) + "\n", "utf-8")


if __name__ == "__main__":
    version_directory = FIXTURE_DIRECTORY / sys.argv[1]
    version_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_fixture(f"{temporary_directory}/kuji.db", version_directory / "sqlite.sql")
    write_fixture(sys.argv[2], version_directory / "postgresql.sql")
