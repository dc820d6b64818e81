"""A prior that is estimated from the data by empirical Bayes. docs/auto.md explains it."""

import numpy as np

from kuji.arrays import Flags, Floats
from kuji.engine.algebra import (
    add_scaled,
    dot,
    factorise_cholesky,
    fill_vector,
    invert_cholesky,
    solve_cholesky,
    subtract_scaled_gram,
)
from kuji.engine.arms import Arms
from kuji.engine.jit import math, noinline
from kuji.engine.models.design import (
    ATTRIBUTE_BY_CONTEXT,
    COMMON_EXPANSION,
    CONTEXT,
    CURVE,
    INTERCEPT,
    PAIR,
    TERM_KIND_COUNT,
)
from kuji.engine.models.regression import Regression
from kuji.engine.state import State, array, stored_as

# The hyperprior: the variance that each kind of term adds to a score, indexed by kind.
_DEFAULT_VARIANCES = np.array([0.0, 0.5, 0.2, 0.05, 0.003, 0.005, 0.05, 0.05, 0.05])
_DEFAULT_STRENGTH, _KIND_STRENGTH, _ADMITTED_KIND_STRENGTH = 3.0, 2.0, 5.0  # in effective parameters
_INTERACTION_RATIO = 0.5  # of the interactions' default variance to that of the context's common effects
_MAX_VARIANCE_RATIO = 4.0  # to the intercept's; perfectly separable data would widen a prior without bound
_SQUARES, _PARAMETERS = range(2)


class HierarchicalPrior(State):
    """Estimates the variance of each term's weights, and for a disjoint model the mean over its blocks.

    A term's variance is its weights' sum of squares over their effective number of parameters. It is shrunk
    toward the variance of all terms of its kind, which is shrunk toward a default.
    """

    effect_scale: float = stored_as("prior.effect_scale", 1.0)  # a large difference in scores
    intercept_variance: float = stored_as("prior.intercept_variance", 1.0)
    context_variance: float = stored_as("prior.context_variance")  # of common effects; 0 until it is set
    expansion_variance: float = stored_as("prior.expansion_variance")  # the same, for admitted terms
    declared_interaction_variance: float = 0.0  # the sum over the declared terms by arm and context
    term_variances: Floats = array("terms", stored_as="prior.term_variances")
    effective_parameter_count: float = 0.0
    is_registered: Flags = array("arms", dtype=np.bool_, stored_as="prior.registered_arms")
    is_added_after_start: Flags = array("arms", dtype=np.bool_, stored_as="prior.late_arms")
    term_sums: Floats = array(2, "terms", scratch=True)
    kind_sums: Floats = array(2, TERM_KIND_COUNT, scratch=True)
    term_counts: Floats = array(TERM_KIND_COUNT, scratch=True)
    mean_hessian: Floats = array("shared_features", "shared_features", scratch=True)
    mean_step: Floats = array("features", scratch=True)

    def register_arms(self, arms: Arms, outcome_count: float) -> None:
        """An arm that is added after the first outcome may come from another population."""
        for arm in range(len(self.is_registered)):
            if arms.is_live[arm] and not self.is_registered[arm]:
                self.is_registered[arm], self.is_added_after_start[arm] = True, outcome_count > 0

    @noinline
    def write_precisions(self, model: Regression) -> None:
        design = model.design
        variances = self.term_variances[: design.term_count]
        fill_vector(self.term_variances[design.term_count :], 0.0)
        fill_vector(self.term_counts, 0.0)
        for kind in design.term_kinds[: design.term_count]:
            self.term_counts[kind] += 1
        if design.is_disjoint:
            self.term_counts[CONTEXT] = self.term_counts[ATTRIBUTE_BY_CONTEXT]
            self.term_counts[COMMON_EXPANSION] = self.term_counts[CURVE] + self.term_counts[PAIR]
        if self.context_variance == 0:
            self.context_variance = self._get_default_variance(CONTEXT)
        if self.expansion_variance == 0:
            self.expansion_variance = self._get_default_variance(COMMON_EXPANSION)
        self.declared_interaction_variance = 0.0
        for term in range(len(variances)):
            if design.term_kinds[term] == INTERCEPT:
                variances[term] = self.intercept_variance
            elif variances[term] == 0:
                variances[term] = self._get_default_variance(design.term_kinds[term])
            if design.term_kinds[term] == ATTRIBUTE_BY_CONTEXT:  # these precede the admitted terms
                self.declared_interaction_variance += variances[term]
        for block in range(len(model.weights)):
            for feature in range(design.feature_count):
                model.prior_precision[block, feature] = 1 / variances[design.feature_terms[feature]]
        for arm in range(len(self.is_added_after_start)):
            feature = design.arm_intercepts[arm]
            if self.is_added_after_start[arm] and feature >= 0:
                wider_variance = variances[design.feature_terms[feature]] + self.effect_scale**2
                model.prior_precision[design.get_block(arm), feature] = 1 / wider_variance

    @noinline
    def update_variances(self, model: Regression) -> float:
        """Take one fixed-point step on the marginal likelihood. Return the largest relative change."""
        kinds = model.design.term_kinds[: model.design.term_count]
        fill_vector(self.kind_sums.reshape(-1), 0.0)
        change = self._update_shared_mean(model) if model.design.is_disjoint else 0.0
        self._sum_weights(model)
        old_variance, self.context_variance = self.context_variance, self._estimate_kind_variance(CONTEXT)
        change = max(change, abs(math.log(self.context_variance / old_variance)))
        old_variance = self.expansion_variance
        self.expansion_variance = self._estimate_kind_variance(COMMON_EXPANSION)
        if model.design.expansion.function_count:
            change = max(change, abs(math.log(self.expansion_variance / old_variance)))
        for term in range(len(kinds)):
            if kinds[term] != INTERCEPT:
                squares, parameter_count = self.term_sums[_SQUARES, term], self.term_sums[_PARAMETERS, term]
                kind_variance = self._estimate_kind_variance(kinds[term])
                strength = _KIND_STRENGTH if kinds[term] < COMMON_EXPANSION else _ADMITTED_KIND_STRENGTH
                variance = self._shrink_variance(squares, parameter_count, kind_variance, strength)
                change = max(change, abs(math.log(variance / self.term_variances[term])))
                self.term_variances[term] = variance
        return change

    def _shrink_variance(
        self, squares: float, parameter_count: float, target: float, strength: float
    ) -> float:
        variance = (squares + strength * target) / (parameter_count + strength)
        return min(variance, _MAX_VARIANCE_RATIO * self.intercept_variance)

    @noinline
    def _estimate_kind_variance(self, kind: int) -> float:
        squares, parameter_count = self.kind_sums[_SQUARES, kind], self.kind_sums[_PARAMETERS, kind]
        return self._shrink_variance(
            squares, parameter_count, self._get_default_variance(kind), _DEFAULT_STRENGTH
        )

    @noinline
    def _get_default_variance(self, kind: int) -> float:
        """The terms of a kind divide its default, so that more fields do not imply more total variance."""
        variance = _DEFAULT_VARIANCES[kind] * self.effect_scale**2
        if kind == ATTRIBUTE_BY_CONTEXT:
            variance += _INTERACTION_RATIO * self.context_variance * self.term_counts[CONTEXT]
        elif kind >= CURVE:
            variance += self.declared_interaction_variance
        return float(variance / max(self.term_counts[kind], 1.0))

    def _sum_weights(self, model: Regression) -> None:
        design, noise_scale = model.design, model.get_noise_scale()
        fill_vector(self.term_sums.reshape(-1), 0.0)
        # The shared mean uses one block's degrees of freedom.
        free_fraction = 1 - 1 / len(model.weights) if design.is_disjoint else 1.0
        self.effective_parameter_count = 0.0
        for block in range(len(model.weights)):
            weights, factor = model.weights[block], model.covariance_factor[block]
            for feature in range(design.feature_count):
                term, precision = design.feature_terms[feature], model.prior_precision[block, feature]
                variance = dot(factor[feature, : design.feature_count], factor[feature])
                data_fraction = max(1 - precision * variance, 0.0)
                self.effective_parameter_count += data_fraction
                if precision == 1 / self.term_variances[term]:  # excludes the arms added after the start
                    deviation = (weights[feature] - model.prior_mean[feature]) / noise_scale
                    self.term_sums[_SQUARES, term] += deviation**2
                    self.term_sums[_PARAMETERS, term] += free_fraction * data_fraction
        for term in range(design.term_count):
            self.kind_sums[_SQUARES, design.term_kinds[term]] += self.term_sums[_SQUARES, term]
            self.kind_sums[_PARAMETERS, design.term_kinds[term]] += self.term_sums[_PARAMETERS, term]

    def _get_shared_mean_prior(self, model: Regression, feature: int) -> tuple[int, float]:
        """Return the kind of term and the prior variance of a feature's mean over the blocks."""
        if feature >= model.design.declared_feature_count:
            return COMMON_EXPANSION, self.expansion_variance
        if model.design.term_kinds[model.design.feature_terms[feature]] == ATTRIBUTE_BY_CONTEXT:
            return CONTEXT, self.context_variance
        return INTERCEPT, self.intercept_variance

    @noinline
    def _update_shared_mean(self, model: Regression) -> float:
        """Take a Newton step for the blocks' common mean, with their weights integrated out.

        The weights move with it. Return the bound on the change in curvature.
        """
        count = model.design.feature_count
        hessian, step = self.mean_hessian[:count], self.mean_step[:count]
        projection, features = model.feature_scratch[:count], range(count)
        fill_vector(hessian.reshape(-1), 0.0)
        for i in features:
            _, variance = self._get_shared_mean_prior(model, i)
            hessian[i, i], step[i] = 1 / variance, -model.prior_mean[i] / variance
        for block in range(len(model.weights)):
            precision = model.prior_precision[block]
            for i in features:
                step[i] += precision[i] * (model.weights[block, i] - model.prior_mean[i])
                hessian[i, i] += precision[i]
            subtract_scaled_gram(hessian, model.covariance_factor[block, :count], precision)  # triangular
        factorise_cholesky(hessian)
        solve_cholesky(hessian, step)
        invert_cholesky(hessian)
        max_change = 0.0
        for i in features:
            max_change = max(max_change, abs(step[i]))
        step_size = model.compute_step_size(max_change)
        add_scaled(model.prior_mean[:count], step_size, step)
        for block in range(len(model.weights)):
            factor = model.covariance_factor[block]
            fill_vector(projection, 0.0)
            for i in features:
                add_scaled(projection, step_size * model.prior_precision[block, i] * step[i], factor[i])
            for i in features:
                model.weights[block, i] += dot(projection, factor[i])
        for i in features:
            kind, variance = self._get_shared_mean_prior(model, i)
            if kind != INTERCEPT:
                posterior_variance = dot(hessian[i, :count], hessian[i])
                self.kind_sums[_SQUARES, kind] += (model.prior_mean[i] / model.get_noise_scale()) ** 2
                self.kind_sums[_PARAMETERS, kind] += max(1 - posterior_variance / variance, 0.0)
        return model.bound_curvature_change(max_change)
