"""The rule of `auto`. docs/auto.md explains each part, and how the constants were chosen."""

from kuji.arrays import Floats
from kuji.engine.algebra import scale_vector, sum_vector
from kuji.engine.jit import math
from kuji.engine.models.pooled import PooledRegression
from kuji.engine.rules.rule import DecisionState, Rule
from kuji.engine.state import array

_BONUS_SCALE = 0.9
_BREAK_EVEN_RATIO = 1.25  # of remaining decisions to sample size, below which the bonus vanishes
# Each pair is for a new campaign and a long one. The transition is half complete at a number of clicks.
# A temperature is in standard deviations of the gap to the highest index.
_TEMPERATURES, _TEMPERATURE_CLICKS = (0.05, 0.18), 40.0
# Without a horizon, the remaining decisions are a fraction of the past ones, plus those that would yield
# a number of clicks.
_FUTURE_FRACTIONS, _FUTURE_CLICKS, _HORIZON_CLICKS = (0.4, 1.3), (1_000.0, 5_000.0), 2_500.0
_MAX_CONTEXT_DIVISOR = 2.5  # of those clicks: with a context, other contexts explore an arm too
# Probabilities expire when a likely arm's outcomes, or its pending decisions, grow by this fraction.
_MAX_OUTCOME_GROWTH, _MAX_PENDING_GROWTH = 0.006, 0.06


class FiniteHorizonIndexRule(Rule[PooledRegression]):
    """A finite-horizon index, smoothed into probabilities.

    index = score + deviation · scale · sqrt(ln(1 + remaining / (break-even ratio · effective sample size)))

    Exploration therefore pays only while enough decisions remain.
    """

    horizon: float = math.inf
    cache_outcome_limit: float = 0.0
    cache_use_limit: float = 0.0
    deviations: Floats = array("arms", scratch=True)  # by eligible index

    def compute_probabilities(self, state: DecisionState[PooledRegression], probabilities: Floats) -> None:
        state.model.predict_scores(state.arms)
        temperature = _TEMPERATURES[1]
        if state.model.design.context_feature_count == 1:
            temperature = self._interpolate_by_clicks(state.model, _TEMPERATURES, _TEMPERATURE_CLICKS)
        if state.temperature_factor != 1:
            temperature = _TEMPERATURES[1] * state.temperature_factor
        top, count = self._compute_indices(state), state.arms.eligible_count
        for index in range(count):
            gap_deviation = math.sqrt(self.deviations[index] ** 2 + self.deviations[top] ** 2)
            gap = (state.scores[top] - state.scores[index]) / (temperature * gap_deviation + 1e-300)
            probabilities[index] = math.exp(-gap - gap**2 / 4)
        scale_vector(probabilities[:count], 1 / sum_vector(probabilities[:count]))
        self._set_cache_limits(state, probabilities)

    def apply_deferred_updates(self, state: DecisionState[PooledRegression]) -> None:
        if state.model.tracker.has_new_corrections:
            state.model.tracker.has_new_corrections = False
            state.arms.version += 1

    def get_cache_outcome_limit(self, state: DecisionState[PooledRegression]) -> float:
        return self.cache_outcome_limit

    def get_cache_use_limit(self, state: DecisionState[PooledRegression]) -> float:
        return self.cache_use_limit

    def _interpolate_by_clicks(
        self, model: PooledRegression, values: tuple[float, float], midpoint_clicks: float
    ) -> float:
        """Move from the first of `values` to the second as the clicks for each context feature grow."""
        click_count = model.rewards.count / model.rewards.get_outcomes_per_click()
        odds = (click_count / (midpoint_clicks * model.design.context_feature_count)) ** 2
        return (values[0] + odds * values[1]) / (1 + odds)

    def _estimate_remaining_decisions(self, state: DecisionState[PooledRegression]) -> float:
        """Return how many future decisions can benefit from exploring one arm in this context."""
        model = state.model
        remaining = self.horizon - sum_vector(state.arms.decision_counts)
        if not 0 < remaining < math.inf:
            fraction = self._interpolate_by_clicks(model, _FUTURE_FRACTIONS, _HORIZON_CLICKS)
            clicks = self._interpolate_by_clicks(model, _FUTURE_CLICKS, _HORIZON_CLICKS)
            clicks /= min(model.design.context_feature_count, _MAX_CONTEXT_DIVISOR)
            remaining = (
                fraction * model.get_decision_count() + clicks * model.rewards.get_outcomes_per_click()
            )
        return remaining / (model.design.context_feature_count * math.sqrt(state.arms.eligible_count))

    def _compute_indices(self, state: DecisionState[PooledRegression]) -> int:
        """Write `state.scores` and `deviations`. Return the eligible index of the highest score."""
        model, arms = state.model, state.arms
        remaining, best_score, top = self._estimate_remaining_decisions(state), -math.inf, 0
        for index in range(arms.eligible_count):
            best_score = max(best_score, model.get_score(arms.eligible_arms[index]))
        bonus_scale = _BONUS_SCALE * state.bonus_factor
        best_mean = model.apply_inverse_link(best_score)
        for index in range(arms.eligible_count):
            arm = arms.eligible_arms[index]
            score, sample_size = model.get_score(arm), model.get_effective_sample_size(arm)
            # Gains follow the link's slope at the leader and losses its curve: near 100%, gains are small.
            loss = best_mean - model.apply_inverse_link(score)
            gain_ratio = model.get_curvature(best_mean) * (best_score - score) / loss if loss > 1e-9 else 1.0
            known_count, pending_count = self._count_decisions(model, arm, sample_size)
            variance_ratio = known_count / (known_count + pending_count)  # once those are learned
            payoff = gain_ratio * remaining * variance_ratio / (_BREAK_EVEN_RATIO * sample_size)
            bonus = bonus_scale * math.sqrt(math.log1p(payoff))
            deviation = model.get_arm_noise_scale(arm) * model.deviations[arm] * math.sqrt(variance_ratio)
            self.deviations[index] = deviation
            state.scores[index] = score + bonus * deviation
            top = index if state.scores[index] > state.scores[top] else top
        return top

    def _count_decisions(self, model: PooledRegression, arm: int, sample_size: float) -> tuple[float, float]:
        """Return the number of outcomes that the arm's posterior reflects, and of those still to come."""
        mature_count = min(model.tracker.get_mature_count(arm), model.pending_counts[arm])
        known_count = model.get_outcome_count(arm) * model.tracker.variance_ratios[arm] + mature_count
        return max(sample_size, known_count), model.pending_counts[arm] - mature_count

    def _set_cache_limits(self, state: DecisionState[PooledRegression], probabilities: Floats) -> None:
        model = state.model
        # The largest relative growth, for each decision, in any arm's outcomes and in its pending decisions.
        outcome_growth = 0.2 / (model.get_decision_count() + 1)
        pending_growth = 1 / (model.get_decision_count() + 1)
        for index in range(state.arms.eligible_count):
            arm = state.arms.eligible_arms[index]
            sample_size = model.get_effective_sample_size(arm)
            known_count, pending_count = self._count_decisions(model, arm, sample_size)
            outcome_growth = max(outcome_growth, probabilities[index] / sample_size)
            pending_growth = max(pending_growth, probabilities[index] / (known_count + pending_count))
        # Other contexts add outcomes and pending decisions too, though not all for the same arms.
        context_count = max(state.cache.table.row_count, 1)
        self.cache_outcome_limit = _MAX_OUTCOME_GROWTH / outcome_growth * min(context_count, 4) ** 0.7
        self.cache_use_limit = _MAX_PENDING_GROWTH / pending_growth / context_count**0.7
