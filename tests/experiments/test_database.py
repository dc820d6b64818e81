"""Addresses, the schema, snapshots and backups."""

import contextlib
import socket
import sqlite3
import traceback
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from kuji.errors import ConflictError, KujiError, NotFoundError, StorageError
from kuji.experiments.commands.group_commit import QueuedCommand, commit_separately, commit_together
from kuji.experiments.commands.messages import DecisionCommand
from kuji.experiments.db import migrations, schema
from kuji.experiments.db.database import Database
from kuji.experiments.db.log_reader import IncrementalLogReader
from kuji.experiments.db.statements import BulkInsert
from kuji.experiments.projections import replica


@pytest.mark.parametrize("create_schema", [migrations.upgrade_schema, migrations.run_migrations])
def test_creation_and_the_migrations_produce_the_declared_schema(db, monkeypatch, create_schema):
    monkeypatch.setattr("kuji.experiments.db.database.upgrade_schema", create_schema)
    with contextlib.closing(Database(db, create=True)) as database, database.begin_read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "kuji_version"})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == str(schema.SCHEMA_VERSION)


def test_a_newer_schema_is_refused(db, create_experiment, open_experiment, execute_sql):
    execute_sql(create_experiment(db), "UPDATE kuji_version SET version_num = '999'")
    for call in (open_experiment, create_experiment):
        with pytest.raises(KujiError, match="newer kuji, in schema 999"):
            call(db)


def test_opening_creates_nothing(db, create_experiment, open_experiment, tmp_path):
    with pytest.raises(NotFoundError):
        open_experiment(db)
    assert not list(tmp_path.iterdir())
    create_experiment(db)
    with pytest.raises(NotFoundError, match="did you mean 'test'"):
        open_experiment(db, "tests")


def test_experiment_names_are_unique(db, create_experiment):
    settings = {"arms": {"a": {"price": 1}, "b": {"price": 2.5}}, "context": {"device": str}, "sticky": "1d"}
    create_experiment(db, **settings).choose({"device": "phone"})
    assert create_experiment(db, **settings, exist_ok=True).status().decisions == 1
    for arguments in (settings, {"exist_ok": True}):
        with pytest.raises(ConflictError, match="already exists"):
            create_experiment(db, **arguments)


def test_a_file_that_is_not_a_database_is_not_modified(sqlite_path, create_experiment):
    Path(sqlite_path).write_text("unit\n" * 100)
    with pytest.raises(StorageError, match="not a database"):
        create_experiment(sqlite_path)
    assert Path(sqlite_path).read_text() == "unit\n" * 100


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://user:hunter2@127.0.0.1:{port}/name",
        "postgresql://user@127.0.0.1:{port}/name?password=hunter2",
        "postgresql://user:x@hunter2@127.0.0.1:{port}/name",
        "postgresql://user:hunter2@127.0.0.1:port/name",
        "postgresql:/user:hunter2@127.0.0.1:{port}/name",
        "host=127.0.0.1 port={port} password=hunter2",
        "mysql://user:hunter2@127.0.0.1:{port}/name",
    ],
)
def test_no_error_shows_a_password(address, create_experiment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed_socket:  # reserves a port without listening
        closed_socket.bind(("127.0.0.1", 0))
        with pytest.raises(KujiError) as caught:
            create_experiment(address.format(port=closed_socket.getsockname()[1]))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert not list(tmp_path.iterdir())


def test_a_damaged_snapshot_is_rebuilt_from_the_log(
    db, clock, create_experiment, open_experiment, reward_decisions, get_totals, execute_sql
):
    experiment = create_experiment(db)
    reward_decisions(experiment, experiment.choose_many(50)["id"][:9])
    clock.advance("2h")
    experiment.rebuild()
    expected = experiment.estimates().rows(), get_totals(experiment.report())
    snapshots = execute_sql(experiment, "SELECT kind, data FROM kuji_snapshots")
    for corrupt in (
        lambda data: data[:-50],
        lambda data: data[:99] + bytes(200) + data[299:],
        lambda _: None,
    ):
        for kind, data in snapshots:
            execute_sql(
                experiment,
                "UPDATE kuji_snapshots SET data = :data WHERE kind = :kind",
                data=corrupt(data),
                kind=kind,
            )
        handle = open_experiment(db)
        assert (handle.estimates().rows(), get_totals(handle.report())) == expected


def test_opening_and_reporting_read_only_the_log_after_the_snapshots(
    db, clock, create_experiment, open_experiment, reward_decisions, monkeypatch
):
    monkeypatch.setattr(replica, "_AGGREGATION_INTERVAL_OUTCOMES", 1_000)
    experiment = create_experiment(db)
    ids = experiment.choose_many(5_000)["id"]
    reward_decisions(experiment, ids[:500])
    clock.advance("2h")
    experiment.choose()  # learns them and saves both snapshots, without `close`
    experiment.reward(ids[-1])
    row_counts, read_sums = [], IncrementalLogReader.read_sums

    def read_and_count_rows(*arguments):
        for sums in read_sums(*arguments):
            row_counts.append(sums.row_count)
            yield sums

    monkeypatch.setattr(IncrementalLogReader, "read_sums", read_and_count_rows)
    handle = open_experiment(db)
    assert handle.estimates()["count"].sum() == handle.report().arms["count"].sum() == 5_000
    assert row_counts == [1, 1]


def test_a_backup_of_a_file_in_use_has_its_data(sqlite_path, create_experiment, open_experiment):
    decision = create_experiment(sqlite_path).choose(unit="u")
    with contextlib.closing(sqlite3.connect(sqlite_path)) as connection:
        connection.execute("VACUUM INTO ?", [f"{sqlite_path}.backup"])
    assert open_experiment(f"{sqlite_path}.backup").choose(unit="u") == decision


def test_a_bulk_statement_rejects_columns_that_are_not_in_table_order():
    with pytest.raises(ValueError, match="order of table kuji_secrets"):
        BulkInsert(schema.secrets, ["value", "name"])


def test_a_damaged_experiment_does_not_affect_the_others_in_its_commit(db, create_experiment, execute_sql):
    intact = create_experiment(db)
    damaged = create_experiment(intact.store.database, name="damaged")
    execute_sql(intact, "UPDATE kuji_experiments SET lineup = '{}' WHERE name = 'damaged'")
    batch = [QueuedCommand(each.store, DecisionCommand([None], [None], [None])) for each in (intact, damaged)]
    commit_together(batch)
    for queued in batch:
        commit_separately([queued])
    assert batch[0].result.ids == intact.log()["id"].to_list()
    assert "experiment 'damaged' is damaged" in str(batch[1].result)
