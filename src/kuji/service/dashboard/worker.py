"""`RenderWorker`: computes reports and figures in a separate process, so that they never delay decisions."""

import asyncio
import importlib
import logging
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from kuji.errors import KujiError
from kuji.service.errors import HTTPError

_NICE_INCREMENT = 10
_MAX_CACHED_RESULTS = 32
_RESULT_TTL_SECONDS = 1.0
_PRELOADED_MODULES = (
    "kuji.service.dashboard.verdicts",
    "kuji.experiments.reports",
    "kuji.experiments.projections.sequential_replica",
    "kuji.analysis.report.api",
    "kuji.plots.report",
)

logger = logging.getLogger("kuji")


@dataclass
class CachedResult:
    """`value` is from the last successful call, and None before that."""

    value: Any = None
    has_failed: bool = False
    refresh_task: asyncio.Task[None] | None = None
    expiry_time: float = -math.inf

    @property
    def is_refreshing(self) -> bool:
        return self.refresh_task is not None


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Hashable, ...]


class _WorkerProcess(NamedTuple):
    executor: ProcessPoolExecutor
    liveness_pipe: Connection  # the process exits when it closes, which happens even if the server is killed


class RenderWorker:
    """The process starts at the first call, and again after a crash. The methods run on the event loop."""

    def __init__(self) -> None:
        self._results: dict[_Call, CachedResult] = {}  # least recently used first
        self._process: _WorkerProcess | None = None
        self._call_lock = asyncio.Lock()

    async def get_result(
        self, function: Callable[..., Any], *arguments: Hashable, timeout_seconds: float
    ) -> CachedResult:
        """Run `function` in the worker, deduplicating concurrent identical calls.

        After `timeout_seconds`, return the cached result while the call continues.
        """
        call = _Call(function, arguments)
        result = self._results[call] = self._results.pop(call, CachedResult())
        if len(self._results) > _MAX_CACHED_RESULTS:
            del self._results[next(iter(self._results))]
        if not result.is_refreshing and asyncio.get_running_loop().time() >= result.expiry_time:
            result.refresh_task = asyncio.create_task(self._refresh_result(result, call))
        if result.refresh_task:
            await asyncio.wait([result.refresh_task], timeout=timeout_seconds)
        return result

    async def run_once[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run `function` in the worker without caching, and return its result or raise its error."""
        try:
            result: Result = await self._execute_call(_Call(function, arguments))
        except BrokenExecutor:
            raise HTTPError(503, "the dashboard's worker process has exited: try again") from None
        return result

    def close(self) -> None:
        for result in self._results.values():
            if result.refresh_task:
                result.refresh_task.cancel()
        self._stop_process()

    async def _refresh_result(self, result: CachedResult, call: _Call) -> None:
        try:
            result.value = await self._execute_call(call)
            result.has_failed = False
        except Exception as error:
            # Log only the first of consecutive failures. The server's own queries report a `KujiError`.
            if not (result.has_failed or isinstance(error, KujiError)):
                is_bug = not isinstance(error, BrokenExecutor)
                logger.error("The dashboard could not draw: %s", error, exc_info=is_bug)
            result.has_failed = True
        finally:
            result.refresh_task = None
            result.expiry_time = asyncio.get_running_loop().time() + _RESULT_TTL_SECONDS

    async def _execute_call(self, call: _Call) -> Any:
        async with self._call_lock:
            self._process = self._process or _create_process()
            try:
                # In a thread, because the first submission blocks while it starts the process.
                future = await asyncio.to_thread(
                    self._process.executor.submit, call.function, *call.arguments
                )
                return await asyncio.wrap_future(future)
            except BrokenExecutor:
                self._stop_process()
                raise

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.liveness_pipe.close()
            process.executor.shutdown(cancel_futures=True)


def _create_process() -> _WorkerProcess:
    read_end, write_end = multiprocessing.Pipe(duplex=False)
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialize_process, (read_end,))
    return _WorkerProcess(executor, write_end)


def _initialize_process(liveness_pipe: Connection) -> None:
    def exit_when_pipe_closes() -> None:
        try:
            liveness_pipe.poll(None)
        finally:
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server handles Ctrl-C
    threading.Thread(target=exit_when_pipe_closes, daemon=True).start()
    os.environ.update(POLARS_MAX_THREADS="1", OPENBLAS_NUM_THREADS="1")
    for name in _PRELOADED_MODULES:  # before `nice`: at low priority, imports take minutes under load
        importlib.import_module(name)
    if hasattr(os, "nice"):
        os.nice(_NICE_INCREMENT)
