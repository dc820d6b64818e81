"""The posterior of the arm levels' effects in one context. There are far fewer levels than weights."""

from kuji.arrays import Floats
from kuji.engine.algebra import dot, fill_vector
from kuji.engine.arms import Arms
from kuji.engine.jit import noinline
from kuji.engine.models.design import Design
from kuji.engine.state import State, array


class LevelEffects(State):
    """The effects are N(means, F F'), where F is `covariance_factor`.

    An arm's score is the sum of its levels' effects, each multiplied by the arm's value for that level.
    """

    feature_count: int = 0  # the columns of `covariance_factor` that are in use
    means: Floats = array("arm_levels", scratch=True)
    covariance_factor: Floats = array("arm_levels", "features", scratch=True)
    covariances: Floats = array("arm_levels", "arm_levels", scratch=True)

    @noinline
    def project_posterior(self, design: Design, weights: Floats, covariance_factor: Floats) -> None:
        """Compute the effects from the weights' posterior, for the context that `design` has loaded."""
        self.feature_count = design.feature_count
        for level in range(len(self.means)):
            size = design.append_level(0, level, 1.0)
            self.means[level] = design.dot_row(size, weights)
            design.multiply_row(size, covariance_factor, self.covariance_factor[level, : self.feature_count])

    def get_covariance(self, level: int, other: int) -> float:
        return dot(self.covariance_factor[level, : self.feature_count], self.covariance_factor[other])

    @noinline
    def write_scores(self, design: Design, arms: Arms, scores: Floats) -> None:
        """Write the eligible arms' scores, by eligible index."""
        fill_vector(scores[: arms.eligible_count], 0.0)
        for factor in range(len(design.arm_levels)):
            levels, values = design.arm_levels[factor], design.arm_values[factor]
            for index in range(arms.eligible_count):
                arm = arms.eligible_arms[index]
                scores[index] += values[arm] * self.means[levels[arm]]

    @noinline
    def write_variances(self, design: Design, arms: Arms, variances: Floats) -> None:
        """Write the variances of the eligible arms' scores, by eligible index."""
        for pair in range(len(design.level_pairs)):
            level, other = design.level_pairs[pair, 0], design.level_pairs[pair, 1]
            self.covariances[level, other] = self.get_covariance(level, other)
        fill_vector(variances[: arms.eligible_count], 0.0)
        for factor in range(len(design.arm_levels)):
            levels, values = design.arm_levels[factor], design.arm_values[factor]
            for other in range(factor + 1):
                other_levels, other_values = design.arm_levels[other], design.arm_values[other]
                multiplicity = 1.0 if other == factor else 2.0
                for index in range(arms.eligible_count):
                    arm = arms.eligible_arms[index]
                    covariance = self.covariances[levels[arm], other_levels[arm]]
                    variances[index] += multiplicity * values[arm] * other_values[arm] * covariance
