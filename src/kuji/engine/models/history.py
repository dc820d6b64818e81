"""A regression's training data, in bounded memory."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats
from kuji.engine.algebra import add_scaled, dot, fill_vector, scale_blocks, scale_vector
from kuji.engine.context_table import TABLE_FULL, ContextHashTable
from kuji.engine.jit import noinline
from kuji.engine.models.design import Design
from kuji.engine.state import State, Statistics, array, read_statistic, stored_as

_MAX_INITIAL_ELEMENTS = 2**20


class History(State):
    """Sums for each distinct context and arm, and a quadratic that summarises rows that no longer fit.

    With weights w and an offset o, the compressed rows' log likelihood is
    (target_sums - o · feature_sums)'w - w' gram w / 2.
    """

    table: ContextHashTable  # a row's tag is its arm
    counts: Floats = array("rows")
    totals: Floats = array("rows")
    is_compressed: bool = stored_as("history.compressed")
    gram: Floats = array("blocks", "features", "features")  # the lower triangle
    target_sums: Floats = array("blocks", "features")
    feature_sums: Floats = array("blocks", "features")

    @classmethod
    def create_empty(cls, max_row_count: float, width: int) -> Self:
        capacity = int(max(1, min(max_row_count, _MAX_INITIAL_ELEMENTS // max(width, 1))))
        return cls(table=ContextHashTable.create_empty(capacity, width)).resize(rows=capacity)

    def try_add(self, context: Floats, arm: int, count: float, total: float) -> bool:
        """Add outcomes to their row. Return False if the row is new and the table is full."""
        row = self.table.find_or_insert(context, arm)
        if row != TABLE_FULL:
            self.counts[row] += count
            self.totals[row] += total
        return row != TABLE_FULL

    def compress_row(self, row: int, design: Design, size: int, weight: float, target: float) -> None:
        """Move a row, whose features `design` has loaded, into the quadratic. `clear_rows` must follow."""
        block = design.get_block(self.table.tags[row])
        design.add_outer_product(size, weight, self.gram[block])
        design.add_row(size, target, self.target_sums[block])
        design.add_row(size, weight, self.feature_sums[block])
        self.counts[row] = self.totals[row] = 0.0

    def clear_rows(self) -> None:
        self.table.clear_rows()
        self.is_compressed = True

    @noinline
    def write_derivatives(
        self, block: int, weights: Floats, offset: float, gradient: Floats, hessian: Floats
    ) -> None:
        """Write the quadratic's gradient at `weights`, and the lower triangle of its negated Hessian."""
        gram = self.gram[block]
        for i in range(len(weights)):
            if not self.is_compressed:  # the quadratic is zero, and its memory is not yet mapped
                gradient[i] = 0.0
                fill_vector(hessian[i, : i + 1], 0.0)
                continue
            linear_term = self.target_sums[block, i] - offset * self.feature_sums[block, i]
            gradient[i] = linear_term - dot(weights[: i + 1], gram[i])
            add_scaled(gradient[:i], -weights[i], gram[i])
            for j in range(i + 1):
                hessian[i, j] = gram[i, j]

    def apply_decay(self, factor: float, feature_count: int) -> None:
        scale_vector(self.counts[: self.table.row_count], factor)
        scale_vector(self.totals[: self.table.row_count], factor)
        if self.is_compressed:
            scale_blocks(self.gram, feature_count, factor)
            scale_vector(self.target_sums.reshape(-1), factor)
            scale_vector(self.feature_sums.reshape(-1), factor)

    def export_statistics(self, prefix: str = "") -> dict[str, NDArray[Any]]:
        return super().export_statistics(prefix) | self._get_used_arrays()

    def import_statistics(self, statistics: Statistics, prefix: str = "") -> None:
        super().import_statistics(statistics, prefix)
        self.table.row_count = len(statistics["history.arms"])
        for name, target in self._get_used_arrays().items():  # more rows than the capacity is a shape error
            target[...] = read_statistic(statistics, name, target.dtype, target.shape)
        if not (np.isfinite(self.counts).all() and np.isfinite(self.totals).all()):
            raise ValueError("history.counts or history.totals is not finite")

    def _get_used_arrays(self) -> dict[str, NDArray[Any]]:
        rows = slice(self.table.row_count)
        arrays: dict[str, NDArray[Any]] = {
            "history.contexts": self.table.contexts[rows],
            "history.arms": self.table.tags[rows],
            "history.counts": self.counts[rows],
            "history.totals": self.totals[rows],
        }
        if self.is_compressed:
            arrays["history.gram"] = self.gram
            arrays["history.target_sums"] = self.target_sums
            arrays["history.feature_sums"] = self.feature_sums
        return arrays
