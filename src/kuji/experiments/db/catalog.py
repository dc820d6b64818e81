"""Creates, finds, lists and deletes the experiments of a database."""

import secrets
from typing import NamedTuple

import sqlalchemy as sa

from kuji.errors import ConflictError, NotFoundError, build_unknown_name_error
from kuji.experiments.db.database import Connection, Database
from kuji.experiments.db.documents import decode_document, encode_document
from kuji.experiments.db.records import ExperimentRecord
from kuji.experiments.db.repository import ExperimentRepository
from kuji.experiments.db.schema import (
    HEAD_COUNTERS,
    METRIC_SNAPSHOT_KINDS,
    SNAPSHOT_KINDS,
    experiments,
    heads,
    metadata,
    snapshots,
)
from kuji.experiments.settings import ExperimentState, HistoryRow, Settings


class CatalogEntry(NamedTuple):
    """An experiment's row, before its settings are decoded."""

    id: int
    name: str
    created_at: int
    salt: int
    settings_json: str

    def decode_record(self) -> ExperimentRecord:
        """Raises `DamagedRecordError` if the settings are invalid."""
        settings = decode_document(self.settings_json, Settings, self.name, "settings")
        return ExperimentRecord(self.id, self.name, self.created_at, self.salt, settings)


def read_entries(connection: Connection, name: str | None = None) -> list[CatalogEntry]:
    """Return all entries, oldest first, or with `name`, the one that matches, if any."""
    predicate = sa.true() if name is None else experiments.c.name == name
    query = sa.select(*experiments.c["id", "name", "created", "salt", "settings"]).where(predicate)
    return list(map(CatalogEntry._make, connection.execute(query.order_by(experiments.c.id))))


def list_experiment_names(database: Database) -> list[str]:
    with database.begin_read() as connection:
        return _read_names(connection)


def find_entry(database: Database, name: str) -> CatalogEntry:
    """Raises `NotFoundError`, with the closest name, if there is no such experiment."""
    with database.begin_read() as connection:
        if entries := read_entries(connection, name):
            return entries[0]
        raise NotFoundError(str(build_unknown_name_error("experiment", name, _read_names(connection))))


def create_experiment(
    database: Database, name: str, settings: Settings, history: list[HistoryRow], *, exist_ok: bool
) -> ExperimentRecord:
    """Raises `ConflictError` if the name is in use, unless `exist_ok` is set and the settings are equal.

    They may be those with which the experiment was created, or those that it has now.
    """
    with database.begin_write(lock_schema=True) as connection:
        if entries := read_entries(connection, name):
            if exist_ok:
                record = entries[0].decode_record()
                state = ExperimentRepository(connection, record).read_state()
                if settings in (record.settings, state.apply_to_settings(record.settings)):
                    return record
            detail = " with other settings" if exist_ok else ""
            raise ConflictError(f"experiment {name!r} already exists{detail}")
        created_at, salt = database.clock.get_current_time(), secrets.randbits(63)
        insert = experiments.insert().values(
            name=name,
            created=created_at,
            salt=salt,
            settings=encode_document(settings),
            lineup=encode_document(ExperimentState.from_settings(settings)),
            history=encode_document(history),
        )
        experiment_id = connection.execute(insert.returning(experiments.c.id)).scalar_one()
        connection.execute(heads.insert().values(experiment=experiment_id, **dict.fromkeys(HEAD_COUNTERS, 0)))
        kinds = SNAPSHOT_KINDS + (METRIC_SNAPSHOT_KINDS if settings.metrics else ())
        connection.execute(
            snapshots.insert(), [{"experiment": experiment_id, "kind": kind} for kind in kinds]
        )
        return ExperimentRecord(experiment_id, name, created_at, salt, settings)


def delete_experiment(database: Database, experiment_id: int) -> None:
    """Remove all its rows, without decoding any. Raises `NotFoundError` if it has been deleted already.

    Removing the head ends the experiment for every process. On SQLite the log is then removed in steps, so an
    interrupted deletion leaves a damaged experiment, which can be deleted again.
    """
    is_selected = experiments.c.id == experiment_id
    tables = [table for table in metadata.sorted_tables if "experiment" in table.c and table is not heads]
    with database.begin_experiment_write(experiment_id, is_brief=True) as connection:
        connection.execute(heads.delete().where(heads.c.experiment == experiment_id))
        if not connection.scalar(sa.select(experiments.c.id).where(is_selected)):
            raise NotFoundError("the experiment has been deleted")
        if not database.is_sqlite:
            for table in tables:
                connection.execute(table.delete().where(table.c.experiment == experiment_id))
            connection.execute(experiments.delete().where(is_selected))
            return
    database.delete_in_steps(experiment_id, tables)
    with database.begin_write() as connection:
        connection.execute(experiments.delete().where(is_selected))
    database.purge_deleted_data(compact=True, own_experiment_count=0)


def _read_names(connection: Connection) -> list[str]:
    return list(connection.scalars(sa.select(experiments.c.name)))
