"""The models of `auto`: regressions whose prior is estimated from the data, and which follow change."""

from kuji.arrays import Floats
from kuji.engine.algebra import copy_vector, dot
from kuji.engine.arms import Arms
from kuji.engine.jit import math, noinline
from kuji.engine.models.amount_limits import AMOUNT, ENTRY_COUNT, LEARNED_AMOUNT, TIME, WEIGHT, AmountLimits
from kuji.engine.models.hierarchical_prior import HierarchicalPrior
from kuji.engine.models.linear import LinearRegression
from kuji.engine.models.logistic import LogisticRegression
from kuji.engine.models.rare_values import RareValueEffects
from kuji.engine.models.regression import Regression
from kuji.engine.models.tracker import Tracker
from kuji.engine.state import array, stored_as


class PooledRegression(Regression):
    """A stationary regression, whose predictions `tracker` and `rare_values` correct."""

    prior: HierarchicalPrior
    tracker: Tracker
    rare_values: RareValueEffects

    # Compiled methods have no `super()`.
    _set_regression_context = Regression.set_context
    _apply_stationary_decay = Regression.apply_decay
    _add_stationary_outcomes = Regression.add_outcomes
    _add_stationary_pending_count = Regression.add_pending_count
    _apply_stationary_updates = Regression.apply_deferred_updates
    _predict_stationary_scores = Regression.predict_scores
    _rebuild_stationary_state = Regression.rebuild_derived_state

    def get_effect_unit(self) -> float:
        """Return the change in a score that is about a doubling of a small rate."""
        return 1.0

    def register_arms(self, arms: Arms) -> None:
        self.prior.register_arms(arms, self.rewards.count)

    def fit_terms(self) -> None:
        """At intervals, and for an exact fit, select the curves and pairs of fields."""
        is_selecting = self.selector.advance_schedule(self)
        if is_selecting and not self.history.is_compressed:
            self.selector.remove_terms(self)
        self.fit_posterior()
        if is_selecting and self.selector.admit_terms(self):
            self.fit_posterior()

    def set_context(self, context: Floats) -> None:
        self._set_regression_context(context)
        if self.rare_values.is_allocated:
            self.rare_values.extract_keys(self.context)

    def apply_decay(self, factor: float) -> None:
        self._apply_stationary_decay(factor)
        self.rare_values.effects.apply_decay(factor)
        self.rare_values.likelihood.apply_decay(factor)

    def set_time(self, time: int) -> None:
        self.tracker.timeline.set_time(time)

    def add_outcomes(self, arm: int, count: float, total: float, squares: float) -> None:
        self._add_stationary_outcomes(arm, count, total, squares)
        self.tracker.add_outcomes(self, arm, count, total)
        if self.rare_values.key_count > 1:
            self.rare_values.add_outcomes(arm, count, total, squares)

    def add_pending_count(self, arm: int, count: float) -> None:
        self._add_stationary_pending_count(arm, count)
        self.tracker.add_pending_count(self, arm, count)

    def add_provisional_rewards(self, arm: int, total: float, squares: float) -> None:
        self.tracker.add_provisional_rewards(self, arm, total, squares)

    def expect_query(self) -> None:
        self.tracker.request_update()

    def apply_deferred_updates(self) -> None:
        self._apply_stationary_updates()
        if self.tracker.needs_update():
            self.tracker.update_corrections(self, self.get_effect_unit())

    def predict_scores(self, arms: Arms) -> None:
        self._predict_stationary_scores(arms)
        self.tracker.correct_predictions(self, arms)
        if self.rare_values.key_count > 1:
            self.rare_values.correct_predictions(self, arms)

    def rebuild_derived_state(self) -> None:
        self._rebuild_stationary_state()
        self.tracker.timeline.rebuild_derived_state()
        if self.rare_values.is_allocated:
            self.rare_values.effects.rebuild_buckets()


class PooledLogisticRegression(PooledRegression, LogisticRegression):
    def set_prior(self) -> None:
        self.offset = self.get_overall_log_odds()
        # Near 100%, a small difference in rates is a large one in log odds.
        self.prior.effect_scale = 1 + min(max(self.offset, 0.0), 2.0)
        self.prior.write_precisions(self)
        self.tracker.request_update()

    def update_prior(self) -> float:
        return self.prior.update_variances(self)


class PooledLinearRegression(PooledRegression, LinearRegression):
    """The noise variance is estimated too, as the part of the rewards' variance that the fit leaves."""

    limits: AmountLimits
    saved_context: Floats = array("columns", scratch=True)
    unexplained_fraction: float = stored_as("regression.unexplained_fraction", 1.0)

    _add_tracked_outcomes = PooledRegression.add_outcomes
    _apply_pooled_decay = PooledRegression.apply_decay

    def add_outcomes(self, arm: int, count: float, total: float, squares: float) -> None:
        if self.limits.is_among_largest(arm, count, total, squares):
            self._add_large_amounts(arm, count, total / count)
        else:
            self._add_tracked_outcomes(arm, count, total, squares)

    def apply_decay(self, factor: float) -> None:
        self._apply_pooled_decay(factor)
        self.limits.apply_decay(factor)

    def get_effect_unit(self) -> float:
        return self.prior.effect_scale * self.get_noise_scale()

    def get_noise_scale(self) -> float:
        return math.sqrt(self.unexplained_fraction * self.rewards.get_variance())

    def get_arm_noise_scale(self, arm: int) -> float:
        """An arm with rare, large rewards has more noise than the others."""
        rewards, count = self.rewards, self.counts[arm]
        mean_count = rewards.count / len(self.counts)
        _, arm_variance = rewards.compute_arm_prior(count, self.totals[arm], self.squares[arm], mean_count)
        leverage = min(count * self.deviations[arm] ** 2, 1.0)  # of the arm's own outcomes on its score
        variance = rewards.get_variance() + leverage * (arm_variance - rewards.get_variance())
        return math.sqrt(self.unexplained_fraction * variance)

    def set_prior(self) -> None:
        rewards, prior = self.rewards, self.prior
        self.offset = rewards.get_mean()
        # In noise scales. Where most rewards are zero, a large effect is as large as their mean.
        relative_mean = abs(rewards.get_mean()) / self.get_noise_scale()
        prior.effect_scale = min(max(relative_mean, 0.1), 2.0) if rewards.squares > 0 else 1.0
        prior.intercept_variance = 4 / self.unexplained_fraction
        prior.write_precisions(self)
        self.tracker.request_update()

    def update_prior(self) -> float:
        change, old_fraction = self.prior.update_variances(self), self.unexplained_fraction
        rewards, variance = self.rewards, self.rewards.get_variance()
        total_squares = rewards.squares - rewards.get_mean() * rewards.total
        residual_squares = max(total_squares - self._compute_explained_squares(), 0.0)
        degrees_of_freedom = max(rewards.count - self.prior.effective_parameter_count, 0.0)
        fraction = (residual_squares / variance + 1) / (degrees_of_freedom + 1)
        self.unexplained_fraction = min(max(fraction, 1e-8), 1.0)
        return max(change, abs(math.log(self.unexplained_fraction / old_fraction)))

    @noinline
    def _add_large_amounts(self, arm: int, count: float, amount: float) -> None:
        """Add or remove them up to the arm's limit, and correct the amounts whose limit that changes."""
        limits, timeline = self.limits, self.tracker.timeline
        entries, time = limits.entries[arm], timeline.get_time()
        if count > 0:
            amount = entries[limits.insert_entry(arm, amount, count, time, self.context), LEARNED_AMOUNT]
        else:
            amount = limits.remove_weight(arm, amount, -count, self.context)
        self._add_tracked_outcomes(arm, count, count * amount, count * amount**2)
        copy_vector(self.saved_context, self.context)
        for index in range(ENTRY_COUNT):
            old, new, weight = (
                entries[index, LEARNED_AMOUNT],
                limits.get_limited_amount(arm, index),
                entries[index, WEIGHT],
            )
            if entries[index, AMOUNT] != 0 and new != old:
                entries[index, LEARNED_AMOUNT] = new
                self.set_context(limits.contexts[arm, index])
                timeline.set_time(int(entries[index, TIME]))
                self._add_tracked_outcomes(arm, 0.0, weight * (new - old), weight * (new**2 - old**2))
                self.outcomes_until_refit = min(self.outcomes_until_refit, 0.0)
                self.set_context(self.saved_context)
                timeline.set_time(time)

    def _compute_explained_squares(self) -> float:
        """Return by how much the weights reduce the sum of squares around the offset."""
        history, explained = self.history, 0.0
        for row in range(history.table.row_count):
            _, score, residual, count = self.linearise_row(row)
            explained += (score - self.offset) * (2 * residual + count * (score - self.offset))
        for block in range(len(self.weights)):
            weights, gram = self.weights[block], history.gram[block]
            target_term = dot(weights, history.target_sums[block])
            explained += 2 * (target_term - self.offset * dot(weights, history.feature_sums[block]))
            for i in range(len(weights)):
                explained -= weights[i] * (2 * dot(weights[:i], gram[i]) + weights[i] * gram[i, i])
        return explained
