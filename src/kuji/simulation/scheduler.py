"""Divides a job into tasks, submits them to an executor, and merges the results."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Protocol

lazy from distributed import Client

from kuji.errors import KujiError
from kuji.simulation.job import Job, RunResults, Task
from kuji.simulation.local_executor import LocalExecutor
from kuji.simulation.policy_runner import create_runner

type ProgressCallback = Callable[[int, int], None]
type ClusterLike = str | Client | None

_MAX_CHUNKS_PER_TASK = 32
_QUEUED_TASKS_PER_THREAD = 4  # so that no thread waits for its next task


class Executor(Protocol):
    def get_thread_count(self) -> int:
        """Return how many tasks can currently run in parallel."""

    def submit_task(self, task: Task) -> Future[list[RunResults]]:
        """Return a future with a result for each of the task's chunks."""

    def get_completed_rounds(self, task: Task) -> int:
        """Return the progress of an unfinished task."""

    def close(self) -> None:
        """Stop the tasks that are still running."""


def execute_job(
    job: Job, worker_count: int, progress: ProgressCallback | None = None, cluster: ClusterLike = None
) -> dict[str, RunResults]:
    """Return each policy's results by its label. The other arguments and errors are those of `simulate`."""
    results: dict[str, RunResults] = {}
    with _open_executor(job, worker_count, cluster) as executor:
        # Merged in chunk order as they arrive, so that memory does not grow with the number of chunks.
        for label, parts in _iter_task_results(job, executor, progress):
            results[label] = RunResults.merge([results[label], *parts] if label in results else parts)
    return results


def _open_executor(
    job: Job, worker_count: int, cluster: ClusterLike
) -> contextlib.AbstractContextManager[Executor]:
    # Building every policy first detects invalid settings before any work.
    runners = {label: create_runner(job, label) for label in job.policies}
    if cluster is None:
        return contextlib.closing(LocalExecutor(job, runners, worker_count))
    try:
        from kuji.simulation.dask_executor import open_dask_executor
    except ModuleNotFoundError as error:
        raise KujiError(f"a cluster needs Dask ({error}): pip install 'kuji[cluster]'") from None
    return open_dask_executor(job, cluster)


def _iter_tasks(job: Job, executor: Executor) -> Iterator[Task]:
    """Yield large tasks first, to reduce overhead, and then small ones, so that the threads finish together.

    Policy classes differ a hundredfold in speed, so each class ends with small tasks.
    """
    for _, group in itertools.groupby(job.policies, lambda label: type(job.policies[label])):
        labels = list(group)
        chunks = tuple(job.split_runs(labels[0]))
        remaining_count = len(labels) * len(chunks)
        for label in labels:
            remaining = chunks
            while remaining:
                size = max(remaining_count // (2 * executor.get_thread_count()), 1)
                size = min(size, _MAX_CHUNKS_PER_TASK, len(remaining))
                yield Task(label, remaining[:size])
                remaining, remaining_count = remaining[size:], remaining_count - size


def _iter_task_results(
    job: Job, executor: Executor, progress: ProgressCallback | None
) -> Iterator[tuple[str, list[RunResults]]]:
    """Yield each task's label and result, in submission order."""
    tasks, finished_rounds, reported_rounds = _iter_tasks(job, executor), 0, 0
    submitted: deque[tuple[str, Future[list[RunResults]]]] = deque()
    unfinished: dict[Future[list[RunResults]], Task] = {}
    while True:
        free_count = _QUEUED_TASKS_PER_THREAD * executor.get_thread_count() - len(unfinished)
        for task in itertools.islice(tasks, max(free_count, 0)):
            future = executor.submit_task(task)
            unfinished[future] = task
            submitted.append((task.label, future))
        if not unfinished:
            return
        for future in wait(unfinished, timeout=0.1, return_when=FIRST_COMPLETED).done:
            future.result()  # raises a failure immediately, without waiting for earlier tasks
            finished_rounds += job.horizon * sum(map(len, unfinished.pop(future).chunks))
        while submitted and submitted[0][1] not in unfinished:
            label, future = submitted.popleft()
            yield label, future.result()
        if progress:
            partial_rounds = sum(map(executor.get_completed_rounds, unfinished.values()))
            reported_rounds = max(reported_rounds, finished_rounds + partial_rounds)
            progress(reported_rounds, job.round_count)
