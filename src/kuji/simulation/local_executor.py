"""An executor on this machine's cores."""

from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

from kuji.engine.jit import compile_methods
from kuji.simulation.job import Job, RunResults, Task
from kuji.simulation.policy_runner import Runner, RunnerPool


class LocalExecutor:
    """Compiled code releases the GIL, so threads use every core and share one copy of the job."""

    def __init__(self, job: Job, runners: dict[str, Runner], worker_count: int) -> None:
        # Compile on the calling thread, which receives KeyboardInterrupt.
        methods = [method for runner in runners.values() for method in runner.list_compiled_methods()]
        compile_methods(methods, parallel=worker_count > 1)
        self._thread_count = worker_count if job.is_compiled else 1
        self._runners, self._threads = RunnerPool(job, runners), ThreadPoolExecutor(self._thread_count)
        self._active_runners: dict[Task, Runner] = {}
        self._is_closed = False

    def get_thread_count(self) -> int:
        return self._thread_count

    def submit_task(self, task: Task) -> Future[list[RunResults]]:
        return self._threads.submit(self._execute_task, task)

    def get_completed_rounds(self, task: Task) -> int:
        runner = self._active_runners.get(task)
        return runner.completed_round_count if runner else 0

    def close(self) -> None:
        self._is_closed = True
        for runner in list(self._active_runners.values()):
            runner.request_stop()
        self._threads.shutdown(cancel_futures=True)

    def _execute_task(self, task: Task) -> list[RunResults]:
        runner = self._active_runners[task] = self._runners.acquire_runner(task.label)
        try:
            if self._is_closed:
                raise CancelledError
            return [runner.execute_runs(runs) for runs in task.chunks]
        finally:
            del self._active_runners[task]
