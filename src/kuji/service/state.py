"""`ServiceState`: the components that the requests of one worker process share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kuji.experiments.commands.messages import Command
from kuji.experiments.db.database import Database
from kuji.experiments.experiment import Experiment
from kuji.experiments.settings import Settings
from kuji.service.commit_queue import CommitQueue
from kuji.service.health import HealthCheck
from kuji.service.middleware.limits import InFlightTotals
from kuji.service.monitor import DatabaseMonitor
from kuji.service.registry import ExperimentRegistry

_ADMIN_THREAD_COUNT = 32  # calls that wait for one locked experiment must not use them all


class ServiceState:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.monitor = DatabaseMonitor(database)
        self.registry = ExperimentRegistry(database)
        self.commit_queue = CommitQueue(database)
        self.health_check = HealthCheck(database, self.monitor, self.commit_queue)
        self.in_flight = InFlightTotals()

    @contextlib.asynccontextmanager
    async def run_components(self) -> AsyncIterator[None]:
        """Load the experiments and run the background tasks. On exit, close everything."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_ADMIN_THREAD_COUNT))
        await self.registry.load_all()
        self.commit_queue.start()
        poll_task = asyncio.create_task(self.monitor.poll_forever())
        try:
            yield
        finally:
            poll_task.cancel()
            await self.commit_queue.close()
            self.monitor.close()
            self.health_check.close()
            self.registry.close()
            self.database.close()

    def submit_command(
        self, name: str, build_command: Callable[[Settings], Command], *, is_large: bool = False
    ) -> Awaitable[Any]:
        """Commit the command that `build_command` returns for an experiment's settings; return its result.

        With `is_large`, it is built in a thread, so that its validation does not delay other requests.
        """

        def enqueue_command(experiment: Experiment) -> Awaitable[Any]:
            return self.commit_queue.enqueue_command(
                experiment.store, build_command(experiment.store.settings)
            )

        async def enqueue_large_command(experiment: Experiment) -> Any:
            command = await asyncio.to_thread(build_command, experiment.store.settings)
            return await self.commit_queue.enqueue_command(experiment.store, command)

        return self.registry.run_action(name, enqueue_large_command if is_large else enqueue_command)
