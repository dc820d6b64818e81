"""A simulation's parameters, its division into tasks, and the results of its runs."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kuji.arrays import Floats, Ints
from kuji.engine.lockstep import LANE_COUNT
from kuji.policies import UCB, EpsilonGreedy, Policy
from kuji.simulation.custom import CustomPolicy
from kuji.simulation.scenario import Scenario

_CHECKPOINT_COUNT = 100
_MAX_PREDICTIONS = 2_000  # they are recorded for the first contexts, up to this many contexts × arms
_ROUNDS_PER_CHUNK = 500_000  # enough to amortise merging a chunk's results
_MIN_CHUNKS, _MAX_CHUNKS = 8, 256  # for each policy


@dataclass(frozen=True)
class Job:
    scenario: Scenario
    policies: dict[str, Policy | CustomPolicy]
    run_count: int
    horizon: int
    seed: int
    delay: int
    batch_size: int

    @property
    def round_count(self) -> int:
        return len(self.policies) * self.run_count * self.horizon

    @property
    def final_window_start(self) -> int:
        """The first of the last 1% of rounds."""
        return self.horizon - max(self.horizon // 100, 1)

    @property
    def checkpoints(self) -> Ints:
        rounds = np.arange(_CHECKPOINT_COUNT + 1) * self.horizon // _CHECKPOINT_COUNT
        return np.union1d(rounds, [self.final_window_start])[1:]

    @property
    def predicted_context_count(self) -> int:
        truth = self.scenario.truth
        return min(len(truth.weights), math.ceil(_MAX_PREDICTIONS / len(truth.arms)))

    @property
    def is_compiled(self) -> bool:
        """If not, one thread runs it: Python code holds the GIL, and may share state between its copies."""
        is_built_in = all(isinstance(policy, Policy) for policy in self.policies.values())
        return is_built_in and not self.scenario.settings.has_rankings

    def split_runs(self, label: str) -> list[range]:
        """Return chunks of runs that do not depend on the executor, since rounding depends on their order."""
        count = min(max(self.run_count * self.horizon // _ROUNDS_PER_CHUNK, _MIN_CHUNKS), _MAX_CHUNKS)
        size = math.ceil(self.run_count / count)
        if isinstance(self.policies[label], UCB | EpsilonGreedy):  # a chunk's runs may execute in lockstep
            size = min(math.ceil(size / LANE_COUNT) * LANE_COUNT, math.ceil(self.run_count / 2))
        return [range(start, min(start + size, self.run_count)) for start in range(0, self.run_count, size)]


class Task(NamedTuple):
    """Some chunks of one policy's runs, for one thread."""

    label: str
    chunks: tuple[range, ...]


@dataclass(frozen=True)
class RunResults:
    """The arrays of `RunRecorder`, for some runs of one policy."""

    runs: Floats
    curves: Floats
    pulls: Floats
    predictions: Floats

    @classmethod
    def merge(cls, parts: list[Self]) -> Self:
        names = ("curves", "pulls", "predictions")
        sums = (functools.reduce(np.add, (getattr(part, name) for part in parts)) for name in names)
        return cls(np.concatenate([part.runs for part in parts]), *sums)
