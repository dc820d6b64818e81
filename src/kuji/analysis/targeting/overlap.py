"""Finds the arms that the log can evaluate for everyone: those with overlap."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from kuji.analysis.evaluate.intervals import RELATIVE_TOLERANCE, Z_MISMATCH
from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.targeting.reading import Sample
from kuji.analysis.targeting.scores import group_bins, sum_by_group_and_arm
from kuji.arrays import Flags, Floats
from kuji.errors import KujiError

MIN_EFFECTIVE_OUTCOMES = 50  # of each arm
_MAX_IMPOSSIBLE_FRACTION = 0.01  # of the rows, in which an arm may have had probability 0
_MAX_SKIPPED_FRACTION = 0.5  # of the rows, before an arm was added
_MAX_UNSUPPORTED_TRAFFIC = 0.2  # above it, an excluded arm may well be the best single arm


class Overlap(NamedTuple):
    sample: Sample  # without the rows from before the last candidate was added
    is_candidate: Flags  # by arm
    exclusion_reasons: dict[str, str]  # by arm


def find_overlap(sample: Sample, live_arms: Collection[str] | None) -> Overlap:
    """Select the candidate arms. Raises `KujiError` if the arms with overlap are too few."""
    is_live = np.array([live_arms is None or name in live_arms for name in sample.arm_names])
    if is_live.sum() < 2:
        raise KujiError("targeting needs outcomes of two arms that are not retired")
    sample = sample.select_rows(slice(_find_first_common_row(sample, is_live), None))
    problems = {arm: problem for arm, problem in _find_overlap_problems(sample).items() if is_live[arm]}
    is_candidate = is_live.copy()
    is_candidate[list(problems)] = False
    outcome_counts = np.bincount(sample.arms, minlength=len(is_live))
    unsupported_traffic = outcome_counts[list(problems)].sum() / outcome_counts[is_live].sum()
    if is_candidate.sum() < 2 or unsupported_traffic > _MAX_UNSUPPORTED_TRAFFIC:
        arm = max(problems, key=lambda arm: outcome_counts[arm])
        raise KujiError(f"the log cannot evaluate targeting: arm {sample.arm_names[arm]!r} {problems[arm]}")
    reasons = {
        name: problems.get(arm, "is retired or stopped")
        for arm, name in enumerate(sample.arm_names)
        if not is_candidate[arm]
    }
    return Overlap(sample, is_candidate, reasons)


def _find_first_common_row(sample: Sample, is_live: Flags) -> int:
    """Return the row at which the last live arm was added, ignoring arms that were added too late."""
    if sample.is_possible is None:
        return 0
    first_rows = [
        first_row
        for is_possible in (sample.is_possible[:, arm] for arm in np.flatnonzero(is_live))
        if (first_row := int(is_possible.argmax())) <= _MAX_SKIPPED_FRACTION * len(sample)
        and is_possible[first_row:].mean() >= 1 - _MAX_IMPOSSIBLE_FRACTION
    ]
    return max(first_rows, default=0)


def _find_overlap_problems(sample: Sample) -> dict[int, str]:
    """Return the first problem of each arm that has one, as the predicate of a sentence."""
    arm_count, problems = len(sample.arm_names), dict[int, str]()

    def add_problem(is_affected: Flags, problem: str) -> None:
        for arm in np.flatnonzero(is_affected):
            problems.setdefault(int(arm), problem)

    if sample.is_possible is not None:
        add_problem(
            sample.is_possible.mean(axis=0) < 1 - _MAX_IMPOSSIBLE_FRACTION,
            f"had probability 0 in over {_MAX_IMPOSSIBLE_FRACTION:.0%} of the decisions",
        )
    squared_weights = sample.weights**2
    weight_sums = np.bincount(sample.arms, sample.weights, arm_count).astype(float)
    square_sums = np.bincount(sample.arms, squared_weights, arm_count)
    add_problem(
        divide_or_zero(weight_sums**2, square_sums) < MIN_EFFECTIVE_OUTCOMES,
        f"has fewer than {MIN_EFFECTIVE_OUTCOMES} effective outcomes",
    )
    typical_weights = divide_or_zero(square_sums, weight_sums)

    def flag_imbalance(row_counts: Floats, sums: Floats, squares: Floats) -> Flags:
        """Within any group of rows, an arm's weights should sum to the number of rows."""
        variances = np.maximum(squares - sums, row_counts * (typical_weights - 1))
        margins = Z_MISMATCH * np.sqrt(np.maximum(variances, 0)) + RELATIVE_TOLERANCE * row_counts
        is_imbalanced: Flags = abs(sums - row_counts) > margins
        return is_imbalanced

    cause = (
        "was too rare there, or its probabilities are wrong"
        if sample.has_logged_propensities
        else "was not assigned at random, so the log needs a column of probabilities"
    )
    add_problem(
        flag_imbalance(np.array(float(len(sample))), weight_sums, square_sums.astype(float)),
        f"has weights that do not represent part of the traffic: it {cause}",
    )
    for field, codes in zip(sample.fields, sample.codes, strict=True):
        bin_sizes = np.bincount(codes, minlength=field.bin_count).astype(float)
        membership = group_bins(field, bin_sizes)
        sums, squares = (
            membership @ sum_by_group_and_arm(codes, field.bin_count, sample.arms, arm_count, values)
            for values in (sample.weights, squared_weights)
        )
        add_problem(
            flag_imbalance((membership @ bin_sizes)[:, None], sums, squares).any(axis=0),
            f"has weights that do not represent some values of {field.name!r}: it {cause}",
        )
    return problems
