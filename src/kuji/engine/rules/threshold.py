"""A closed-form relative of Thompson sampling (Menet, Hübotter, Kassraie and Krause, 2025)."""

from kuji.arrays import Floats
from kuji.engine.algebra import scale_vector, sum_vector
from kuji.engine.jit import math
from kuji.engine.models.model import ScoringModel
from kuji.engine.rules.rule import DecisionState, Rule
from kuji.engine.state import array

_MAX_Z = 7.0  # beyond it, a probability is 0
_MAX_ITERATIONS = 30


class ThresholdRule(Rule[ScoringModel]):
    """Each arm with its posterior probability of exceeding one threshold, at which those sum to 1.

    That approximates the probability of being the best, in time linear in the number of arms.
    """

    temperature: float  # a factor of the posterior deviations
    bonus: float = 0.0  # in posterior deviations, added to each mean
    horizon: float = math.inf
    deviations: Floats = array("arms", scratch=True)

    def compute_probabilities(self, state: DecisionState[ScoringModel], probabilities: Floats) -> None:
        model, count = state.model, state.arms.eligible_count
        means, deviations, leader = state.scores, self.deviations, 0
        model.predict_scores(state.arms)
        elapsed = state.outcome_count + state.pending_count + 1
        remaining = math.sqrt(min(max(self.horizon / elapsed - 1, 0.0), 1.0))
        temperature, bonus = self.temperature * remaining, self.bonus * remaining
        if bonus:
            temperature, bonus = temperature * state.temperature_factor, bonus * state.bonus_factor
        for index in range(count):
            arm = state.arms.eligible_arms[index]
            deviation = model.get_noise_scale() * model.get_confidence_width(arm)
            means[index] = model.get_score(arm) + bonus * deviation
            deviations[index] = temperature * deviation + 1e-9
            leader = index if means[index] > means[leader] else leader
        low, high = -math.inf, means[leader]
        for index in range(count):
            if index != leader:
                fraction = deviations[index] / (deviations[index] + deviations[leader])
                low = max(
                    low, means[index] + fraction * (means[leader] - means[index])
                )  # for these two alone
                high = max(high, means[index] + 5 * deviations[index])
        threshold = low
        for _ in range(_MAX_ITERATIONS):  # Newton's method, within a bracket, on log(others / (1 - leader))
            others = density = 0.0
            for index in range(count):
                z = (threshold - means[index]) / deviations[index]
                probabilities[index] = 0.5 * math.erfc(z * math.sqrt(0.5)) if z < _MAX_Z else 0.0
                if index != leader and z < _MAX_Z:
                    others += probabilities[index]
                    density += math.exp(-z * z / 2) / deviations[index]
            z = (means[leader] - threshold) / deviations[leader]
            remainder = 0.5 * math.erfc(z * math.sqrt(0.5))
            error = math.log((others + 1e-12) / (remainder + 1e-12))
            if abs(error) < 0.05:
                break
            low, high = (threshold, high) if error > 0 else (low, threshold)
            slope = density / (others + 1e-12) + math.exp(-z * z / 2) / deviations[leader] / (
                remainder + 1e-12
            )
            threshold += error * math.sqrt(2 * math.pi) / (slope + 1e-300)
            if not low < threshold < high:
                threshold = (low + high) / 2
        probabilities[leader] += 1e-300
        scale_vector(probabilities[:count], 1 / sum_vector(probabilities[:count]))
