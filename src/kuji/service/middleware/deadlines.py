"""`DeadlineTimer`: `asyncio.timeout` at a fraction of the cost, as benchmarks/service_overhead.py shows."""

import asyncio
import time
from typing import Any


class DeadlineTimer:
    """Applies one timeout to many tasks, with a single timer for the earliest deadline."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._deadlines: dict[asyncio.Task[Any], float] = {}  # in ascending order
        self._timer: asyncio.TimerHandle | None = None

    def start_timeout(self) -> asyncio.Task[Any]:
        """Return the current task, which is cancelled unless it calls `stop_timeout` before its deadline."""
        task = asyncio.current_task()
        assert task is not None
        self._deadlines[task] = time.monotonic() + self._timeout_seconds
        if self._timer is None:
            self._cancel_expired_tasks()
        return task

    def stop_timeout(self, task: asyncio.Task[Any]) -> bool:
        """Return whether the deadline has expired, and if so, undo the cancellation of `task`."""
        has_expired = self._deadlines.pop(task, None) is None
        if has_expired:
            task.uncancel()
        return has_expired

    def _cancel_expired_tasks(self) -> None:
        """Also schedule the timer for the next deadline, if there is one."""
        self._timer = None
        for task, deadline in list(self._deadlines.items()):
            if (remaining_seconds := deadline - time.monotonic()) > 0:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(remaining_seconds, self._cancel_expired_tasks)
                return
            del self._deadlines[task]
            task.cancel()
