"""The function that a Dask worker runs, and the serialization of a job for it."""

import contextlib
import dataclasses
import hashlib
import io
import pickle
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError
from pathlib import Path

import cloudpickle  # type: ignore[import-untyped]
from distributed import Reschedule, get_worker

from kuji.errors import KujiError
from kuji.simulation.job import Job, RunResults, Task
from kuji.simulation.policy_runner import Runner, RunnerPool
from kuji.version import VERSION

# Two installs from git can have the same version and still give different numbers.
_SOURCE_PATTERNS = "*.py", "bandit/factory.py", "engine/**/*.py", "features/*.py", "simulation/*.py"
_SOURCE_PATHS = sorted(
    path for pattern in _SOURCE_PATTERNS for path in Path(__file__).parents[1].glob(pattern)
)
_SOURCE_DIGEST = hashlib.sha256("".join(path.read_text("utf-8") for path in _SOURCE_PATHS).encode())
_POLL_INTERVAL_SECONDS = 0.5

# When Dask releases a serialized job, its runners are freed too.
_runner_pools: weakref.WeakKeyDictionary[io.BytesIO, RunnerPool] = weakref.WeakKeyDictionary()
_pools_lock, _custom_policy_lock = threading.Lock(), threading.Lock()


def get_build_id() -> str:
    return f"{VERSION} (code {_SOURCE_DIGEST.hexdigest()[:8]})"


def serialize_job(job: Job) -> bytes:
    """Policies are pickled separately, so that an error can name the one that fails."""
    policies = {}
    for label, policy in job.policies.items():
        with _translate_pickle_errors(label):
            policies[label] = cloudpickle.dumps(policy)
    return pickle.dumps((dataclasses.replace(job, policies={}), policies))


def execute_task(
    expected_build_id: str, serialized_job: io.BytesIO, topic: str, label: str, *chunks: range
) -> list[RunResults]:
    """Return a result for each of `chunks`, and publish progress events to `topic`."""
    if get_build_id() != expected_build_id:  # this worker may have joined after the others were checked
        raise KujiError(f"a worker has kuji {get_build_id()}, not {expected_build_id}")
    with _pools_lock:
        if serialized_job not in _runner_pools:
            _runner_pools[serialized_job] = RunnerPool(_deserialize_job(serialized_job.getvalue()), {})
        runners = _runner_pools[serialized_job]
    with contextlib.nullcontext() if runners.job.is_compiled else _custom_policy_lock:
        runner = runners.acquire_runner(label)
        with _monitor_task(runner, Task(label, chunks), topic):
            return [runner.execute_runs(runs) for runs in chunks]


def _deserialize_job(data: bytes) -> Job:
    contents: tuple[Job, dict[str, bytes]] = pickle.loads(data)
    job, policies = contents
    for label, pickled_policy in policies.items():
        with _translate_pickle_errors(label):
            job.policies[label] = pickle.loads(pickled_policy)
    return job


@contextlib.contextmanager
def _translate_pickle_errors(label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pickling runs the user's own code
        raise KujiError(
            f"your policy {label} cannot be sent to the workers ({error}): "
            "it must be picklable, and in a module that they can import"
        ) from None


@contextlib.contextmanager
def _monitor_task(runner: Runner, task: Task, topic: str) -> Iterator[None]:
    """Publish progress, and stop the runner if the task is cancelled: Dask never interrupts a task."""
    worker, is_finished = get_worker(), threading.Event()
    task_state = worker.state.tasks[worker.get_current_task()]

    def poll_task() -> None:
        while not is_finished.wait(_POLL_INTERVAL_SECONDS):
            if task_state.state == "cancelled":
                runner.request_stop()
            worker.log_event(topic, (task.label, task.chunks[0].start, runner.completed_round_count))

    thread = threading.Thread(target=poll_task, daemon=True)
    thread.start()
    try:
        yield
    except CancelledError:
        raise Reschedule from None  # Dask may need the result after all, as when a worker has died
    finally:
        is_finished.set()
        thread.join()
