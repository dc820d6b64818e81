"""Reserves space in a regression's arrays, after its declared features, for curves and pairs of fields."""

import math
from collections.abc import Container, Mapping

import numpy as np

from kuji.arrays import Floats, Ints
from kuji.engine.models.expansion import MAX_DEGREE
from kuji.engine.models.regression import Regression
from kuji.engine.state import State
from kuji.features.context import RowEncoder

MAX_FUNCTIONS, MAX_EXPANDED_FEATURES = 96, 384  # basis functions, and their weights in one block

type ArmFactor = tuple[str, ...]


class ExpansionLayout:
    """Each basis function has a feature for each expanded arm level, so these features move in a resize."""

    def __init__(self, model: Regression, encoder: RowEncoder) -> None:
        self._model, self._encoder = model, encoder
        self._level_keys: list[tuple[ArmFactor, str]] = []

    def resize_features(
        self,
        learner: State,
        levels: Mapping[ArmFactor, Mapping[str, int]],
        *,
        expanded_factors: Container[ArmFactor],
        feature_count: int,
        term_count: int,
        block_count: int,
        max_feature_count: int,
    ) -> None:
        """Size the arrays for the declared features and the expansion, and keep what the model has learned.

        Args:
            learner: The state that contains the model.
            levels: For each arm factor, its levels' indices by key.
            expanded_factors: The arm factors that basis functions are multiplied by.
            feature_count: The number of declared features.
            term_count: The number of declared terms.
            block_count: The number of blocks of weights.
            max_feature_count: The number of features beyond which no space is reserved.
        """
        model, design = self._model, self._model.design
        factors = [factor for factor in levels if factor in expanded_factors]
        level_keys = [(factor, key) for factor in factors for key in levels[factor]]
        index_counts = [1] * len(self._encoder.numbers) + [
            category.capacity + 1 for category in self._encoder.categories
        ]
        free_count = min(max(max_feature_count - feature_count, 0), MAX_EXPANDED_FEATURES)
        capacity = min(self._count_candidates(index_counts), free_count // len(level_keys)) if factors else 0
        design.expansion.function_count = min(design.expansion.function_count, capacity)
        targets = self._map_features(level_keys, feature_count)
        learned = _remove_expanded_features(model, len(targets))

        total_count = feature_count + capacity * len(level_keys)
        learner.resize(
            features=total_count,
            shared_features=total_count * design.is_disjoint,
            blocks=block_count,
            arm_levels=sum(map(len, levels.values())),
            terms=term_count + capacity * len(factors),
            row_entries=term_count + capacity * len(factors),
            functions=capacity,
            expanded_columns=len(index_counts) if factors else 0,
            test_groups=block_count if design.is_disjoint else len(level_keys),
            test_cells=max(math.prod(sorted(index_counts)[-2:]), MAX_DEGREE) if capacity else 0,
        )
        _insert_expanded_features(model, learned, targets)
        design.declared_feature_count, design.declared_term_count = feature_count, term_count
        design.expanded_factors = np.array([list(levels).index(factor) for factor in factors])
        design.expanded_level_factors = np.array([factors.index(factor) for factor, _ in level_keys])
        design.expanded_level_indices.fill(-1)
        design.expanded_level_indices[[levels[factor][key] for factor, key in level_keys]] = range(
            len(level_keys)
        )
        design.expansion.number_count = len(self._encoder.numbers) if factors else 0
        model.selector.score_test.index_counts = np.array(index_counts if factors else [])
        self._level_keys = level_keys

    def _count_candidates(self, index_counts: list[int]) -> int:
        """Return the number of basis functions in all curves and pairs, up to `MAX_FUNCTIONS`."""
        in_pairs = (sum(index_counts) ** 2 - sum(count**2 for count in index_counts)) // 2
        return min(MAX_DEGREE * len(self._encoder.numbers) + in_pairs, MAX_FUNCTIONS)

    def _map_features(self, level_keys: list[tuple[ArmFactor, str]], first_feature: int) -> Ints:
        """Return the new index of each feature in use. Their order does not change."""
        design = self._model.design
        declared, functions = (
            np.arange(design.declared_feature_count),
            np.arange(design.expansion.function_count),
        )
        level_indices = {key: index for index, key in enumerate(level_keys)}
        new_levels = np.array([level_indices[key] for key in self._level_keys], np.int64)
        targets = first_feature + functions[:, None] * len(level_keys) + new_levels
        return np.concatenate([declared, targets.ravel()])


def _list_learned_arrays(model: Regression) -> list[Floats]:
    """Return views of the arrays that a refit starts from. Their first axes are the block and the feature."""
    history, arrays = model.history, [model.prior_mean[None], model.weights]
    return (
        [*arrays, history.target_sums, history.feature_sums, history.gram]
        if history.is_compressed
        else arrays
    )


def _remove_expanded_features(model: Regression, used_count: int) -> list[Floats]:
    """Set the entries of the expansion's features to 0, and return copies of those below `used_count`."""
    first, copies = model.design.declared_feature_count, []
    for values in _list_learned_arrays(model):
        copies.append(values[:, first:used_count].copy())
        values[:, first:] = 0
    return copies


def _insert_expanded_features(model: Regression, copies: list[Floats], targets: Ints) -> None:
    """Write the result of `_remove_expanded_features` at the features' new indices."""
    expanded = targets[model.design.declared_feature_count :]
    for values, copy in zip(_list_learned_arrays(model), copies, strict=True):
        if values.ndim == 2:
            values[: len(copy), expanded] = copy
        else:
            values[: len(copy), expanded[:, None], targets] = copy[:, :, : len(targets)]
