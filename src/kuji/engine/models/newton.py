"""Newton's method for the mode of a regression's posterior."""

from kuji.arrays import Floats
from kuji.engine.algebra import (
    add_scaled,
    dot,
    factorise_cholesky,
    fill_vector,
    invert_cholesky,
    solve_cholesky,
)
from kuji.engine.jit import math, noinline
from kuji.engine.state import State, array
lazy from kuji.engine.models.regression import Regression

_MAX_ITERATIONS = 200
# The method stops when a step changes no score by more than this. The residual is about its square.
_EXACT_TOLERANCE, _ROUTINE_TOLERANCE = 1e-4, 0.05
_ROUTINE_DECREMENT = 3.0  # for each block. With long rows, a routine fit also stops below it.
_BACKTRACKING_FACTOR = 0.8


class NewtonSolver(State):
    """With long rows a step is costly, so a line search replaces the worst-case step size."""

    steps: Floats = array("blocks", "features", scratch=True)
    scores: Floats = array("rows", scratch=True)
    score_changes: Floats = array("rows", scratch=True)

    @noinline
    def find_mode(self, model: Regression) -> None:
        """Write the model's `weights` and `covariance_factor`, for its current prior."""
        is_routine = -math.inf < model.outcomes_until_refit <= 0
        tolerance = _ROUTINE_TOLERANCE if is_routine else _EXACT_TOLERANCE
        for _ in range(_MAX_ITERATIONS):
            self._compute_steps(model)
            if model.bound_curvature_change(1.0) == 0:  # the log posterior is quadratic
                step_size, change, decrement = 1.0, 0.0, 0.0
            elif model.design.has_long_rows():
                decrement = self._compute_decrement(model)
                step_size, change = self._search_line(model, decrement)
            else:
                change, decrement = self._compute_max_score_change(model), math.inf
                step_size = model.compute_step_size(change)
            add_scaled(model.weights.reshape(-1), step_size, self.steps.reshape(-1))
            is_close = is_routine and decrement < _ROUTINE_DECREMENT * len(model.weights)
            if is_close or model.bound_curvature_change(change) < tolerance:
                break
        for block in range(len(model.weights)):
            invert_cholesky(model.covariance_factor[block, : model.design.feature_count])

    def _compute_steps(self, model: Regression) -> None:
        """Write `steps`, and leave the Hessian's Cholesky factor in the model's `covariance_factor`."""
        history, design, feature_count = model.history, model.design, model.design.feature_count
        gradients, hessians = self.steps, model.covariance_factor
        fill_vector(gradients.reshape(-1), 0.0)
        for block in range(len(model.weights)):
            weights, gradient, hessian = (
                model.weights[block, :feature_count],
                gradients[block],
                hessians[block],
            )
            history.write_derivatives(block, weights, model.offset, gradient, hessian)
            for feature in range(feature_count):
                precision = model.prior_precision[block, feature]
                gradient[feature] -= precision * (weights[feature] - model.prior_mean[feature])
                hessian[feature, feature] += precision
        for row in range(history.table.row_count):
            size, _, residual, curvature = model.linearise_row(row)
            block = design.get_block(history.table.tags[row])
            design.add_row(size, residual, gradients[block])
            design.add_outer_product(size, curvature, hessians[block])
        for block in range(len(model.weights)):
            factorise_cholesky(hessians[block, :feature_count])
            solve_cholesky(hessians[block], gradients[block, :feature_count])

    def _compute_max_score_change(self, model: Regression) -> float:
        table, design, max_change = model.history.table, model.design, 0.0
        for row in range(table.row_count):
            design.load_context(table.contexts[row])
            arm = table.tags[row]
            change = design.dot_row(design.load_row(arm), self.steps[design.get_block(arm)])
            max_change = max(max_change, abs(change))
        return max_change

    def _compute_decrement(self, model: Regression) -> float:
        """Return the squared length of `steps`, in posterior deviations."""
        projection, decrement = model.feature_scratch[: model.design.feature_count], 0.0
        for block in range(len(model.weights)):
            fill_vector(projection, 0.0)
            for i in range(len(projection)):
                add_scaled(projection[: i + 1], self.steps[block, i], model.covariance_factor[block, i])
            decrement += dot(projection, projection)
        return decrement

    @noinline
    def _search_line(self, model: Regression, decrement: float) -> tuple[float, float]:
        """Return a step size at which the log posterior still ascends, and a full step's largest change."""
        history, design = model.history, model.design
        # The prior and the compressed rows are quadratic, so their slope is `slope` - step · `curvature`.
        slope, curvature, max_change = decrement, decrement, 0.0
        for row in range(history.table.row_count):
            size, score, residual, row_curvature = model.linearise_row(row)
            change = design.dot_row(size, self.steps[design.get_block(history.table.tags[row])])
            self.scores[row], self.score_changes[row] = score, change
            max_change = max(max_change, abs(change))
            slope -= change * residual
            curvature -= change**2 * row_curvature
        step_size, safe_size = 1.0, model.compute_step_size(max_change)
        while (
            step_size > safe_size and slope - step_size * curvature + self._sum_slopes(model, step_size) < 0
        ):
            step_size *= _BACKTRACKING_FACTOR
        return max(step_size, safe_size), max_change

    def _sum_slopes(self, model: Regression, step_size: float) -> float:
        history, total = model.history, 0.0
        for row in range(history.table.row_count):
            mean = model.apply_inverse_link(self.scores[row] + step_size * self.score_changes[row])
            total += self.score_changes[row] * (history.totals[row] - history.counts[row] * mean)
        return total
