"""Backups, checkpoints, PostgreSQL's addresses and settings, and the size of the file."""

import contextlib
import os
import socket
import sqlite3
import uuid
from pathlib import Path

import psycopg
import pytest
from psycopg import conninfo

import kuji
from kuji.cli import main
from kuji.errors import KujiError
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.commands.reward import record_feedback
from kuji.experiments.db import connections, wal
from kuji.experiments.db.statements import get_driver_connection


def test_a_backup_omits_a_write_that_is_in_progress(sqlite_path, create_experiment, tmp_path):
    experiment, other = create_experiment(sqlite_path), create_experiment(sqlite_path, name="other")
    decision, output_path = experiment.choose(unit="u"), tmp_path / "backups" / "copy.db"
    output_path.parent.mkdir()
    output_path.write_text("an older backup")
    Path(sqlite_path).chmod(0o600)
    with experiment.store.begin_write() as transaction:
        record_feedback(transaction, [FeedbackEvent(decision.id, None, 1.0)])
        other.choose()
        assert main(["backup", str(output_path), "--db", sqlite_path]) == 0
    assert list(output_path.parent.iterdir()) == [output_path]
    with contextlib.closing(sqlite3.connect(output_path)) as connection:
        assert connection.execute("SELECT reward FROM kuji_decisions").fetchall() == [(None,), (None,)]
    with kuji.Experiment.open("test", output_path) as copy:
        assert (copy.choose(unit="u"), copy.reward(decision)) == (decision, "counted")
    assert main(["backup", str(tmp_path / "new.db"), "--db", sqlite_path]) == 0
    assert (tmp_path / "new.db").stat().st_mode & 0o777 == 0o600


def test_a_backup_never_replaces_a_database_in_use(sqlite_path, create_experiment, tmp_path, capsys):
    experiments = [create_experiment(path) for path in (sqlite_path, tmp_path / "second.db")]
    for experiment in experiments:
        experiment.choose()
    for target in (
        sqlite_path,
        f"{sqlite_path}-wal",
        tmp_path / "second.db",
        tmp_path,
        tmp_path / "no/copy.db",
    ):
        assert main(["backup", str(target), "--db", sqlite_path]) == 2
        assert capsys.readouterr().err.startswith(f"kuji: cannot write {target}: ")
    assert [experiment.status().decisions for experiment in experiments] == [1, 1]


def test_a_backup_of_postgresql_points_to_pg_dump(postgres, create_experiment, tmp_path, capsys):
    create_experiment(postgres)
    assert main(["backup", str(tmp_path / "copy.db"), "--db", postgres]) == 2
    assert "pg_dump" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("3.40.1", True),
        ("3.44.5", True),
        ("3.44.6", False),
        ("3.50.7", False),
        ("3.51.2", True),
        ("3.51.3", False),
    ],
)
def test_the_versions_with_the_wal_reset_bug(version, expected):
    assert wal.has_wal_reset_bug(tuple(map(int, version.split(".")))) == expected


def test_under_the_wal_reset_bug_no_commit_can_overlap_a_checkpoint(
    sqlite_path, create_experiment, monkeypatch
):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 46, 1))
    monkeypatch.setattr(connections, "WAL_LIMIT_BYTES", 2**16)
    monkeypatch.setattr(wal, "_CHECK_INTERVAL_SECONDS", 0)
    copy_frames, remaining_counts = wal._copy_frames, []

    def check_lock_and_copy_frames(connection):
        assert connection.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
        writer = sqlite3.connect(sqlite_path, timeout=0)
        with contextlib.closing(writer), pytest.raises(sqlite3.OperationalError, match="locked"):
            writer.execute("BEGIN IMMEDIATE")
        remaining_counts.append(copy_frames(connection))
        return remaining_counts[-1]

    monkeypatch.setattr(wal, "_copy_frames", check_lock_and_copy_frames)
    experiment = create_experiment(sqlite_path)
    for unit in range(30):
        experiment.choose(unit=unit)
    assert len(remaining_counts) > 2
    assert set(remaining_counts) == {0}
    assert experiment.erase(1) == 1


def test_every_form_of_a_postgresql_address_works(postgres, create_experiment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    decision = create_experiment(postgres).choose(unit="山田")
    parameters = conninfo.conninfo_to_dict(postgres)
    with socket.socket() as closed_socket:  # reserves a port without listening
        closed_socket.bind(("127.0.0.1", 0))
        prefix, separator, rest = postgres.rpartition("@")
        addresses = [
            conninfo.make_conninfo(**parameters),
            f"{prefix}{separator}127.0.0.1:{closed_socket.getsockname()[1]},{rest}&target_session_attrs=read-write",
            postgres.replace("postgresql://", "postgresql+psycopg://"),
            postgres.replace("postgresql://", "postgres://"),
        ]
        for address in addresses:
            with kuji.Experiment.open("test", address) as experiment:
                assert experiment.choose(unit="山田") == decision
                assert f"{parameters['port']}/{parameters['dbname']}>" in repr(experiment)
    assert not list(tmp_path.iterdir())


def test_a_path_may_contain_an_equals_sign(tmp_path, create_experiment):
    (directory := tmp_path / "host=a").mkdir()
    assert create_experiment(str(directory / "kuji.db")).store.database.is_sqlite


def test_a_database_that_cannot_hold_all_text_is_refused(postgres, create_experiment):
    name = f"kuji_test_{uuid.uuid4().hex}"
    with psycopg.connect(postgres, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
        try:
            with pytest.raises(KujiError, match="has the encoding LATIN1"):
                create_experiment(conninfo.make_conninfo(postgres, dbname=name))
        finally:
            admin.execute(f"DROP DATABASE {name}")


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="it needs Linux")
def test_both_sides_detect_a_silent_host_within_ten_seconds(postgres, create_experiment):
    with create_experiment(postgres).store.database.begin_read() as connection:
        descriptor = os.dup(get_driver_connection(connection).fileno())
        query = "SELECT setting::int FROM pg_settings WHERE name ~ '^tcp_(keepalives|user)' ORDER BY name"
        server_values = connection.exec_driver_sql(query).scalars().all()
    with socket.socket(fileno=descriptor) as own_socket:
        options = socket.TCP_KEEPCNT, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_USER_TIMEOUT
        client_values = [own_socket.getsockopt(socket.IPPROTO_TCP, option) for option in options]
    for probe_count, idle_seconds, interval_seconds, timeout_milliseconds in (server_values, client_values):
        assert 0 < idle_seconds + probe_count * interval_seconds <= timeout_milliseconds / 1_000 <= 10


@pytest.mark.slow
def test_a_decision_among_300_arms_takes_under_500_bytes_and_the_space_returns(
    sqlite_path, create_experiment
):
    experiment = create_experiment(sqlite_path, range(300), policy="auto")

    def measure_size():
        experiment.store.database.purge_deleted_data()
        return Path(sqlite_path).stat().st_size

    empty_size = measure_size()
    for unit in range(500):
        experiment.choose(unit=f"user-{unit}")
    experiment.choose_many({"unit": [f"batch-{unit}" for unit in range(2_000)]})
    assert (measure_size() - empty_size) / 2_500 < 500
    experiment.delete()
    assert measure_size() <= empty_size
