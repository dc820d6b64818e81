"""Many runs of UCB or epsilon-greedy at once, for steady click rates and immediate feedback.

One run's rounds form a chain of dependent operations. Across runs they vectorise, which is several times
faster. Each run makes exactly the decisions that it would in `Simulator`.
"""

from typing import Self

import numpy as np

from kuji.arrays import Floats, Ints
from kuji.engine.jit import compiled, copy_state, math, noinline
from kuji.engine.models.tabular import TabularModel
from kuji.engine.rules.epsilon_greedy import EpsilonGreedyRule
from kuji.engine.rules.rule import compute_tie_threshold
from kuji.engine.rules.ucb import UCBRule
from kuji.engine.simulator import Simulator
from kuji.engine.state import array

LANE_COUNT = 64  # runs at a time
_TIE_UNIT = 2**32


@compiled
def _select_bits(mask: int, first: int, second: int) -> int:
    return second ^ ((first ^ second) & mask)


class LockstepSimulator(Simulator):
    """Epsilon-greedy is run as UCB without a bonus, after a random event with probability `epsilon`."""

    bonus: UCBRule
    epsilon: float  # negative if the policy draws no such event
    counts: Floats = array("arms", LANE_COUNT)
    previous_counts: Floats = array("arms", LANE_COUNT)  # at the last checkpoint
    previous_rewards: Floats = array(LANE_COUNT)
    totals: Floats = array("arms", LANE_COUNT)
    means: Floats = array("arms", LANE_COUNT)
    widths: Floats = array("arms", LANE_COUNT)
    maxima: Floats = array(2, LANE_COUNT)  # alternating rows, since a conditional store is slow
    updates: Floats = array(2, LANE_COUNT)  # the chosen arms' totals and counts, then means and widths
    leaders: Ints = array(LANE_COUNT, dtype=np.int64)  # the best arms' sum, plus `_TIE_UNIT` for each tie
    ranks: Ints = array(LANE_COUNT, dtype=np.int64)  # of the chosen arm, among tied ones
    random_states: Ints = array(2, LANE_COUNT, dtype=np.int64)  # of the learner and the environment

    @classmethod
    def create_if_supported(cls, simulator: Simulator, horizon: int) -> Self | None:
        learner, environment, feedback = simulator.learner, simulator.environment, simulator.feedback
        model, rule = learner.model, learner.rule
        if not (
            type(model) is TabularModel
            and type(rule) in (UCBRule, EpsilonGreedyRule)
            and model.rewards.is_binary
            and (learner.floor, learner.half_life) == (0, math.inf)
            and (feedback.delay, feedback.batch_size, len(simulator.contexts)) == (0, 1, 1)
            and environment.is_stationary
            and (environment.start_rounds == 0).all()
            and (np.minimum(environment.end_rounds, learner.arms.caps) >= horizon).all()
        ):
            return None
        fields = {name: getattr(simulator, name) for name in simulator.fields}
        bonus = UCBRule(alpha=getattr(rule, "alpha", 0.0))
        # With one type of rule, both policies share their machine code.
        for name in ("learner", "initial_learner"):
            fields[name] = fields[name].clone()
            fields[name].rule = bonus.clone()
        lockstep = cls(**fields, bonus=bonus, epsilon=getattr(rule, "epsilon", -1.0))
        return lockstep.resize(arms=len(environment.amounts))

    def execute_runs(self, first_run: int) -> None:
        recorder = self.recorder
        for first_row in range(0, len(recorder.runs), LANE_COUNT):
            lane_count, start = min(LANE_COUNT, len(recorder.runs) - first_row), 0
            for lane in range(lane_count):
                self._start_lane(lane, first_run + first_row + lane)
            for checkpoint in range(len(recorder.checkpoints)):
                end = recorder.checkpoints[checkpoint]
                for round_index in range(start, end):
                    if self.stop_flag[0]:
                        return
                    self._execute_round(round_index, lane_count)
                for lane in range(lane_count):
                    recorder.add_interval(first_row + lane, checkpoint, self._sum_interval(lane))
                self.completed_round_count += lane_count * (end - start)
                start = end
            for lane in range(lane_count):
                self._finish_lane(lane)

    @noinline
    def _start_lane(self, lane: int, run: int) -> None:
        self.start_run(run)
        self.environment.sample_context()  # as in the first round of `Simulator`
        self.previous_rewards[lane] = 0.0
        self.random_states[0, lane] = self.learner.rng.counter
        self.random_states[1, lane] = self.environment.rng.counter
        for arm in range(len(self.counts)):
            self.counts[arm, lane] = self.previous_counts[arm, lane] = self.totals[arm, lane] = 0.0
            self.means[arm, lane], self.widths[arm, lane] = math.inf, 0.0

    @noinline
    def _execute_round(self, round_index: int, lane_count: int) -> None:
        multiplier = self.bonus.compute_width_multiplier(0.5, float(round_index))
        self._find_leaders(multiplier, lane_count)
        self._choose_arms(multiplier, lane_count)
        rng, rates, updates = self.environment.rng, self.environment.rates[0, 0], self.updates
        for lane in range(lane_count):
            arm, rng.counter = np.uint32(self.leaders[lane]), self.random_states[1, lane]
            is_click = rng.sample_uniform() < rates[arm]
            self.random_states[1, lane] = rng.counter
            updates[0, lane] = self.totals[arm, lane] = self.totals[arm, lane] + is_click
            updates[1, lane] = self.counts[arm, lane] = self.counts[arm, lane] + 1
        for lane in range(lane_count):  # loops of their own vectorise the divisions
            updates[0, lane] /= updates[1, lane]
        for lane in range(lane_count):
            self.means[np.uint32(self.leaders[lane]), lane] = updates[0, lane]
        if multiplier:
            for lane in range(lane_count):
                updates[1, lane] = math.sqrt(1 / updates[1, lane])
            for lane in range(lane_count):
                self.widths[np.uint32(self.leaders[lane]), lane] = updates[1, lane]

    def _choose_arms(self, multiplier: float, lane_count: int) -> None:
        """Replace each of `leaders` by the chosen arm. Masks keep or undo draws, in place of branches."""
        rng, states, leaders, ranks = self.learner.rng, self.random_states[0], self.leaders, self.ranks
        for lane in range(lane_count if self.epsilon >= 0 else 0):
            rng.counter = states[lane]
            mask, greedy_state = -int(rng.sample_uniform() < self.epsilon), rng.counter
            leaders[lane] = _select_bits(mask, rng.sample_integer(len(self.counts)), leaders[lane])
            states[lane] = _select_bits(mask, rng.counter, greedy_state)
        all_bits = 0
        for lane in range(lane_count):
            all_bits |= leaders[lane]
        if all_bits < _TIE_UNIT:
            return
        for lane in range(lane_count):
            rng.counter, mask = states[lane], -int(leaders[lane] >= _TIE_UNIT)
            ranks[lane] = rng.sample_integer(leaders[lane] // _TIE_UNIT + 1) | ~mask  # -1 without a tie
            states[lane] = _select_bits(mask, rng.counter, states[lane])
            leaders[lane] &= ~mask
        thresholds = self.maxima[len(self.counts) & 1]
        for arm in range(len(self.counts)):  # count the arms before the tied one of that rank
            means, widths = self.means[arm], self.widths[arm]
            for lane in range(lane_count):
                ranks[lane] -= means[lane] + multiplier * widths[lane] >= thresholds[lane]
                leaders[lane] += ranks[lane] >= 0

    def _find_leaders(self, multiplier: float, lane_count: int) -> None:
        arm_count, leaders = len(self.counts), self.leaders
        for lane in range(lane_count):
            self.maxima[0, lane], leaders[lane] = -math.inf, -_TIE_UNIT
        for arm in range(arm_count):
            means, widths = self.means[arm], self.widths[arm]
            old, new = self.maxima[arm & 1], self.maxima[~arm & 1]
            for lane in range(lane_count):
                new[lane] = max(old[lane], means[lane] + multiplier * widths[lane])
        thresholds = self.maxima[arm_count & 1]
        for lane in range(lane_count):
            thresholds[lane] = compute_tie_threshold(thresholds[lane])
        for arm in range(arm_count):
            means, widths = self.means[arm], self.widths[arm]
            for lane in range(lane_count):
                is_best = means[lane] + multiplier * widths[lane] >= thresholds[lane]
                leaders[lane] += is_best * (_TIE_UNIT + arm)

    @noinline
    def _sum_interval(self, lane: int) -> tuple[float, float, float, float]:
        """Return what `_execute_rounds` would for the rounds since the last checkpoint."""
        rates, best_rate = self.environment.rates[0, 0], self.environment.initial_best_means[0]
        reward, regret, best_arm_count, expected_reward = -self.previous_rewards[lane], 0.0, 0.0, 0.0
        for arm in range(len(self.counts)):
            count = self.counts[arm, lane] - self.previous_counts[arm, lane]
            self.previous_counts[arm, lane] = self.counts[arm, lane]
            reward += self.totals[arm, lane]
            regret += count * (best_rate - rates[arm])
            best_arm_count += count * (rates[arm] >= best_rate)
            expected_reward += count * rates[arm]
        self.previous_rewards[lane] += reward
        return reward, regret, best_arm_count, expected_reward

    @noinline
    def _finish_lane(self, lane: int) -> None:
        learner = self.learner
        copy_state(learner, self.initial_learner)
        for arm in range(len(self.counts)):
            count, total = self.counts[arm, lane], self.totals[arm, lane]
            learner.model.add_outcomes(arm, count, total, total)
            self.recorder.pulls[arm] += count
        self.record_predictions()
