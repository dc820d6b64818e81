"""Executes runs of a scenario with slots or candidates, by a loop in Python around the live learner."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from itertools import islice
from typing import Any

import numpy as np

from kuji.arrays import Floats
from kuji.engine.simulator import BEST_ARM_RATE, EXPECTED_REWARD, METRICS, REGRET, REWARD
from kuji.errors import KujiError
from kuji.policies import Policy
from kuji.simulation.custom import CustomPolicy
from kuji.simulation.job import Job, RunResults
from kuji.simulation.rankers import BuiltInRanker, CustomRanker, Ranker
from kuji.simulation.requests import iter_requests


class RankingRunner:
    """A round fills every slot. Its regret is against the best arrangement of its eligible arms."""

    def __init__(self, job: Job, policy: Policy | CustomPolicy) -> None:
        self._job, self._policy = job, policy
        self.completed_round_count, self._is_stopped = 0, False
        if isinstance(policy, Policy):
            self._create_ranker(0)  # validates the policy, and compiles it

    def list_compiled_methods(self) -> list[Callable[..., Any]]:
        return []

    def reset_progress(self) -> None:
        self.completed_round_count, self._is_stopped = 0, False

    def request_stop(self) -> None:
        self._is_stopped = True

    def execute_runs(self, runs: range) -> RunResults:
        job, arm_count = self._job, len(self._job.scenario.truth.arms)
        lengths = np.diff(job.checkpoints, prepend=0)
        results = RunResults(
            np.zeros((len(runs), len(METRICS))),
            np.zeros((2, len(lengths), len(METRICS))),
            np.zeros(arm_count),
            np.zeros((3, job.predicted_context_count, arm_count)),
        )
        for row, run in enumerate(runs):
            policy_seed, request_seed = np.random.SeedSequence([job.seed, run]).generate_state(2).tolist()
            ranker = self._create_ranker(policy_seed)
            rounds = self._iter_rounds(ranker, np.random.default_rng(request_seed), results.pulls)
            sums = np.array([sum(islice(rounds, length), np.zeros(len(METRICS))) for length in lengths])
            curve = sums.cumsum(axis=0)
            results.runs[row] = curve[-1]
            is_final = job.checkpoints > job.final_window_start
            results.runs[row, BEST_ARM_RATE] = sums[is_final, BEST_ARM_RATE].sum() / lengths[is_final].sum()
            curve[:, BEST_ARM_RATE] = sums[:, BEST_ARM_RATE] / lengths
            results.curves[...] += curve, curve**2
            for context in range(job.predicted_context_count):
                means = ranker.predict_means(context)
                results.predictions[:, context] += np.nan_to_num([means, means**2, means * 0 + 1])
        return results

    def _create_ranker(self, seed: int) -> Ranker:
        if isinstance(self._policy, Policy):
            return BuiltInRanker(self._job.scenario, self._policy, seed)
        return CustomRanker(self._job.scenario, self._policy, seed)

    def _iter_rounds(self, ranker: Ranker, rng: np.random.Generator, pulls: Floats) -> Iterator[list[float]]:
        """Yield each round's metrics."""
        job, scenario = self._job, self._job.scenario
        visibilities, amounts = scenario.settings.slots, scenario.amounts
        slot_count, sorted_visibilities = len(visibilities), np.sort(visibilities)
        capacities = np.array(
            [np.inf if arm.cap is None else arm.cap for arm in scenario.truth.arms.values()]
        )
        has_caps = bool(np.isfinite(capacities).any())
        queue: deque[tuple[int, Any, float]] = deque()
        for round_index, request in enumerate(iter_requests(scenario, job.horizon, rng)):
            if self._is_stopped:
                raise CancelledError
            arms, rates = request.arms, request.rates
            if has_caps and not (is_eligible := capacities[arms] > 0).all():
                arms, rates = arms[is_eligible], rates[is_eligible]
            if len(arms) < slot_count:
                raise KujiError(
                    f"round {round_index + 1:,} has {len(arms)} eligible arms for {slot_count} slots: check "
                    "the caps, starts, ends and lifetime"
                )
            metrics, means = [0.0] * len(METRICS), rates * amounts[arms]
            for slot, (position, key) in enumerate(ranker.rank_arms(request.context, arms, slot_count)):
                arm, is_rewarded = (
                    arms[position],
                    request.uniforms[slot] < visibilities[slot] * rates[position],
                )
                reward = float(amounts[arm]) * request.amount_factors[slot] if is_rewarded else 0.0
                metrics[REWARD] += reward
                metrics[EXPECTED_REWARD] += visibilities[slot] * means[position]
                pulls[arm] += 1
                capacities[arm] -= 1
                queue.append((round_index + job.delay, key, reward))
            best = np.sort(means)[-slot_count:] @ sorted_visibilities
            metrics[REGRET] = max(best - metrics[EXPECTED_REWARD], 0.0)
            metrics[BEST_ARM_RATE] = metrics[REGRET] <= 1e-12 * abs(best)
            while (round_index + 1) % job.batch_size == 0 and queue and queue[0][0] <= round_index:
                ranker.learn_reward(*queue.popleft()[1:])
            self.completed_round_count += 1
            yield metrics
