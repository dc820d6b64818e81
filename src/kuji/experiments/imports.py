"""`ImportStatus`: the public form of an import's record. Its declared names are the keys of JSON output."""

import datetime as dt
from typing import Literal

import msgspec
from msgspec import field
lazy import polars as pl

from kuji.experiments import times
from kuji.experiments.db.records import ImportRecord
from kuji.experiments.store import ExperimentStore


class ImportStatus(msgspec.Struct, frozen=True, kw_only=True):
    """A table of rewards or cancellations that was imported.

    Attributes:
        id: Its number within the experiment, from 1.
        time: When it was imported, in UTC.
        kind: "reward" or "cancel".
        source: The file's name, or "table".
        rows: Its number of rows.
        counted: The rows with the status "counted", rewards of 0 included.
        late: The rows with the status "late".
        cancelled: The rows with the status "cancelled".
        duplicate: The rows with the status "duplicate", including those of each repetition of the import.
        unknown: The rows with the status "unknown", likewise.
        undone: Whether it has been undone.
        metric: The metric that it was for, or None.
    """

    id: int = field(name="id")
    time: dt.datetime = field(name="time")
    kind: Literal["reward", "cancel"] = field(name="kind")
    source: str = field(name="source")
    rows: int = field(name="rows")
    counted: int = field(name="counted")
    late: int = field(name="late")
    cancelled: int = field(name="cancelled")
    duplicate: int = field(name="duplicate")
    unknown: int = field(name="unknown")
    undone: bool = field(name="undone")
    metric: str | None = field(name="metric", default=None)


def build_import_status(record: ImportRecord) -> ImportStatus:
    return ImportStatus(
        id=record.id,
        time=times.to_datetime(record.time),
        kind=record.kind,
        source=record.source,
        rows=record.row_count,
        counted=record.counted_count,
        late=record.late_count,
        cancelled=record.cancelled_count,
        duplicate=record.duplicate_count,
        unknown=record.unknown_count,
        undone=record.undone_at is not None,
        metric=record.metric,
    )


def read_import_statuses(store: ExperimentStore) -> list[ImportStatus]:
    """Return all imports, oldest first."""
    with store.begin_read() as transaction:
        return list(map(build_import_status, transaction.repository.imports.read_records()))


def build_imports_frame(statuses: list[ImportStatus]) -> pl.DataFrame:
    dtypes = {
        "time": pl.Datetime("us", "UTC"),
        "kind": pl.String(),
        "source": pl.String(),
        "metric": pl.String(),
        "undone": pl.Boolean(),
    }
    schema = {
        each.encode_name: dtypes.get(each.name, pl.Int64()) for each in msgspec.structs.fields(ImportStatus)
    }
    return pl.DataFrame(list(map(msgspec.structs.astuple, statuses)), schema, orient="row")
