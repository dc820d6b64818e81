"""A simulation's ground truth: the distribution of contexts, the live arms and their rewards."""

import numpy as np

from kuji.arrays import Floats, Indices, Ints
from kuji.engine.arms import Arms
from kuji.engine.jit import compiled, math, noinline
from kuji.engine.random import Random
from kuji.engine.state import State, array

ROTATION, RANDOM, SHUFFLED = range(3)


@compiled
def compute_seasonal_factor(amplitude: float, period: float, round_index: int) -> float:
    """Return the factor that multiplies all rates in a round."""
    return 1 + amplitude * math.sin(2 * math.pi * round_index / period)


class Environment(State):
    rng: Random
    arrival_order: int  # ROTATION, RANDOM or SHUFFLED
    cumulative_weights: Floats = array("contexts")
    # Rates are interpolated linearly between keyframes. A jump is two keyframes one round apart.
    keyframe_rounds: Ints = array("keyframes", dtype=np.int64)
    rates: Floats = array("keyframes", "contexts", "arms")
    seasonal_amplitude: float
    seasonal_period: float
    amounts: Floats = array("arms")  # the mean of a non-zero reward; 1 for binary rewards
    log_amount_deviation: float  # the standard deviation of a non-zero reward's logarithm
    start_rounds: Ints = array("arms", dtype=np.int64)
    end_rounds: Ints = array("arms", dtype=np.int64)
    initial_best_means: Floats = array("contexts")
    is_stationary: bool
    permutation: Indices = array("contexts", dtype=np.uint32)
    context_position: int = 0
    keyframe: int = 0
    next_arm_change: int = 0  # the next round in which an arm starts or ends

    def start_run(self) -> None:
        self.context_position = self.keyframe = self.next_arm_change = 0
        if self.arrival_order == SHUFFLED:
            for context in range(len(self.permutation)):
                self.permutation[context] = context

    @noinline
    def update_live_arms(self, round_index: int, arms: Arms) -> None:
        self.next_arm_change = 2**62
        for arm in range(len(self.start_rounds)):
            start, end = self.start_rounds[arm], self.end_rounds[arm]
            arms.is_live[arm] = start <= round_index < end
            change_round = start if round_index < start else end
            if change_round > round_index:
                self.next_arm_change = min(self.next_arm_change, change_round)

    def sample_context(self) -> int:
        permutation = self.permutation
        if self.arrival_order == RANDOM:
            return self.rng.sample_categorical(self.cumulative_weights)
        position = self.context_position
        self.context_position = position + 1 if position + 1 < len(permutation) else 0
        if self.arrival_order == ROTATION:
            return position
        other = position + self.rng.sample_integer(len(permutation) - position)  # a Fisher-Yates step
        permutation[position], permutation[other] = permutation[other], permutation[position]
        return int(permutation[position])

    def get_rate_and_best_mean(
        self, round_index: int, context: int, arm: int, arms: Arms
    ) -> tuple[float, float]:
        """Return the arm's rate, and the expected reward of the best eligible arm."""
        if self.is_stationary and arms.eligible_count == len(self.amounts):
            return self.rates[0, context, arm], self.initial_best_means[context]
        return self._interpolate_rates(round_index, context, arm, arms)

    def sample_reward(self, arm: int, rate: float) -> float:
        """Consume the same random numbers for every arm, so that policies get common random numbers."""
        reward: float = (self.rng.sample_uniform() < rate) * self.amounts[arm]
        if self.log_amount_deviation > 0:
            reward *= self._sample_lognormal_factor()
        return reward

    @noinline
    def _sample_lognormal_factor(self) -> float:
        deviation = self.log_amount_deviation
        return math.exp(deviation * (self.rng.sample_normal() - deviation / 2))

    @noinline
    def _interpolate_rates(self, round_index: int, context: int, arm: int, arms: Arms) -> tuple[float, float]:
        rounds, last = self.keyframe_rounds, len(self.keyframe_rounds) - 1
        while self.keyframe < last and rounds[self.keyframe + 1] <= round_index:
            self.keyframe += 1
        current, following = self.keyframe, min(self.keyframe + 1, last)
        before, after = self.rates[current, context], self.rates[following, context]
        fraction = (round_index - rounds[current]) / max(rounds[following] - rounds[current], 1)
        factor = 1.0
        if self.seasonal_amplitude:
            factor = compute_seasonal_factor(self.seasonal_amplitude, self.seasonal_period, round_index)
        chosen_rate, best_mean = 0.0, -math.inf
        for index in range(arms.eligible_count):
            candidate = arms.eligible_arms[index]
            rate = factor * (before[candidate] + fraction * (after[candidate] - before[candidate]))
            best_mean = max(best_mean, rate * self.amounts[candidate])
            if candidate == arm:
                chosen_rate = rate
        return chosen_rate, best_mean
