"""Fast paths for large batches, where each arm has its own weights for a context of numbers only.

There a batch's predictions and Gram matrices are matrix products, which BLAS computes several times faster
than a loop over rows. The results are otherwise those of that loop.
"""

from collections.abc import Callable, Iterator
from typing import TypeGuard

import numpy as np

from kuji.arrays import Flags, Floats, Ints, Singles, group_indices
from kuji.engine.algebra import fill_vector
from kuji.engine.jit import bind, math, prefetch
from kuji.engine.models.design import Design
from kuji.engine.models.linear import LinearRegression
from kuji.engine.models.model import Model
from kuji.engine.models.regression import Regression
from kuji.engine.state import State, array

_MIN_ROWS = 64
_MIN_ROWS_PER_WEIGHT = 10  # with fewer stored rows, selecting terms is slow and has little power
_TILE_ELEMENTS = 2**17  # so that a tile fits the CPU cache
_PREFETCH_DISTANCE, _LINE_LENGTH = 512, 8  # in numbers
_MAX_PRODUCTS = 2**25
_MAX_FLOAT32_CONDITION = 1e3  # largest weight variance × outcomes; above it, rounding would change a bonus


class _Tile(State):
    design: Design
    contexts: Floats = array("all_rows", "columns")
    counts: Floats = array("all_rows")
    totals: Floats = array("all_rows")
    rows: Ints = array("tile_rows", dtype=np.int64)
    features: Floats = array("tile_rows", "tile_features")
    transposed: Singles = array("tile_features", "tile_rows", dtype=np.float32)
    products: Singles = array("products", "tile_rows", dtype=np.float32)

    def estimate_operation_count(self, *arguments: float) -> float:
        return 20 * self.contexts.size + 2 * len(self.contexts) * len(self.products)

    def write_products(self, start: int, count: int) -> None:
        """Write each row's features, and their pairwise products in packed order: x'Sx is linear in those."""
        for row in range(count):
            self._write_features(self.contexts[start + row], 1.0, self.features[row])
        for i in range(len(self.transposed)):
            column = self.transposed[i]
            for row in range(count):
                column[row] = self.features[row, i]
        for i in range(len(self.transposed)):
            for j in range(i + 1):
                left, right = self.transposed[i], self.transposed[j]
                product = self.products[i * (i + 1) // 2 + j]
                for row in range(count):
                    product[row] = left[row] * right[row]

    def write_weighted_rows(self) -> None:
        """Write each row's features and then its mean reward, multiplied by the square root of its count."""
        distance = 1 + _PREFETCH_DISTANCE // (self.contexts.shape[1] + _LINE_LENGTH)
        for index in range(len(self.rows)):
            row, features = self.rows[index], self.features[index]
            self._prefetch_row(self.rows[min(index + distance, len(self.rows) - 1)])
            weight = math.sqrt(self.counts[row])
            self._write_features(self.contexts[row], weight, features)
            features[len(features) - 1] = self.totals[row] / weight

    def fit_scaler(self, is_frozen: bool) -> None:
        self.design.scaler.fit_columns(self.design.number_columns, self.contexts, is_frozen, self.counts)

    def _prefetch_row(self, row: int) -> None:
        """An arm's rows are scattered, so the processor cannot predict which comes next."""
        prefetch(self.counts, row)
        prefetch(self.totals, row)
        for column in range(0, self.contexts.shape[1] + _LINE_LENGTH - 1, _LINE_LENGTH):
            prefetch(self.contexts[row], column)

    def _write_features(self, context: Floats, weight: float, features: Floats) -> None:
        design, features[0] = self.design, weight
        for column in range(len(context)):
            features[column + 1] = weight * design.scaler.standardise_value(column, context[column])
        expansion = design.expansion
        if expansion.function_count:
            expansion.load_context(context)
            expanded = features[design.declared_feature_count : design.feature_count]
            fill_vector(expanded, 0.0)
            for entry in range(expansion.entry_count):
                expanded[expansion.entry_functions[entry]] = weight * expansion.entry_values[entry]


def list_compiled_methods(model: Model) -> list[Callable[..., None]]:
    if not isinstance(model, Regression):
        return []
    tile = _Tile(design=model.design)
    return [tile.write_products, tile.write_weighted_rows, tile.fit_scaler]


def _is_dense(model: Regression) -> bool:
    design, width = model.design, len(model.context)
    is_in_order = np.array_equal(design.number_columns, np.arange(-1, width))
    return design.is_disjoint and width > 0 and is_in_order and (design.category_columns < 0).all().item()


def predict_in_tiles(model: Model, contexts: Floats) -> Iterator[range]:
    """Yield ranges of rows. Where that is faster, each range's predictions are precomputed in the model."""
    if not (isinstance(model, Regression) and len(contexts) >= _MIN_ROWS and _is_dense(model)):
        yield range(len(contexts))
        return
    arm_count, feature_count = len(model.weights), model.design.feature_count
    weights, factor = (
        model.weights[:, :feature_count],
        model.covariance_factor[:, :feature_count, :feature_count],
    )
    rows, columns = np.tril_indices(feature_count)
    variances = np.einsum("aij,aij->ai", factor, factor)
    condition = (variances.max(axis=1) * model.counts).max()
    if arm_count * len(rows) > _MAX_PRODUCTS or condition > _MAX_FLOAT32_CONDITION:
        yield range(len(contexts))
        return
    single_factor = factor.astype(np.float32)
    covariances = (single_factor @ single_factor.transpose(0, 2, 1)).reshape(arm_count, -1)
    packed = covariances.take(rows * feature_count + columns, axis=1)
    packed *= np.where(rows == columns, np.float32(1), np.float32(2))
    tile_size = max(_TILE_ELEMENTS // (len(rows) + 3 * arm_count), 2 * _MIN_ROWS)
    tile = _Tile(design=model.design, contexts=contexts)
    tile.resize(tile_rows=tile_size, tile_features=feature_count, products=len(rows))
    write_products = bind(tile.write_products)
    try:
        deviations = model.resize(precomputed_rows=tile_size).batch_deviations
        for start in range(0, len(contexts), tile_size):
            count = min(tile_size, len(contexts) - start)
            write_products(start, count)
            np.matmul(tile.features, weights.T, out=model.batch_scores)
            np.matmul(packed, tile.products, out=deviations)
            np.sqrt(np.abs(deviations, out=deviations), out=deviations)
            model.batch_row = -1
            yield range(start, start + count)
    finally:
        model.resize(precomputed_rows=0)


def can_compress_rows(model: Model, row_count: int) -> TypeGuard[LinearRegression]:
    """Return whether `compress_rows` applies, and `row_count` rows would be compressed in any case."""
    if not (isinstance(model, LinearRegression) and row_count >= _MIN_ROWS and _is_dense(model)):
        return False
    history = model.history
    return history.is_compressed or history.table.row_count + row_count > len(history.counts)


def choose_selection_rows(model: LinearRegression, row_count: int) -> Flags:
    """Return which rows to learn before `compress_rows`, since terms are selected from stored rows only."""
    history, is_chosen = model.history, np.zeros(row_count, np.bool_)
    has_enough_rows = (
        len(history.counts) >= _MIN_ROWS_PER_WEIGHT * len(model.weights) * model.design.feature_count
    )
    if len(model.design.expansion.columns) and has_enough_rows and not history.is_compressed:
        count = min(max(len(history.counts) - history.table.row_count - 1, 0), row_count // 2)
        is_chosen[np.random.default_rng(0).choice(row_count, count, replace=False)] = True
    return is_chosen


def compress_rows(
    model: LinearRegression, contexts: Floats, arms: Ints, counts: Floats, totals: Floats, squares: Floats
) -> None:
    """Add rows directly to the history's quadratic. The model must refit afterwards."""
    history, arm_count, feature_count = model.history, len(model.weights), model.design.feature_count
    # The scaler is fitted to a systematic sample of the new rows and, unless it is frozen, the earlier rows.
    earlier = history.table.contexts[: 0 if history.is_compressed else history.table.row_count]
    sample = np.concatenate([earlier, contexts[:: len(contexts) // 500 + 1]])
    sample_tile = _Tile(design=model.design, contexts=sample, counts=np.zeros(len(sample)))
    bind(sample_tile.fit_scaler)(history.is_compressed)
    history.is_compressed = True
    tile_size = max(_TILE_ELEMENTS // feature_count, 4 * _MIN_ROWS)
    tile = _Tile(design=model.design, contexts=contexts, counts=counts, totals=totals)
    tile.resize(tile_rows=tile_size, tile_features=feature_count + 1)
    write_weighted_rows = bind(tile.write_weighted_rows)
    for arm, rows in enumerate(group_indices(arms)):
        for start in range(0, len(rows), tile_size):
            tile.rows = rows[start : start + tile_size]
            write_weighted_rows()
            features = tile.features[: len(tile.rows)]
            sums = features.T @ features
            history.gram[arm, :feature_count, :feature_count] += sums[:-1, :-1]
            history.target_sums[arm, :feature_count] += sums[-1, :-1]
            history.feature_sums[arm, :feature_count] += sums[0, :-1]
    for sums_by_arm, column in (model.counts, counts), (model.totals, totals), (model.squares, squares):
        sums_by_arm += np.bincount(arms, column, arm_count)
    model.rewards.add_outcomes(counts.sum(), totals.sum(), squares.sum())
