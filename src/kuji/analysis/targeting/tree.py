"""Grows a regression tree on the arms' scores, and prunes it to the splits that change the best arm."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
lazy from sklearn.tree import DecisionTreeRegressor

from kuji.analysis.numerics import IndexArray
from kuji.analysis.targeting.fields import Codes, Field, NumericField
from kuji.analysis.targeting.rules import Rule, RuleSet, merge_rules
from kuji.analysis.targeting.scores import Scores, sum_by_group_and_arm
from kuji.analysis.targeting.screening import TreeFeature, compute_contrasts, select_features
from kuji.arrays import Flags, Floats

# A split's z-score is the best of a search, hence the high threshold. The others apply if no rule is left.
_PRUNING_THRESHOLDS = (3.5, 3.0, 2.5, 2.0, 1.0, 0.0)
_MIN_LEAF_FRACTION = 0.02
_MIN_LEAF_OUTCOMES = 10  # of an arm, for a leaf to select it
_MAX_CELL_ELEMENTS = 2**19  # distinct combinations of bins, times arms
_MIN_RELATIVE_VARIANCE = 1e-6  # so that an arm with a constant reward has a finite precision


class _Sums(NamedTuple):
    """Sums over the rows of each cell or leaf. All but `row_counts` have a column for each arm."""

    row_counts: Floats
    outcome_counts: Floats
    scores: Floats
    squared_corrections: Floats

    def sum_cells(self, cells: IndexArray) -> Self:
        return type(self)(*(values[cells].sum(axis=0) for values in self))


class _Leaf(NamedTuple):
    rule: Rule
    sums: _Sums


class _Subtree(NamedTuple):
    leaves: list[_Leaf]
    importances: Floats  # by field


@dataclass(frozen=True)
class PolicyTree:
    """A grown tree, and its training rows summed into cells: the combinations of the features' bins."""

    fields: Sequence[Field]
    features: Sequence[TreeFeature]
    cell_codes: Codes  # by field and cell
    cell_sums: _Sums
    nodes: Any  # scikit-learn's `tree_`, or None without features

    @classmethod
    def from_scores(cls, fields: Sequence[Field], scores: Scores, max_depth: int) -> Self:
        squared_corrections = scores.corrections**2
        arm_variances = np.bincount(scores.arms, squared_corrections, scores.arm_count) / len(scores)
        arm_variances = np.maximum(arm_variances, _MIN_RELATIVE_VARIANCE * arm_variances.max())
        features, cells, cell_rows = _find_cells(
            fields, select_features(fields, scores, arm_variances), scores
        )
        row_counts = np.bincount(cells).astype(float)
        outcome_counts, correction_sums, square_sums = (
            sum_by_group_and_arm(cells, len(cell_rows), scores.arms, scores.arm_count, values)
            for values in (scores.is_candidate_row, scores.corrections, squared_corrections)
        )
        score_sums = correction_sums + row_counts[:, None] * scores.arm_means
        cell_codes, nodes = scores.codes[:, cell_rows], None
        if features:
            regressor = DecisionTreeRegressor(
                max_depth=max_depth, min_weight_fraction_leaf=_MIN_LEAF_FRACTION, random_state=0
            )
            inputs = np.column_stack([values[cell_codes[index]] for index, values in features])
            contrasts = compute_contrasts(correction_sums, row_counts, arm_variances)
            nodes = regressor.fit(inputs, contrasts, sample_weight=row_counts).tree_
        return cls(
            fields, features, cell_codes, _Sums(row_counts, outcome_counts, score_sums, square_sums), nodes
        )

    def extract_rules(self) -> tuple[RuleSet, Floats]:
        """Prune the tree, and return its rules and each field's decrease in impurity.

        The rules may fit noise, which only cross-validation can show. The arm of the most rules becomes the
        default, which leaves the fewest rules.
        """
        for min_z_score in _PRUNING_THRESHOLDS:
            leaves, importances = self._prune_subtree(0, np.arange(self.cell_codes.shape[1]), {}, min_z_score)
            if len(leaves) > 1:
                break
        leaves.sort(key=lambda leaf: -leaf.sums.row_counts)
        rules = merge_rules([leaf.rule for leaf in leaves], self.fields)
        arms = [rule.arm for rule in rules]
        default_arm = max(arms, key=arms.count)
        return RuleSet([rule for rule in rules if rule.arm != default_arm], default_arm), importances

    def _prune_subtree(
        self, node: int, cells: IndexArray, included_bins: Mapping[int, Flags], min_z_score: float
    ) -> _Subtree:
        """Keep the split at `node` if one below it is kept, or if it clearly changes the best arm."""
        nodes, sums = self.nodes, self.cell_sums.sum_cells(cells)
        is_observed = sums.outcome_counts >= min(_MIN_LEAF_OUTCOMES, sums.outcome_counts.max())
        best_arm = int(np.where(is_observed, sums.scores, -np.inf).argmax())
        single_leaf = _Subtree([_Leaf(Rule(included_bins, best_arm), sums)], np.zeros(len(self.fields)))
        if nodes is None or nodes.children_left[node] < 0:
            return single_leaf

        field_index, bin_values = self.features[nodes.feature[node]]
        codes = self.cell_codes[field_index, cells]
        is_left = np.where(
            np.isnan(bin_values), nodes.missing_go_to_left[node], bin_values <= nodes.threshold[node]
        )
        is_reachable = included_bins.get(field_index, np.ones(len(bin_values), np.bool_))
        # Missing values and categories that the node has not seen match no rule.
        is_seen = np.bincount(codes, minlength=len(bin_values)) > 0
        if isinstance(self.fields[field_index], NumericField):
            is_seen[:-1] = True
        children = nodes.children_left[node], nodes.children_right[node]
        left, right = (
            self._prune_subtree(
                child,
                cells[bins[codes]],
                {**included_bins, field_index: bins & is_reachable & is_seen},
                min_z_score,
            )
            for child, bins in zip(children, (is_left == 1, is_left == 0), strict=True)
        )
        leaves = left.leaves + right.leaves
        if len(leaves) == 2 and _compute_interaction_z_score(*leaves) <= min_z_score:
            return single_leaf
        importances = left.importances + right.importances
        impurity_sums = nodes.impurity * nodes.weighted_n_node_samples
        importances[field_index] += impurity_sums[node] - impurity_sums[list(children)].sum()
        return _Subtree(leaves, importances)


def _find_cells(
    fields: Sequence[Field], features: Sequence[TreeFeature], scores: Scores
) -> tuple[list[TreeFeature], IndexArray, IndexArray]:
    """Return the first features whose cells fit in the limit, each row's cell, and a row of each cell."""
    selected_features, cells, cell_count = [], np.zeros(len(scores), np.intp), 1
    for feature in features:
        bin_count = fields[feature.field_index].bin_count
        keys = cells * bin_count + scores.codes[feature.field_index]
        is_occupied = np.zeros(cell_count * bin_count, np.bool_)
        is_occupied[keys] = True
        if (occupied_count := int(np.count_nonzero(is_occupied))) * scores.arm_count > _MAX_CELL_ELEMENTS:
            break
        selected_features.append(feature)
        cells, cell_count = (is_occupied.cumsum() - 1)[keys], occupied_count
    representative_rows = np.zeros(cell_count, np.intp)
    representative_rows[cells] = np.arange(len(scores))
    return selected_features, cells, representative_rows


def _compute_interaction_z_score(left: _Leaf, right: _Leaf) -> float:
    """Return the z-score of the change, between two leaves, in the difference between their arms."""
    arms = [left.rule.arm, right.rule.arm]
    left_scores, right_scores = (leaf.sums.scores[arms] / leaf.sums.row_counts for leaf in (left, right))
    change = left_scores[0] - left_scores[1] + right_scores[1] - right_scores[0]
    variance = sum(
        leaf.sums.squared_corrections[arms].sum() / leaf.sums.row_counts**2 for leaf in (left, right)
    )
    return float(change / math.sqrt(variance)) if arms[0] != arms[1] and variance > 0 else 0.0
