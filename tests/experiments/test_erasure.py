"""Erasing units, and deleting experiments."""

import random
from pathlib import Path

import pytest
import sqlalchemy as sa

import kuji
from kuji.errors import NotFoundError, StorageError
from kuji.experiments.commands.group_commit import execute_command
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.db.repository import ExperimentRepository


def read_stored_bytes(experiment):
    """Return the bytes of a SQLite file and its journal, or of every PostgreSQL row."""
    database = experiment.store.database
    if database.is_sqlite:
        return b"".join(path.read_bytes() for path in Path(database.label).parent.iterdir())
    with database.begin_read() as connection:
        tables = sa.inspect(connection).get_table_names()
        rows = [row for table in tables for row in connection.exec_driver_sql(f"SELECT * FROM {table}")]
    return b"".join(
        value if isinstance(value, bytes) else str(value).encode() for row in rows for value in row
    )


def test_erased_text_is_nowhere_in_the_database(db, clock, create_experiment, open_experiment, small_batches):
    experiment, other_handle = create_experiment(db, context={"town": str}), open_experiment(db)
    for unit, town in (("secret-unit", "secret-town"), ("kept-unit", "kept-town")):
        experiment.choose({"town": town}, unit=unit, request=unit)
        experiment.reward(unit=unit, event=f"{unit}-order")
    clock.advance("2h")
    experiment.report(), other_handle.report(), other_handle.shares({"town": "kept-town"})
    experiment.close()
    assert read_stored_bytes(experiment).count(b"secret-town") >= 3  # in the log and in both snapshots
    assert experiment.erase("secret-unit") == 1
    other_handle.close()  # its model still contains the town, and must not be saved
    assert b"secret-" not in read_stored_bytes(experiment)
    assert b"kept-unit" in read_stored_bytes(experiment)
    assert other_handle.estimates({"town": "secret-town"})["count"].sum() == 0
    assert other_handle.report().arms["count"].sum() == len(other_handle.log()) == 1
    assert (other_handle.reward(unit="secret-unit"), other_handle.erase("secret-unit")) == ("unknown", 0)


def test_split_pages_keep_no_erased_unit(sqlite_path, create_experiment):
    experiment, rng = create_experiment(sqlite_path), random.Random(1)
    units = [f"{'XY'[number % 2] * 4}{rng.getrandbits(48):012x}"[::-1] for number in range(6_000)]
    for start in range(0, len(units), 500):
        experiment.choose_many({"unit": units[start : start + 500]})
    execute_command(experiment.store, [FeedbackEvent(None, unit, 1.0) for unit in units[::3]])
    assert experiment.erase(units[::2]) == 3_000
    assert (b"XXXX" in read_stored_bytes(experiment), b"YYYY" in read_stored_bytes(experiment)) == (
        False,
        True,
    )


def test_an_interrupted_erasure_can_be_retried(db, clock, create_experiment, open_experiment, monkeypatch):
    experiment = create_experiment(db, context={"town": str}, caps={"a": 2})
    experiment.choose_many(
        {"unit": ["secret-unit"] * 2 + ["v"], "town": ["secret-town"] * 2 + ["x"]}, eligible=["a"]
    )
    clock.advance("2h")
    experiment.rebuild()

    def raise_storage_error(*_):
        raise StorageError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(ExperimentRepository, "redact_decisions", raise_storage_error)
        with pytest.raises(StorageError):
            experiment.erase("secret-unit")
    assert open_experiment(db).erase("secret-unit") == 1
    assert b"secret-" not in read_stored_bytes(experiment)
    assert experiment.report().arms["count"].sum() == 1
    assert experiment.shares({"town": "x"})["a"] == 0  # it still counts toward the cap


def test_a_deleted_experiment_shares_nothing_with_a_new_one_of_the_same_name(
    db, create_experiment, open_experiment
):
    experiment = create_experiment(db)
    other_experiment = create_experiment(db, name="other")
    stale_handle = open_experiment(db)
    deleted_decision = stale_handle.choose(unit="secret-unit")
    other_decision = other_experiment.choose()
    experiment.delete()
    assert b"secret-" not in read_stored_bytes(other_experiment)
    with pytest.raises(NotFoundError):
        open_experiment(db)
    recreated = create_experiment(db, ["x", "y"])
    for call in (
        stale_handle.choose,
        stale_handle.report,
        stale_handle.delete,
        lambda: stale_handle.reward(deleted_decision),
    ):
        with pytest.raises(NotFoundError, match="deleted"):
            call()
    assert (recreated.reward(deleted_decision), other_experiment.reward(other_decision)) == (
        "unknown",
        "counted",
    )
    assert [(each.name, each.decisions) for each in kuji.Experiment.all(db)] == [
        ("other", 1),
        ("test", 0),
    ]


def test_attributes_that_only_erased_units_were_shown_are_erased(db, create_experiment, open_experiment):
    experiment = create_experiment(db, None, attributes={"reason": str}, policy="random")
    other_handle = open_experiment(db)
    personal, shared = {"item": {"reason": "secret-purchase"}}, {"item": {"reason": "bestseller"}}
    for unit, candidates in (("ann", personal), ("bob", personal), ("ann", shared), ("eve", shared)):
        other_handle.cancel(other_handle.choose(unit=unit, candidates=candidates))
    experiment.erase("ann")
    assert experiment.log()["attribute.reason"].to_list() == ["secret-purchase", "bestseller"]
    experiment.erase("bob")
    assert b"secret-" not in read_stored_bytes(experiment)
    other_handle.choose(unit="new", candidates=personal)  # it had cached the erased item's id
    assert experiment.log()["attribute.reason"].to_list() == ["bestseller", "secret-purchase"]
