"""The evidence, in a fit's residuals, for a curve or a pair of fields that the fit lacks."""

import numpy as np

from kuji.arrays import Floats, Ints, Singles
from kuji.engine.algebra import dot, fill_vector, sum_vector, write_quantiles
from kuji.engine.jit import math, noinline
from kuji.engine.models.design import Design
from kuji.engine.models.expansion import MAX_DEGREE, BasisExpansion
from kuji.engine.state import State, array
lazy from kuji.engine.models.regression import Regression

MIN_INFORMATION = 1e-9  # below it, a cell's outcomes were removed or have decayed
_SIGNAL_RATIOS = (0.25, 1.0, 4.0, 16.0)  # the alternatives: a weight's variance × its typical information
_MAX_VARIANCE = 10.0  # of a weight, in squared log odds; the normal approximation fails for rare clicks
_MAX_OUTCOMES_PER_SALE = 100.0
_MAX_LEVERAGE = 0.95
_SEPARATION_WEIGHT = 16.0  # in the power of (1 - leverage)
_GRADIENT, _INFORMATION = range(2)
_LEFT, _RIGHT, _WEIGHT = range(3)


class ScoreTest(State):
    """Computes a log Bayes factor from the gradient and the information of each weight that a term would add.

    A term is two context columns, the lower first. A number paired with itself is its curve. The term's
    weights form a table, with a row for each group (an arm or an attribute's level) and a cell for each
    basis function.
    """

    index_counts: Ints = array("expanded_columns", dtype=np.int64)  # a category's codes; 1 for a number
    min_precision: float = 0.0
    row_count: int = 0
    arms: Ints = array("rows", dtype=np.int64, scratch=True)
    residuals: Floats = array("rows", scratch=True)  # in noise scales
    information: Floats = array("rows", scratch=True)
    # By column and history row: a number's first cosine, or a category's code.
    column_values: Singles = array("expanded_columns", "rows", dtype=np.float32, scratch=True)
    cell_sums: Floats = array("test_groups", "test_cells", 2, scratch=True)
    group_means: Floats = array("test_groups", 3, scratch=True)
    cosines: Floats = array(MAX_DEGREE + 1, scratch=True)

    @noinline
    def load_residuals(self, model: Regression, is_strict: bool) -> None:
        """Prepare the tests. A row's information is multiplied by a power of (1 - leverage).

        The power 1 is calibrated for a term that is uncorrelated with the fitted features. A logistic fit
        that nearly separates the clicks absorbs far more of any term. So unless `is_strict`, the power grows
        with the fraction of the variance that the fit explains.
        """
        design, history, rewards, leverages = model.design, model.history, model.rewards, model.row_scratch
        projection, noise_scale = model.feature_scratch[: design.feature_count], model.get_noise_scale()
        self.row_count = history.table.row_count
        for row in range(self.row_count):
            size, _, residual, curvature = model.linearise_row(row)
            self.arms[row] = history.table.tags[row]
            design.multiply_row(size, model.covariance_factor[design.get_block(self.arms[row])], projection)
            leverages[row] = min(curvature * dot(projection, projection), _MAX_LEVERAGE)
            self.residuals[row], self.information[row] = residual / noise_scale, curvature
        mean_curvature = model.get_curvature(rewards.get_mean())
        unexplained = sum_vector(self.information[: self.row_count]) / max(
            rewards.count * mean_curvature, MIN_INFORMATION
        )
        power = 1.0 if is_strict else 1 + _SEPARATION_WEIGHT * max(1 - unexplained, 0.0)
        for row in range(self.row_count):
            self.information[row] *= (1 - leverages[row]) ** power
        click_information = rewards.get_outcomes_per_click() * mean_curvature
        self.min_precision = min(click_information, _MAX_OUTCOMES_PER_SALE) / _MAX_VARIANCE
        self._transform_columns(design.expansion, history.table.contexts[: self.row_count], model.row_scratch)

    @noinline
    def compute_evidence(self, design: Design, left: int, right: int) -> float:
        """Return the term's largest log Bayes factor over the arm factors."""
        evidence = -math.inf
        for factor in design.expanded_factors:
            if left == right:
                cell_count = self._sum_curve_cells(design, factor, left)
            else:
                cell_count = self._sum_pair_cells(design, factor, left, right)
            evidence = max(evidence, self._compute_log_bayes_factor(cell_count))
        return evidence

    def get_cell(self, expansion: BasisExpansion, row: int, left: int, right: int) -> int:
        """Return a history row's cell in the table of a pair."""
        left_code = 0 if expansion.is_number(left) else int(self.column_values[left, row])
        right_code = 0 if expansion.is_number(right) else int(self.column_values[right, row])
        return int(left_code * self.index_counts[right] + right_code)

    def _transform_columns(self, expansion: BasisExpansion, contexts: Floats, scratch: Floats) -> None:
        for column in range(expansion.number_count):
            value_count = 0
            for row in range(len(contexts)):
                scratch[value_count] = contexts[row, column]
                value_count += not math.isnan(contexts[row, column])
            if value_count and not expansion.is_column_used[column]:  # compressed rows depend on used knots
                write_quantiles(scratch[:value_count], expansion.knots[column])
        for row in range(len(contexts)):
            for column in range(len(self.column_values)):
                value = contexts[row, column]
                if expansion.is_number(column):
                    value = expansion.compute_first_cosine(column, value)
                self.column_values[column, row] = value

    def _clear_cells(self, cell_count: int) -> None:
        for group in range(len(self.cell_sums)):
            fill_vector(self.cell_sums[group, :cell_count].reshape(-1), 0.0)

    def _add_to_cell(self, group: int, cell: int, row: int, value: float) -> None:
        self.cell_sums[group, cell, _GRADIENT] += value * self.residuals[row]
        self.cell_sums[group, cell, _INFORMATION] += value**2 * self.information[row]

    def _sum_curve_cells(self, design: Design, factor: int, column: int) -> int:
        """Sum by degree, from 2: the first cosine is nearly the linear term. Return the number of cells."""
        self._clear_cells(MAX_DEGREE - 1)
        for row in range(self.row_count):
            group, value = design.get_arm_group(factor, self.arms[row])
            design.expansion.write_cosines(np.float64(self.column_values[column, row]), self.cosines)
            for degree in range(2, MAX_DEGREE + 1):
                self._add_to_cell(group, degree - 2, row, value * self.cosines[degree])
        return MAX_DEGREE - 1

    def _sum_pair_cells(self, design: Design, factor: int, left: int, right: int) -> int:
        """Sum by the categories' codes, without the fields' separate effects. Return the number of cells."""
        expansion, left_count, right_count = (
            design.expansion,
            self.index_counts[left],
            self.index_counts[right],
        )
        is_left_number, is_right_number = expansion.is_number(left), expansion.is_number(right)
        self._clear_cells(left_count * right_count)
        if is_left_number:
            self._compute_group_means(design, factor, left, right)
        for row in range(self.row_count):
            group, value = design.get_arm_group(factor, self.arms[row])
            if is_left_number:
                value *= self.column_values[left, row] - self.group_means[group, _LEFT]
            if is_right_number:
                value *= self.column_values[right, row] - self.group_means[group, _RIGHT]
            self._add_to_cell(group, self.get_cell(expansion, row, left, right), row, value)
        for group in range(len(self.cell_sums)):
            for code in range(0 if is_right_number else left_count):
                self._centre_cells(group, code * right_count, 1, right_count)
            for code in range(0 if is_left_number else right_count):
                self._centre_cells(group, code, right_count, left_count)
        return int(left_count * right_count)

    def _compute_group_means(self, design: Design, factor: int, left: int, right: int) -> None:
        means = self.group_means
        fill_vector(means.reshape(-1), 0.0)
        for row in range(self.row_count):
            group, value = design.get_arm_group(factor, self.arms[row])
            weight = value**2 * self.information[row]
            means[group, _LEFT] += weight * self.column_values[left, row]
            means[group, _RIGHT] += weight * self.column_values[right, row]
            means[group, _WEIGHT] += weight
        for group in range(len(means)):
            means[group, _LEFT] /= max(means[group, _WEIGHT], MIN_INFORMATION)
            means[group, _RIGHT] /= max(means[group, _WEIGHT], MIN_INFORMATION)

    def _centre_cells(self, group: int, first: int, step: int, count: int) -> None:
        """Project out the effect that these cells have in common."""
        sums, gradient, information = self.cell_sums[group], 0.0, 0.0
        for cell in range(first, first + step * count, step):
            gradient += sums[cell, _GRADIENT]
            information += sums[cell, _INFORMATION]
        for cell in range(first, first + step * count, step):
            fraction = sums[cell, _INFORMATION] / max(information, MIN_INFORMATION)
            sums[cell, _GRADIENT] -= fraction * gradient
            sums[cell, _INFORMATION] *= 1 - fraction

    @noinline
    def _compute_log_bayes_factor(self, cell_count: int) -> float:
        """Return the largest over the alternatives, treating the cells as independent."""
        sums, total, squares, best = self.cell_sums, 0.0, 0.0, -math.inf
        for group in range(len(sums)):
            for cell in range(cell_count):
                total += sums[group, cell, _INFORMATION]
                squares += sums[group, cell, _INFORMATION] ** 2
        if total < MIN_INFORMATION:
            return best
        for ratio in _SIGNAL_RATIOS:
            precision, evidence = squares / total / ratio + self.min_precision, 0.0
            for group in range(len(sums)):
                for cell in range(cell_count):
                    gradient, information = sums[group, cell, _GRADIENT], sums[group, cell, _INFORMATION]
                    if information > MIN_INFORMATION:
                        evidence += gradient**2 / (precision + information) - math.log1p(
                            information / precision
                        )
            best = max(best, evidence / 2)
        return best
