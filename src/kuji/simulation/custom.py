"""Runs a user's own policy, a plain Python class, inside the compiled simulation loop."""

import copy
import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from kuji.bandit.factory import assemble_learner
from kuji.engine.jit.intrinsics import CallbackType
from kuji.engine.probability_cache import ProbabilityCache
from kuji.engine.rules.callback import CallbackModel, CallbackRule
from kuji.engine.simulator import Simulator
from kuji.errors import KujiError
from kuji.policies import Random
from kuji.simulation.scenario import Scenario


@runtime_checkable
class CustomPolicy(Protocol):
    """Each run gets a new one: a class is called with no arguments, and an instance is copied."""

    def choose(self, context: dict[str, Any], eligible: Sequence[str], rng: np.random.Generator) -> str: ...

    def learn(self, arm: str, context: dict[str, Any], reward: float) -> None: ...


def get_custom_label(policy: CustomPolicy) -> str:
    name = getattr(policy, "name", None)
    return name if isinstance(name, str) else getattr(policy, "__name__", type(policy).__name__)


class CustomPolicyAdapter:
    """Implements the loop's callbacks. An exception cannot cross compiled code, so `error` stores it."""

    simulator: Simulator

    def __init__(self, policy: CustomPolicy, scenario: Scenario) -> None:
        self.error: BaseException | None = None
        self._prototype, self._arm_names = policy, list(scenario.truth.arms)
        self._truth, self._decoded_contexts = scenario.truth, dict[int, dict[str, Any]]()
        self._callbacks: list[Any] = []  # keeps the function pointers valid
        model = CallbackModel(
            context_callback=self._export_callback(self._set_context),
            learn_callback=self._export_callback(self._learn_outcome),
        )
        rule = CallbackRule(
            start_callback=self._export_callback(self._start_run),
            choose_callback=self._export_callback(self._choose_eligible_index),
        )
        cache = ProbabilityCache.create_empty(1, 1, 1)
        self.learner = assemble_learner(scenario.build_spec(Random()), model, rule, cache).resize(columns=1)
        self.contexts = np.arange(len(scenario.truth.weights), dtype=float)[:, None]

    def _export_callback(self, method: Callable[[int, float], int | None]) -> int:
        """Return the address of a C function that calls `method`, and stops the simulator if it raises."""

        def call_method(int_argument: int, float_argument: float) -> int:
            try:
                return 0 if self.error else method(int_argument, float_argument) or 0
            except BaseException as error:
                self.error, self.simulator.stop_flag[0] = error, True
                return 0

        self._callbacks.append(callback := CallbackType(call_method))
        return ctypes.cast(callback, ctypes.c_void_p).value or 0

    def _start_run(self, seed: int, _: float) -> None:
        prototype = self._prototype
        self._policy: CustomPolicy = prototype() if isinstance(prototype, type) else copy.deepcopy(prototype)
        self._rng, self._arms_version = np.random.default_rng(seed % 2**64), -1

    def _set_context(self, index: int, _: float) -> None:
        if index not in self._decoded_contexts:
            self._decoded_contexts[index] = self._truth.get_context(index)
        self._context = self._decoded_contexts[index]

    def _choose_eligible_index(self, arms_version: int, _: float) -> int:
        if arms_version != self._arms_version:
            arms = self.simulator.learner.arms
            eligible_arms = arms.eligible_arms[: arms.eligible_count]
            self._eligible_indices = {self._arm_names[arm]: index for index, arm in enumerate(eligible_arms)}
            self._arms_version = arms_version
        arm = self._policy.choose(dict(self._context), list(self._eligible_indices), self._rng)
        if not isinstance(arm, str) or arm not in self._eligible_indices:
            raise KujiError(f"{get_custom_label(self._prototype)} chose {arm!r}, which is not in eligible")
        return self._eligible_indices[arm]

    def _learn_outcome(self, arm: int, reward: float) -> None:
        self._policy.learn(self._arm_names[arm], dict(self._context), reward)
