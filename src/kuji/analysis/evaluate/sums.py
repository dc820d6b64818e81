"""The sufficient statistics for a static target's estimates, accumulated in one pass over a log."""

from dataclasses import dataclass, field

import numpy as np

from kuji.analysis.evaluate.log import Log
from kuji.analysis.evaluate.terms import RowTerms
from kuji.analysis.numerics import sum_products
from kuji.analysis.propensities import MIN_PROPENSITY
from kuji.arrays import Floats


@dataclass
class ImportanceSums:
    """Sums over outcomes, each with a reward r and a weight w: the target's probability / the log's."""

    weights: float = 0.0  # Σ w
    squared_weights: float = 0.0  # Σ w²
    cubed_weights: float = 0.0  # Σ w³
    weighted_rewards: float = 0.0  # Σ w r
    squared_weight_rewards: float = 0.0  # Σ w² r
    squared_weight_squares: float = 0.0  # Σ w² r²
    max_weight: float = 0.0
    direct_terms: float = 0.0  # the model's expected reward under the target
    doubly_robust_terms: float = 0.0  # that, plus w times the model's residual
    doubly_robust_squares: float = 0.0
    unassigned_mass: float = 0.0  # the target's probability that is on none of the log's eligible arms
    # The target's probability where the log's was 0, by the likeliest such arm of each row.
    unsupported_mass: Floats = field(default_factory=lambda: np.zeros(1))
    arm_squared_weights: Floats = field(default_factory=lambda: np.zeros(1))  # Σ w², by arm

    @property
    def dominant_weight(self) -> float:
        """The weight of the rows that dominate the variance."""
        return self.cubed_weights / self.squared_weights

    @property
    def pooled_weight(self) -> float:
        """The weight of the rows in which rewards that the log missed by chance are assumed to lie.

        If one arm dominates the variance, its heavy rows may have a rate of their own: `dominant_weight`.
        If many arms share it, by Herfindahl's index, their errors average out: the target's mean weight.
        """
        variance_shares = self.arm_squared_weights / self.squared_weights
        mean_weight = self.squared_weights / self.weights
        return float(
            mean_weight * (self.dominant_weight / mean_weight) ** (variance_shares @ variance_shares)
        )

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size."""
        return self.weights**2 / self.squared_weights if self.squared_weights else 0.0

    def add_chunk(self, log: Log, rows: slice, terms: RowTerms, row_weights: Floats | None) -> None:
        """`row_weights` correct for whatever selected the rows before their own draws."""
        arms, rewards = log.arms[rows].astype(np.intp), log.rewards[rows]
        counts = np.ones(len(arms)) if log.counts is None else log.counts[rows]
        weights = terms.probabilities / np.maximum(log.propensities[rows], MIN_PROPENSITY)
        if row_weights is not None:
            weights = np.minimum(weights * row_weights, 1 / MIN_PROPENSITY)
        squared_weights = weights * weights
        weighted_rewards = sum_products(weights, rewards)
        squared_weight_squares = sum_products(squared_weights, log.reward_squares[rows])
        self.weights += sum_products(counts, weights)
        self.squared_weights += sum_products(counts, squared_weights)
        self.cubed_weights += sum_products(
            weights if log.counts is None else counts * weights, squared_weights
        )
        self.weighted_rewards += weighted_rewards
        self.squared_weight_rewards += sum_products(squared_weights, rewards)
        self.squared_weight_squares += squared_weight_squares
        arm_count = len(log.arm_names)
        self.arm_squared_weights = self.arm_squared_weights + np.bincount(
            arms, counts * squared_weights, arm_count
        )
        self.max_weight = max(self.max_weight, weights.max())
        if terms.unassigned is None or terms.unsupported is None or terms.unsupported_arms is None:
            return

        masses = counts if row_weights is None else counts * row_weights
        self.unassigned_mass += sum_products(masses, terms.unassigned)
        if sum_products(masses, terms.unsupported):
            by_arm = np.bincount(terms.unsupported_arms, masses * terms.unsupported, arm_count)
            self.unsupported_mass = self.unsupported_mass + by_arm
        if terms.direct is None or terms.predicted is None:
            return

        direct = terms.direct if row_weights is None else terms.direct * row_weights
        offsets = direct - weights * terms.predicted  # an outcome's doubly robust term is this plus w r
        self.direct_terms += sum_products(counts, direct)
        self.doubly_robust_terms += sum_products(counts, offsets) + weighted_rewards
        self.doubly_robust_squares += sum_products(
            offsets if log.counts is None else counts * offsets, offsets
        )
        self.doubly_robust_squares += 2 * sum_products(offsets * weights, rewards) + squared_weight_squares
