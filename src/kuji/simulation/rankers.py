"""A built-in or custom policy in one run of a scenario with slots or candidates."""

import copy
from typing import Any, Protocol

import numpy as np

from kuji.arrays import Floats, Ints
from kuji.bandit.tracking import TrackingRuntime
from kuji.errors import KujiError
from kuji.features.candidates import Candidates
from kuji.policies import Policy
from kuji.simulation.catalog import EMBEDDING
from kuji.simulation.custom import CustomPolicy, get_custom_label
from kuji.simulation.scenario import Scenario


class Ranker(Protocol):
    """Contexts and arms are indices into the scenario's."""

    def rank_arms(self, context: int, arms: Ints, slot_count: int) -> list[tuple[int, Any]]:
        """Return for each slot a position in `arms`, and the key of its decision."""

    def learn_reward(self, key: Any, reward: float) -> None: ...

    def predict_means(self, context: int) -> Floats:
        """Return every arm's estimated reward, or NaN."""


class BuiltInRanker:
    """Makes the calls that a `Bandit` makes, with the items validated once."""

    def __init__(self, scenario: Scenario, policy: Policy, seed: int) -> None:
        truth = scenario.truth
        self._runtime = runtime = TrackingRuntime(scenario.build_spec(policy))
        runtime.set_seed(seed)
        self._rows = runtime.contexts.encode_columns(truth.contexts, len(truth.weights))
        self._names, self._items = list(truth.arms), None
        self._live_arms = np.arange(len(self._names))
        if truth.embeddings is not None:
            records = [{EMBEDDING: row} if len(row) else {} for row in truth.embeddings]
            self._items = runtime.candidate_reader.read_items(list(range(len(records))), records, "item")

    def rank_arms(self, context: int, arms: Ints, slot_count: int) -> list[tuple[int, Any]]:
        runtime, items = self._runtime, self._select_items(arms)
        if items is not None:
            runtime.set_candidates(items)
        else:
            if arms is not self._live_arms:
                self._live_arms = arms
                runtime.update_arms(slice(None), is_live=np.isin(np.arange(len(self._names)), arms))
            runtime.set_eligible(None)
        runtime.contexts.row[:] = self._rows[context]
        if items is not None and slot_count == 1:
            decisions = [runtime.choose_candidate(items)]
        else:
            runtime.reserve_decisions(slot_count)
            decisions = runtime.choose_ranking(slot_count, items)
        names = items.names if items else [self._names[arm] for arm in arms.tolist()]
        return [(names.index(name), decision_id) for decision_id, name, _ in decisions]

    def learn_reward(self, key: Any, reward: float) -> None:
        self._runtime.settle_shown(key, reward)

    def predict_means(self, context: int) -> Floats:
        runtime, parts = self._runtime, []
        runtime.contexts.row[:] = self._rows[context]
        step = len(self._names) if self._items is None else 1_000
        for start in range(0, len(self._names), step):
            if items := self._select_items(np.arange(start, min(start + step, len(self._names)))):
                runtime.set_candidates(items)
            parts.append(runtime.compute_estimates()["mean"].to_numpy())
        return np.concatenate(parts)

    def _select_items(self, arms: Ints) -> Candidates | None:
        items = self._items
        return items and Candidates(arms.tolist(), items.keys.take(arms, 0), items.values.take(arms, 0), [])


class CustomRanker:
    """Calls the policy's `choose` for each slot in turn, without the arms of earlier slots."""

    def __init__(self, scenario: Scenario, policy: CustomPolicy, seed: int) -> None:
        self._policy: CustomPolicy = policy() if isinstance(policy, type) else copy.deepcopy(policy)
        self._truth, self._names, self._rng = (
            scenario.truth,
            list(scenario.truth.arms),
            np.random.default_rng(seed),
        )

    def rank_arms(self, context: int, arms: Ints, slot_count: int) -> list[tuple[int, Any]]:
        positions = {self._names[arm]: position for position, arm in enumerate(arms.tolist())}
        values, decisions = self._truth.get_context(context), []
        for _ in range(slot_count):
            arm = self._policy.choose(dict(values), list(positions), self._rng)
            if not isinstance(arm, str) or arm not in positions:
                raise KujiError(f"{get_custom_label(self._policy)} chose {arm!r}, which is not in eligible")
            decisions.append((positions.pop(arm), (arm, values)))
        return decisions

    def learn_reward(self, key: Any, reward: float) -> None:
        self._policy.learn(key[0], dict(key[1]), reward)

    def predict_means(self, context: int) -> Floats:
        return np.full(len(self._names), np.nan)
