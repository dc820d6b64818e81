"""Offline use of a learner on logged rows: its predictions, its probabilities and replay evaluation."""

import numpy as np

from kuji.arrays import Flags, Floats, Ints
from kuji.engine.jit import noinline
from kuji.engine.learner import Learner
from kuji.engine.state import State, array


class LoggedRows(State):
    """Python assigns its own arrays to these fields. An empty `is_eligible` allows every arm in every row."""

    learner: Learner
    contexts: Floats = array("rounds", "columns")
    is_eligible: Flags = array("restricted_rounds", "arms", dtype=np.bool_)

    def estimate_operation_count(self, *arguments: float) -> float:
        return self.learner.count_operations(len(self.contexts), max(arguments, default=0))

    @noinline
    def select_row(self, row: int) -> None:
        arms = self.learner.arms
        if len(self.is_eligible):
            for arm in range(len(arms.is_allowed)):
                arms.is_allowed[arm] = self.is_eligible[row, arm]
            arms.update_eligible_arms()
        self.learner.set_context(self.contexts[row])


class BatchPredictor(LoggedRows):
    """Queries the learner for each row, without training it."""

    results: Floats = array("rounds", "arms")
    scratch: Floats = array("arms", scratch=True)

    def write_means(self) -> None:
        for row in range(len(self.contexts)):
            self.learner.set_context(self.contexts[row])
            self.learner.predict_all_arms()
            for arm in range(self.results.shape[1]):
                self.results[row, arm] = self.learner.model.get_estimate(arm)[0]

    def write_probabilities(self, use_count: float) -> None:
        for row in range(len(self.contexts)):
            self.select_row(row)
            self.learner.write_probabilities(use_count, self.scratch, self.results[row])


class Replay(LoggedRows):
    """Rejection sampling: a row is accepted if the learner selects its arm, and then with probability
    `min_probability` over the logged probability.

    Every row is therefore accepted with `min_probability`, and the accepted rows form a run of the policy.
    """

    arms: Ints = array("rounds", dtype=np.int64)
    rewards: Floats = array("rounds")
    probabilities: Floats = array("rounds")
    min_probability: float
    accepted_count: float = 0.0
    reward_total: float = 0.0
    reward_squares: float = 0.0

    def replay_rows(self, start: int, end: int) -> None:
        learner = self.learner
        for row in range(start, end):
            if learner.rng.sample_uniform() * self.probabilities[row] > self.min_probability:
                continue
            self.select_row(row)
            arm, reward = self.arms[row], self.rewards[row]
            if learner.sample_arm() == arm:
                learner.model.set_time(int(self.accepted_count))
                learner.arms.add_decisions(arm, 1.0)
                learner.learn_outcomes(arm, 1.0, reward, reward**2)
                learner.apply_deferred_updates()
                self.accepted_count += 1
                self.reward_total += reward
                self.reward_squares += reward**2
