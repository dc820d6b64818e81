"""`ImportRepository`: the records of one experiment's imports."""

import zlib
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import msgspec
import numpy as np
import sqlalchemy as sa

from kuji.experiments.chunks import iter_chunks
from kuji.experiments.db.base_repository import Repository
from kuji.experiments.db.queries import list_columns
from kuji.experiments.db.records import ChangeKind, EventDigest, ImportRecord
from kuji.experiments.db.schema import changes, imports
from kuji.experiments.db.statements import BulkUpdate

_INTEGER_TYPE = np.dtype("<i8")
_UPDATE_KINDS = BulkUpdate(changes, ["kind"])


class ImportRepository(Repository):
    def read_records(self) -> list[ImportRecord]:
        """Return all records, oldest first."""
        query = sa.select(*imports.c[list_columns(ImportRecord)]).where(imports.c.experiment == self._id)
        return list(starmap(ImportRecord, self._connection.execute(query.order_by(imports.c.id))))

    def append_record(
        self,
        record: ImportRecord,
        unknown_rows: Sequence[int],
        unmatched_events: Sequence[EventDigest],
        zero_keys: Sequence[int],
    ) -> None:
        """Store `record`, its unknown rows and their events, and the decisions that it gave a reward of 0."""
        unknown_blob = _pack_unknown_rows(unknown_rows, unmatched_events)
        blobs = {"unknown_rows": unknown_blob, "zero_keys": _pack_integers(zero_keys)}
        values = msgspec.to_builtins(record) | blobs
        self._connection.execute(imports.insert().values(experiment=self._id, **values))

    def update_record(self, record: ImportRecord) -> None:
        update = imports.update().where(self._match_record(record))
        self._connection.execute(update.values(msgspec.to_builtins(record)))

    def read_unknown_rows(self, record: ImportRecord) -> list[int]:
        return _unpack_integers(self._read_blob(record, imports.c.unknown_rows))

    def read_unmatched_events(self, record: ImportRecord) -> list[EventDigest]:
        decompressor = zlib.decompressobj()
        decompressor.decompress(self._read_blob(record, imports.c.unknown_rows))
        pairs = np.frombuffer(decompressor.unused_data, _INTEGER_TYPE).reshape(-1, 2)
        return list(starmap(EventDigest, pairs.tolist()))

    def replace_unmatched_events(self, record: ImportRecord, events: Sequence[EventDigest]) -> None:
        blob = _pack_unknown_rows(self.read_unknown_rows(record), events)
        self._connection.execute(imports.update().where(self._match_record(record)).values(unknown_rows=blob))

    def read_zero_keys(self, record: ImportRecord) -> list[int]:
        return _unpack_integers(self._read_blob(record, imports.c.zero_keys))

    def find_decision_keys(self, import_id: int | None, kind: ChangeKind) -> set[int]:
        """Return the decisions that have events of this kind from an import.

        An `import_id` of None selects those with neither an import nor a time, as schema 1 imported them.
        """
        predicates = [changes.c.experiment == self._id, changes.c.kind == kind]
        if import_id is None:
            predicates += [changes.c.import_id.is_(None), changes.c.at.is_(None)]
        else:
            record = self.read_records()[import_id - 1]
            predicates.append(_is_in_import(record))
        return set(self._connection.scalars(sa.select(changes.c.decision).where(*predicates)))

    def void_events(self, record: ImportRecord) -> Sequence[int]:
        """Mark the import's rewards and cancellations as undone, and return their decisions' keys."""
        query = sa.select(*changes.c["sequence", "decision"]).where(changes.c.experiment == self._id)
        rows = self._connection.execute(query.where(_is_in_import(record))).all()
        for chunk in iter_chunks(rows):
            _UPDATE_KINDS.execute_rows(self._connection, [("void", self._id, row.sequence) for row in chunk])
        return [row.decision for row in rows]

    def _read_blob(self, record: ImportRecord, column: sa.Column[Any]) -> bytes:
        return bytes(
            self._connection.execute(sa.select(column).where(self._match_record(record))).scalar_one()
        )

    def _match_record(self, record: ImportRecord) -> sa.ColumnElement[bool]:
        return (imports.c.experiment == self._id) & (imports.c.id == record.id)


def _is_in_import(record: ImportRecord) -> sa.ColumnElement[bool]:
    return changes.c.sequence.between(record.first_sequence_number, record.last_sequence_number)


def _pack_unknown_rows(rows: Sequence[int], unmatched_events: Sequence[EventDigest]) -> bytes:
    """The digests follow the compressed indices."""
    return _pack_integers(rows) + np.array(unmatched_events, _INTEGER_TYPE).tobytes()


def _unpack_integers(data: bytes) -> list[int]:
    integers: list[int] = (
        np.frombuffer(zlib.decompressobj().decompress(data), _INTEGER_TYPE).cumsum().tolist()
    )
    return integers


def _pack_integers(integers: Sequence[int]) -> bytes:
    """Compress the differences between the sorted integers."""
    differences = np.diff(np.sort(np.array(integers, _INTEGER_TYPE)), prepend=0)
    return zlib.compress(differences.astype(_INTEGER_TYPE).tobytes(), level=1)
