"""`CommitQueue`: concurrent requests share one commit, and a slow experiment waits alone."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from kuji.errors import KujiError, StorageError
from kuji.experiments.commands.group_commit import (
    GroupCommit,
    QueuedCommand,
    commit_separately,
    commit_together,
)
from kuji.experiments.commands.messages import Command, count_rows
from kuji.experiments.db.database import Database
from kuji.experiments.store import ExperimentStore
from kuji.service import metrics
from kuji.service.errors import INTERNAL_ERROR_MESSAGE, HTTPError

# A queue rejects new commands past these limits.
MAX_QUEUED_ROWS = 100_000
MAX_COMMIT_SECONDS = 5.0  # the age of its current commit
MAX_SEPARATE_COMMANDS = 1_024  # so that one experiment cannot use up the limit on requests in flight
_SEPARATE_THREAD_COUNT = 32
_MAX_INLINE_COMMIT_SECONDS = 0.01
_SNAPSHOT_PAUSE_SECONDS = 2.0
# A batch closes after this many iterations of the event loop: in all, or in a row without a new command.
_MAX_BATCH_ITERATIONS = 8
_MAX_IDLE_ITERATIONS = 3

type _Batch = dict[QueuedCommand, asyncio.Future[Any]]

logger = logging.getLogger("kuji")


@dataclass(slots=True)
class _Queue:
    """The commands for the next commit: the shared one, or one experiment's own."""

    batch: _Batch = field(default_factory=dict)
    row_count: int = 0
    commit_start_time: float | None = None

    def get_commit_seconds(self) -> float:
        return 0.0 if self.commit_start_time is None else time.monotonic() - self.commit_start_time

    def start_commit(self) -> _Batch:
        batch, self.batch, self.row_count, self.commit_start_time = self.batch, {}, 0, time.monotonic()
        return batch


class CommitQueue:
    """Its methods run on the event loop.

    Attributes:
        last_success_time: When a shared commit last stored anything, by `time.monotonic`.
        last_failure_time: When the database last failed one.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._shared_queue = _Queue()
        self._separate_queues: dict[ExperimentStore, _Queue] = {}  # each exists while a task commits it
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_commands = asyncio.Event()
        self._is_closing = self._is_idle = False
        self._background_keys: set[object] = set()
        self.last_success_time = self.last_failure_time = -float("inf")
        # Dedicated threads, so that no report or export delays them.
        self._commit_executor = ThreadPoolExecutor(1)
        self._separate_executor = ThreadPoolExecutor(_SEPARATE_THREAD_COUNT)
        self._background_executor = ThreadPoolExecutor(4)
        self._checkpoint_executor = ThreadPoolExecutor(1)

    @property
    def queued_command_count(self) -> int:
        return sum(len(queue.batch) for queue in (self._shared_queue, *self._separate_queues.values()))

    def get_commit_seconds(self) -> float:
        """Return the age of the shared commit that is in progress, or 0."""
        return self._shared_queue.get_commit_seconds()

    def enqueue_command(self, store: ExperimentStore, command: Command) -> asyncio.Future[Any]:
        """Return a future that gets the command's result or error once its commit is on disk.

        Raises:
            HTTPError: 503, past a limit of the queue.
        """
        queue = self._separate_queues.get(store, self._shared_queue)
        row_count = queue.row_count + count_rows(command)
        if row_count > MAX_QUEUED_ROWS or queue.get_commit_seconds() > MAX_COMMIT_SECONDS:
            raise HTTPError(503, "the database cannot keep up: try again")
        if queue is self._shared_queue:
            self._has_commands.set()
        elif len(queue.batch) >= MAX_SEPARATE_COMMANDS:
            raise HTTPError(503, "the experiment is busy: try again")
        future: asyncio.Future[Any] = asyncio.Future()
        queue.batch[QueuedCommand(store, command)] = future
        queue.row_count = row_count
        return future

    def start(self) -> None:
        self._start_task(self._commit_shared_queue())

    async def close(self) -> None:
        """Wait for the commits and the snapshots in progress."""
        self._is_closing = True
        self._has_commands.set()
        while self._tasks:
            await asyncio.wait(self._tasks)
        for executor in (
            self._commit_executor,
            self._separate_executor,
            self._background_executor,
            self._checkpoint_executor,
        ):
            executor.shutdown()

    async def _commit_shared_queue(self) -> None:
        queue, is_concentrated = self._shared_queue, False
        while queue.batch or not self._is_closing:
            await self._has_commands.wait()
            if is_concentrated:
                await self._wait_for_arrivals()
            self._has_commands.clear()
            if not queue.batch:
                continue
            batch = queue.start_commit()
            try:
                await self._commit_together(list(batch))
            except Exception:  # each command has an error as its result, and the queue must keep running
                logger.exception("A commit failed.")
            seconds, queue.commit_start_time = queue.get_commit_seconds(), None
            self._is_idle = len(batch) == 1 and not queue.batch and seconds < _MAX_INLINE_COMMIT_SECONDS
            is_concentrated = len(batch) >= 2 * len({queued.store for queued in batch})
            metrics.COMMIT_SECONDS.observe(seconds)
            self._deliver_results(batch, is_shared=True)

    async def _wait_for_arrivals(self) -> None:
        """Include the requests that have already arrived, since most of an experiment's cost is fixed.

        Requests for many experiments gain more from overlapping with a commit, so they do not wait.
        """
        idle_iterations = 0
        for _ in range(_MAX_BATCH_ITERATIONS):
            previous_count = len(self._shared_queue.batch)
            await asyncio.sleep(0)
            idle_iterations = 0 if len(self._shared_queue.batch) > previous_count else idle_iterations + 1
            if idle_iterations == _MAX_IDLE_ITERATIONS:
                break

    async def _commit_together(self, batch: list[QueuedCommand]) -> None:
        """SQLite's statements take less time than passing the interpreter's lock between threads would.

        So they run on the event loop, which leaves the sync to a thread unless the request is the only one.
        """
        loop = asyncio.get_running_loop()
        if self._database.is_sqlite:
            with GroupCommit(self._database, batch) as group:
                if group.execute_commands(may_wait=False):
                    if self._is_idle and len(batch) == 1:
                        group.commit()
                    else:
                        await loop.run_in_executor(self._commit_executor, group.commit)
                    return
        await loop.run_in_executor(self._commit_executor, commit_together, batch)

    async def _commit_separate_queue(self, store: ExperimentStore) -> None:
        queue = self._separate_queues[store]
        while queue.batch:
            batch = queue.start_commit()
            await asyncio.get_running_loop().run_in_executor(
                self._separate_executor, _commit_and_isolate_faults, list(batch)
            )
            self._deliver_results(batch, is_shared=False)
            if not store.is_model_large:  # let the shared commit try again
                break
        del self._separate_queues[store]
        self._shared_queue.batch |= queue.batch
        self._shared_queue.row_count += queue.row_count
        self._has_commands.set()

    def _deliver_results(self, batch: _Batch, *, is_shared: bool) -> None:
        """Resolve the futures, and move the commands that have no result to their experiments' queues."""
        now = time.monotonic()
        remaining: dict[ExperimentStore, _Batch] = {}
        for queued, future in batch.items():
            if (result := queued.result) is None:
                remaining.setdefault(queued.store, {})[queued] = future
            elif not isinstance(result, KujiError):
                self.last_success_time = now if is_shared else self.last_success_time
                if not future.cancelled():
                    future.set_result(result)
            else:
                if isinstance(result, StorageError):
                    self.last_failure_time = now
                if not future.cancelled():
                    future.set_exception(result)
        for store, own_batch in remaining.items():
            if store not in self._separate_queues:
                self._separate_queues[store] = _Queue()
                self._start_task(self._commit_separate_queue(store))
            self._separate_queues[store].batch |= own_batch
            self._separate_queues[store].row_count += sum(count_rows(each.command) for each in own_batch)
        for store in {queued.store for queued in batch}:
            if store.has_stale_snapshots():
                self._run_in_background(
                    self._background_executor, store, store.save_stale_snapshots, _SNAPSHOT_PAUSE_SECONDS
                )
        if self._database.is_checkpoint_due():
            self._run_in_background(self._checkpoint_executor, None, self._database.checkpoint_if_due, 0)

    def _run_in_background(
        self, executor: ThreadPoolExecutor, key: object, task: Callable[[], None], pause_seconds: float
    ) -> None:
        """Do nothing until `pause_seconds` after the end of the last task with the same `key`."""
        if key not in self._background_keys:
            self._background_keys.add(key)
            loop = asyncio.get_running_loop()
            future = loop.run_in_executor(executor, task)
            future.add_done_callback(
                lambda _: loop.call_later(pause_seconds, self._background_keys.remove, key)
            )

    def _start_task(self, coroutine: Any) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)


def _commit_and_isolate_faults(batch: list[QueuedCommand]) -> None:
    """Bisect a batch that raises an unexpected exception, so that only the request that causes it fails."""
    try:
        commit_separately(batch)
    except Exception:
        if len(batch) == 1:
            logger.exception("A request failed.")
            batch[0].result = HTTPError(500, INTERNAL_ERROR_MESSAGE)
            return
        _commit_and_isolate_faults(batch[: len(batch) // 2])
        _commit_and_isolate_faults(batch[len(batch) // 2 :])
