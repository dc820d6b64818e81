"""The simulation loop: runs of one learner in one environment."""

import numpy as np

from kuji.arrays import Flags, Floats, Ints
from kuji.engine.algebra import fill_vector
from kuji.engine.environment import Environment
from kuji.engine.jit import copy_state, math, noinline
from kuji.engine.learner import Learner
from kuji.engine.random import Random
from kuji.engine.state import State, array

REWARD, REGRET, BEST_ARM_RATE, EXPECTED_REWARD = METRICS = range(4)


_CONTEXT, _ARM, _REWARD, _NEXT_ARRIVAL, _IS_VISIBLE, _FIELD_COUNT = range(6)
_NO_ROUND = -1.0


class FeedbackQueue(State):
    """Outcomes that the learner has not received. Each waits `delay` rounds, then for the end of a batch.

    With `has_window`, `delay` is the window. A reward is then visible after its own delay, as a provisional
    one. That delay is exponential, conditioned to be within the window.
    """

    delay: int
    batch_size: int
    has_window: bool = False
    rng: Random
    mean_reward_delays: Floats = array("arms")
    outcomes: Floats = array("queue", _FIELD_COUNT, scratch=True)  # a ring buffer, by round
    arrivals: Floats = array(
        "queue", scratch=True
    )  # by round, the first of a list of the rewards that arrive

    def start_run(self) -> None:
        fill_vector(self.arrivals, _NO_ROUND)

    @noinline
    def push_outcome(
        self, round_index: int, context: int, arm: int, reward: float, learner: Learner, contexts: Floats
    ) -> None:
        """Queue this round's outcome, and pass those that are due to the learner."""
        learner.add_pending_count(arm, 1.0)
        entry = self.outcomes[round_index % len(self.outcomes)]
        entry[_CONTEXT], entry[_ARM], entry[_REWARD], entry[_IS_VISIBLE] = context, arm, reward, False
        if self.has_window:
            self._schedule_reward(round_index, entry)
        if (round_index + 1) % self.batch_size:
            return
        for arrival_round in range(round_index + 1 - self.batch_size, round_index + 1):
            self._reveal_rewards(arrival_round, learner)
        end = round_index + 1 - self.delay
        for due_round in range(max(end - self.batch_size, 0), end):
            entry = self.outcomes[due_round % len(self.outcomes)]
            due_arm, due_reward = int(entry[_ARM]), entry[_REWARD]
            learner.set_context(contexts[int(entry[_CONTEXT])])
            learner.model.set_time(due_round)
            learner.add_pending_count(due_arm, -1.0)
            if entry[_IS_VISIBLE]:
                learner.model.add_provisional_rewards(due_arm, -due_reward, -(due_reward**2))
            learner.learn_outcomes(due_arm, 1.0, due_reward, due_reward**2)

    def _schedule_reward(self, round_index: int, entry: Floats) -> None:
        uniform = self.rng.sample_uniform()  # in every round, so that policies get common random numbers
        if entry[_REWARD] == 0:
            return
        mean_delay = self.mean_reward_delays[int(entry[_ARM])]
        delay = (
            -math.log1p(uniform * math.expm1(-self.delay / mean_delay)) * mean_delay if mean_delay else 0.0
        )
        if delay < len(self.arrivals) - round_index % self.batch_size:  # otherwise the run ends first
            slot = (round_index + int(delay)) % len(self.arrivals)
            entry[_NEXT_ARRIVAL], self.arrivals[slot] = self.arrivals[slot], round_index

    def _reveal_rewards(self, arrival_round: int, learner: Learner) -> None:
        slot = arrival_round % len(self.arrivals)
        while self.arrivals[slot] != _NO_ROUND:
            decision_round = int(self.arrivals[slot])
            entry = self.outcomes[decision_round % len(self.outcomes)]
            entry[_IS_VISIBLE], self.arrivals[slot] = True, entry[_NEXT_ARRIVAL]
            learner.model.set_time(decision_round)
            learner.model.add_provisional_rewards(int(entry[_ARM]), entry[_REWARD], entry[_REWARD] ** 2)


class RunRecorder(State):
    """The measurements of several runs. `curves` and `predictions` hold sums, then sums of squares."""

    checkpoints: Ints = array("checkpoints", dtype=np.int64)
    final_window_start: int  # the round from which a run's best-arm rate is counted
    runs: Floats = array("runs", len(METRICS))
    curves: Floats = array(2, "checkpoints", len(METRICS))
    pulls: Floats = array("arms")
    predictions: Floats = array(3, "predicted_contexts", "arms")  # the third plane counts the predictions

    def add_interval(self, row: int, checkpoint: int, sums: tuple[float, float, float, float]) -> None:
        """Add a run's reward, regret, best-arm count and expected reward since the previous checkpoint."""
        run, (reward, regret, best_arm_count, expected_reward) = self.runs[row], sums
        start, end = self.checkpoints[checkpoint - 1] if checkpoint else 0, self.checkpoints[checkpoint]
        run[REWARD] += reward
        run[REGRET] += regret
        run[EXPECTED_REWARD] += expected_reward
        if start >= self.final_window_start:
            run[BEST_ARM_RATE] += best_arm_count
        if checkpoint == len(self.checkpoints) - 1:
            run[BEST_ARM_RATE] /= end - self.final_window_start
        self._add_curve_point(checkpoint, REWARD, run[REWARD])
        self._add_curve_point(checkpoint, REGRET, run[REGRET])
        self._add_curve_point(checkpoint, BEST_ARM_RATE, best_arm_count / (end - start))

    def _add_curve_point(self, checkpoint: int, metric: int, value: float) -> None:
        self.curves[0, checkpoint, metric] += value
        self.curves[1, checkpoint, metric] += value**2


class Simulator(State):
    learner: Learner
    initial_learner: Learner
    environment: Environment
    feedback: FeedbackQueue
    recorder: RunRecorder
    contexts: Floats = array("contexts", "columns")
    seed: int
    completed_round_count: int = 0
    stop_flag: Flags = array(1, dtype=np.bool_)  # an array, so that the loop sees another thread's write
    round_without_arms: int = -1  # the round in which no arm was eligible

    def execute_runs(self, first_run: int) -> None:
        """Fill the recorder with runs from `first_run` on. A run depends only on its index and `seed`."""
        recorder = self.recorder
        for row in range(len(recorder.runs)):
            self.start_run(first_run + row)
            start = 0
            for checkpoint in range(len(recorder.checkpoints)):
                end = recorder.checkpoints[checkpoint]
                sums = self._execute_rounds(start, end)
                if self.stop_flag[0]:
                    return
                recorder.add_interval(row, checkpoint, sums)
                self.completed_round_count += end - start
                start = end
            self.record_predictions()

    def start_run(self, run: int) -> None:
        copy_state(self.learner, self.initial_learner)
        self.learner.rng.set_seed(self.seed, 2 * run)
        self.environment.rng.set_seed(self.seed, 2 * run + 1)
        self.feedback.rng.set_seed(self.seed, 2**62 + run)
        self.environment.start_run()
        self.feedback.start_run()

    @noinline
    def _execute_rounds(self, round_index: int, end: int) -> tuple[float, float, float, float]:
        """Return the reward, regret, best-arm count and expected reward of the rounds up to `end`."""
        learner, environment, feedback = self.learner, self.environment, self.feedback
        arms = learner.arms
        is_immediate = feedback.delay == 0 and feedback.batch_size == 1
        total_reward, regret, best_arm_count, expected_reward, context = 0.0, 0.0, 0.0, 0.0, 0
        while round_index < end and not self.stop_flag[0]:
            if round_index == environment.next_arm_change:
                environment.update_live_arms(round_index, arms)
                learner.refit_after_resize()
            if arms.eligible_count == 0:
                self.stop_flag[0], self.round_without_arms = True, round_index
                break
            if len(self.contexts) > 1 or round_index == 0:
                context = environment.sample_context()
                learner.set_context(self.contexts[context])
            arm = learner.sample_arm()
            rate, best_mean = environment.get_rate_and_best_mean(round_index, context, arm, arms)
            reward = environment.sample_reward(arm, rate)
            arms.add_decisions(arm, 1.0)
            learner.model.set_time(round_index)
            if is_immediate:
                learner.learn_outcomes(arm, 1.0, reward, reward**2)
            else:
                feedback.push_outcome(round_index, context, arm, reward, learner, self.contexts)
            learner.apply_deferred_updates()
            gap = best_mean - rate * environment.amounts[arm]
            total_reward += reward
            regret += gap
            expected_reward += best_mean - gap
            best_arm_count += gap <= 0
            self.recorder.pulls[arm] += 1
            round_index += 1
        return total_reward, regret, best_arm_count, expected_reward

    @noinline
    def record_predictions(self) -> None:
        model, predictions = self.learner.model, self.recorder.predictions
        for context in range(predictions.shape[1]):
            self.learner.set_context(self.contexts[context])
            self.learner.predict_all_arms()
            for arm in range(predictions.shape[2]):
                mean = model.get_estimate(arm)[0]
                if not np.isnan(mean):
                    predictions[0, context, arm] += mean
                    predictions[1, context, arm] += mean**2
                    predictions[2, context, arm] += 1
