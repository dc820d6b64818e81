"""Group commit: concurrent commands, for any experiments of a database, share one transaction and fsync.

The shared transaction takes only short work. An experiment that is locked, far behind its log, large or
failing is left out of it, and its commands get a transaction of their own, which delays no other experiment.
"""

import contextlib
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Self, overload

from kuji.errors import KujiError, StorageError
from kuji.experiments.commands.abandon import record_feedback_and_abandonments
from kuji.experiments.commands.attribution import find_ambiguity
from kuji.experiments.commands.decide import execute_decisions
from kuji.experiments.commands.messages import (
    Command,
    DecisionBatch,
    DecisionCommand,
    FeedbackEvent,
    count_rows,
)
from kuji.experiments.commands.single_decisions import try_single_decisions
from kuji.experiments.contexts import deserialize_contexts
from kuji.experiments.db.database import Database
from kuji.experiments.db.records import FeedbackStatus
from kuji.experiments.ids import decode_ids
from kuji.experiments.store import ExperimentStore
from kuji.experiments.transaction import SlowWorkError, Transaction

_BULK_THRESHOLD_ROWS = 10_000
_MAX_SHARED_ROWS = 2_000  # of one experiment
_MAX_SHARED_CONTEXTS = 300  # likewise, if it has a context
_SLOT_COST = 4  # in rows, for a decision with slots or candidates
_CANDIDATES_PER_ROW = 20
_MAX_SHARED_SECONDS = 0.1  # of CPU time, after which the remaining experiments are left out


@dataclass(eq=False, slots=True)
class QueuedCommand:
    """After the commit, `result` is a `DecisionBatch`, a list of `FeedbackStatus`, or a `KujiError`."""

    store: ExperimentStore
    command: Command
    result: Any = None


@overload
def execute_command(store: ExperimentStore, command: DecisionCommand) -> DecisionBatch: ...
@overload
def execute_command(store: ExperimentStore, command: list[FeedbackEvent]) -> list[FeedbackStatus]: ...
def execute_command(store: ExperimentStore, command: Command) -> Any:
    """Commit `command` together with those that other threads have queued, and return or raise its result."""
    database, queued = store.database, QueuedCommand(store, command)
    if isinstance(command, DecisionCommand):
        store.load_model()
    _commit_queue(queued, database.command_queue, database.group_lock, commit_together)
    if queued.result is None:
        _commit_queue(queued, store.command_queue, store.lock, commit_separately)
    database.checkpoint_if_due()
    store.save_stale_snapshots()
    if isinstance(queued.result, KujiError):
        raise queued.result
    return queued.result


def _commit_queue(
    queued: QueuedCommand,
    queue: deque[QueuedCommand],
    lock: contextlib.AbstractContextManager[object],
    commit_batch: Callable[[list[QueuedCommand]], None],
) -> None:
    queue.append(queued)
    try:
        with lock:
            if queued in queue.copy():  # otherwise a previous holder of the lock has taken it
                commit_batch([queue.popleft() for _ in range(len(queue))])
    except BaseException:  # such as KeyboardInterrupt, after which no other thread should execute it
        with contextlib.suppress(ValueError):
            queue.remove(queued)
        raise


def commit_together(batch: Sequence[QueuedCommand]) -> None:
    """Run a `GroupCommit`. The commands whose `result` is still None then need `commit_separately`."""
    with GroupCommit(batch[0].store.database, batch) as group:
        group.execute_commands(may_wait=True)
        group.commit()


def commit_separately(batch: Sequence[QueuedCommand]) -> None:
    """Set the `result` of each command, all for one experiment, however long that takes.

    An error other than a `KujiError` is raised too.
    """
    store, row_count = batch[0].store, sum(count_rows(queued.command) for queued in batch)
    try:
        with store.begin_write(is_bulk=row_count > _BULK_THRESHOLD_ROWS) as transaction:
            _execute_for_store(transaction, store, batch)
            store.measure_model()
    except BaseException as error:
        store.has_failed = True
        _set_results(
            batch, error if isinstance(error, KujiError) else StorageError("the commit was interrupted")
        )
        if not isinstance(error, KujiError):
            raise
    else:
        store.has_failed = False


class GroupCommit:
    """The shared transaction of `batch`, as a context manager that holds the locks.

    A rejected command changes nothing, and does not affect the others. One that is left out keeps a `result`
    of None. `commit` may run in another thread.
    """

    def __init__(self, database: Database, batch: Sequence[QueuedCommand]) -> None:
        self._database, self._connection = database, database.group_connection
        self._commands_by_store: dict[ExperimentStore, list[QueuedCommand]] = defaultdict(list)
        for queued in batch:
            self._commands_by_store[queued.store].append(queued)
        self._locked_stores: list[ExperimentStore] = []
        self._executed_stores: list[ExperimentStore] = []
        self._is_open = False

    def __enter__(self) -> Self:
        self._database.group_lock.acquire()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None:
                self._roll_back()
                is_storage_error = isinstance(error, StorageError)
                result = error if is_storage_error else StorageError("the commit was interrupted")
                _set_results(chain.from_iterable(self._commands_by_store.values()), result)
        finally:
            for store in self._locked_stores:
                store.lock.release()
            self._database.group_lock.release()

    def execute_commands(self, *, may_wait: bool) -> bool:
        """Without `may_wait`, return False and do nothing if SQLite's write lock is taken."""
        for store, commands in self._commands_by_store.items():
            if _is_short_work(store, commands) and store.lock.acquire(blocking=False):
                self._locked_stores.append(store)
        if not self._locked_stores:
            return True
        try:
            ids = [store.record.id for store in self._locked_stores]
            if (heads := self._connection.lock_heads(ids, may_wait=may_wait)) is None:
                return False
        except (self._database.driver_error_type, StorageError) as error:
            self._fail_commands(self._locked_stores, error)
            return True
        self._is_open, store = True, self._locked_stores[0]
        try:
            transactions = {}
            for store in self._locked_stores:
                if head := heads.get(store.record.id):
                    repository = self._connection.create_repository(store.record)
                    transactions[store] = store.create_transaction(repository, head, is_shared=True)
            if not self._database.is_sqlite:
                self._prefetch_lookups(transactions)
            deadline, cpu_deadline = (
                clock() + _MAX_SHARED_SECONDS for clock in (time.monotonic, time.thread_time)
            )
            for store, transaction in transactions.items():
                if time.monotonic() < deadline or time.thread_time() < cpu_deadline:  # the first is cheaper
                    self._executed_stores.append(store)
                    _execute_for_store(transaction, store, self._commands_by_store[store])
                    transaction.write_head()
            self._connection.flush_rows()
        except Exception:  # nothing is committed, so each experiment can try alone, where only one fails
            logging.getLogger("kuji").debug("A shared commit failed.", exc_info=True)
            store.has_failed = True
            self._roll_back()
            for each in self._executed_stores:
                _set_results(self._commands_by_store[each], None)
        return True

    def commit(self) -> None:
        if self._is_open:
            try:
                self._connection.commit()
            except (
                self._database.driver_error_type
            ) as error:  # the commit may have succeeded, so none is retried
                self._roll_back()
                self._fail_commands(self._executed_stores, error)

    def _prefetch_lookups(self, transactions: dict[ExperimentStore, Transaction]) -> None:
        units: dict[Any, list[str]] = {}
        keys: dict[Any, list[int]] = {}
        digests: dict[Any, list[str]] = defaultdict(list)
        for store, transaction in transactions.items():
            repository, commands = (
                transaction.repository,
                [each.command for each in self._commands_by_store[store]],
            )
            events = [event for command in commands if isinstance(command, list) for event in command]
            if ids := [event.id for event in events if event.id]:
                keys[repository] = decode_ids(ids, transaction.salt)
            own_units = [event.unit for event in events]
            for command in () if events else commands:  # feedback comes first, and discards what was fetched
                if isinstance(command, DecisionCommand):
                    own_units += command.units if store.settings.sticky else ()
                    if command.request_digest:
                        digests[repository].append(command.request_digest)
            if any(own_units):
                units[repository] = list(filter(None, own_units))
        self._connection.prefetch_lookups(units=units, keys=keys, request_digests=digests)

    def _roll_back(self) -> None:
        self._is_open = False
        self._connection.roll_back()
        for store in self._executed_stores:
            store.invalidate_model()

    def _fail_commands(self, stores: Iterable[ExperimentStore], error: Exception) -> None:
        result = error if isinstance(error, StorageError) else self._database.build_storage_error(error)
        for store in stores:
            _set_results(self._commands_by_store[store], result)


def _set_results(batch: Iterable[QueuedCommand], result: BaseException | None) -> None:
    for queued in batch:
        queued.result = result


def _is_short_work(store: ExperimentStore, batch: list[QueuedCommand]) -> bool:
    cost = 0
    for queued in batch:
        command = queued.command
        if isinstance(command, list) or not command.has_items:
            cost += count_rows(command)
        else:
            candidate_count = sum(len(each.names) for each in command.candidates or ())
            row_cost = _SLOT_COST * len(command.units) + candidate_count // _CANDIDATES_PER_ROW
            cost += row_cost * (command.slot_count or 1)
    return cost <= _MAX_SHARED_ROWS and not store.has_failed


def _execute_for_store(
    transaction: Transaction, store: ExperimentStore, batch: Sequence[QueuedCommand]
) -> None:
    """Execute one experiment's feedback, and then its decisions, unless those are too slow to be shared."""
    feedback: dict[QueuedCommand, list[FeedbackEvent]] = {}
    decisions: dict[QueuedCommand, DecisionCommand] = {}
    for queued in batch:
        if isinstance(queued.command, DecisionCommand):
            decisions[queued] = queued.command
        else:
            feedback[queued] = queued.command
    for queued in list(feedback) if transaction.experiment_state.has_rankings else ():
        if ambiguity := find_ambiguity(transaction, feedback[queued]):
            queued.result = ambiguity
            del feedback[queued]
    if feedback:
        statuses = iter(
            record_feedback_and_abandonments(transaction, list(chain.from_iterable(feedback.values())))
        )
        for queued, events in feedback.items():
            queued.result = list(islice(statuses, len(events)))
    if not decisions or (transaction.is_shared and store.is_model_large):
        return
    transaction.is_deciding, commands = True, list(decisions.values())
    if (
        transaction.is_shared
        and (cached := store.model_cache.projection)
        and cached.has_long_backlog(transaction)
    ):
        return
    try:
        store.apply_guardrails(transaction)
        replica = store.model_cache.get_current(transaction)
    except SlowWorkError:
        return
    if transaction.is_shared and store.settings.fields and not replica.runtime.is_order_dependent:
        contexts = {context for command in commands for context in command.contexts}
        if len(contexts) > _MAX_SHARED_CONTEXTS or replica.runtime.contexts.needs_resize_for(
            deserialize_contexts(contexts)
        ):
            return
    results = try_single_decisions(transaction, replica, commands) or execute_decisions(
        transaction, replica, commands
    )
    for queued, result in zip(decisions, results, strict=True):
        queued.result = result
