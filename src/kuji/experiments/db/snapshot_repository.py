"""`SnapshotRepository`: the stored snapshots of one experiment's projections."""

import sqlalchemy as sa

from kuji.experiments.db.base_repository import Repository
from kuji.experiments.db.schema import snapshots
from kuji.experiments.db.statements import is_in_experiment

SNAPSHOT_PART_BYTES = 2**21


class SnapshotRepository(Repository):
    def read_snapshot(self, kind: str) -> bytes | None:
        query = sa.select(snapshots.c.data).where(self._match_snapshot(kind)).order_by(snapshots.c.kind)
        return b"".join(filter(None, self._connection.scalars(query))) or None

    def write_snapshot(self, kind: str, data: bytes) -> None:
        """Store `data` in rows of at most `SNAPSHOT_PART_BYTES`, with a statement for each."""
        old_kinds = self._connection.scalars(sa.select(snapshots.c.kind).where(self._match_snapshot(kind)))
        for old_kind in old_kinds.all():
            self._execute(snapshots.delete().where(is_in_experiment(snapshots), snapshots.c.kind == old_kind))
        for index, start in enumerate(range(0, len(data), SNAPSHOT_PART_BYTES)):
            part_kind, part = (
                f"{kind}{index:05}" if index else kind,
                data[start : start + SNAPSHOT_PART_BYTES],
            )
            self._connection.execute(
                snapshots.insert().values(experiment=self._id, kind=part_kind, data=part)
            )

    def _match_snapshot(self, kind: str) -> sa.ColumnElement[bool]:
        return (snapshots.c.experiment == self._id) & snapshots.c.kind.startswith(kind)
