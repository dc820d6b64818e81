"""The sizes and priors of a `FactorizedModel`, and the rows of its contexts and items."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kuji.arrays import Floats, Singles
from kuji.engine.models.effect_table import MAX_CELLS, EffectTable
from kuji.engine.models.factorized import FactorizedModel
from kuji.engine.models.feature_space import MAX_RANK, FeatureSpace
from kuji.engine.models.likelihood import Likelihood
from kuji.engine.state import State
from kuji.errors import KujiError
from kuji.features.candidates import MAX_CANDIDATES, CandidateReader
from kuji.features.categories import to_category
from kuji.features.context import CATEGORY, NUMBER, CategoryColumn, RowEncoder
from kuji.features.hashing import HashCache
from kuji.features.layout import ArmAttributes, Layout
from kuji.features.problem import Problem
from kuji.features.schema import get_vector_lengths
from kuji.features.terms import filter_fields

MAX_CATEGORY_FIELDS = 64  # of a context, and of an item
_MAX_SEPARATE_NUMBERS = 16  # more are treated as one vector
_MAX_ARM_VALUES = 2**27
# Prior variances of a score, until the outcomes give estimates. A kind's fields share its variance.
_ID_VARIANCE, _CATEGORY_VARIANCE, _NUMBER_VARIANCE, _CURVE_VARIANCE = 0.05, 0.1, 0.1, 0.05
_DIRECTION_VARIANCE, _RESIDUAL_VARIANCE = 0.06, 0.005
_MIN_ID_VARIANCE = 0.03
_SHARED_DIRECTION_FACTOR = 0.1  # beside audiences, so that most audiences' dislike hides no topic from one
_INTERACTION_FACTOR, _ID_INTERACTION_FACTOR = 10.0, 1.0  # of the product of two features' variances


class _HashingEncoder(RowEncoder):
    """A category's code is its hash."""

    def __init__(self, numbers: Sequence[str], categories: Sequence[str], vectors: dict[str, int]) -> None:
        super().__init__(numbers, [(name,) for name in categories])
        self._hashes = {name: HashCache(functools.partial(to_category, field=name)) for name in categories}
        self._scalars, self._vectors = numbers[: len(numbers) - sum(vectors.values())], vectors

    def encode_values(self, values: Mapping[str, Any], row: memoryview[float], remember: bool) -> None:
        for column, name in enumerate(self._scalars):
            row[column] = values[name]
        column = len(self._scalars)
        for name, length in self._vectors.items():
            row[column : column + length] = values[name].data
            column += length
        for column, (name, hashes) in enumerate(self._hashes.items(), len(self.numbers)):
            row[column] = hashes[values[name]]

    def assign_codes(
        self, category: CategoryColumn, keys: Sequence[tuple[Any, ...]], remember: bool = True
    ) -> list[float]:
        hashes = self._hashes[category.fields[0]]
        return [hashes[key[0]] for key in keys]

    def check_codes(self, rows: Floats) -> None:
        """Any number is a valid hash."""


class FactorizedLayout(Layout):
    """An arm is a declared item, or without any, a position among the current request's candidates."""

    max_category_capacity = 0

    def __init__(self, problem: Problem, model: FactorizedModel) -> None:
        fields = problem.fields
        vectors = {} if isinstance(problem.context, int) else get_vector_lengths(problem.context)
        numbers, categories = (filter_fields(kind, fields, fields) for kind in (NUMBER, CATEGORY))
        super().__init__({}, _HashingEncoder(numbers, categories, vectors))
        self._model, self.reader = model, CandidateReader(problem.schema or {})
        self._is_stale = model.get_view("is_stale").data  # faster to assign than the field
        self._attribute_names, self._candidate_capacity = list(problem.schema or {}), 1
        for argument, names in (("context", categories), ("attributes", self.reader.category_names)):
            if len(names) > MAX_CATEGORY_FIELDS:
                raise KujiError(
                    f"{argument} has {len(names):,} category fields, and with candidates or vectors the "
                    f"limit is {MAX_CATEGORY_FIELDS}"
                )
        contexts, items = model.contexts, model.items
        _resize_space(contexts, 1 + len(categories), len(numbers) - sum(vectors.values()), len(numbers))
        _resize_space(items, self.reader.key_count, len(self.reader.number_names), self.reader.value_count)
        model.effects = _create_effect_table(model)
        context_key_count, item_key_count = contexts.keys.shape[1], items.keys.shape[1]
        assert context_key_count * items.values.shape[1] + item_key_count * len(numbers) < 0.28 * MAX_CELLS
        model.resize(
            widest_entry=max(1, *map(len, (contexts.dense, contexts.residual, items.dense, items.residual))),
            context_keys=context_key_count,
            item_dense=len(items.dense),
            item_vector=len(items.residual),
            active_entries=(context_key_count + 2) * (item_key_count + 2) + len(contexts.dense),
        )
        self.add_arms(problem.arms)

    @property
    def arm_count(self) -> int:
        return len(self.arms) or self._candidate_capacity

    def add_arms(self, new_arms: ArmAttributes) -> None:
        if not new_arms:
            return
        first, count = len(self.arms), len(self.arms) + len(new_arms)
        if count * self.reader.value_count > _MAX_ARM_VALUES:
            raise KujiError(f"the arms' attributes exceed the limit of {_MAX_ARM_VALUES:,} numbers")
        missing = dict.fromkeys(self._attribute_names)
        records = [missing | attributes for attributes in new_arms.values()]
        items = self.reader.read_items(list(new_arms), records, "arm")
        self._model.items.resize(space_rows=count)
        self.write_items(first, items.keys, items.values)
        self.arms |= new_arms

    def reserve_candidates(self, count: int) -> bool:
        """Make space for `count` candidates. Return whether the learner must be resized."""
        if count <= self._candidate_capacity:
            return False
        self._candidate_capacity = min(max(count, 2 * self._candidate_capacity), MAX_CANDIDATES)
        return True

    def write_items(self, first: int, keys: Floats, values: Singles) -> None:
        """Set the items of the arms from `first`."""
        items, rows = self._model.items, slice(first, first + len(keys))
        items.keys[rows], items.values[rows] = keys, values
        self._is_stale[0] = True

    def resize_learner(self, learner: State) -> None:
        self._model.items.resize(space_rows=self.arm_count)
        super().resize_learner(learner)


def create_factorized_model(problem: Problem) -> FactorizedModel:
    """Return a model with empty arrays, which its layout resizes."""
    return FactorizedModel(
        contexts=FeatureSpace(),
        items=FeatureSpace(),
        effects=EffectTable(),
        likelihood=Likelihood(is_binary=problem.is_binary),
        has_fixed_items=bool(problem.arms),
    )


def _resize_space(space: FeatureSpace, key_count: int, number_count: int, value_count: int) -> None:
    space.number_count = number_count = number_count if number_count <= _MAX_SEPARATE_NUMBERS else 0
    vector_length = value_count - number_count
    space.resize(
        space_rows=1,
        space_keys=key_count,
        space_values=value_count,
        space_vector=vector_length,
        space_dense=2 * number_count + min(MAX_RANK, vector_length),
    )


def _list_feature_variances(space: FeatureSpace, first_variances: list[float]) -> Floats:
    """Return a variance for each kind of feature, after the `first_variances` of the first keys."""
    category_count, number_count = space.keys.shape[1] - len(first_variances), space.number_count
    return np.array(
        [
            *first_variances,
            *[_CATEGORY_VARIANCE / max(category_count, 1) ** 0.5] * category_count,
            *np.array([_NUMBER_VARIANCE, _CURVE_VARIANCE] * number_count) / max(number_count, 1) ** 0.5,
            _DIRECTION_VARIANCE,
            _RESIDUAL_VARIANCE,
        ]
    )


def _create_effect_table(model: FactorizedModel) -> EffectTable:
    """Return a table with each group's variances, in the model's order of groups."""
    contexts = _list_feature_variances(model.contexts, [1.0])
    items = _list_feature_variances(model.items, [1.0, _ID_VARIANCE])
    variances = np.outer(contexts, items)
    variances[1:, 1] *= _ID_INTERACTION_FACTOR
    variances[1:, 2:] *= _INTERACTION_FACTOR
    variances[0, 0] = model.likelihood.get_intercept_variance()
    # An estimate is too low where a policy shows only the best items, which would end exploration early.
    minimums, categories = np.zeros_like(variances), slice(1, model.contexts.keys.shape[1])
    minimums[0, 1], minimums[categories, -2] = _MIN_ID_VARIANCE, variances[categories, -2]
    if categories.stop > 1:
        variances[0, -2] *= _SHARED_DIRECTION_FACTOR
    effects = EffectTable.create_empty(np.concatenate([variances.ravel(), variances.T.ravel()]))
    effects.min_variances[: minimums.size] = minimums.ravel()
    return effects
