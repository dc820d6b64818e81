"""Caches a projection of the log: in memory, and as a snapshot from which the next process resumes."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from kuji.experiments.db.records import Position
from kuji.experiments.transaction import SlowWorkError, Transaction

_MAGIC = b"kuji2"  # a snapshot with any other prefix is rebuilt from the log
_CHECKSUM_SIZE = 4
_BYTES_PER_LOG_ROW = 200  # saving this many bytes of a snapshot costs about as much as reading one log row
_MAX_REPLACED_RATIO = 1e4


def has_lost_precision(replaced_squares: float, remaining_squares: float) -> bool:
    """Return whether a correction removed rewards so large that their rounding errors dwarf the others."""
    return replaced_squares > _MAX_REPLACED_RATIO * max(remaining_squares, 0)


class Snapshot(NamedTuple):
    kind: str
    generation: int  # it must not be stored under a later one
    data: bytes


class Projection(Protocol):
    """State that is derived from the log, up to `position`."""

    position: Position
    unsaved_row_count: int  # the log rows applied since the snapshot

    def to_bytes(self) -> bytes: ...

    def apply_log(self, transaction: Transaction) -> None:
        """Advance `position` to the end of the log."""

    def has_drifted(self) -> bool:
        """Return whether it has become so inexact that it must be rebuilt from the log."""


class ProjectionFactory[P: Projection](Protocol):
    """It may be the projection's own class."""

    snapshot_kind: str  # stored with the snapshot

    def create(self, transaction: Transaction) -> P:
        """Return the projection at the start of the log."""

    def from_bytes(self, data: bytes) -> P:
        """Raises `ValueError` if `data` is invalid or lacks a field."""


class ProjectionCache[P: Projection]:
    """Not thread-safe: the caller must hold a lock that it acquired before the transaction began."""

    def __init__(self, factory: ProjectionFactory[P]) -> None:
        self.projection: P | None = None
        self._factory = factory
        self._generation = 0
        self._snapshot_size = 0

    @contextlib.contextmanager
    def invalidate_on_error(self) -> Iterator[None]:
        """Discard the projection if the block raises, since it may then be ahead of the log."""
        try:
            yield
        except BaseException:
            self.projection = None
            raise

    def get_current(self, transaction: Transaction, *, rebuild: bool = False) -> P:
        """Return the projection at the end of the log. `rebuild` ignores the cached one and the snapshot.

        Raises:
            SlowWorkError: The transaction is shared, and the projection must be loaded or is far behind.
        """
        head, projection = transaction.head, self.projection
        if (
            rebuild
            or projection is None
            or self._generation != head.generation
            or projection.position.is_ahead_of(head)
        ):
            if transaction.is_shared:
                raise SlowWorkError
            snapshot = None if rebuild else self._load_snapshot(transaction)
            projection = snapshot or self._factory.create(transaction)
        elif transaction.is_shared and transaction.is_far_ahead_of(projection.position):
            raise SlowWorkError
        try:
            projection.apply_log(transaction)
            if projection.has_drifted():
                return self.get_current(transaction, rebuild=True)
        except BaseException:
            self.projection = None
            raise
        self.projection, self._generation = projection, head.generation
        return projection

    def is_snapshot_stale(self, min_row_count: int) -> bool:
        """Return whether at least `min_row_count` rows are unsaved, and enough to justify a save."""
        projection = self.projection  # read once, because this method is called without the lock
        break_even_row_count = self._snapshot_size / _BYTES_PER_LOG_ROW
        return projection is not None and projection.unsaved_row_count >= max(
            min_row_count, break_even_row_count
        )

    def create_snapshot(self) -> Snapshot | None:
        """Serialize the projection, if there is one, and count it as saved."""
        if not self.projection:
            return None
        self.projection.unsaved_row_count = 0
        payload = self.projection.to_bytes()
        self._snapshot_size = len(payload)
        return Snapshot(self._factory.snapshot_kind, self._generation, _build_header(payload) + payload)

    def save_as_new_generation(self, transaction: Transaction) -> None:
        """Adopt the transaction's generation, and store a snapshot."""
        self._generation = transaction.head.generation
        if snapshot := self.create_snapshot():
            transaction.repository.snapshots.write_snapshot(snapshot.kind, snapshot.data)

    def _load_snapshot(self, transaction: Transaction) -> P | None:
        """Return None if the snapshot is missing, damaged or from an incompatible release."""
        data = transaction.repository.snapshots.read_snapshot(self._factory.snapshot_kind) or b""
        payload = data[len(_MAGIC) + _CHECKSUM_SIZE :]
        if not data.startswith(_build_header(payload)):
            return None
        self._snapshot_size = len(payload)
        try:
            return self._factory.from_bytes(payload)
        except ValueError:
            return None


def _build_header(payload: bytes) -> bytes:
    return _MAGIC + zlib.crc32(payload).to_bytes(_CHECKSUM_SIZE)
