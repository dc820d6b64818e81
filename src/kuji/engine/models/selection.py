"""Decides which curves and pairs of fields a regression gets. docs/auto.md explains it."""

import numpy as np

from kuji.arrays import Flags, Floats
from kuji.engine.algebra import fill_vector
from kuji.engine.jit import math, noinline
from kuji.engine.models.design import Design
from kuji.engine.models.expansion import MAX_DEGREE, NO_COLUMN, BasisExpansion
from kuji.engine.models.score_test import MIN_INFORMATION, ScoreTest
from kuji.engine.state import State, array, stored_as
lazy from kuji.engine.models.regression import Regression

# Log Bayes factors. After compression a term is permanent, and its test is repeated without limit.
_MIN_EVIDENCE, _MIN_EVIDENCE_AFTER_COMPRESSION = 0.0, 4.0
_MULTIPLICITY_WEIGHT = 2.0  # of the log of the candidates for each term that passes
_MIN_INTERVAL, _MAX_INTERVAL, _ROWS_PER_INTERVAL = 2, 6, 700  # in refits; a short history is cheap to test
_MAX_PAIRED_COLUMNS = 32


class TermSelector(State):
    """Until the history is compressed, each selection starts from the declared terms alone.

    The result is then a function of the data, whatever its order and whenever earlier selections ran.
    """

    score_test: ScoreTest
    refits_until_selection: int = stored_as("expansion.refits_until_selection")
    is_compressing: bool = False  # whether the history is compressed right after this refit
    is_paired: Flags = array("expanded_columns", dtype=np.bool_, scratch=True)
    importances: Floats = array("expanded_columns", scratch=True)
    # By the term's two columns: first its evidence, then its priority, which is 0 unless it passed the test.
    priorities: Floats = array("expanded_columns", "expanded_columns", scratch=True)
    is_cell_observed: Flags = array("test_cells", dtype=np.bool_, scratch=True)

    def advance_schedule(self, model: Regression) -> bool:
        """Count one refit, and return whether it must select the terms."""
        if len(model.design.expansion.columns) == 0:
            return False
        self.refits_until_selection -= 1
        is_exact = model.outcomes_until_refit == -math.inf
        return self.refits_until_selection <= 0 or self.is_compressing or is_exact

    def remove_terms(self, model: Regression) -> None:
        design = model.design
        design.expansion.function_count = 0
        design.index_expansion()
        fill_vector(model.prior_mean[design.feature_count :], 0.0)
        for block in range(len(model.weights)):
            fill_vector(model.weights[block, design.feature_count :], 0.0)

    @noinline
    def admit_terms(self, model: Regression) -> bool:
        """Add the terms that the current fit's residuals support, as far as they fit. Return whether any."""
        design, history, expansion = model.design, model.history, model.design.expansion
        interval = history.table.row_count // _ROWS_PER_INTERVAL
        self.refits_until_selection = min(max(interval, _MIN_INTERVAL), _MAX_INTERVAL)
        old_count, is_permanent = expansion.function_count, self.is_compressing or history.is_compressed
        if old_count == len(expansion.columns):
            return False
        self.score_test.load_residuals(model, is_permanent)
        self._choose_paired_columns(model)
        self._test_candidates(design)
        self._rank_candidates(
            model, _MIN_EVIDENCE_AFTER_COMPRESSION if history.is_compressed else _MIN_EVIDENCE
        )
        priorities, column_count = self.priorities.reshape(-1), len(self.priorities)
        while expansion.function_count < len(expansion.columns):
            best = int(np.argmax(priorities))
            if priorities[best] == 0:
                break
            priorities[best] = 0.0
            self._append_term(model, best // column_count, best % column_count)
        design.index_expansion()
        return expansion.function_count > old_count

    def _choose_paired_columns(self, model: Regression) -> None:
        """In a wide context, pair only the columns with the largest weights, to bound the number of tests."""
        design, importances = model.design, self.importances
        fill_vector(importances, 0.0)
        for feature in range(design.declared_feature_count):
            column = design.term_columns[design.feature_terms[feature]]
            for block in range(0 if column == NO_COLUMN else len(model.weights)):
                importances[column] = max(importances[column], abs(model.weights[block, feature]))
        for column in range(len(importances)):
            rank = 0
            for other in range(len(importances)):
                rank += int(importances[other] >= importances[column])
            self.is_paired[column] = rank <= _MAX_PAIRED_COLUMNS

    def _test_candidates(self, design: Design) -> None:
        expansion, evidences = design.expansion, self.priorities
        for left in range(len(evidences)):
            for right in range(len(evidences)):
                is_pair = left < right and self.is_paired[left] and self.is_paired[right]
                is_curve = left == right and expansion.is_number(left)
                is_candidate = (is_pair or is_curve) and not expansion.has_term(left, right)
                evidences[left, right] = (
                    self.score_test.compute_evidence(design, left, right) if is_candidate else -math.inf
                )

    def _rank_candidates(self, model: Regression, min_evidence: float) -> None:
        """Replace each evidence that passes its threshold by the evidence for each basis function."""
        column_count = len(self.priorities)
        paired_count = min(column_count, _MAX_PAIRED_COLUMNS)
        curve_threshold = self._find_threshold(True, model.design.expansion.number_count, min_evidence)
        pair_threshold = self._find_threshold(False, paired_count * (paired_count - 1) // 2, min_evidence)
        for left in range(column_count):
            for right in range(column_count):
                evidence, self.priorities[left, right] = self.priorities[left, right], 0.0
                if evidence > (curve_threshold if left == right else pair_threshold):
                    self.priorities[left, right] = evidence / max(
                        self._count_functions(model, left, right), 1
                    )

    @noinline
    def _find_threshold(self, is_curve: bool, candidate_count: int, min_evidence: float) -> float:
        """Return the evidence that a term needs. It falls as more candidates reach it: a step-up test."""
        passed_count = candidate_count
        while passed_count:
            threshold = min_evidence + _MULTIPLICITY_WEIGHT * math.log((candidate_count + 1) / passed_count)
            previous_count, passed_count = passed_count, 0
            for left in range(len(self.priorities)):
                for right in range(left, len(self.priorities)):
                    passed_count += int(
                        (left == right) == is_curve and self.priorities[left, right] > threshold
                    )
            if passed_count >= previous_count:
                return threshold
        return math.inf

    @noinline
    def _count_functions(self, model: Regression, left: int, right: int) -> int:
        """Return the size of a term. For a pair, also write `is_cell_observed`."""
        if left == right:
            return MAX_DEGREE
        score_test, is_observed, function_count = self.score_test, self.is_cell_observed, 0
        for cell in range(score_test.index_counts[left] * score_test.index_counts[right]):
            is_observed[cell] = False
        for row in range(score_test.row_count):
            cell = score_test.get_cell(model.design.expansion, row, left, right)
            if model.history.counts[row] > MIN_INFORMATION and not is_observed[cell]:
                is_observed[cell] = True
                function_count += 1
        return function_count

    def _append_term(self, model: Regression, left: int, right: int) -> None:
        expansion = model.design.expansion
        if self._count_functions(model, left, right) > len(expansion.columns) - expansion.function_count:
            return
        if left == right:
            for degree in range(1, MAX_DEGREE + 1):
                expansion.append_function(left, degree, NO_COLUMN, 0)
        else:
            self._append_pair(expansion, left, right)

    def _append_pair(self, expansion: BasisExpansion, left: int, right: int) -> None:
        right_count = self.score_test.index_counts[right]
        for cell in range(self.score_test.index_counts[left] * right_count):
            if self.is_cell_observed[cell]:
                left_index = 1 if expansion.is_number(left) else cell // right_count
                right_index = 1 if expansion.is_number(right) else cell % right_count
                expansion.append_function(left, left_index, right, right_index)
