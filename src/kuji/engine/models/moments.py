"""The moments of the rewards over all arms, from which defaults take their scale."""

from kuji.engine.jit import math
from kuji.engine.state import State, stored_as


class RewardMoments(State):
    is_binary: bool
    count: float = stored_as("rewards.count")
    total: float = stored_as("rewards.total")
    squares: float = stored_as("rewards.squares")

    def add_outcomes(self, count: float, total: float, squares: float) -> None:
        self.count += count
        self.total += total
        self.squares += squares

    def apply_decay(self, factor: float) -> None:
        self.count *= factor
        self.total *= factor
        self.squares *= factor

    def get_mean(self) -> float:
        if self.is_binary:
            return (self.total + 0.5) / (self.count + 1)
        return self.total / self.count if self.count > 0 else 0.0

    def get_variance(self) -> float:
        """Return the variance of one reward. It is positive, and in the rewards' unit once one is not 0."""
        mean = self.get_mean()
        if self.is_binary:
            return mean * (1 - mean)
        squared_deviations = self.squares - mean * self.total
        if squared_deviations > 1e-13 * self.squares:
            return squared_deviations / max(self.count - 1, 1.0)
        return mean**2 / self.count if mean != 0 else 1.0

    def get_outcomes_per_click(self) -> float:
        """Return how many outcomes are as informative, relative to the mean, as one rare click or sale."""
        if self.is_binary:
            return 1 / self.get_variance()
        return 1 + min(self.get_variance() / max(self.get_mean() ** 2, 1e-300), 1e4)

    def compute_arm_prior(
        self, count: float, total: float, squares: float, mean_count: float
    ) -> tuple[float, float]:
        """Return a pseudo-reward for an arm with these amounts, and the variance of one of its rewards.

        The pseudo-reward is the analogue of the click in a Beta(1, 1) prior: without it, a run of zeros would
        have no variance. The arm's variance is pooled with that of all arms, weighted as one outcome.
        """
        squared_deviations = max(squares - total**2 / max(count, 1e-9), 0.0)
        pseudo_reward = self._compute_pseudo_reward(count, total, squares, squared_deviations, mean_count)
        return pseudo_reward, (squared_deviations + self.get_variance() + pseudo_reward**2) / max(count, 1.0)

    def _compute_pseudo_reward(
        self, count: float, total: float, squares: float, squared_deviations: float, mean_count: float
    ) -> float:
        """Return the size of one more sale. It is negligible unless most rewards are zero.

        An arm without sales may have rare, large ones. Its pseudo-reward grows as its count falls below
        `mean_count`, so that it is never dropped permanently.
        """
        if self.squares == 0:
            typical_sale = 1.0
        elif self.total > 0:
            typical_sale = min(self.get_variance() / self.get_mean(), math.sqrt(self.squares))
        else:
            return 0.0
        if squares <= 0:
            return typical_sale * max(2 * mean_count / max(count, 1.0), 1.0)
        if total > 0:
            return max(typical_sale, min(squared_deviations / total, math.sqrt(squares)))
        return typical_sale
