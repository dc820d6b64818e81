"""Executes runs in this process, whether it is the user's or a cluster's worker."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from kuji.bandit.factory import build_learner
from kuji.engine.jit import bind
from kuji.engine.lockstep import LockstepSimulator
from kuji.engine.simulator import RunRecorder, Simulator
from kuji.errors import KujiError
from kuji.policies import Policy
from kuji.simulation.custom import CustomPolicy, CustomPolicyAdapter
from kuji.simulation.feedback import build_feedback
from kuji.simulation.job import Job, RunResults
from kuji.simulation.ranking_runner import RankingRunner


class PolicyRunner:
    """One policy's simulator, for one thread."""

    def __init__(self, job: Job, policy: Policy | CustomPolicy) -> None:
        scenario, truth = job.scenario, job.scenario.truth
        self._adapter = None
        if isinstance(policy, Policy):
            spec = scenario.build_spec(policy)
            learner, layout = build_learner(spec, spec.build_problem(len(truth.weights), job.horizon))
            contexts = layout.encoder.encode_columns(truth.contexts, len(truth.weights))
            if layout.encoder.needs_resize:
                layout.resize_learner(learner)
        else:
            self._adapter = CustomPolicyAdapter(policy, scenario)
            learner, contexts = self._adapter.learner, self._adapter.contexts
        feedback, environment = build_feedback(job)
        recorder = RunRecorder(final_window_start=job.final_window_start, checkpoints=job.checkpoints)
        recorder.resize(
            checkpoints=len(job.checkpoints),
            arms=len(truth.arms),
            predicted_contexts=job.predicted_context_count,
        )
        simulator = Simulator(
            learner=learner.clone(),
            initial_learner=learner,
            environment=environment,
            feedback=feedback,
            recorder=recorder,
            contexts=contexts,
            seed=job.seed,
        )
        self.simulator = LockstepSimulator.create_if_supported(simulator, job.horizon) or simulator
        if self._adapter:
            self._adapter.simulator = self.simulator
        self._execute_runs: Callable[[int], None] | None = None

    @property
    def completed_round_count(self) -> int:
        return self.simulator.completed_round_count

    def list_compiled_methods(self) -> list[Callable[..., Any]]:
        return [self.simulator.execute_runs]

    def reset_progress(self) -> None:
        self.simulator.completed_round_count, self.simulator.stop_flag[0] = 0, False

    def execute_runs(self, runs: range) -> RunResults:
        """Raises `CancelledError` after `request_stop`, `KujiError`, or a custom policy's exception."""
        simulator, recorder = self.simulator, self.simulator.recorder
        self._execute_runs = self._execute_runs or bind(simulator.execute_runs, nogil=True)
        results = RunResults(
            np.zeros((len(runs), recorder.runs.shape[1])),
            *map(np.zeros_like, (recorder.curves, recorder.pulls, recorder.predictions)),
        )
        for name, array in vars(results).items():
            setattr(recorder, name, array)
        self._execute_runs(runs.start)
        if self._adapter and self._adapter.error:
            raise self._adapter.error
        if (round_index := simulator.round_without_arms) >= 0:
            raise KujiError(
                f"no arm is eligible in round {round_index + 1:,}: check the caps, starts and ends"
            )
        if simulator.stop_flag[0]:
            raise CancelledError  # partial results must never be returned
        return results

    def request_stop(self) -> None:
        """Make `execute_runs` in another thread stop."""
        self.simulator.stop_flag[0] = True


type Runner = PolicyRunner | RankingRunner


def create_runner(job: Job, label: str) -> Runner:
    """Return a runner for a job's policy. Raises `KujiError` if the policy does not suit the scenario."""
    runner_class = RankingRunner if job.scenario.settings.has_rankings else PolicyRunner
    return runner_class(job, job.policies[label])


class RunnerPool:
    """A runner for each thread, which it reuses until it gets a task for another policy."""

    def __init__(self, job: Job, unused_runners: dict[str, Runner]) -> None:
        self.job, self._unused_runners = job, unused_runners
        self._thread_runners: dict[int, tuple[str, Runner]] = {}

    def acquire_runner(self, label: str) -> Runner:
        """Return this thread's runner for a policy, reset for a new task."""
        thread_id = threading.get_ident()
        current_label, runner = self._thread_runners.get(thread_id, (None, None))
        if runner is None or current_label != label:
            runner = self._unused_runners.pop(label, None) or create_runner(self.job, label)
            self._thread_runners[thread_id] = label, runner
        runner.reset_progress()
        return runner
