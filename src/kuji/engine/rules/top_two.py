"""A top-two rule for best-arm identification."""

from kuji.arrays import Floats
from kuji.engine.jit import math
from kuji.engine.models.model import ScoringModel
from kuji.engine.rules.rule import DecisionState, Rule
from kuji.engine.state import array

_MAX_SQUARED_Z = 24.0  # keeps every arm's probability positive
_COUNT, _TOTAL = range(2)


class TopTwoRule(Rule[ScoringModel]):
    """The leader, and with equal probability the challenger with the least evidence against it.

    Against a challenger z standard errors behind, the log evidence is about z² / 2. Each challenger's
    probability is proportional to exp(-z² / 2), so evidence accumulates against all at the same rate. As in
    the report, an outcome is weighted by the other arm's fraction of the pair's traffic at the time.
    """

    last_probabilities: Floats = array("arms", fill=1.0, stored_as="top_two.probabilities")
    arm_sums: Floats = array("arms", 2, stored_as="top_two.arm_sums")  # as of the last update
    pair_sums: Floats = array("arms", "arms", 2, stored_as="top_two.pair_sums")  # weighted for each opponent

    def compute_probabilities(self, state: DecisionState[ScoringModel], probabilities: Floats) -> None:
        model, arms, scores, leader_index = state.model, state.arms, state.scores, 0
        model.predict_scores(arms)
        for index in range(arms.eligible_count):
            arm = arms.eligible_arms[index]
            scores[index] = model.get_score(arm)
            leader_index = index if scores[index] > scores[leader_index] else leader_index
            self._update_pair_sums(arm, model.get_outcome_count(arm), scores[index])
        if scores[leader_index] == math.inf:  # arms that were never chosen go first
            state.write_greedy_probabilities(probabilities, 1.0)
            return
        leader, min_squared_z, total = arms.eligible_arms[leader_index], 1e300, 0.0
        standard_error = model.get_noise_scale() * model.get_confidence_width(leader)
        variance = (model.get_outcome_count(leader) + 1) * standard_error**2
        squared_z = probabilities  # converted in place below
        for index in range(arms.eligible_count):
            squared_z[index] = self._compute_squared_z(leader, arms.eligible_arms[index]) / variance
            min_squared_z = min_squared_z if index == leader_index else min(min_squared_z, squared_z[index])
        squared_z[leader_index] = min_squared_z
        for index in range(arms.eligible_count):
            probabilities[index] = math.exp(-min(squared_z[index] - min_squared_z, _MAX_SQUARED_Z) / 2)
            total += probabilities[index]
        for index in range(arms.eligible_count):
            probabilities[index] /= total
            self.last_probabilities[arms.eligible_arms[index]] = probabilities[index]

    def get_cache_use_limit(self, state: DecisionState[ScoringModel]) -> float:
        return 0.0 if state.has_untried_arm() else math.inf

    def _update_pair_sums(self, arm: int, count: float, mean: float) -> None:
        """Add the arm's new outcomes, or apply the decay that its count shows."""
        old_count, old_total = self.arm_sums[arm, _COUNT], self.arm_sums[arm, _TOTAL]
        total = count * mean if count > 0 else 0.0
        if count == old_count and total == old_total:
            return
        decay = count / old_count if 0 <= count < old_count else 1.0
        probabilities = self.last_probabilities
        for opponent in range(len(probabilities)):
            weight = probabilities[opponent] / (probabilities[arm] + probabilities[opponent])
            sums = self.pair_sums[arm, opponent]
            sums[_COUNT] = decay * sums[_COUNT] + weight * (count - decay * old_count)
            sums[_TOTAL] = decay * sums[_TOTAL] + weight * (total - decay * old_total)
        self.arm_sums[arm, _COUNT], self.arm_sums[arm, _TOTAL] = count, total

    def _compute_squared_z(self, leader: int, challenger: int) -> float:
        """Return z² of the leader's advantage, for rewards of variance 1."""
        own, other = self.pair_sums[leader, challenger], self.pair_sums[challenger, leader]
        count = min(own[_COUNT], other[_COUNT])
        if count <= 0:
            return 0.0
        return float(count * max(own[_TOTAL] / own[_COUNT] - other[_TOTAL] / other[_COUNT], 0.0) ** 2)
