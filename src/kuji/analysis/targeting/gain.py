"""Estimates the gain of the rules by cross-validation: each row is scored by rules that never saw it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from kuji.analysis.evaluate.intervals import Interval, compute_margin_of_error
from kuji.analysis.numerics import IndexArray, divide_or_zero
from kuji.analysis.targeting.fields import Field
from kuji.analysis.targeting.scores import Scores
from kuji.analysis.targeting.tree import PolicyTree

FOLD_COUNT = 5
_TAIL_PROBABILITY = 0.025


class GainEstimate(NamedTuple):
    by_arm: list[Interval]  # over showing that arm to everyone
    best_arm: int
    over_best_arm: Interval


def select_arms_out_of_fold(fields: Sequence[Field], scores: Scores, max_depth: int, seed: int) -> IndexArray:
    """Return each row's arm under the rules that were learned from the other folds."""
    folds = np.random.default_rng(seed).integers(FOLD_COUNT, size=len(scores), dtype=np.uint8)
    policy_arms = np.zeros(len(scores), np.intp)
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        tree = PolicyTree.from_scores(fields, scores.select_rows(~is_held_out), max_depth)
        rule_set, _ = tree.extract_rules()
        policy_arms[is_held_out] = rule_set.select_arms(scores.codes[:, is_held_out], int(is_held_out.sum()))
    return policy_arms


def estimate_gain(scores: Scores, policy_arms: IndexArray) -> GainEstimate:
    """The gain over the best arm is the smallest gain over any arm, whichever arm is truly the best.

    Its lower bound is the smallest of the arms' (an intersection-union test). Its upper bound is too, after
    a Bonferroni correction.
    """
    policy_scores, row_count = scores.compute_policy_scores(policy_arms), len(scores)
    corrected_z_score = -float(ndtri(_TAIL_PROBABILITY / scores.arm_count))
    intervals, corrected_highs = [], []
    for arm in range(scores.arm_count):
        differences = policy_scores - scores.compute_policy_scores(arm)
        gain = float(differences.mean())
        deviations = differences - gain
        squares = deviations**2
        variance = float(squares.sum()) / row_count**2
        influence = float(divide_or_zero(squares @ abs(deviations), squares.sum())) / row_count
        margin = compute_margin_of_error(variance, influence)
        intervals.append(Interval(gain, gain - margin, gain + margin))
        corrected_highs.append(gain + compute_margin_of_error(variance, influence, corrected_z_score))
    best_arm = int(np.argmin([interval.value for interval in intervals]))
    low = min(interval.low for interval in intervals)
    return GainEstimate(intervals, best_arm, Interval(intervals[best_arm].value, low, min(corrected_highs)))
