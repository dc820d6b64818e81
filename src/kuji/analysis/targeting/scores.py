"""Doubly robust scores: for each row and arm, an unbiased estimate of the reward up to a row's constant."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kuji.analysis.numerics import IndexArray, divide_or_zero
from kuji.analysis.targeting.fields import Codes, Field, NumericField
from kuji.analysis.targeting.reading import Sample
from kuji.arrays import Flags, Floats

_NUMERIC_GROUP_COUNT = 8
_CLIPPED_ROWS_PER_ARM = 10


@dataclass(frozen=True)
class Scores:
    """A row's score is `arm_means[arm]`, plus its element of `corrections` if it was shown that arm.

    Arms are numbered among the candidates. A row of another arm has the arm 0 and the correction 0.

    Attributes:
        codes: Each row's bin, by field and row.
        arms: Each row's arm.
        is_candidate_row: Whether the row's arm is a candidate.
        corrections: Each row's residual times its weight.
        arm_means: Each arm's weighted mean of the rewards minus the baseline.
        baseline_mean: The mean of the constants that the scores omit.
    """

    codes: Codes
    arms: IndexArray
    is_candidate_row: Flags
    corrections: Floats
    arm_means: Floats
    baseline_mean: float

    @classmethod
    def from_sample(cls, sample: Sample, is_candidate: Flags, *, minimize: bool) -> Self:
        """With `minimize`, the rewards are negated, so that a higher score is always better."""
        rewards = -sample.rewards if minimize else sample.rewards
        residuals = _subtract_main_effects(sample, rewards)
        is_candidate_row = is_candidate[sample.arms]
        arms = (is_candidate.cumsum() - 1)[sample.arms] * is_candidate_row
        weights = sample.weights * is_candidate_row
        arm_means = np.bincount(arms, weights * residuals) / np.bincount(arms, weights)
        corrections = weights * (residuals - arm_means[arms])
        baseline_mean = float(rewards.mean() - residuals.mean())
        return cls(sample.codes, arms, is_candidate_row, corrections, arm_means, baseline_mean)

    def __len__(self) -> int:
        return len(self.arms)

    @property
    def arm_count(self) -> int:
        return len(self.arm_means)

    def select_rows(self, is_selected: Flags) -> Self:
        rows = np.flatnonzero(is_selected)
        return replace(
            self,
            codes=self.codes.take(rows, axis=1),
            arms=self.arms[rows],
            is_candidate_row=self.is_candidate_row[rows],
            corrections=self.corrections[rows],
        )

    def clip_outliers(self) -> Self:
        """Winsorise each arm's largest corrections, for training. Estimates use the original ones."""
        magnitudes, limits = abs(self.corrections), np.zeros(self.arm_count)
        for arm in range(self.arm_count):
            arm_magnitudes = magnitudes[self.arms == arm]
            limits[arm] = np.partition(arm_magnitudes, -_CLIPPED_ROWS_PER_ARM)[-_CLIPPED_ROWS_PER_ARM]
        return replace(self, corrections=self.corrections.clip(-limits[self.arms], limits[self.arms]))

    def compute_policy_scores(self, policy_arms: IndexArray | int) -> Floats:
        """Return each row's score for its element of `policy_arms`."""
        return np.asarray(self.arm_means[policy_arms] + self.corrections * (self.arms == policy_arms))


def sum_by_group_and_arm(
    groups: NDArray[np.integer], group_count: int, arms: IndexArray, arm_count: int, values: NDArray[Any]
) -> Floats:
    """Return the sums of `values`, with a row for each group and a column for each arm."""
    sums = np.bincount(groups.astype(np.intp) * arm_count + arms, values, group_count * arm_count)
    return sums.reshape(group_count, arm_count).astype(float, copy=False)


def group_bins(field: Field, bin_sizes: Floats) -> Floats:
    """Return a membership matrix by group and bin. It merges consecutive numeric bins, for power."""
    if not isinstance(field, NumericField) or field.bin_count <= _NUMERIC_GROUP_COUNT + 1:
        return np.eye(field.bin_count)
    value_sizes = bin_sizes[:-1]
    quantile_levels = divide_or_zero(value_sizes.cumsum() - value_sizes / 2, value_sizes.sum() + 1)
    groups = np.append((quantile_levels * _NUMERIC_GROUP_COUNT).astype(np.intp), _NUMERIC_GROUP_COUNT)
    return np.eye(_NUMERIC_GROUP_COUNT + 1)[:, groups]


def _subtract_main_effects(sample: Sample, rewards: Floats) -> Floats:
    """Subtract an additive model of the context, with James-Stein shrinkage. It ignores the arms."""
    residuals = rewards - rewards.mean()
    for field, codes in zip(sample.fields, sample.codes, strict=True):
        bin_sizes = np.bincount(codes, minlength=field.bin_count).astype(float)
        membership = group_bins(field, bin_sizes)
        sizes, sums = membership @ bin_sizes, membership @ np.bincount(codes, residuals, field.bin_count)
        means = divide_or_zero(sums, sizes)
        explained_squares, noise_squares = means @ sums, np.count_nonzero(sizes) * residuals.var()
        if explained_squares > 2 * noise_squares:
            residuals -= ((1 - noise_squares / explained_squares) * means @ membership)[codes]
    return residuals
