"""The names and bytes in a database. The expected values were written by release 0.2.0."""

import contextlib
import copy
import json
import sqlite3
import zlib
from functools import reduce
from operator import getitem
from pathlib import Path

import msgspec
import pytest

import kuji
from kuji.experiments.commands.messages import DecisionCommand, compute_file_request_digest
from kuji.experiments.db.schema import SCHEMA_VERSION

FIXTURE_DIRECTORY = Path(__file__).parent / "databases"
PHONE = {"device": "phone"}
DOCUMENTS_BY_COLUMN = {
    "settings": {
        "spec": {
            "arms": [
                {"name": "a", "attributes": {"price": 1}, "cap": 50},
                {"name": "b", "attributes": {"price": 2.5}, "cap": None},
            ],
            "context": {"device": "category"},
            "reward": "binary",
            "policy": "thompson",
            "terms": None,
        },
        "window": 3_600_000_000,
        "sticky": 86_400_000_000,
        "seed": 1,
    },
    "lineup": {
        "arms": [
            {"name": "a", "attributes": {"price": 1}, "cap": 50, "live": False, "late": False},
            {"name": "b", "attributes": {"price": 2.5}, "cap": None, "live": True, "late": False},
            {"name": "c", "attributes": {"price": 4}, "cap": 7, "live": True, "late": True},
        ],
        "state": "finished",
        "final": 1,
    },
    "history": [['["phone"]', 1, 10.0, 3.0, 3.0]],
}
FIELD_PATHS = [
    *(("settings", key) for key in DOCUMENTS_BY_COLUMN["settings"]),
    *(("settings", "spec", key) for key in DOCUMENTS_BY_COLUMN["settings"]["spec"]),
    *(("lineup", key) for key in DOCUMENTS_BY_COLUMN["lineup"]),
    *(("lineup", "arms", 0, key) for key in DOCUMENTS_BY_COLUMN["lineup"]["arms"][0]),
    ("history", 0, 4),
]
SNAPSHOT_HEADER_SIZE = 9


@pytest.fixture
def sqlite_path(tmp_path):
    return tmp_path / "kuji.db"


@pytest.fixture
def connection(sqlite_path):
    with contextlib.closing(sqlite3.connect(sqlite_path, autocommit=True)) as connection:
        yield connection


@pytest.fixture
def experiment(sqlite_path, clock):
    """An experiment that has the documents above, and a request key for each kind of command."""
    with kuji.Experiment.create(
        "pinned",
        {"a": {"price": 1}, "b": {"price": 2.5}},
        window="1h",
        db=sqlite_path,
        policy="thompson",
        context={"device": str},
        caps={"a": 50},
        sticky="1d",
        seed=1,
        history=[PHONE | {"arm": "b", "count": 10, "reward": 3}],
    ) as experiment:
        experiment.choose(PHONE, ["a"], unit="件名", request="single")
        experiment.choose_many(3, {"device": None}, request="batch")
        experiment.assign(
            {"unit": ["007", "7", "u"], "device": ["phone", "tv", None]}, size=2, request="wave"
        )
        experiment.add_arm("c", {"price": 4}, cap=7)
        experiment.retire_arm("a")
        experiment.finish("b")
        yield experiment


def get_totals(report):
    rows = report.arms.select("arm", "count", "reward").iter_rows()
    return {arm: (count, round(reward, 9)) for arm, count, reward in rows if count}


def read_snapshots(connection):
    rows = connection.execute("SELECT kind, data FROM kuji_snapshots")
    return {kind: msgspec.msgpack.decode(data[SNAPSHOT_HEADER_SIZE:]) for kind, data in rows}


def test_documents_have_their_released_names(experiment, connection):
    for column, expected in DOCUMENTS_BY_COLUMN.items():
        (text,) = connection.execute(f"SELECT {column} FROM kuji_experiments").fetchone()
        assert json.loads(text) == expected


def test_snapshots_have_their_released_names(experiment, connection):
    experiment.rebuild()
    snapshots = read_snapshots(connection)
    assert {kind: list(snapshot) for kind, snapshot in snapshots.items()} == {
        "model": ["position", "epoch", "corrected", "core"],
        "report": ["position", "fields", "period", "cells", "pairs", "later_draws"],
    }
    expected_position = {"changes": 0, "decided": 1_894_006_800_000_005, "closed": 1_894_003_200_000_000}
    assert snapshots["model"]["position"] == expected_position


def test_request_keys_have_their_released_digests_and_checksums(experiment, connection):
    assert dict(connection.execute("SELECT digest, checksum FROM kuji_requests")) == {
        "bb3f17fde9c9e7755020f5d8318fe6ba": 4_010_321_026,
        "f191240f877efa34752a4dfc7379ca7d": 1_236_384_580,
        "f78301393a4801cb4d456bf153b453c8": 1_935_013_201,
    }


def test_assign_to_a_file_has_its_released_request_digest():
    command = DecisionCommand(["007", "件名"], ['["phone"]', None], [("a", "b"), None], wave_size=2)
    digest = compute_file_request_digest(command, Path("/campaign/wave.csv"))
    assert digest == "af6327a48e23d6a591380b6137e496f67e7b59e24cd0740b26b2713abad8f92e"


def test_a_missing_field_is_an_error_that_names_the_experiment(experiment, connection, sqlite_path, subtests):
    def write_documents(documents):
        for column, document in documents.items():
            connection.execute(f"UPDATE kuji_experiments SET {column} = ?", [json.dumps(document)])

    for *parent_path, key in FIELD_PATHS:
        with subtests.test(parent_path=parent_path, key=key):
            documents = copy.deepcopy(DOCUMENTS_BY_COLUMN)
            del reduce(getitem, parent_path, documents)[key]
            write_documents(documents)
            detail = f"missing required field `{key}`" if isinstance(key, str) else "length"
            expected_message = f"experiment 'pinned' is damaged: column '{parent_path[0]}': .*{detail}"
            with (
                pytest.raises(kuji.KujiError, match=expected_message),
                kuji.Experiment.open("pinned", sqlite_path) as reopened,
            ):
                reopened.choose(PHONE)


@pytest.mark.parametrize("key", ["decided", "closed"])
def test_a_snapshot_with_a_missing_field_is_rebuilt(experiment, connection, sqlite_path, clock, key):
    clock.advance("2h")
    experiment.rebuild()
    expected = experiment.estimates(PHONE).rows(), get_totals(experiment.report())
    for kind, snapshot in read_snapshots(connection).items():
        del snapshot["position"][key]
        payload = msgspec.msgpack.encode(snapshot)
        data = b"kuji2" + zlib.crc32(payload).to_bytes(4) + payload
        connection.execute("UPDATE kuji_snapshots SET data = ? WHERE kind = ?", [data, kind])
    with kuji.Experiment.open("pinned", sqlite_path) as reopened:
        assert (reopened.estimates(PHONE).rows(), get_totals(reopened.report())) == expected


@pytest.mark.parametrize("snapshots", ["kept", "dropped"])
def test_a_database_of_schema_1_opens_with_all_its_data(connection, sqlite_path, clock, snapshots):
    connection.executescript((FIXTURE_DIRECTORY / "1/kuji.sql").read_text("utf-8"))
    if snapshots == "dropped":
        connection.execute("UPDATE kuji_snapshots SET data = NULL")
    clock.advance("2h")
    with kuji.Experiment.open("pinned", sqlite_path) as experiment:
        expected_tallies = {"pending": 2, "cancelled": 1, "late": 1, "duplicate": 1, "unknown": 1}
        assert experiment.status().get_tallies() == expected_tallies
        assert experiment.log()["unit", "arm", "reward_so_far", "late", "decision_status"].rows() == [
            ("paid", "a", 10, False, "closed"),
            ("late", "b", 20, True, "closed"),
            ("cancelled", "b", None, False, "cancelled"),
            ("pending", "c", 40, False, "pending"),
            ("silent", "a", 0, False, "pending"),
        ]
        assert get_totals(experiment.report()) == {"a": (1, 10), "b": (1, 0)}
        assert experiment.reward(unit="paid", value=10, event="order") == "duplicate"
        retried = experiment.choose(PHONE, ["a"], unit="silent", request="key")
        assert retried.id == (FIXTURE_DIRECTORY / "1/id.txt").read_text().strip()
        assert experiment.reward(retried.id, 80) == "counted"
        clock.advance("2h")
        assert get_totals(experiment.report()) == {"a": (2, 90), "b": (1, 0), "c": (1, 40)}
        assert experiment.estimates(PHONE)["count", "mean"].rows() == [(3, 40), (1, 20), (1, 40)]
        assert experiment.shares(PHONE) == {"a": 0, "c": 1}


@pytest.mark.parametrize("origin", ["created", "migrated"])
def test_a_database_has_the_pinned_tables(connection, sqlite_path, origin):
    if origin == "migrated":
        connection.executescript((FIXTURE_DIRECTORY / "1/kuji.sql").read_text("utf-8"))
    kuji.Experiment.create("new", ["a", "b"], window="1h", policy="thompson", db=sqlite_path).close()
    query = "SELECT sql FROM sqlite_master WHERE name LIKE 'kuji%' ORDER BY name"
    with contextlib.closing(sqlite3.connect(":memory:")) as pinned:
        pinned.executescript((FIXTURE_DIRECTORY / str(SCHEMA_VERSION) / "sqlite.sql").read_text("utf-8"))
        assert connection.execute(query).fetchall() == pinned.execute(query).fetchall()
