"""`ExperimentRegistry`: the experiments that one worker process has open."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from kuji.errors import KujiError, NotFoundError, StorageError
from kuji.experiments.db.catalog import list_experiment_names
from kuji.experiments.db.database import Database
from kuji.experiments.experiment import Experiment
from kuji.experiments.settings import read_name
from kuji.service.errors import HTTPError

logger = logging.getLogger("kuji")


class _ExperimentLoadError(HTTPError):
    """The experiment is stored, but is damaged or uses a policy that this server lacks."""


class ExperimentRegistry:
    """Opens experiments on demand. Its methods run on the event loop, and do blocking work in threads."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._experiments: dict[str, Experiment] = {}
        self._load_tasks: dict[str, asyncio.Task[Experiment]] = {}

    async def load_all(self) -> None:
        """Load every experiment that can be loaded, so that no request waits for its model."""
        for name in await asyncio.to_thread(list_experiment_names, self.database):
            with contextlib.suppress(KujiError):
                await self._get_or_load(name)

    async def run_action[Result](
        self, name: str, action: Callable[[Experiment], Awaitable[Result]]
    ) -> Result:
        """Await `action` on an experiment. If the cached one was deleted, reload it and retry once."""
        experiment = self._experiments.get(name) or await self._get_or_load(name)
        try:
            return await action(experiment)
        except KujiError as error:
            if not await _is_caused_by_deletion(error, experiment):
                raise
        if self._experiments.get(name) is experiment:
            del self._experiments[name]
        return await action(await self._get_or_load(name))

    async def run_in_thread[Result](self, name: str, action: Callable[[Experiment], Result]) -> Result:
        """Like `run_action`, for a blocking `action`."""
        try:
            return await self.run_action(name, lambda experiment: asyncio.to_thread(action, experiment))
        except _ExperimentLoadError:  # without its model, it can still be exported
            return await asyncio.to_thread(lambda: action(self._open_experiment(name, load_model=False)))

    async def delete_experiment(self, name: str) -> None:
        """It does not open the experiment, which may be damaged."""
        _check_name(name)
        try:
            await asyncio.to_thread(Experiment.delete_by_name, name, self.database)
        except NotFoundError:
            raise _build_not_found_error(name) from None
        finally:
            self._experiments.pop(name, None)

    def close(self) -> None:
        for experiment in self._experiments.values():
            experiment.close()

    async def _get_or_load(self, name: str) -> Experiment:
        """Concurrent callers share one load, which continues if they are cancelled."""
        if name in self._experiments:
            return self._experiments[name]
        if name not in self._load_tasks:
            self._load_tasks[name] = asyncio.create_task(self._load_experiment(name))
        return await asyncio.shield(self._load_tasks[name])

    async def _load_experiment(self, name: str) -> Experiment:
        try:
            experiment = await asyncio.to_thread(self._open_experiment, name, load_model=True)
        finally:
            del self._load_tasks[name]
        self._experiments[name] = experiment
        return experiment

    def _open_experiment(self, name: str, *, load_model: bool) -> Experiment:
        _check_name(name)
        try:
            experiment = Experiment.open(name, self.database)
            if load_model:
                experiment.store.load_model()
        except NotFoundError:  # its message would disclose the names of other experiments
            raise _build_not_found_error(name) from None
        except StorageError:
            raise
        except Exception as error:
            logger.error("Experiment %r cannot be loaded: %s", name, error)
            message = f"experiment {name!r} cannot be loaded: see the server's log"
            raise _ExperimentLoadError(500, message) from None
        return experiment


async def _is_caused_by_deletion(error: KujiError, experiment: Experiment) -> bool:
    """A validation error counts too: another process may have recreated the name with other settings."""
    if type(error) is NotFoundError:
        return True
    return type(error) is KujiError and await asyncio.to_thread(experiment.store.is_deleted)


def _check_name(name: str) -> None:
    try:
        read_name(name)
    except KujiError:
        raise _build_not_found_error(name) from None


def _build_not_found_error(name: str) -> NotFoundError:
    return NotFoundError(f"there is no experiment {name[:100]!r}")
