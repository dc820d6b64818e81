"""`ExperimentStore`: one experiment's transactions, locks and in-memory projections in this process."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from kuji.errors import NotFoundError, StorageError
from kuji.experiments.db.database import Connection, Database
from kuji.experiments.db.leases import begin_last_step
from kuji.experiments.db.records import ExperimentRecord, Head
from kuji.experiments.db.repository import ExperimentRepository
from kuji.experiments.db.snapshot_repository import SNAPSHOT_PART_BYTES
from kuji.experiments.projections.replica_factory import ReplicaFactory
from kuji.experiments.projections.snapshots import ProjectionCache, Snapshot
from kuji.experiments.settings import ExperimentState
from kuji.experiments.transaction import Transaction
from kuji.forks import check_polars_usable, is_polars_usable
lazy from kuji.experiments.projections.aggregates import Aggregates
lazy from kuji.experiments.projections.candidate_guardrails import CandidateMonitor
lazy from kuji.experiments.projections.guardrails import GuardrailMonitor
lazy from kuji.experiments.projections.replica import Replica

# The number of unsaved log rows at which a snapshot is saved.
_SNAPSHOT_INTERVAL_ROWS = 4_000  # while deciding
_MIN_SNAPSHOT_ROWS = 100  # after a report, and at close
_MAX_SHARED_MODEL_BYTES = 2**23


class ExperimentStore:
    """The lock order is `_aggregates_lock`, then `lock`.

    Attributes:
        lock: Serializes this process's writers of the experiment, and guards the model and the guardrails.
        command_queue: The commands that wait for a transaction of their own.
        is_model_large: Whether an update of the model may take too long for a shared transaction.
        has_failed: Whether its last commit failed. It then stays out of shared ones until it succeeds alone.
    """

    def __init__(self, database: Database, record: ExperimentRecord) -> None:
        self.database, self.record, self.settings = database, record, record.settings
        self.lock = database.create_writer_lock()
        self.command_queue: deque[Any] = deque()
        self.is_model_large = self.has_failed = False
        self.model_cache = ProjectionCache(ReplicaFactory())
        self._monitor_type = CandidateMonitor if self.settings.spec.has_candidates else GuardrailMonitor
        self._monitor_cache = ProjectionCache(self._monitor_type)
        self._states_by_revision: dict[int, ExperimentState] = {}  # only the one that was read last
        self._aggregates_lock = threading.RLock()

    # Transactions

    @contextlib.contextmanager
    def begin_read(self) -> Iterator[Transaction]:
        with self.database.begin_read(self.record.id) as connection:
            yield self.open_transaction(connection, lock=False)

    @contextlib.contextmanager
    def begin_write(self, *, is_bulk: bool = False) -> Iterator[Transaction]:
        """Commit when the block ends. After any failure, roll back and invalidate the model.

        However long the block takes, it delays no other experiment.
        """
        with self.lock:
            try:
                with self.database.begin_experiment_write(self.record.id, is_bulk=is_bulk) as connection:
                    transaction = self.open_transaction(connection, lock=True)
                    yield transaction
                    begin_last_step(connection)
                    transaction.write_head()
            except BaseException:
                self.invalidate_model()
                raise

    def open_transaction(self, connection: Connection, *, lock: bool) -> Transaction:
        """Read this experiment's head and state on `connection`. A writer must pass `lock=True`.

        Raises:
            NotFoundError: The experiment has been deleted.
            DamagedRecordError: Its stored state is invalid.
        """
        repository = ExperimentRepository(connection, self.record)
        if (head := repository.read_head(lock=lock)) is None:
            raise NotFoundError(f"experiment {self.record.name!r} has been deleted")
        return self.create_transaction(repository, head)

    def create_transaction(
        self, repository: ExperimentRepository, head: Head, *, is_shared: bool = False
    ) -> Transaction:
        if (state := self._states_by_revision.get(head.revision)) is None:
            state = repository.read_state()
            self._states_by_revision = {head.revision: state}
        now = self.database.clock.get_current_time()
        return Transaction(repository, self.settings, self.record.salt, head, state, now, is_shared=is_shared)

    def get_cached_state(self) -> ExperimentState | None:
        """Return the state of the last transaction, which may be outdated."""
        return next(iter(self._states_by_revision.values()), None)

    def is_deleted(self) -> bool:
        with self.database.begin_read() as connection:
            return ExperimentRepository(connection, self.record).read_head() is None

    # Guardrails

    def compute_guarded_state(
        self, transaction: Transaction, state: ExperimentState | None = None
    ) -> ExperimentState:
        """Return `state`, by default the transaction's, with the stops that the log implies.

        If other threads have this store, the caller must hold `lock`.
        """
        state = state or transaction.experiment_state
        if not state.guardrails:
            return state
        return self._monitor_cache.get_current(transaction).update_stops(transaction, state)

    def apply_guardrails(self, transaction: Transaction, state: ExperimentState | None = None) -> None:
        """Store the result of `compute_guarded_state` as one revision, unless nothing changes."""
        state = self.compute_guarded_state(transaction, state)
        if state is not transaction.experiment_state and state != transaction.experiment_state:
            transaction.set_experiment_state(state)

    def record_stops(self) -> None:
        """Bring the stored stops up to date before a query. It writes only if they change."""
        if not self.settings.metrics:
            return
        with self.lock:
            with self.begin_read() as transaction:
                is_current = self.compute_guarded_state(transaction) is transaction.experiment_state
            if not is_current:
                with self.begin_write() as transaction:
                    self.apply_guardrails(transaction)

    # Projections

    def invalidate_model(self) -> None:
        """Discard what deciding keeps in memory, which may be ahead of the log after a failed transaction."""
        self.model_cache.projection = self._monitor_cache.projection = None
        self._states_by_revision = {}

    def load_model(self) -> None:
        """Load the model, and compile it if necessary, without holding up writers."""
        if self.model_cache.projection is None:
            model_cache = ProjectionCache(ReplicaFactory())
            with self.begin_read() as transaction:
                model_cache.get_current(transaction)
            with self.lock:
                if self.model_cache.projection is None:
                    self.model_cache = model_cache
                    self.measure_model()

    def measure_model(self) -> None:
        """Update `is_model_large`. The caller must hold `lock`."""
        if replica := self.model_cache.projection:
            runtime = replica.runtime  # an order-dependent model is never refitted
            self.is_model_large = (
                not runtime.is_order_dependent and runtime.count_bytes() > _MAX_SHARED_MODEL_BYTES
            )

    @contextlib.contextmanager
    def lock_replica(self) -> Iterator[Replica]:
        """Yield the current model, fitted exactly, for read-only queries."""
        self.load_model()
        self.record_stops()
        with self.lock:
            with self.begin_read() as transaction:
                replica = self.model_cache.get_current(transaction)
            self.measure_model()
            replica.refit_exactly()
            yield replica
        self.save_stale_snapshots()

    @contextlib.contextmanager
    def lock_aggregates(self, *, is_deciding: bool = False) -> Iterator[tuple[Transaction, Aggregates]]:
        """Yield a read transaction, and the report aggregates as of that transaction.

        With `is_deciding`, the metrics' sums are left for a report to update.
        """
        check_polars_usable("report")
        with self._aggregates_lock:
            with self.begin_read() as transaction:
                transaction.is_deciding = is_deciding
                yield transaction, self._aggregates_cache.get_current(transaction)
            if self._aggregates_cache.is_snapshot_stale(_MIN_SNAPSHOT_ROWS):
                self._try_save_snapshot(self._aggregates_cache.create_snapshot())

    def has_stale_snapshots(self) -> bool:
        replica = self.model_cache.projection
        return replica is not None and (
            replica.is_aggregation_due or self.model_cache.is_snapshot_stale(_SNAPSHOT_INTERVAL_ROWS)
        )

    def save_stale_snapshots(self, *, is_closing: bool = False) -> None:
        """Save the snapshots that lag far behind the log. A storage failure is ignored: it loses no data."""
        min_row_count = _MIN_SNAPSHOT_ROWS if is_closing else _SNAPSHOT_INTERVAL_ROWS
        for cache in (self.model_cache, self._monitor_cache):
            if cache.is_snapshot_stale(min_row_count):
                with self.lock:
                    # Every thread of a group commit gets here, and only the first must save.
                    snapshot = cache.create_snapshot() if cache.is_snapshot_stale(min_row_count) else None
                    self.measure_model()
                self._try_save_snapshot(snapshot)
        if (replica := self.model_cache.projection) and replica.is_aggregation_due:
            replica.is_aggregation_due = False
            self._try_update_aggregates()

    def replace_snapshots(
        self,
        *,
        rebuild: bool,
        keys_to_redact: Sequence[int] = (),
        build_state: Callable[[Transaction], ExperimentState] | None = None,
    ) -> None:
        """Save all snapshots under a new generation, which makes every process reload them.

        With `rebuild`, they are computed from the log alone. Writers are blocked only for its last rows.
        The decisions with `keys_to_redact` are redacted in the same transaction, and the result of
        `build_state` is stored in it.
        """
        check_polars_usable("rebuild")
        with self._aggregates_lock, self._aggregates_cache.invalidate_on_error():
            while True:
                model_cache, monitor_cache = (
                    ProjectionCache(ReplicaFactory()),
                    ProjectionCache(self._monitor_type),
                )
                caches: list[ProjectionCache[Any]] = [model_cache, self._aggregates_cache]
                if self.settings.metrics:
                    caches.append(monitor_cache)
                with self.begin_read() as transaction:
                    if build_state:  # only the model depends on it
                        transaction.experiment_state = build_state(transaction)
                    for cache in caches:
                        cache.get_current(
                            transaction, rebuild=rebuild and (cache is model_cache or not build_state)
                        )
                    generation = transaction.head.generation
                with self.begin_write() as transaction:
                    if transaction.head.generation != generation:  # another process replaced them meanwhile
                        continue
                    if build_state:
                        self.apply_guardrails(transaction, build_state(transaction))
                    for cache in caches:
                        cache.get_current(transaction)
                    transaction.repository.redact_decisions(keys_to_redact)
                    if self.settings.spec.has_candidates:
                        transaction.repository.items.redact_items(keys_to_redact)
                    transaction.head.generation += 1
                    for cache in caches:
                        cache.save_as_new_generation(transaction)
                    self.model_cache, self._monitor_cache = model_cache, monitor_cache
                    self.measure_model()
                    return

    @cached_property
    def _aggregates_cache(self) -> ProjectionCache[Aggregates]:
        """Created on first use, because `Aggregates` imports Polars."""
        return ProjectionCache(Aggregates)

    def _try_update_aggregates(self) -> None:
        """Skip the update if another thread holds the lock, as it may for a long time during a rebuild."""
        if is_polars_usable() and self._aggregates_lock.acquire(blocking=False):
            try:
                with contextlib.suppress(StorageError, NotFoundError), self.lock_aggregates(is_deciding=True):
                    pass
            finally:
                self._aggregates_lock.release()

    def _try_save_snapshot(self, snapshot: Snapshot | None) -> None:
        if snapshot is None:
            return
        is_brief = len(snapshot.data) <= SNAPSHOT_PART_BYTES
        with (
            contextlib.suppress(StorageError, NotFoundError),
            self.database.begin_experiment_write(self.record.id, is_brief=is_brief) as connection,
        ):
            transaction = self.open_transaction(connection, lock=True)
            if transaction.head.generation == snapshot.generation:
                transaction.repository.snapshots.write_snapshot(snapshot.kind, snapshot.data)
