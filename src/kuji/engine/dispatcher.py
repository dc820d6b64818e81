"""The entry point for live decisions, one at a time or in batches."""

import numpy as np

from kuji.arrays import Floats, Ints
from kuji.engine.algebra import fill_vector, sum_vector
from kuji.engine.jit import math, noinline
from kuji.engine.learner import Learner
from kuji.engine.models.model import NO_TIME
from kuji.engine.pending import NOT_FOUND, PendingDecisions
from kuji.engine.state import State, array

# Opcodes. The comments name `int_argument` and `float_argument` where they are used.
CHOOSE = 0
LEARN = 1  # decision id, reward
CANCEL = 2  # decision id
CHECK_CONTEXT_IS_FINITE = 3
UPDATE_ELIGIBLE_ARMS = 4
RESET_ARMS = 5  # how many of the first arms are allowed
REFIT_AFTER_RESIZE = 6
REFIT_EXACTLY = 7
REBUILD_DERIVED_STATE = 8
COMPRESS_HISTORY = 9
ADD_PENDING_COUNT = 10  # arm, count
WRITE_PROBABILITIES = 11
WRITE_ESTIMATES = 12
SET_DECISION_NUMBER = 13  # the number
PREPARE_QUERY = 14
FILL_SLOT = 15  # whether the decision is added to `pending`, its weight
LEARN_OUTCOMES = 16  # arm, the number of decisions behind `Dispatcher.sums`
FIND_ARM = 17  # decision id
# These read and write `Dispatcher.batch`.
CHOOSE_BATCH = 18  # first row, row count
SAMPLE_BATCH = 19  # first row, row count
FIND_BATCH = 20
SETTLE_BATCH = 21
LEARN_BATCH = 22  # unused, the outcome count if the rows have no order in time
APPLY_AGGREGATES = 23  # outcome count, decay factor

# Status codes.
OK, REFUSED, HISTORY_FULL = 0, -1, -2
_MAX_PRECISION_USE_COUNT = 1e9


class Batch(State):
    """The arguments and results of a batch operation. Python assigns its own arrays to these fields."""

    contexts: Floats = array("batch", "batch_columns", scratch=True)
    arms: Ints = array("batch", dtype=np.int64, scratch=True)
    indices: Ints = array("batch", dtype=np.int64, scratch=True)  # pending entries, or the order of the rows
    times: Ints = array("batch", dtype=np.int64, scratch=True)
    counts: Floats = array("batch", scratch=True)
    totals: Floats = array("batch", scratch=True)
    squares: Floats = array("batch", scratch=True)
    pending_counts: Floats = array("batch", scratch=True)
    provisional_totals: Floats = array("batch", scratch=True)
    provisional_squares: Floats = array("batch", scratch=True)
    probabilities: Floats = array("batch", scratch=True)
    eligible_counts: Ints = array("batch", dtype=np.int64, scratch=True)
    distributions: Floats = array("batch", "batch_arms", scratch=True)


class Dispatcher(State):
    learner: Learner
    pending: PendingDecisions
    batch: Batch
    computes_probabilities: bool
    context: Floats = array("columns", scratch=True)
    probabilities: Floats = array(2, "arms", scratch=True)  # by arm, then by eligible index
    estimates: Floats = array(4, "arms", scratch=True)  # count, mean, lower bound, upper bound
    weights: Floats = array(2, fill=1.0)  # how much the decision to settle counted as pending, and counts now
    sums: Floats = array(3, scratch=True)  # count, total, squares

    def estimate_operation_count(self, *arguments: float) -> float:
        batch, learner = self.batch, self.learner
        round_count = max(len(batch.arms), len(batch.indices), 1)
        use_count = _MAX_PRECISION_USE_COUNT if arguments[0] == WRITE_PROBABILITIES else 0
        return learner.count_operations(round_count, use_count) + 100 * learner.cache.table.row_count

    def dispatch(self, opcode: int, int_argument: int, float_argument: float) -> tuple[int, int, float]:
        """Run one operation. A single entry point means that the model and the rule compile only once.

        Returns:
            For `CHOOSE` and `FILL_SLOT`, the arm or `REFUSED`, the decision id and the probability. For
            the others, a status code or `FIND_ARM`'s arm, and two zeros. `HISTORY_FULL` is a success.
        """
        if opcode == CHOOSE:
            if self.pending.is_full() or self.learner.arms.eligible_count == 0:
                return REFUSED, 0, 0.0
            return self._choose_arm(self.context), self.pending.next_id - 1, self.learner.last_probability
        if opcode == FILL_SLOT:
            arm = self._fill_slot(int_argument != 0, float_argument)
            return arm, self.pending.next_id - 1, self.learner.last_probability
        if opcode == LEARN or opcode == CANCEL or opcode == FIND_ARM:  # noqa: SIM109 - `in` compiles to a loop
            entry = self.pending.find_entry(int_argument)
            if entry == NOT_FOUND:
                return REFUSED, 0, 0.0
            if opcode == FIND_ARM:
                return self.pending.arms[entry], 0, 0.0
            self._settle_decision(entry, float_argument, opcode == LEARN)
        elif opcode == CHECK_CONTEXT_IS_FINITE:
            return (OK if math.isfinite(sum_vector(self.context)) else REFUSED), 0, 0.0
        elif opcode == UPDATE_ELIGIBLE_ARMS:
            self.learner.arms.update_eligible_arms()
        elif opcode == RESET_ARMS:
            self.learner.arms.reset_limits(int_argument)
        else:
            self._dispatch_infrequent(opcode, int_argument, float_argument)
        self.learner.apply_deferred_updates()
        return (HISTORY_FULL if self.learner.model.is_history_full() else OK), 0, 0.0

    @noinline
    def _dispatch_infrequent(self, opcode: int, int_argument: int, float_argument: float) -> None:
        batch, learner = self.batch, self.learner
        if opcode == REFIT_AFTER_RESIZE:
            learner.refit_after_resize()
        elif opcode == REFIT_EXACTLY:
            learner.model.expect_outcomes(math.inf)
        elif opcode == REBUILD_DERIVED_STATE:
            learner.rebuild_derived_state()
        elif opcode == COMPRESS_HISTORY:
            learner.model.compress_history()
        elif opcode == ADD_PENDING_COUNT:
            learner.model.set_time(NO_TIME)
            learner.add_pending_count(int_argument, float_argument)
        elif opcode == SET_DECISION_NUMBER:
            learner.decision_number = int_argument
            learner.model.set_time(int_argument - 1)
        elif opcode == PREPARE_QUERY:
            learner.model.expect_query()
        elif opcode == WRITE_PROBABILITIES:
            learner.set_context(self.context)
            learner.write_probabilities(
                _MAX_PRECISION_USE_COUNT, self.probabilities[1], self.probabilities[0]
            )
        elif opcode == WRITE_ESTIMATES:
            self._write_estimates()
        elif opcode == LEARN_OUTCOMES:
            learner.set_context(self.context)
            learner.model.add_outcomes(int_argument, self.sums[0], self.sums[1], self.sums[2])
            learner.advance_decay_clock(float_argument)
        elif opcode == CHOOSE_BATCH:
            for row in range(int_argument, int_argument + int(float_argument)):
                batch.arms[row] = self._choose_arm(batch.contexts[row])
                batch.probabilities[row] = learner.last_probability
        elif opcode == SAMPLE_BATCH:
            for row in range(int_argument, int_argument + int(float_argument)):
                self._sample_with_distribution(row)
        elif opcode == FIND_BATCH:
            for row in range(len(batch.indices)):
                batch.indices[row] = self.pending.find_entry(batch.indices[row])
        elif opcode == SETTLE_BATCH:
            learner.model.expect_outcomes(len(batch.indices))
            for row in range(len(batch.indices)):
                self._settle_decision(batch.indices[row], batch.totals[row], True)
        elif opcode == LEARN_BATCH:
            self._learn_history(float_argument)
        elif opcode == APPLY_AGGREGATES:
            self._apply_aggregates(float(int_argument), float_argument)

    def _learn_history(self, unordered_count: float) -> None:
        batch, learner = self.batch, self.learner
        learner.model.expect_outcomes(math.inf)
        weight = learner.advance_decay_clock(unordered_count) if unordered_count else 1.0
        for row in batch.indices:
            learner.set_context(batch.contexts[row])
            learner.model.set_time(batch.times[row] if len(batch.times) else NO_TIME)
            count, total, squares = batch.counts[row], batch.totals[row], batch.squares[row]
            learner.model.add_outcomes(batch.arms[row], weight * count, weight * total, weight * squares)
            if not unordered_count:
                learner.advance_decay_clock(count)

    def _apply_aggregates(self, outcome_count: float, decay_factor: float) -> None:
        """Decay, then add sums that may be negative. The caller tracks pending decisions and time."""
        batch, learner = self.batch, self.learner
        learner.rule.reset_commitment()
        learner.model.expect_outcomes(outcome_count)
        if decay_factor < 1:
            learner.model.apply_decay(decay_factor)
        for row in range(len(batch.arms)):
            learner.set_context(batch.contexts[row])
            learner.model.set_time(batch.times[row])
            learner.add_pending_count(batch.arms[row], batch.pending_counts[row])
            total, squares = batch.provisional_totals[row], batch.provisional_squares[row]
            if total != 0 or squares != 0:
                learner.model.add_provisional_rewards(batch.arms[row], total, squares)
            count, total, squares = batch.counts[row], batch.totals[row], batch.squares[row]
            if count != 0 or total != 0 or squares != 0:
                learner.model.add_outcomes(batch.arms[row], count, total, squares)

    def _sample_with_distribution(self, row: int) -> None:
        """Make a decision that the caller tracks. Its distribution is written only if it fits the batch."""
        batch, learner = self.batch, self.learner
        arm, eligible_count = self._sample_arm(batch.contexts[row], True), learner.arms.eligible_count
        batch.arms[row], batch.probabilities[row] = arm, learner.last_probability
        batch.eligible_counts[row] = eligible_count
        if eligible_count <= batch.distributions.shape[1]:
            probabilities = learner.cache.probabilities[learner.cache.find_entry(learner.context)]
            for index in range(eligible_count):
                batch.distributions[row, index] = learner.apply_floor(probabilities[index])
        self._count_decision(arm, 1.0)

    @noinline
    def _fill_slot(self, is_tracked: bool, weight: float) -> int:
        """Make a decision, write its distribution by arm, and exclude its arm from the next decisions."""
        learner, by_arm = self.learner, self.probabilities[0]
        learner.arms.version += 1  # a cached distribution is for other factors
        arm, arms = self._sample_arm(self.context, True), learner.arms
        learner.temperature_factor = learner.bonus_factor = 1.0
        probabilities = learner.cache.probabilities[learner.cache.find_entry(learner.context)]
        fill_vector(by_arm, 0.0)
        for index in range(arms.eligible_count):
            by_arm[arms.eligible_arms[index]] = learner.apply_floor(probabilities[index])
        self._count_decision(arm, weight)
        if is_tracked:
            self.pending.append_decision(learner.decision_number - 1, arm, self.context)
        arms.is_allowed[arm] = False
        arms.update_eligible_arms()
        return arm

    @noinline
    def _choose_arm(self, context: Floats) -> int:
        arm = self._sample_arm(context, self.computes_probabilities)
        self._count_decision(arm, 1.0)
        self.pending.append_decision(self.learner.decision_number - 1, arm, context)
        return arm

    @noinline
    def _sample_arm(self, context: Floats, with_probability: bool) -> int:
        learner = self.learner
        learner.set_context(context)
        return learner.sample_arm_with_probability() if with_probability else learner.sample_arm()

    def _count_decision(self, arm: int, weight: float) -> None:
        learner = self.learner
        learner.model.set_time(learner.decision_number)
        learner.decision_number += 1
        learner.arms.add_decisions(arm, 1.0)
        learner.add_pending_count(arm, weight)

    @noinline
    def _settle_decision(self, entry: int, reward: float, was_shown: bool) -> None:
        learner, arm = self.learner, self.pending.arms[entry]
        learner.set_context(self.pending.contexts[entry])
        learner.model.set_time(self.pending.times[entry])
        learner.add_pending_count(arm, -self.weights[0])
        if was_shown:
            count = self.weights[1]
            learner.model.add_outcomes(arm, count, count * reward, count * reward**2)
            learner.advance_decay_clock(1.0)
        else:
            learner.arms.remove_decision(arm)
            learner.arms.version += 1  # cached probabilities may have counted this decision
        self.pending.mark_settled(entry)

    @noinline
    def _write_estimates(self) -> None:
        learner, estimates = self.learner, self.estimates
        learner.set_context(self.context)
        learner.predict_all_arms()
        for arm in range(estimates.shape[1]):
            estimates[0, arm] = learner.model.get_outcome_count(arm)
            estimates[1, arm], estimates[2, arm], estimates[3, arm] = learner.model.get_estimate(arm)
