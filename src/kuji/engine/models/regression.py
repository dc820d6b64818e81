"""Bayesian regression with a normal posterior over the weights: the base of linear and logistic models."""

import numpy as np

from kuji.arrays import Floats, Singles
from kuji.engine.algebra import (
    add_scaled,
    copy_vector,
    dot,
    multiply_matrix,
    scale_blocks,
    scale_vector,
)
from kuji.engine.arms import Arms
from kuji.engine.jit import math, noinline
from kuji.engine.models.argmax_monte_carlo import ArgmaxMonteCarlo
from kuji.engine.models.argmax_quadrature import ArgmaxQuadrature
from kuji.engine.models.design import Design
from kuji.engine.models.effects import LevelEffects
from kuji.engine.models.history import History
from kuji.engine.models.model import Z95, Model
from kuji.engine.models.moments import RewardMoments
from kuji.engine.models.newton import NewtonSolver
from kuji.engine.models.selection import TermSelector
from kuji.engine.random import Random
from kuji.engine.state import array, stored_as

_MAX_ITERATIONS, _TYPICAL_ITERATIONS = 200, 6
_REFIT_BUDGET = 2**15  # of blocks · features³, for each outcome
_CORRECTION_WEIGHT = 32  # a correction counts as this many outcomes toward the next refit
# Relative changes in the prior at which a fit stops. The next routine refit continues from there.
_PRIOR_TOLERANCE, _EXPANDED_PRIOR_TOLERANCE, _EXACT_PRIOR_TOLERANCE = 0.1, 0.5, 1e-5


class Regression(Model):
    """A `ScoringModel` and a `PosteriorModel`, in which a score is offset + x · weights.

    In each block the weights are N(`weights`, noise² · F F'), where F is `covariance_factor`. Each outcome
    applies a rank-one update. When the outcomes have grown by the fraction `refit_growth`, `refit` replaces
    the result by the exact fit, so that errors do not accumulate and the cost of a round does not grow.

    A subclass implements `set_prior`, `apply_inverse_link`, `get_curvature` and `bound_curvature_change`.
    """

    design: Design
    history: History
    rewards: RewardMoments
    effects: LevelEffects
    selector: TermSelector
    solver: NewtonSolver
    quadrature: ArgmaxQuadrature
    monte_carlo: ArgmaxMonteCarlo
    refit_growth: float
    has_arm_effects: bool = False  # whether arms with attributes also get weights of their own
    admits_terms: bool = False  # whether the data may add curves and pairs of fields to the default terms
    max_history_rows: int  # distinct rows before the history is compressed
    outcomes_until_refit: float = stored_as("regression.outcomes_until_refit")
    offset: float = stored_as("regression.offset")
    prior_mean: Floats = array("features", stored_as="regression.prior_mean")
    prior_precision: Floats = array("blocks", "features", stored_as="regression.prior_precision")
    weights: Floats = array("blocks", "features", stored_as="regression.weights")
    covariance_factor: Floats = array(
        "blocks", "features", "features", stored_as="regression.covariance_factor"
    )
    counts: Floats = array("arms", stored_as="regression.counts")
    totals: Floats = array("arms", stored_as="regression.totals")
    squares: Floats = array("arms", stored_as="regression.squares")
    pending_counts: Floats = array("arms", stored_as="regression.pending_counts")
    width_factors: Floats = array("arms", fill=1, stored_as="regression.width_factors")
    total_pending_count: float = stored_as("regression.pending_count")
    context: Floats = array("columns")
    # Predictions that `dense.py` precomputed for a batch. Each `set_context` advances to the next row.
    batch_scores: Floats = array("precomputed_rows", "arms", scratch=True)
    batch_deviations: Singles = array("arms", "precomputed_rows", dtype=np.float32, scratch=True)
    batch_row: int = 0
    scores: Floats = array("arms", scratch=True)
    deviations: Floats = array("arms", scratch=True)  # of the scores, in noise scales
    eligible_scratch: Floats = array(2, "arms", scratch=True)
    feature_scratch: Floats = array("features", scratch=True)
    gain_scratch: Floats = array("features", scratch=True)
    row_scratch: Floats = array("rows", scratch=True)

    def set_prior(self) -> None:
        """Write `offset`, `prior_mean` and `prior_precision`. It is called before each fit."""
        raise NotImplementedError

    def apply_inverse_link(self, score: float) -> float:
        """Return the mean reward at `score`."""
        raise NotImplementedError

    def get_curvature(self, mean: float) -> float:
        """Return the negated second derivative of one outcome's log likelihood by its score."""
        raise NotImplementedError

    def bound_curvature_change(self, score_change: float) -> float:
        """Return a bound on the change in the log curvature when a score changes by `score_change`."""
        raise NotImplementedError

    def update_prior(self) -> float:
        """Estimate the prior from the fit, and return its largest relative change."""
        return 0.0

    def get_noise_scale(self) -> float:
        return 1.0

    def get_arm_noise_scale(self, arm: int) -> float:
        return self.get_noise_scale()

    def compute_step_size(self, score_change: float) -> float:
        """Return the fraction of a Newton step that is guaranteed to ascend (Sun and Tran-Dinh, 2019)."""
        bound = self.bound_curvature_change(score_change)
        return math.log1p(bound) / bound if bound > 0.5 else 1.0

    def get_effective_sample_size(self, arm: int) -> float:
        """Return how many outcomes of this arm, in this context alone, would give the same variance."""
        curvature = self.get_curvature(self.apply_inverse_link(self.scores[arm]))
        return float(1 / max(self.deviations[arm] ** 2 * curvature, 1e-30))

    def count_operations(self, round_count: float) -> float:
        feature_count, row_count = self.design.feature_count, self.history.table.row_count + round_count
        covariance_size = len(self.weights) * feature_count**2
        row_size = min((1 + len(self.context)) * (1 + len(self.design.arm_levels)), feature_count)
        iteration = row_count * (500 + row_size**2) + covariance_size * feature_count / 2
        return round_count * (600 * len(self.counts) + 3 * covariance_size) + _TYPICAL_ITERATIONS * iteration

    def set_context(self, context: Floats) -> None:
        copy_vector(self.context, context)
        if len(self.batch_scores):
            self.batch_row += 1
        else:
            self.design.load_context(context)

    @noinline
    def add_outcomes(self, arm: int, count: float, total: float, squares: float) -> None:
        while not self.history.try_add(self.context, arm, count, total):
            self.compress_history()
        self.rewards.add_outcomes(count, total, squares)
        self.counts[arm] += count
        self.totals[arm] += total
        self.squares[arm] += squares
        self._update_width_factor(arm)
        if count <= 0:  # a rank-one update cannot be undone, so a correction waits for the exact fit
            equivalent_count = abs(total) / max(abs(self.rewards.get_mean()), 1e-100) - count
            self.outcomes_until_refit -= _CORRECTION_WEIGHT * equivalent_count
            return
        self.outcomes_until_refit -= count
        if self.outcomes_until_refit > 0:
            self._apply_rank_one_update(arm, count, total)

    def add_pending_count(self, arm: int, count: float) -> None:
        self.pending_counts[arm] += count
        self.total_pending_count += count
        self._update_width_factor(arm)

    def apply_decay(self, factor: float) -> None:
        self.history.apply_decay(factor, self.design.feature_count)
        self.rewards.apply_decay(factor)
        scale_vector(self.counts, factor)
        scale_vector(self.totals, factor)
        scale_vector(self.squares, factor)
        if self.outcomes_until_refit > 0:
            # This also widens the prior, which is wrong, so it brings the next refit forward.
            scale_blocks(self.covariance_factor, self.design.feature_count, 1 / math.sqrt(factor))
            self.outcomes_until_refit -= 8 * (1 - factor) * self.refit_growth * self.rewards.count

    def expect_outcomes(self, count: float) -> None:
        if count >= self.outcomes_until_refit:
            self.outcomes_until_refit = -count

    def apply_deferred_updates(self) -> None:
        if self.outcomes_until_refit <= 0:
            self.refit()

    def rebuild_derived_state(self) -> None:
        self.history.table.rebuild_buckets()
        self.design.index_expansion()

    def is_history_full(self) -> bool:
        return self.history.table.row_count == len(self.history.counts)

    @noinline
    def compress_history(self) -> None:
        """Replace the rows by their second-order expansion at the mode, which is exact for a linear model."""
        outcomes_until_refit, self.selector.is_compressing = self.outcomes_until_refit, True
        self.refit()
        self.selector.is_compressing = False
        for row in range(self.history.table.row_count):
            size, score, residual, curvature = self.linearise_row(row)
            self.history.compress_row(row, self.design, size, curvature, curvature * score + residual)
        self.history.clear_rows()
        self.design.load_context(self.context)
        if outcomes_until_refit <= 0:  # a batch is in progress, and must still end with a refit
            self.outcomes_until_refit = outcomes_until_refit

    @noinline
    def refit(self) -> None:
        """Fit the scaler and the posterior exactly."""
        history, design = self.history, self.design
        contexts = history.table.contexts[: history.table.row_count]
        design.scaler.fit_columns(design.number_columns, contexts, history.is_compressed, self.row_scratch)
        design.index_expansion()
        self.fit_terms()
        for arm in range(len(self.counts)):
            self._update_width_factor(arm)
        # A large model waits until the refit's cost is amortised, or at most until its outcomes double.
        feature_count, outcome_count = design.feature_count, self.rewards.count
        amortised = min(len(self.weights) * float(feature_count) ** 3 / _REFIT_BUDGET, outcome_count)
        self.outcomes_until_refit = max(self.refit_growth * outcome_count, feature_count / 8, amortised, 1.0)
        design.load_context(self.context)

    def fit_terms(self) -> None:
        """A subclass that selects terms overrides this, so that other models do not compile the selection."""
        self.fit_posterior()

    @noinline
    def linearise_row(self, row: int) -> tuple[int, float, float, float]:
        """Load a history row's features. Return their count, and the row's score, residual and curvature."""
        history, design, arm = self.history, self.design, self.history.table.tags[row]
        design.load_context(history.table.contexts[row])
        size = design.load_row(arm)
        score = self.offset + design.dot_row(size, self.weights[design.get_block(arm)])
        mean, count = self.apply_inverse_link(score), history.counts[row]
        return size, score, history.totals[row] - count * mean, count * self.get_curvature(mean)

    def predict_scores(self, arms: Arms) -> None:
        if len(self.batch_scores):
            row = np.uint32(self.batch_row)
            for arm in range(len(self.scores)):
                self.scores[arm] = self.offset + self.batch_scores[row, arm]
                self.deviations[arm] = self.batch_deviations[arm, row]
        else:
            self._compute_predictions(arms)

    def get_score(self, arm: int) -> float:
        return float(self.scores[arm])

    def get_confidence_width(self, arm: int) -> float:
        return float(self.deviations[arm] * self.width_factors[arm])

    def get_estimate(self, arm: int) -> tuple[float, float, float]:
        score, margin = self.scores[arm], Z95 * self.get_noise_scale() * self.deviations[arm]
        mean = self.apply_inverse_link(score)
        low, high = self.apply_inverse_link(score - margin), self.apply_inverse_link(score + margin)
        if self.rewards.is_binary:
            return min(max(mean, 0.0), 1.0), min(max(low, 0.0), 1.0), min(max(high, 0.0), 1.0)
        return mean, low, high

    def get_outcome_count(self, arm: int) -> float:
        return float(self.counts[arm])

    def get_decision_count(self) -> float:
        return self.rewards.count + self.total_pending_count

    @noinline
    def sample_scores(self, arms: Arms, rng: Random, scores: Floats) -> None:
        noise_scale, effects, normals = self.get_noise_scale(), self.effects, self.feature_scratch
        if self.design.is_disjoint:
            self.predict_scores(arms)
            for index in range(arms.eligible_count):
                arm = arms.eligible_arms[index]
                scores[index] = self.scores[arm] + noise_scale * self.deviations[arm] * rng.sample_normal()
            return
        self._project_posterior()
        for feature in range(len(normals)):
            normals[feature] = noise_scale * rng.sample_normal()
        for level in range(len(effects.means)):
            effects.means[level] += dot(normals, effects.covariance_factor[level])
        effects.write_scores(self.design, arms, scores)

    @noinline
    def compute_argmax_probabilities(self, arms: Arms, use_count: float, probabilities: Floats) -> None:
        if self.design.is_disjoint:
            self.predict_scores(arms)
            for index in range(arms.eligible_count):
                arm = arms.eligible_arms[index]
                deviation = self.get_noise_scale() * self.deviations[arm]
                self.quadrature.set_normal(index, self.scores[arm], deviation)
            self.quadrature.integrate_normals(arms.eligible_count, probabilities)
            return
        self._project_posterior()
        self.monte_carlo.set_distribution(self.design, arms, self.effects, self.get_noise_scale())
        self.monte_carlo.estimate_probabilities(self.design, arms, use_count, probabilities)

    def get_argmax_use_limit(self, use_count: float) -> float:
        return math.inf if self.design.is_disjoint else self.monte_carlo.get_use_limit(use_count)

    @noinline
    def _compute_predictions(self, arms: Arms) -> None:
        design, effects = self.design, self.effects
        projection = self.feature_scratch[: design.feature_count]
        scores, variances = self.eligible_scratch[0], self.eligible_scratch[1]
        if design.is_disjoint:
            size = design.load_row(0)
            for index in range(arms.eligible_count):
                arm = arms.eligible_arms[index]
                scores[index] = design.dot_row(size, self.weights[arm])
                design.multiply_row(size, self.covariance_factor[arm], projection)
                variances[index] = dot(projection, projection)
        else:
            self._project_posterior()
            effects.write_scores(design, arms, scores)
            effects.write_variances(design, arms, variances)
        for index in range(arms.eligible_count):
            self.scores[arms.eligible_arms[index]] = self.offset + scores[index]
            self.deviations[arms.eligible_arms[index]] = math.sqrt(max(variances[index], 0.0))

    def _update_width_factor(self, arm: int) -> None:
        """Assume that pending decisions are as informative as the arm's outcomes so far."""
        known_count = max(self.counts[arm], 0.0) + 1
        self.width_factors[arm] = math.sqrt(known_count / (known_count + self.pending_counts[arm]))

    def _project_posterior(self) -> None:
        self.effects.project_posterior(self.design, self.weights[0], self.covariance_factor[0])

    def _apply_rank_one_update(self, arm: int, count: float, total: float) -> None:
        """Potter's square-root update, which keeps the covariance positive definite under rounding."""
        design, block = self.design, self.design.get_block(arm)
        projection = self.feature_scratch[: design.feature_count]
        weights, factor, size = self.weights[block], self.covariance_factor[block], design.load_row(arm)
        mean = self.apply_inverse_link(self.offset + design.dot_row(size, weights))
        design.multiply_row(size, factor, projection)
        precision = count * self.get_curvature(mean)
        innovation = 1 + precision * dot(projection, projection)
        shrinkage = precision / (innovation + math.sqrt(innovation))
        residual = (total - count * mean) / innovation
        gains = self.gain_scratch[: len(projection)]
        multiply_matrix(factor, projection, gains)
        add_scaled(weights[: len(gains)], residual, gains)
        for feature in range(len(gains)):
            add_scaled(factor[feature, : len(gains)], -shrinkage * gains[feature], projection)

    @noinline
    def fit_posterior(self) -> None:
        """Fit the weights and the prior alternately: to convergence if an exact fit was requested."""
        tolerance = _EXPANDED_PRIOR_TOLERANCE if self.design.expansion.function_count else _PRIOR_TOLERANCE
        if self.outcomes_until_refit == -math.inf:
            tolerance = _EXACT_PRIOR_TOLERANCE
        for _ in range(_MAX_ITERATIONS):
            self.set_prior()
            self.solver.find_mode(self)
            if self.update_prior() < tolerance:
                break
