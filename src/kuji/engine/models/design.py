"""The sparse feature vector of a context and an arm: products of one factor of each.

A factor has a level and a value. A category is its level with the value 1, and a number is a fixed level with
its standard score. The features of the basis expansion follow the declared ones. The arrays have spare
capacity for them, so only the first `feature_count` features and `term_count` terms are in use.
"""

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats, Indices, Ints
from kuji.engine.algebra import add_scaled, combine_rows, fill_vector
from kuji.engine.jit import noinline
from kuji.engine.models.expansion import NO_COLUMN, BasisExpansion
from kuji.engine.models.scaling import RobustScaler
from kuji.engine.state import State, array

# The kinds of term: the effect common to all arms, of an attribute and of one arm, each alone and by context.
INTERCEPT, CONTEXT, ATTRIBUTE, ATTRIBUTE_BY_CONTEXT, ARM_EFFECT, ARM_BY_CONTEXT = range(6)
# The kinds of admitted term: a curve or a pair common to all arms, and each by arm or attribute.
COMMON_EXPANSION, CURVE, PAIR, TERM_KIND_COUNT = range(6, 10)
_MAX_FEATURES_PER_ENTRY = 8  # up to this sparsity, a row's outer product is faster as a dense one
_MAX_SHORT_ROW_FACTORS = 32


class Design(State):
    """`load_row` writes a sparse row to `row_features` and `row_values`. Its length is passed as `size`."""

    scaler: RobustScaler
    expansion: BasisExpansion
    is_disjoint: bool  # whether each arm has its own block of weights, instead of all arms sharing one
    context_feature_count: int = 1
    declared_feature_count: int = 0
    declared_term_count: int = 0
    feature_count: int = 0
    term_count: int = 0
    # Each basis function has a feature for each of these factors' levels. The first factor is the constant.
    expanded_factors: Ints = array("expanded_factors", dtype=np.int64)
    expanded_level_factors: Ints = array("expanded_levels", dtype=np.int64)  # indices of `expanded_factors`
    expanded_level_indices: Ints = array("arm_levels", dtype=np.int64)  # or -1
    category_columns: Ints = array("context_factors", dtype=np.int64)  # -1 if the factor has no category
    number_columns: Ints = array("context_factors", dtype=np.int64)  # -1 if the factor has no number
    first_levels: Ints = array("context_factors", dtype=np.int64)
    arm_levels: Indices = array("arm_factors", "arms", dtype=np.uint32)
    arm_values: Floats = array("arm_factors", "arms")
    level_pairs: Indices = array("level_pairs", 2, dtype=np.uint32)  # that occur in one arm, higher first
    feature_indices: NDArray[np.int32] = array("context_levels", "arm_levels", dtype=np.int32)  # or -1
    feature_terms: Ints = array("features", dtype=np.int64)
    term_kinds: Ints = array("terms", dtype=np.int64)
    term_columns: Ints = array("terms", dtype=np.int64)  # a context column of each declared term, or -1
    arm_intercepts: Ints = array("arms", dtype=np.int64)  # the feature specific to each arm, or -1
    context_levels: Indices = array("context_factors", dtype=np.uint32, scratch=True)
    context_values: Floats = array("context_factors", scratch=True)
    row_features: Indices = array("row_entries", dtype=np.uint32, scratch=True)
    row_values: Floats = array("row_entries", scratch=True)
    dense_row: Floats = array("features", scratch=True)

    def get_block(self, arm: int) -> int:
        return arm if self.is_disjoint else 0

    def has_long_rows(self) -> bool:
        """Return whether a pass over the history is costly, because of admitted terms or many fields."""
        return self.expansion.function_count > 0 or len(self.context_levels) > _MAX_SHORT_ROW_FACTORS

    def get_arm_group(self, factor: int, arm: int) -> tuple[int, float]:
        """Return the index of the arms that share this arm's weights for a factor, and the arm's value."""
        level = self.expanded_level_indices[self.arm_levels[factor, arm]]
        return (arm if self.is_disjoint else level), self.arm_values[factor, arm]

    @noinline
    def index_expansion(self) -> None:
        """Write the terms of the expansion's features, and the counts in use, after its functions changed."""
        expansion, factor_count = self.expansion, len(self.expanded_factors)
        expansion.mark_used_columns()
        self.feature_count, self.term_count = self.declared_feature_count, self.declared_term_count
        for function in range(expansion.function_count):
            if expansion.starts_term(function):
                kind = CURVE if expansion.columns[function, 1] == NO_COLUMN else PAIR
                for factor in range(factor_count):
                    is_common = factor == 0 and not self.is_disjoint
                    self.term_kinds[self.term_count + factor] = COMMON_EXPANSION if is_common else kind
                self.term_count += factor_count
            for factor in self.expanded_level_factors:
                self.feature_terms[self.feature_count] = self.term_count - factor_count + factor
                self.feature_count += 1

    @noinline
    def load_context(self, context: Floats) -> None:
        if self.expansion.function_count:
            self.expansion.load_context(context)
        for factor in range(len(self.context_levels)):
            category, number = self.category_columns[factor], self.number_columns[factor]
            code = int(context[category]) if category >= 0 else 0
            self.context_levels[factor] = self.first_levels[factor] + code
            self.context_values[factor] = (
                self.scaler.standardise_value(number, context[number]) if number >= 0 else 1.0
            )

    @noinline
    def load_row(self, arm: int) -> int:
        """Write the arm's features for the loaded context, and return their count."""
        size = 0
        for factor in range(len(self.arm_levels)):
            if self.arm_values[factor, arm] != 0:
                size = self.append_level(size, self.arm_levels[factor, arm], self.arm_values[factor, arm])
        return size

    def append_level(self, size: int, level: int, value: float) -> int:
        """Append one arm level's features to the row, and return the new size."""
        for factor in range(len(self.context_levels)):
            feature = self.feature_indices[self.context_levels[factor], level]
            if feature >= 0:
                self.row_features[size] = feature
                self.row_values[size] = value * self.context_values[factor]
                size += 1
        expansion = self.expansion
        if expansion.entry_count and self.expanded_level_indices[level] >= 0:
            first_feature = self.declared_feature_count + self.expanded_level_indices[level]
            level_count = len(self.expanded_level_factors)
            for entry in range(expansion.entry_count):
                self.row_features[size] = first_feature + expansion.entry_functions[entry] * level_count
                self.row_values[size] = value * expansion.entry_values[entry]
                size += 1
        return size

    def multiply_row(self, size: int, matrix: Floats, target: Floats) -> None:
        """Write x' · `matrix` to `target`."""
        combine_rows(matrix, self.row_features[:size], self.row_values, target)

    def dot_row(self, size: int, weights: Floats) -> float:
        total = 0.0
        for i in range(size):
            total += self.row_values[i] * weights[self.row_features[i]]
        return total

    def add_row(self, size: int, factor: float, target: Floats) -> None:
        """Add `factor` · x to `target`."""
        for i in range(size):
            target[self.row_features[i]] += factor * self.row_values[i]

    @noinline
    def add_outer_product(self, size: int, factor: float, matrix: Floats) -> None:
        """Add `factor` · x x' to the lower triangle of `matrix`."""
        if self.has_long_rows() and self.feature_count < _MAX_FEATURES_PER_ENTRY * size:
            fill_vector(self.dense_row[: self.feature_count], 0.0)
            self.add_row(size, factor, self.dense_row)
            for i in range(size):
                feature = self.row_features[i]
                add_scaled(matrix[feature, : feature + 1], self.row_values[i], self.dense_row)
            return
        for i in range(size):
            feature, scaled = self.row_features[i], factor * self.row_values[i]
            for j in range(i + 1):
                other = self.row_features[j]
                matrix[max(feature, other), min(feature, other)] += scaled * self.row_values[j]
