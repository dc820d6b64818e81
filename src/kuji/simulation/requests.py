"""The requests of one run of a scenario that has slots or candidates. All policies get the same ones."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kuji.arrays import Floats, Ints
from kuji.simulation.scenario import Scenario

_BLOCK_ROUNDS = 1_024


class Request(NamedTuple):
    context: int
    arms: Ints  # the candidates, or all live arms
    rates: Floats  # theirs, for a slot that is always seen
    uniforms: list[float]  # for each slot; its item is rewarded if this is below its rate there
    amount_factors: list[float]


def iter_requests(scenario: Scenario, horizon: int, rng: np.random.Generator) -> Iterator[Request]:
    """Yield a request for each round."""
    settings, truth = scenario.settings, scenario.truth
    starts, ends = np.array([(arm.start, arm.end) for arm in truth.arms.values()]).T
    change_rounds, live_arms = {0, *starts.tolist(), *ends.tolist()}, np.empty(0, np.int64)
    size = settings.candidates.request_size if settings.candidates else len(truth.arms)
    deviation = math.sqrt(math.log1p(settings.amount_spread**2))
    contexts, shape = _iter_contexts(scenario, rng), (_BLOCK_ROUNDS, len(settings.slots))
    for first_round in range(0, horizon, _BLOCK_ROUNDS):
        uniforms = rng.random(shape).tolist()
        factors = np.exp(deviation * (rng.standard_normal(shape) - deviation / 2)).tolist()
        for round_index, *noise in zip(range(first_round, horizon), uniforms, factors, strict=False):
            if round_index in change_rounds:
                live_arms = np.flatnonzero((starts <= round_index) & (round_index < ends))
            arms = live_arms if len(live_arms) <= size else rng.permutation(live_arms)[:size]
            context = next(contexts)
            yield Request(context, arms, scenario.compute_true_rates(round_index, context)[arms], *noise)


def _iter_contexts(scenario: Scenario, rng: np.random.Generator) -> Iterator[int]:
    weights, arrival = scenario.truth.weights, scenario.settings.arrival
    while True:
        if arrival == "random":
            yield from rng.choice(len(weights), _BLOCK_ROUNDS, p=weights / weights.sum()).tolist()
        else:
            yield from (
                range(len(weights)) if arrival == "rotation" else rng.permutation(len(weights)).tolist()
            )
