"""An executor on a Dask cluster. Dask reruns a dead worker's tasks on the others."""

import contextlib
import io
import logging
import operator
import pkgutil
import time
import uuid
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from typing import Any

from dask import task_spec
from distributed import Client, KilledWorker
from distributed.comm.addressing import get_address_host

from kuji.errors import KujiError
from kuji.simulation import dask_worker
from kuji.simulation.job import Job, RunResults, Task

_CONNECT_TIMEOUT_SECONDS = 5.0
_FIRST_WORKER_TIMEOUT_SECONDS = 10.0
_NEXT_WORKER_TIMEOUT_SECONDS = 60.0  # after the last one has died
_POLL_INTERVAL_SECONDS = 1.0


class DaskExecutor:
    def __init__(self, client: Client, serialized_job: bytes) -> None:
        self._client, self._executor = client, client.get_executor(pure=False)
        self._topic = f"kuji-{uuid.uuid4().hex}"
        self._completed_rounds: dict[tuple[str, int], int] = {}
        self._update_thread_count(_FIRST_WORKER_TIMEOUT_SECONDS)
        _check_workers(client)
        with warnings.catch_warnings():
            # Dask advises scattering, but scattered data is lost with its workers, whereas a task is not.
            warnings.filterwarnings("ignore", "Sending large graph")
            self._serialized_job = client.submit(io.BytesIO, serialized_job, pure=False)
        client.subscribe_topic(self._topic, self._record_progress)

    def get_thread_count(self) -> int:
        if time.monotonic() > self._counted_at + _POLL_INTERVAL_SECONDS:
            self._update_thread_count(_NEXT_WORKER_TIMEOUT_SECONDS)
        return self._thread_count

    def submit_task(self, task: Task) -> Future[list[RunResults]]:
        # By name and with built-in types only, so that the scheduler needs no kuji.
        function = task_spec.Task(
            None, pkgutil.resolve_name, f"{dask_worker.__name__}:{dask_worker.execute_task.__name__}"
        )
        arguments = dask_worker.get_build_id(), self._serialized_job, self._topic, task.label, *task.chunks
        future: Future[list[RunResults]] = self._executor.submit(operator.call, function, *arguments)
        return future

    def get_completed_rounds(self, task: Task) -> int:
        return self._completed_rounds.get((task.label, task.chunks[0].start), 0)

    def close(self) -> None:
        if self._client.status == "running":
            self._executor.shutdown(wait=False)
            self._client.cancel(self._serialized_job)
            self._client.unsubscribe_topic(self._topic)

    def _record_progress(self, event: Any) -> None:
        _, (label, first_run, rounds) = event
        self._completed_rounds[label, first_run] = rounds

    def _update_thread_count(self, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        while not (thread_count := sum(_fetch_thread_counts(self._client).values())):
            if time.monotonic() > deadline:
                raise KujiError(
                    f"the cluster has had no workers for {timeout_seconds:g} s: start one with dask worker"
                )
            time.sleep(0.1)
        self._thread_count, self._counted_at = thread_count, time.monotonic()


@contextlib.contextmanager
def open_dask_executor(job: Job, cluster: str | Client) -> Iterator[DaskExecutor]:
    serialized_job = dask_worker.serialize_job(job)
    with (
        _open_client(cluster) as client,
        contextlib.closing(DaskExecutor(client, serialized_job)) as executor,
    ):
        try:
            yield executor
        except KilledWorker:
            raise KujiError("one task has killed several workers: they may need more memory") from None
        except CancelledError:
            raise KujiError("the scheduler is gone, or has cancelled the simulation") from None
        except Exception:
            if client.status == "running":
                _check_workers(client)  # one that joined midway may be the cause
            raise


def _open_client(cluster: object) -> contextlib.AbstractContextManager[Client]:
    """Return a context manager for a client. It closes only one that it has opened."""
    if isinstance(cluster, Client):
        if cluster.status != "running" or cluster.asynchronous:
            raise KujiError("cluster: the Dask Client must be open, and not asynchronous")
        return contextlib.nullcontext(cluster)
    if not isinstance(cluster, str) or not cluster.strip():
        raise KujiError(f"cluster is {cluster!r}: give an address, as in tcp://host:8786, or a Dask Client")
    try:
        get_address_host(cluster)  # a `Client` that fails to parse it leaves a finalizer that can block
        return _close_without_logging(Client(cluster, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False))
    except OSError:
        raise KujiError(f"no Dask scheduler answers at {cluster}") from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise KujiError(
            f"cannot use {cluster!r} as a scheduler's address, as in tcp://host:8786: {error}"
        ) from None


@contextlib.contextmanager
def _close_without_logging(client: Client) -> Iterator[Client]:
    """A client that is closed while it reconnects to a lost scheduler would log a traceback."""
    try:
        yield client
    finally:
        logger, reject_all = logging.getLogger(Client.__module__), logging.Filter("nothing")
        logger.addFilter(reject_all)
        try:
            client.close()
        finally:
            logger.removeFilter(reject_all)


def _fetch_thread_counts(client: Client) -> dict[str, int]:
    if client.status == "running":
        with contextlib.suppress(OSError):
            return dict(client.nthreads())
    raise KujiError("the scheduler is gone")


def _check_workers(client: Client) -> None:
    expected = dask_worker.get_build_id()
    function_name = f"{dask_worker.__name__}:{dask_worker.get_build_id.__name__}"

    # Nested, so that it is pickled by value and needs no kuji. It must not raise: if the worker fails to log
    # the error, it drops the connection, which is indistinguishable from its death.
    def describe_install() -> str:
        try:
            return f"has kuji {pkgutil.resolve_name(function_name)()}"
        except Exception as error:
            return f"cannot load kuji ({error})"

    for address, install in client.run(describe_install, on_error="return").items():
        is_dead = isinstance(install, OSError)  # then it will run no task
        if not is_dead and install != f"has kuji {expected}":
            raise KujiError(
                f"the worker at {address} {install}: install {expected} there, as here, and restart it"
            )
