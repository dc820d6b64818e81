"""Reads and validates logged probabilities, for both `report` and `evaluate`.

A row's propensity, in the column `probability`, is that of its own arm. Its distribution, in the column
`probabilities`, has every arm's.
"""

from typing import NoReturn

import numpy as np
import polars as pl

from kuji.analysis.numerics import IndexArray
from kuji.arrays import Flags, Floats
from kuji.errors import KujiError
from kuji.tables import Table
from kuji.tables.objects import decode_objects, is_valid_object

MIN_PROPENSITY = 1e-50  # so that powers of inverse-propensity weights stay finite
MAX_PROBABILITY = 1 + 1e-9  # allows for floating-point error
SUM_TOLERANCE = 0.02  # how far from 1 rounded probabilities may sum, as three times 0.33 does
MALFORMED_DISTRIBUTION = 'is not an object of probabilities, such as {"a": 0.9, "b": 0.1}'


class DistributionError(KujiError):
    """One cell of `probabilities` is invalid. A caller that has the table can add the row's location."""

    def __init__(self, row_index: int, problem: str) -> None:
        super().__init__(f"row {row_index + 1}, column 'probabilities': the cell {problem}")
        self.row_index, self.problem = row_index, problem

    def raise_with_location(self, table: Table, batch_start: int) -> NoReturn:
        """Raise the error that quotes the cell, for a batch that starts at row `batch_start` of `table`."""
        row_mask = pl.int_range(len(table), eager=True) == batch_start + self.row_index
        table.reject(row_mask, "probabilities", self.problem)
        raise self


def read_propensities(
    table: Table, column: str, counts: pl.Series | None = None, min_propensity: float = MIN_PROPENSITY
) -> pl.Series:
    """Return the propensities. One below `min_propensity` is an error, unless its row's count is 0."""
    propensities = table.numbers(column)
    is_too_small = propensities < min_propensity
    if counts is not None:
        is_too_small &= (counts > 0) | (propensities < 0)
    problem = "is not a probability above 0 and up to 1"
    table.reject(is_too_small | (propensities > MAX_PROBABILITY), column, problem)
    return propensities if counts is None else propensities.clip(min_propensity)


def decode_distributions(cells: pl.Series) -> pl.DataFrame:
    """Return a column for each arm, null where a cell omits it. Raises `DistributionError` if malformed."""
    distributions = decode_objects(cells)
    if distributions is None:
        invalid_rows = (row_index for row_index, cell in enumerate(cells) if not is_valid_object(cell))
        raise DistributionError(next(invalid_rows, 0), MALFORMED_DISTRIBUTION)
    return distributions


def check_distributions(
    distributions: Floats, arms: IndexArray, *, is_stated: Flags | None = None, allow_partial: bool = False
) -> Floats:
    """Validate a matrix of probabilities by row and arm, and return the sum of each row.

    Args:
        distributions: The probabilities, with 0 for an arm that a row omits.
        arms: The column of each row's own arm, or -1 if it has none.
        is_stated: Which rows state a distribution. By default, all of them.
        allow_partial: Whether a row may sum to something other than 1.

    Raises:
        DistributionError: A value is not a probability, a sum is not 1, or a row's own arm has probability 0.
    """
    minimum = distributions.min(initial=1)
    if not (minimum >= 0 and distributions.max(initial=0) <= MAX_PROBABILITY):
        is_in_range = np.all((distributions >= 0) & (distributions <= MAX_PROBABILITY), axis=1)
        _reject_first_row(~is_in_range, "holds a probability that is not from 0 to 1")
    totals: Floats = distributions.sum(axis=1)
    if not allow_partial:
        _reject_first_row(~flag_unit_sums(totals), "holds probabilities that do not sum to 1")
    is_impossible = arms < 0
    if minimum == 0:
        is_impossible |= distributions[np.arange(len(arms)), arms] == 0
    if is_stated is not None:
        is_impossible &= is_stated
    _reject_first_row(is_impossible, "gives the row's own arm no chance")
    return totals


def flag_unit_sums(totals: Floats) -> Flags:
    """Flag the sums of probabilities that equal 1 up to rounding."""
    return abs(totals - 1) <= SUM_TOLERANCE


def _reject_first_row(is_invalid: Flags, problem: str) -> None:
    if is_invalid.any():
        raise DistributionError(int(is_invalid.argmax()), problem)
