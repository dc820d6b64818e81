"""`LearningRuntime`: training the model on history and on aggregates."""

import math
from typing import Any, NamedTuple

import numpy as np

from kuji.arrays import Floats, Ints
from kuji.bandit import history_capacity
from kuji.bandit.base_runtime import BaseRuntime
from kuji.engine import dense
from kuji.engine import dispatcher as opcodes
from kuji.engine.learner import DECAY_STEPS_PER_HALF_LIFE, MIN_DECAY_FACTOR
from kuji.engine.models.amount_limits import find_largest_amounts
from kuji.engine.models.factorized import FactorizedModel
from kuji.engine.models.logistic import LogisticRegression
from kuji.engine.models.model import NO_TIME
from kuji.engine.models.pooled import PooledRegression
from kuji.engine.models.regression import Regression
from kuji.engine.models.tabular import TabularModel
from kuji.engine.models.timeline import compute_partition

_HISTORY_PASS_FRACTIONS = np.array([1, 1, 2, 4, 8, 16, 32, 64]) / 128
_MAX_HISTORY_UPDATES = 200_000  # beyond it, there are fewer passes


class AggregateRows(NamedTuple):
    """Increments for `apply_aggregates`, with an item or column for each row. Any value may be negative."""

    contexts: Floats
    arms: Ints
    times: Ints  # a decision number in the row's interval of `get_time_partition`
    pending_counts: Floats
    outcome_sums: Floats  # counts, totals and squares
    provisional_sums: Floats  # the totals and squares of what pending decisions have had so far


class LearningRuntime(BaseRuntime):
    """The part of `BanditRuntime` that learns outcomes whose decisions it does not store."""

    @property
    def outcome_count(self) -> float:
        """The number of outcomes learned, without decay."""
        return float(self._learner.outcome_count)

    @property
    def reward_squares(self) -> float:
        """The sum of the squares of the rewards learned, with decay. Infinite if the model has none."""
        model = self._learner.model
        return float(model.rewards.squares) if isinstance(model, TabularModel | Regression) else math.inf

    @property
    def decay_interval(self) -> int:
        """The number of outcomes between two decay steps."""
        return math.ceil(min(self.half_life / DECAY_STEPS_PER_HALF_LIFE, 2**53))

    @property
    def is_time_aware(self) -> bool:
        """Whether the model uses the decisions' times."""
        model = self._learner.model
        return isinstance(model, PooledRegression) and len(model.tracker.timeline.starts) > 0

    @property
    def is_order_dependent(self) -> bool:
        """Whether the model needs `learn_outcomes` for one decision at a time, instead of aggregates.

        Its state is then a function of those calls alone: decisions and queries do not change it.
        """
        return isinstance(self._learner.model, FactorizedModel)

    @property
    def uses_provisional_rewards(self) -> bool:
        """Whether the model learns from pending decisions. It assumes that their rewards only increase."""
        return self.is_time_aware and not self.spec.minimize

    @property
    def limits_amounts(self) -> bool:
        """Whether the model limits large amounts, which it can do only in rows of equal amounts."""
        return isinstance(self._learner.model, PooledRegression) and not self.spec.is_binary

    def set_decision_number(self, number: int) -> None:
        """State how many decisions precede the next one. It is the model's measure of time."""
        self._dispatch(opcodes.SET_DECISION_NUMBER, number, 0.0)
        if self.is_order_dependent:  # `learn_outcomes` leaves the pending count alone
            self._learner.pending_count = number - self._learner.outcome_count

    def get_time_partition(self) -> tuple[int, int, int, int, int]:
        """Return the intervals of decision numbers in which rows may be summed: see `compute_partition`."""
        if self.is_time_aware and self.half_life == math.inf:
            return compute_partition(max(self._learner.decision_number - 1, 0))
        return self.decay_interval, 0, self.decay_interval, 0, self.decay_interval

    def compute_decay_factors(self, ages: Any) -> Any:
        """Return the weight of outcomes that are `ages` outcomes old."""
        return np.maximum(0.5 ** (ages / self.half_life), MIN_DECAY_FACTOR)

    def learn_outcomes(self, arm: int, sums: tuple[float, float, float], decision_count: float) -> None:
        """Learn a count, total and squares for the context in `contexts.row`, without a pending decision.

        With a count of 0 they correct an earlier reward. `decision_count` is added to `outcome_count`.
        """
        self._dispatcher.sums[:] = sums[0], *self._orient_sums(*sums)
        self._dispatch(opcodes.LEARN_OUTCOMES, arm, decision_count)

    def learn_history(
        self,
        rows: Floats,
        arms: Ints,
        counts: Floats,
        totals: Floats,
        squares: Floats,
        times: Ints | None = None,
    ) -> None:
        """Learn outcomes that had no pending decision, oldest first, and fit exactly.

        `times` are their decision numbers. Without them, no change over time is inferred from them.
        """
        model, outcome_count = self._learner.model, float(counts.sum())
        totals, squares = self._orient_sums(counts, totals, squares)
        if self.half_life == math.inf and dense.can_compress_rows(model, len(rows)):
            sums = [np.asarray(each, np.float64) for each in (counts, totals, squares)]
            is_sample = dense.choose_selection_rows(model, len(rows))
            if self.limits_amounts:
                is_sample[find_largest_amounts(arms, totals / counts)] = True
            if sample_size := np.count_nonzero(is_sample):
                no_times, zeros = np.full(sample_size, NO_TIME), np.zeros((2, sample_size))
                sample_sums = np.array([each[is_sample] for each in sums])
                self._apply_oriented_aggregates(
                    AggregateRows(rows[is_sample], arms[is_sample], no_times, zeros[0], sample_sums, zeros)
                )
                self._dispatch(opcodes.COMPRESS_HISTORY, 0, 0.0)
                rows, arms, sums = rows[~is_sample], arms[~is_sample], [each[~is_sample] for each in sums]
            dense.compress_rows(model, rows, arms, *sums)
            self._learner.outcome_count += outcome_count
            self._dispatch(opcodes.REFIT_AFTER_RESIZE, 0, 0.0)
            return
        is_unordered = bool((counts != 1).any())
        for fraction, order in self.plan_history_passes(counts):
            counts_part, totals_part, squares_part = (
                each if fraction == 1 else fraction * each for each in (counts, totals, squares)
            )
            self._train_on_batch(
                opcodes.LEARN_BATCH,
                0,
                fraction * outcome_count if is_unordered else 0.0,
                indices=order,
                contexts=rows,
                arms=arms,
                counts=counts_part,
                totals=totals_part,
                squares=squares_part,
                times=np.empty(0, np.int64) if times is None else times,
            )

    def plan_history_passes(self, counts: Floats) -> list[tuple[float, Ints]]:
        """Return the fraction of every row to learn in each pass over history, and the order of the rows.

        The factorized model credits a row to the effects that are uncertain at the time. With growing
        fractions, most of the evidence arrives when the shared effects are already near their values.
        """
        pass_count = 1
        if self.is_order_dependent and (self.half_life == math.inf or (counts != 1).any()):
            pass_count = max(_MAX_HISTORY_UPDATES // max(len(counts), 1), 1)
        fractions = _HISTORY_PASS_FRACTIONS[:pass_count]
        return [
            (fraction, self._choose_training_order(len(counts), seed))
            for seed, fraction in enumerate((fractions / fractions.sum()).tolist())
        ]

    def add_counts(self, arms: Ints, decision_counts: Floats, outcome_count: float) -> None:
        """Add to the decisions that count toward caps, and to `outcome_count`. Both may be negative."""
        if decision_counts.any():
            np.add.at(self._learner.arms.decision_counts, arms, decision_counts)
            self._dispatch(opcodes.UPDATE_ELIGIBLE_ARMS, 0, 0.0)
        self._learner.outcome_count += outcome_count

    def apply_aggregates(self, rows: AggregateRows, decay_factor: float = 1.0) -> None:
        """Decay the model, then add `rows`. It does not advance `outcome_count`; `add_counts` does."""
        if self.spec.minimize:
            sums = np.array([rows.outcome_sums[0], *self._orient_sums(*rows.outcome_sums)])
            rows = rows._replace(outcome_sums=sums)
        self._apply_oriented_aggregates(rows, decay_factor)

    def _apply_oriented_aggregates(self, rows: AggregateRows, decay_factor: float = 1.0) -> None:
        counts, totals, squares = rows.outcome_sums
        provisional_totals, provisional_squares = rows.provisional_sums
        self._train_on_batch(
            opcodes.APPLY_AGGREGATES,
            int(np.abs(counts).sum()),
            decay_factor,
            contexts=rows.contexts,
            arms=rows.arms,
            times=rows.times,
            pending_counts=rows.pending_counts,
            counts=counts,
            totals=totals,
            squares=squares,
            provisional_totals=provisional_totals,
            provisional_squares=provisional_squares,
        )

    def add_pending_counts(self, counts: Floats) -> None:
        """Add pending decisions by arm, for the context of the last `compute_probabilities`."""
        for arm in np.flatnonzero(counts).tolist():
            self._dispatch(opcodes.ADD_PENDING_COUNT, arm, counts[arm])
        self.invalidate_probabilities()

    def invalidate_probabilities(self) -> None:
        """Make the next decision in every context recompute its distribution."""
        self._learner.arms.version += 1

    def refit_exactly(self) -> None:
        self._dispatch(opcodes.REFIT_EXACTLY, 0, 0.0)
        self.invalidate_probabilities()

    def prepare_query(self) -> None:
        """Make predictions independent of when the model last accounted for time and provisional rewards."""
        self._dispatch(opcodes.PREPARE_QUERY, 0, 0.0)

    def measure_correction_drift(self, sums: Floats) -> float:
        """Return the fraction of the model's data that corrections with these `sums` changed.

        It matters only for a logistic model's compressed history, which is accurate near the fit at which it
        was compressed. For any other model the result is 0.
        """
        model = self._learner.model
        if not (isinstance(model, LogisticRegression) and model.history.is_compressed):
            return 0.0
        total, _ = self._orient_sums(model.rewards.count, model.rewards.total, model.rewards.squares)
        sizes = np.maximum([model.rewards.count, total], 1)
        return float((np.abs(sums[:2]).sum(axis=1) / sizes).sum())

    def ensure_history_capacity(self, row_count: int) -> None:
        """Prepare the model's history for `row_count` more rows."""
        model = self._learner.model
        if isinstance(model, LogisticRegression):
            if history_capacity.should_compress(model, self._base_history_capacity):
                self._dispatch(opcodes.COMPRESS_HISTORY, 0, 0.0)
            if history_capacity.resize_history(model, self._base_history_capacity, row_count):
                self._dispatch(opcodes.REBUILD_DERIVED_STATE, 0, 0.0)

    def _choose_training_order(self, row_count: int, seed: int = 0) -> Ints:
        """Shuffle if the model may depend on the first rows: in a sorted table they are a biased sample."""
        is_sensitive = self.is_order_dependent or 0 < self._base_history_capacity < 4 * row_count
        if is_sensitive and self.half_life == math.inf:
            return np.random.default_rng(seed).permutation(row_count)
        return np.arange(row_count)

    def _train_on_batch(self, opcode: int, int_argument: int, float_argument: float, **arrays: Any) -> None:
        self.ensure_history_capacity(len(arrays["totals"]))
        with self._attach_batch(**arrays):
            self._dispatch(opcode, int_argument, float_argument)
        self.ensure_history_capacity(0)
