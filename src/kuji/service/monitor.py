"""`DatabaseMonitor`: polls the database for rotated keys, which also shows whether it can be read."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from kuji.errors import StorageError
from kuji.experiments.db.database import Database
from kuji.service.keys import read_roles_by_digest

_POLL_INTERVAL_SECONDS = 1.0

logger = logging.getLogger("kuji")


class DatabaseMonitor:
    """`roles_by_digest` is from the last successful poll, and `is_healthy` from the last poll."""

    def __init__(self, database: Database) -> None:
        self.roles_by_digest = read_roles_by_digest(database)
        self.is_healthy = True
        self._database = database
        self._executor = ThreadPoolExecutor(1)  # dedicated, so that no report or export delays a poll

    async def poll_forever(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            try:
                roles = await loop.run_in_executor(self._executor, read_roles_by_digest, self._database)
            except StorageError as error:
                if self.is_healthy:
                    logger.error("%s", error)
                self.is_healthy = False
            else:
                self.roles_by_digest, self.is_healthy = roles, True

    def close(self) -> None:
        self._executor.shutdown()
