"""Copies a SQLite database that is in use."""

import contextlib
import stat
from pathlib import Path

import sqlalchemy as sa

from kuji.errors import KujiError, StorageError
from kuji.experiments.db import schema
from kuji.experiments.db.database import Database
from kuji.files import replace_atomically


def back_up_database(database: Database, output_path: Path) -> None:
    """Write one consistent state of `database` to `output_path`, without delaying its writers.

    SQLite's backup API would start again after each write by another connection.

    Raises:
        KujiError: The database is PostgreSQL, or `output_path` cannot be replaced.
    """
    if not database.is_sqlite:
        raise KujiError("backup copies a SQLite file: back up PostgreSQL with pg_dump")
    source, target = Path(database.address).resolve(), output_path.resolve()
    if target in [Path(f"{source}{suffix}") for suffix in ("", "-wal", "-shm", "-journal")]:
        raise KujiError(f"cannot write {output_path}: it belongs to the database itself")
    if Path(f"{target}-wal").exists():
        raise KujiError(f"cannot write {output_path}: it is a database that is in use, or has a -wal file")
    with replace_atomically(output_path) as temporary_path:
        temporary_path.chmod(source.stat().st_mode | stat.S_IWUSR)
        try:
            with database.acquire_connection() as connection:
                connection.exec_driver_sql("VACUUM INTO ?", (str(temporary_path),))
            _remove_unfinished_work(temporary_path)
        except StorageError as error:
            raise StorageError(f"cannot write {output_path}: {str(error).rpartition(': ')[2]}") from None
        finally:
            for path in temporary_path.parent.iterdir():
                if path.name.startswith(f"{temporary_path.name}-"):  # its journal and lock files
                    path.unlink()


def _remove_unfinished_work(path: Path) -> None:
    """The copy may have been taken during a stepped transaction or a compaction."""
    with contextlib.closing(Database(path)) as database:
        with database.begin_read() as connection:
            leased_ids = connection.scalars(sa.select(schema.leases.c.experiment)).all()
        for experiment_id in leased_ids:
            with database.begin_read(experiment_id):  # which rolls its transaction back
                pass
        database.purge_deleted_data()
