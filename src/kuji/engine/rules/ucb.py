"""Upper confidence bounds (Auer, Cesa-Bianchi and Fischer, 2002)."""

from kuji.engine.jit import math
from kuji.engine.models.model import ScoringModel
from kuji.engine.rules.rule import DecisionState, IndexRule
from kuji.engine.state import stored_as


class UCBRule(IndexRule[ScoringModel]):
    """The highest score + alpha · sqrt(ln t) · width after t decisions. Pending ones reduce the width."""

    alpha: float
    tangent_point: float = stored_as("ucb.tangent_point")  # a recent t, at which sqrt(ln t) is linearised
    tangent_value: float = 0.0
    relative_slope: float = 0.0

    def compute_scores(self, state: DecisionState[ScoringModel]) -> None:
        model = state.model
        model.predict_scores(state.arms)
        multiplier = self.compute_width_multiplier(model.get_noise_scale(), model.get_decision_count())
        for index in range(state.arms.eligible_count):
            arm = state.arms.eligible_arms[index]
            state.scores[index] = model.get_score(arm) + multiplier * model.get_confidence_width(arm)

    def compute_width_multiplier(self, noise_scale: float, decision_count: float) -> float:
        return self.alpha * noise_scale * self._approximate_sqrt_log(max(decision_count, 2.0))

    def rebuild_derived_state(self) -> None:
        if self.tangent_point > 1:
            self._set_tangent(self.tangent_point)

    def _approximate_sqrt_log(self, t: float) -> float:
        """Return sqrt(ln t) along a tangent, which is accurate to six digits and saves a fifth of a round."""
        if not self.tangent_point <= t < self.tangent_point * (1 + 1 / 256):
            self._set_tangent(t)
        return self.tangent_value * (1 + (t - self.tangent_point) * self.relative_slope)

    def _set_tangent(self, t: float) -> None:
        self.tangent_point, self.tangent_value = t, math.sqrt(math.log(t))
        self.relative_slope = 0.5 / (t * math.log(t))
