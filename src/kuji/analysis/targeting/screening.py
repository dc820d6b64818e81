"""Selects the fields along which the differences between the arms vary, and orders their bins for a tree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.targeting.fields import Field, NumericField
from kuji.analysis.targeting.scores import Scores, group_bins, sum_by_group_and_arm
from kuji.arrays import Floats

_MIN_SELECTED_FIELDS, _MAX_SELECTED_FIELDS = 3, 6
_ALPHA = 0.01
_MAX_UNTESTED_CATEGORIES = 5  # ordering more categories by their scores fits noise


class TreeFeature(NamedTuple):
    field_index: int
    bin_values: Floats  # what the tree sees for each bin; NaN for missing numbers and for empty categories


class _FieldTest(NamedTuple):
    feature: TreeFeature
    z_score: float
    is_significant: bool
    is_prone_to_overfitting: bool


def compute_contrasts(correction_sums: Floats, row_counts: Floats, arm_variances: Floats) -> Floats:
    """Return the standardised mean corrections by group and arm, without the part that all arms share."""
    means, precisions = divide_or_zero(correction_sums, row_counts[:, None]), divide_or_zero(1, arm_variances)
    shared_means = divide_or_zero(means @ precisions, precisions.sum())
    return np.asarray((means - shared_means[:, None]) * np.sqrt(precisions))


def select_features(fields: Sequence[Field], scores: Scores, arm_variances: Floats) -> list[TreeFeature]:
    """Return the significant fields and a few more, in descending order of evidence."""
    tests = [_test_field(index, field, scores, arm_variances) for index, field in enumerate(fields)]
    ranked_tests = sorted(
        (test for test in tests if test.is_significant or not test.is_prone_to_overfitting),
        key=lambda test: -test.z_score,
    )
    return [
        test.feature
        for rank, test in enumerate(ranked_tests[:_MAX_SELECTED_FIELDS])
        if test.is_significant or rank < _MIN_SELECTED_FIELDS
    ]


def _test_field(field_index: int, field: Field, scores: Scores, arm_variances: Floats) -> _FieldTest:
    """Apply a chi-squared test for an interaction between the field and the arm."""
    codes = scores.codes[field_index]
    bin_sizes = np.bincount(codes, minlength=field.bin_count).astype(float)
    membership = group_bins(field, bin_sizes)
    sizes = membership @ bin_sizes
    sums = sum_by_group_and_arm(codes, field.bin_count, scores.arms, scores.arm_count, scores.corrections)
    contrasts = compute_contrasts(membership @ sums, sizes, arm_variances)
    contrasts -= sizes @ contrasts / sizes.sum()
    scatter = contrasts.T @ (contrasts * sizes[:, None])
    group_count = int(np.count_nonzero(sizes))
    degrees_of_freedom = max((group_count - 1) * (scores.arm_count - 1), 1)
    if isinstance(field, NumericField):
        bin_values = np.append(np.arange(field.bin_count - 1.0), np.nan)
    else:
        # scikit-learn splits categories only for one output, so rank them along the first principal axis.
        projections = contrasts @ np.linalg.eigh(scatter).eigenvectors[:, -1]
        bin_values = np.where(sizes > 0, projections.argsort().argsort(), np.nan)
    return _FieldTest(
        TreeFeature(field_index, bin_values),
        z_score=float((scatter.trace() - degrees_of_freedom) / np.sqrt(2 * degrees_of_freedom)),
        is_significant=bool(chdtrc(degrees_of_freedom, scatter.trace()) < _ALPHA),
        is_prone_to_overfitting=not isinstance(field, NumericField)
        and bool(group_count > _MAX_UNTESTED_CATEGORIES),
    )
