"""`HealthCheck`: whether this process can store a decision now."""

import asyncio
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor

from kuji.errors import StorageError
from kuji.experiments.db.database import Database
from kuji.service.commit_queue import CommitQueue
from kuji.service.monitor import DatabaseMonitor

_MAX_EVIDENCE_AGE_SECONDS = 1.0
_TIMEOUT_SECONDS = 1.0  # for a commit or a probe

logger = logging.getLogger("kuji")


class HealthCheck:
    """Recent commits are the evidence. Without any, it writes a probe, at most once a second."""

    def __init__(self, database: Database, monitor: DatabaseMonitor, commit_queue: CommitQueue) -> None:
        self._database, self._monitor, self._queue = database, monitor, commit_queue
        self._executor = ThreadPoolExecutor(1)  # dedicated, so that no report or export delays a probe
        self._probe: asyncio.Future[bool] | None = None
        self._probe_start_time, self._was_writable = -math.inf, True

    async def find_problem(self) -> str | None:
        """Return why a decision cannot be stored, without the database's address or error text."""
        queue, min_time = self._queue, time.monotonic() - _MAX_EVIDENCE_AGE_SECONDS
        if not self._monitor.is_healthy:
            return "the database is unavailable"
        if queue.get_commit_seconds() > _TIMEOUT_SECONDS:
            return "the database is locked or slow: a commit is overdue"
        if queue.last_failure_time > max(queue.last_success_time, min_time):
            return "the database failed the last commit"
        if queue.last_success_time > min_time:
            return None
        if self._probe is None or (self._probe.done() and self._probe_start_time < min_time):
            self._probe_start_time = time.monotonic()
            self._probe = asyncio.get_running_loop().run_in_executor(self._executor, self._run_probe)
        probe = self._probe
        await asyncio.wait(
            [probe], timeout=max(self._probe_start_time + _TIMEOUT_SECONDS - time.monotonic(), 0)
        )
        return None if probe.done() and probe.result() else "the database accepts no writes"

    def close(self) -> None:
        self._executor.shutdown()

    def _run_probe(self) -> bool:
        try:
            self._database.check_writable(_TIMEOUT_SECONDS)
        except StorageError as error:
            if self._was_writable:
                logger.error("%s", error)
            self._was_writable = False
        else:
            self._was_writable = True
        return self._was_writable
