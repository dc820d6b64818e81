"""The index of each category and arm in a model's arrays. A layout grows as new ones appear."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from kuji.engine.models import design as term_kinds
from kuji.engine.models.history import History
from kuji.engine.models.pooled import PooledRegression
from kuji.engine.models.regression import Regression
from kuji.engine.state import State
from kuji.errors import KujiError
from kuji.features.attributes import ArmName, Attributes
from kuji.features.context import CATEGORY, NUMBER, CategoryKey, RowEncoder
from kuji.features.expansion import ExpansionLayout
from kuji.features.problem import Problem
from kuji.features.terms import ARM, Term, build_default_terms, filter_fields, parse_terms

MAX_TABLE_ENTRIES = 2**22  # cells × arms
MIN_CATEGORIES, MAX_CATEGORIES = 12, 256  # of each field, that get weights of their own
# Arms with attributes also get effects of their own up to this many arms, and by context up to this many
# arms × fields.
MAX_ARM_EFFECTS, MAX_ARM_INTERACTIONS = 256, 32
# Weights in a block, and entries in all blocks' covariances. Categories stop growing at the soft limits.
SOFT_MAX_FEATURES, SOFT_MAX_ENTRIES = 1024, 2**24
MAX_FEATURES, MAX_ENTRIES = 2048, 2**27

type FeatureKey = tuple[Term, int, str]  # a term, a category code and an arm level
type ArmAttributes = Mapping[ArmName, Attributes]


class Layout(ABC):
    max_category_capacity: int

    def __init__(self, arms: ArmAttributes, encoder: RowEncoder) -> None:
        self.arms, self.encoder = dict(arms), encoder
        self.feature_indices: dict[FeatureKey, int] = {}

    @property
    def arm_count(self) -> int:
        """The length of the learner's arrays by arm."""
        return len(self.arms)

    @abstractmethod
    def add_arms(self, new_arms: ArmAttributes) -> None:
        """Add arms. Raises `KujiError`, and changes nothing, if they are invalid or exceed a limit."""

    def resize_learner(self, learner: State) -> None:
        """Give a learner's arrays the sizes that the categories and arms now need."""
        cell_count = 1 + sum(category.capacity for category in self.encoder.categories)
        learner.resize(arms=self.arm_count, columns=self.encoder.width, cells=cell_count)
        self.encoder.needs_resize = False

    def restore_indices(
        self, categories: Sequence[tuple[int, list[CategoryKey]]], features: Sequence[FeatureKey]
    ) -> None:
        """Restore each column's capacity and keys, and the features. Raises `ValueError` if invalid."""
        for category, (capacity, keys) in zip(self.encoder.categories, categories, strict=True):
            if not len(set(keys)) == len(keys) <= capacity <= self.max_category_capacity:
                raise ValueError(f"the categories of {category.fields} do not fit their capacity")
            category.capacity, category.codes = capacity, {key: code for code, key in enumerate(keys, 1)}
        self.feature_indices = {key: index for index, key in enumerate(features)}
        if len(self.feature_indices) < len(features):
            raise ValueError("a feature is listed twice")


class TabularLayout(Layout):
    """One cell for each combination of the categories of `fields`, or a single cell."""

    max_category_capacity = MAX_TABLE_ENTRIES

    def __init__(self, problem: Problem, fields: tuple[str, ...]) -> None:
        super().__init__({}, RowEncoder([], [fields] if fields else []))
        self.add_arms(problem.arms)

    def add_arms(self, new_arms: ArmAttributes) -> None:
        arm_count = len(self.arms) + len(new_arms)
        cell_count = sum(category.capacity for category in self.encoder.categories)
        if cell_count * arm_count > 2 * MAX_TABLE_ENTRIES:
            raise KujiError(
                f"{arm_count:,} arms with {cell_count:,} combinations of categories each exceed the limit of "
                f"{2 * MAX_TABLE_ENTRIES:,} table entries"
            )
        self.arms |= new_arms
        for category in self.encoder.categories:
            category.limit = MAX_TABLE_ENTRIES // arm_count


class RegressionLayout(Layout):
    """A feature for each term, category and arm level. A feature's index never changes."""

    max_category_capacity = MAX_CATEGORIES

    def __init__(self, problem: Problem, model: Regression) -> None:
        self._problem, self._model, self._scales = problem, model, problem.attributes
        self._scales.check_arms(problem.arms)
        self.terms = self._choose_terms(problem.arms)
        fields = problem.fields
        used_fields = {name for term in self.terms for name in term.context}
        groups = dict.fromkeys(filter_fields(CATEGORY, term.context, fields) for term in self.terms)
        numbers = [name for name in filter_fields(NUMBER, fields, fields) if name in used_fields]
        super().__init__(problem.arms, RowEncoder(numbers, [group for group in groups if group]))
        self._categories = {category.fields: category for category in self.encoder.categories}
        if isinstance(model, PooledRegression):
            model.rare_values.resize(rare_keys=1 + len(self._categories)).first_column = len(numbers)
            self.encoder.on_rare_value = model.rare_values.allocate_effects
        self._expansion = ExpansionLayout(model, self.encoder)
        self._check_feature_count(self.terms, self.arms)
        self._set_category_limits()
        max_rows = min(problem.max_contexts * len(self.arms), problem.max_outcomes, model.max_history_rows)
        model.history = History.create_empty(max_rows, self.encoder.width)
        model.resize(rows=len(model.history.counts))

    def add_arms(self, new_arms: ArmAttributes) -> None:
        self._scales.check_arms(new_arms)
        arms = {**self.arms, **new_arms}
        terms = list(dict.fromkeys(self.terms + self._choose_terms(arms)))
        self._check_feature_count(terms, arms)
        self.arms, self.terms = arms, terms
        self._set_category_limits()

    def restore_indices(
        self, categories: Sequence[tuple[int, list[CategoryKey]]], features: Sequence[FeatureKey]
    ) -> None:
        super().restore_indices(categories, features)
        # An arm that was added alone may have introduced terms that all the added arms together do not.
        optional_terms = self._list_arm_terms(has_effects=True, has_interactions=True)
        used_terms = {term for term, _, _ in features}
        self.terms += [term for term in optional_terms if term in used_terms and term not in self.terms]

    def resize_learner(self, learner: State) -> None:
        design = self._model.design
        context_factors = list(dict.fromkeys(term.context for term in self.terms))
        arm_factors = list(dict.fromkeys(term.arm for term in self.terms))
        # For each arm and arm factor: the level's key, and its value.
        encoded_arms = [
            [self._scales.encode_factor(factor, *arm) for factor in arm_factors] for arm in self.arms.items()
        ]
        levels: dict[tuple[str, ...], dict[str, int]] = {}
        for index, factor in enumerate(arm_factors):
            keys = dict.fromkeys(row[index][0] for row in encoded_arms)
            levels[factor] = {key: level for level, key in enumerate(keys, sum(map(len, levels.values())))}
        ends = np.cumsum([self._get_codes(factor).stop for factor in context_factors])
        first_levels = dict(zip(context_factors, [0, *ends[:-1]], strict=True))
        level_count = sum(map(len, levels.values()))
        feature_indices = np.full((ends[-1], level_count), -1, np.int32)
        for term in self.terms:
            for code in self._get_codes(term.context):
                for key, level in levels[term.arm].items():
                    feature = self.feature_indices.setdefault((term, code, key), len(self.feature_indices))
                    feature_indices[first_levels[term.context] + code, level] = feature
        is_expanded = self._model.admits_terms and self._problem.terms is None
        self._expansion.resize_features(
            learner,
            levels,
            expanded_factors={term.arm for term in self.terms if term.context and is_expanded},
            feature_count=max(len(self.feature_indices), 1),
            term_count=len(self.terms),
            block_count=len(self.arms) if design.is_disjoint else 1,
            max_feature_count=self._get_feature_limit(len(self.arms), MAX_FEATURES, SOFT_MAX_ENTRIES),
        )
        learner.resize(context_factors=len(context_factors))
        super().resize_learner(learner)
        design.feature_indices = feature_indices
        design.first_levels = np.array(list(first_levels.values()))
        design.arm_values = np.array([[value for _, value in row] for row in encoded_arms]).T
        design.arm_levels = np.array(
            [
                [levels[factor][row[index][0]] for row in encoded_arms]
                for index, factor in enumerate(arm_factors)
            ]
        )
        self._write_context_columns(context_factors)
        self._write_term_indices()
        is_paired = np.zeros((level_count, level_count), bool)
        for factor_levels in design.arm_levels:
            is_paired[factor_levels, design.arm_levels] = True
        design.level_pairs = np.argwhere(np.tril(is_paired)).astype(np.uint32)

    def _write_context_columns(self, factors: list[tuple[str, ...]]) -> None:
        design, fields = self._model.design, self._problem.fields
        groups = [*((name,) for name in self.encoder.numbers), *self._categories]
        columns = {group: column for column, group in enumerate(groups)}
        design.category_columns, design.number_columns = (
            np.array([columns.get(filter_fields(kind, factor, fields), -1) for factor in factors])
            for kind in (CATEGORY, NUMBER)
        )
        field_columns = np.maximum(design.category_columns, design.number_columns)
        columns_by_factor = dict(zip(factors, field_columns, strict=True))
        design.term_columns[: len(self.terms)] = [columns_by_factor[term.context] for term in self.terms]
        design.context_feature_count = max(sum(len(self._get_codes(each)) for each in factors if each), 1)

    def _write_term_indices(self) -> None:
        design, term_indices = self._model.design, {term: index for index, term in enumerate(self.terms)}
        feature_terms = [term_indices[term] for term, _, _ in self.feature_indices]
        design.feature_terms[: len(feature_terms)] = feature_terms
        design.term_kinds[: len(self.terms)] = [self._classify_term(term) for term in self.terms]
        intercept = Term((), () if design.is_disjoint else (ARM,))
        keys = (
            (intercept, 0, self._scales.encode_factor(intercept.arm, *arm)[0]) for arm in self.arms.items()
        )
        design.arm_intercepts = np.array([self.feature_indices.get(key, -1) for key in keys])

    def _choose_terms(self, arms: ArmAttributes) -> list[Term]:
        problem, attributes = self._problem, list(self._scales.scales)
        if problem.terms is not None:
            return parse_terms(problem.terms, problem.fields, attributes)
        profiles = {tuple(map(values.get, attributes)) for values in arms.values()}
        has_duplicates = bool(attributes) and len(profiles) < len(arms)  # the attributes do not identify arms
        requests_effects = bool(attributes) and self._model.has_arm_effects
        fits_interactions = len(arms) * len(problem.fields) <= MAX_ARM_INTERACTIONS
        return build_default_terms(problem.fields, attributes) + self._list_arm_terms(
            has_effects=has_duplicates or (requests_effects and len(arms) <= MAX_ARM_EFFECTS),
            has_interactions=(has_duplicates or requests_effects) and fits_interactions,
        )

    def _list_arm_terms(self, *, has_effects: bool, has_interactions: bool) -> list[Term]:
        interactions = [Term((name,), (ARM,)) for name in self._problem.fields]
        return [Term((), (ARM,))] * has_effects + interactions * has_interactions

    def _classify_term(self, term: Term) -> int:
        if term.arm == (ARM,):
            return term_kinds.ARM_BY_CONTEXT if term.context else term_kinds.ARM_EFFECT
        if term.arm or self._model.design.is_disjoint:
            return term_kinds.ATTRIBUTE_BY_CONTEXT if term.context else term_kinds.ATTRIBUTE
        return term_kinds.CONTEXT if term.context else term_kinds.INTERCEPT

    def _get_codes(self, context_factor: tuple[str, ...]) -> range:
        """Return the codes that have weights. The overflow code has none, so only other terms apply to it."""
        category = self._categories.get(filter_fields(CATEGORY, context_factor, self._problem.fields))
        return range(1, category.capacity + 1) if category else range(1)

    def _count_levels(self, terms: list[Term], arms: ArmAttributes) -> dict[tuple[str, ...], int]:
        return {
            factor: len({self._scales.encode_factor(factor, *arm)[0] for arm in arms.items()})
            for factor in {term.arm for term in terms}
        }

    def _get_feature_limit(self, arm_count: int, max_features: int, max_entries: int) -> int:
        block_count = arm_count if self._model.design.is_disjoint else 1
        return min(max_features, math.isqrt(max_entries // block_count))

    def _check_feature_count(self, terms: list[Term], arms: ArmAttributes) -> None:
        level_counts = self._count_levels(terms, arms)
        feature_count = sum(len(self._get_codes(term.context)) * level_counts[term.arm] for term in terms)
        if feature_count > (limit := self._get_feature_limit(len(arms), MAX_FEATURES, MAX_ENTRIES)):
            raise KujiError(
                f"the context and attributes make {feature_count:,} features, and the limit for "
                f"{len(arms):,} arms is {limit:,}: name fewer with terms"
            )

    def _set_category_limits(self) -> None:
        """Divide the feature budget equally, so that a field with many categories cannot exhaust it."""
        level_counts, arm_count = self._count_levels(self.terms, self.arms), len(self.arms)
        costs: Counter[tuple[str, ...]] = Counter()  # the features that each code of a column adds
        for term in self.terms:
            costs[filter_fields(CATEGORY, term.context, self._problem.fields)] += level_counts[term.arm]
        soft_budget = self._get_feature_limit(arm_count, SOFT_MAX_FEATURES, SOFT_MAX_ENTRIES) - costs[()]
        hard_budget = self._get_feature_limit(arm_count, MAX_FEATURES, MAX_ENTRIES) - costs[()]
        for group, category in self._categories.items():
            cost = costs[group] * len(self._categories)
            category.limit = min(
                max(soft_budget // cost, min(hard_budget // cost, MIN_CATEGORIES)), MAX_CATEGORIES
            )
