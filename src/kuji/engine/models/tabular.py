"""A sample mean for each arm in each cell. A cell is one combination of the context's categories."""

import numpy as np

from kuji.arrays import Floats
from kuji.engine.algebra import scale_vector
from kuji.engine.jit import compiled, math, noinline
from kuji.engine.models.model import Z95, Model
from kuji.engine.models.moments import RewardMoments
from kuji.engine.state import array

_MIN_COUNT = 1e-9  # smaller counts are the rounding residue of removed outcomes


@compiled
def compute_wilson_interval(successes: float, trials: float) -> tuple[float, float]:
    """Return the 95% score interval of a rate."""
    centre = (successes + Z95**2 / 2) / (trials + Z95**2)
    margin = Z95 * math.sqrt(max(successes * (1 - successes / trials), 0.0) + Z95**2 / 4) / (trials + Z95**2)
    return max(centre - margin, 0.0), min(centre + margin, 1.0)


class TabularModel(Model):
    """A `ScoringModel`. An arm that was never chosen has an infinite score, so that it goes first."""

    rewards: RewardMoments
    counts: Floats = array("cells", "arms", stored_as="cells.counts")
    totals: Floats = array("cells", "arms", stored_as="cells.totals")
    squares: Floats = array("cells", "arms", stored_as="cells.squares")
    pending_counts: Floats = array("cells", "arms", stored_as="cells.pending_counts")
    decision_counts: Floats = array("cells", stored_as="cells.decision_counts")
    means: Floats = array("cells", "arms")
    widths: Floats = array("cells", "arms")
    current_cell: int = 0

    def count_operations(self, round_count: float) -> float:
        return float(800 * round_count * self.counts.shape[1] + 30 * self.counts.size)

    def get_cell(self) -> np.uint32:
        return np.uint32(self.current_cell)

    def set_context(self, context: Floats) -> None:
        self.current_cell = int(context[0]) if len(context) else 0

    def add_outcomes(self, arm: int, count: float, total: float, squares: float) -> None:
        cell = self.get_cell()
        self.counts[cell, arm] += count
        self.totals[cell, arm] += total
        self.decision_counts[cell] += count
        self.squares[cell, arm] += squares
        self.rewards.add_outcomes(count, total, squares)
        self.update_derived_values(cell, arm)

    def add_pending_count(self, arm: int, count: float) -> None:
        cell = self.get_cell()
        self.pending_counts[cell, arm] += count
        self.decision_counts[cell] += count
        self.update_derived_values(cell, arm)

    def apply_decay(self, factor: float) -> None:
        scale_vector(self.counts.reshape(-1), factor)
        scale_vector(self.totals.reshape(-1), factor)
        scale_vector(self.squares.reshape(-1), factor)
        self.rewards.apply_decay(factor)
        self.refit()

    @noinline
    def refit(self) -> None:
        for cell in range(len(self.counts)):
            self.decision_counts[cell] = 0.0
            for arm in range(self.counts.shape[1]):
                self.decision_counts[cell] += self.counts[cell, arm] + self.pending_counts[cell, arm]
        self.rebuild_derived_state()

    @noinline
    def rebuild_derived_state(self) -> None:
        for cell in range(len(self.counts)):
            for arm in range(self.counts.shape[1]):
                self.update_derived_values(cell, arm)

    def update_derived_values(self, cell: int | np.uint32, arm: int) -> None:
        """Precompute what every decision reads, so that only a changed entry is recomputed."""
        count = self.counts[cell, arm]
        decision_count = count + self.pending_counts[cell, arm]
        if count > _MIN_COUNT:
            self.means[cell, arm] = self.totals[cell, arm] / count
        else:
            self.means[cell, arm] = 0.0 if decision_count > _MIN_COUNT else math.inf
        self.widths[cell, arm] = math.sqrt(1 / max(decision_count, _MIN_COUNT))

    def get_score(self, arm: int) -> float:
        return float(self.means[self.get_cell(), arm])

    def get_confidence_width(self, arm: int) -> float:
        return float(self.widths[self.get_cell(), arm])

    def get_noise_scale(self) -> float:
        return 0.5 if self.rewards.is_binary else math.sqrt(self.rewards.get_variance())

    def get_outcome_count(self, arm: int) -> float:
        return float(self.counts[self.get_cell(), arm])

    def get_decision_count(self) -> float:
        return float(self.decision_counts[self.get_cell()])

    def get_estimate(self, arm: int) -> tuple[float, float, float]:
        count, total = self.get_outcome_count(arm), self.totals[self.get_cell(), arm]
        has_outcomes = count > _MIN_COUNT
        mean = total / count if has_outcomes else self.rewards.get_mean()
        if self.rewards.is_binary:
            low, high = compute_wilson_interval(total, count) if has_outcomes else (0.0, 1.0)
            return mean, low, high
        margin = Z95 * self.compute_amount_posterior(arm)[1]
        return mean, mean - margin, mean + margin

    def compute_amount_posterior(self, arm: int) -> tuple[float, float]:
        """Return the mean and standard deviation of an arm's expected amount."""
        cell, rewards = self.get_cell(), self.rewards
        count, total = max(self.get_outcome_count(arm), 0.0), self.totals[cell, arm]
        mean_count = self.get_decision_count() / self.counts.shape[1]
        pseudo_reward, variance = rewards.compute_arm_prior(count, total, self.squares[cell, arm], mean_count)
        prior_weight = max(1 - count, 0.0)  # an arm without outcomes takes the mean over all arms
        weight = count + prior_weight
        mean = (total + pseudo_reward + prior_weight * rewards.get_mean()) / weight
        return mean, math.sqrt(variance / weight)
