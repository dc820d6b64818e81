"""The basis functions of the curves and pairs of fields that the data has admitted to a regression."""

import numpy as np

from kuji.arrays import Flags, Floats, Ints
from kuji.engine.jit import math, noinline
from kuji.engine.state import State, array, stored_as

MAX_DEGREE = 8  # the number of cosines in a curve
KNOT_COUNT = 17  # quantiles of each number, including its minimum and maximum
NO_COLUMN = -1
_AMPLITUDES = np.maximum(np.arange(MAX_DEGREE + 1), 1) ** -0.5  # by degree, so smooth curves are likelier


class BasisExpansion(State):
    """Each basis function is a product of two factors, and each factor is a context column and an index.

    For a category the factor is 1 if its code equals the index. For a number it is cos(π · index · quantile),
    times an amplitude. A curve's second column is `NO_COLUMN`. Functions with the same columns are
    consecutive, and form one term.
    """

    number_count: int = 0  # the context's first columns are numbers, and the others are category codes
    function_count: int = stored_as("expansion.function_count")
    columns: Ints = array("functions", 2, dtype=np.int64, stored_as="expansion.columns")
    indices: Ints = array("functions", 2, dtype=np.int64, stored_as="expansion.indices")
    knots: Floats = array("expanded_columns", KNOT_COUNT, stored_as="expansion.knots")
    is_column_used: Flags = array("expanded_columns", dtype=np.bool_)
    cosines: Floats = array("expanded_columns", MAX_DEGREE + 1, scratch=True)  # by column and degree
    # The functions that are not zero in the loaded context.
    entry_count: int = 0
    entry_functions: Ints = array("functions", dtype=np.int64, scratch=True)
    entry_values: Floats = array("functions", scratch=True)

    def is_number(self, column: int) -> bool:
        return 0 <= column < self.number_count

    def starts_term(self, function: int) -> bool:
        columns = self.columns
        return function == 0 or bool(
            columns[function, 0] != columns[function - 1, 0]
            or columns[function, 1] != columns[function - 1, 1]
        )

    def has_term(self, left: int, right: int) -> bool:
        """Return whether a pair, or with equal columns a curve, has functions."""
        right = NO_COLUMN if right == left else right
        for function in range(self.function_count):
            if self.columns[function, 0] == left and self.columns[function, 1] == right:
                return True
        return False

    def append_function(self, left: int, left_index: int, right: int, right_index: int) -> None:
        function = self.function_count
        self.columns[function, 0], self.columns[function, 1] = left, right
        self.indices[function, 0], self.indices[function, 1] = left_index, right_index
        self.function_count += 1

    def mark_used_columns(self) -> None:
        """Update `is_column_used` after a change to the functions."""
        self.entry_count = 0
        for column in range(len(self.is_column_used)):
            self.is_column_used[column] = False
        for function in range(self.function_count):
            for column in self.columns[function]:
                if column != NO_COLUMN:
                    self.is_column_used[column] = True

    @noinline
    def load_context(self, context: Floats) -> None:
        for column in range(self.number_count):
            if self.is_column_used[column]:
                self.write_cosines(self.compute_first_cosine(column, context[column]), self.cosines[column])
        entry_count = 0
        for function in range(self.function_count):
            value = self._evaluate_factor(context, function, 0) * self._evaluate_factor(context, function, 1)
            self.entry_functions[entry_count], self.entry_values[entry_count] = function, value
            entry_count += value != 0
        self.entry_count = entry_count

    def compute_first_cosine(self, column: int, number: float) -> float:
        """Return cos(π · quantile). Ties get their middle rank, and a missing number is the median."""
        if math.isnan(number):
            return 0.0
        knots, below_count, tie_count = self.knots[column], 0, 0
        for knot in range(KNOT_COUNT):
            below_count += int(knots[knot] < number)
            tie_count += int(knots[knot] == number)
        if tie_count:
            rank = below_count + (tie_count - 1) / 2
        elif 0 < below_count < KNOT_COUNT:
            lower, upper = knots[below_count - 1], knots[below_count]
            rank = below_count - 1 + (number - lower) / (upper - lower)
        else:
            rank = min(below_count, KNOT_COUNT - 1)
        return math.cos(math.pi * rank / (KNOT_COUNT - 1))

    def write_cosines(self, first_cosine: float, cosines: Floats) -> None:
        """Write a number's factors by degree, with the recurrence of the Chebyshev polynomials."""
        previous, current = 1.0, first_cosine
        for degree in range(1, MAX_DEGREE + 1):
            cosines[degree] = _AMPLITUDES[degree] * current
            previous, current = current, 2 * first_cosine * current - previous

    def _evaluate_factor(self, context: Floats, function: int, side: int) -> float:
        column, index = self.columns[function, side], self.indices[function, side]
        if self.is_number(column):
            return float(self.cosines[column, index])
        return 1.0 if column == NO_COLUMN or context[column] == index else 0.0
