"""Creates and opens an experiment's store, in a database that is open or is given by its address."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from kuji.errors import KujiError, NotFoundError
from kuji.experiments.db import catalog
from kuji.experiments.db.address import Address
from kuji.experiments.db.database import Database
from kuji.experiments.db.records import ExperimentRecord
from kuji.experiments.settings import HistoryRow, Settings, read_name
from kuji.experiments.store import ExperimentStore
lazy from kuji.bandit.factory import build_learner
lazy from kuji.experiments.ingest.history import read_history
lazy from kuji.tables import ReadOptions, TableLike


def create_store(
    db: Address | Database,
    name: str,
    settings: Settings,
    *,
    history: TableLike | None,
    history_columns: Mapping[str, Any] | None,
    read_options: ReadOptions,
    on_read: Callable[[str], object] | None,
    exist_ok: bool,
) -> ExperimentStore:
    """The arguments are those of `Experiment.create`. They are validated before the database is created."""
    name = read_name(name)
    build_learner(settings.spec, settings.spec.build_problem())  # raises if the policy does not support it
    history_rows: list[HistoryRow] = []
    if history is None:
        _reject_history_options(history_columns, read_options)
    else:
        history_rows, reading = read_history(history, settings, history_columns or {}, read_options)
        if on_read:
            on_read(reading)

    def create_record(database: Database) -> ExperimentRecord:
        return catalog.create_experiment(database, name, settings, history_rows, exist_ok=exist_ok)

    return _connect_store(db, create_record, create=True)


def open_store(db: Address | Database, name: str, *, salt: int | None = None) -> ExperimentStore:
    """With `salt`, raise `NotFoundError` if another experiment has taken the name."""
    name = read_name(name)

    def find_record(database: Database) -> ExperimentRecord:
        record = catalog.find_entry(database, name).decode_record()
        if salt not in (None, record.salt):
            raise NotFoundError(f"experiment {name!r} has been deleted")
        return record

    return _connect_store(db, find_record, create=False)


def use_database(db: Address | Database) -> contextlib.AbstractContextManager[Database]:
    """A database that is given by its address is closed on exit."""
    return contextlib.nullcontext(db) if isinstance(db, Database) else contextlib.closing(Database(db))


def _connect_store(
    db: Address | Database, get_record: Callable[[Database], ExperimentRecord], *, create: bool
) -> ExperimentStore:
    if isinstance(db, Database):
        return ExperimentStore(db, get_record(db))
    database = Database(db, create=create)
    try:
        return ExperimentStore(database, get_record(database))
    except BaseException:
        database.close()
        raise


def _reject_history_options(history_columns: Mapping[str, Any] | None, read_options: ReadOptions) -> None:
    if option := "history_columns" if history_columns else next(iter(read_options), None):
        if option not in ReadOptions.__optional_keys__ | {"history_columns"}:
            raise TypeError(f"create() got an unexpected keyword argument {option!r}")
        raise KujiError(f"{option} applies to history, and none was given")
