"""The cross-fitted reward model of the direct and doubly robust estimators."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuji.analysis.evaluate.log import Log
from kuji.analysis.numerics import IndexArray
from kuji.arrays import Floats
lazy from kuji.analysis.evaluate import runtimes  # loads Numba, which only a log with context needs

_FOLD_COUNT = 3
_PRIOR_COUNT = 50  # outcomes at the overall mean


class Predictions(NamedTuple):
    means: Floats  # expected rewards, with a column for each arm
    row_indices: IndexArray  # for each row of the chunk, its row of `means`


type RewardModel = Callable[[slice], Predictions]


def describe_reward_model(log: Log) -> str:
    return (
        f"a linear regression on {', '.join(log.context)}" if _uses_context(log) else "each arm's mean reward"
    )


def _uses_context(log: Log) -> bool:
    """Changing candidates are too many for a regression each."""
    return bool(log.context) and log.support.lists is None


def fit_reward_model(log: Log, seed: int) -> RewardModel:
    """Return a function that predicts a chunk of rows, each by a fit to the other folds."""
    if log.counts is not None:  # one row may hold all of an arm's outcomes, so none can be held out
        fold_count, folds = 1, np.zeros(len(log), np.uint8)
    else:
        fold_count = _FOLD_COUNT
        folds = np.random.default_rng(seed).integers(fold_count, size=len(log), dtype=np.uint8)
    return (
        _fit_regressions(log, folds, fold_count)
        if _uses_context(log)
        else _fit_arm_means(log, folds, fold_count)
    )


def _fit_arm_means(log: Log, folds: NDArray[np.uint8], fold_count: int) -> RewardModel:
    arm_count = len(log.arm_names)
    counts, rewards = np.zeros((2, fold_count, arm_count))
    for rows in log.iter_chunks():
        bins = folds[rows].astype(np.intp) * arm_count + log.arms[rows].astype(np.intp)
        row_counts = None if log.counts is None else log.counts[rows]
        counts += np.bincount(bins, row_counts, counts.size).reshape(counts.shape)
        rewards += np.bincount(bins, log.rewards[rows], rewards.size).reshape(rewards.shape)
    if fold_count > 1:  # each fold is predicted from the others
        counts, rewards = counts.sum(axis=0) - counts, rewards.sum(axis=0) - rewards
    overall_means = rewards.sum(axis=1, keepdims=True) / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    if log.support.lists is not None:  # most arms have few outcomes
        counts, rewards = counts + _PRIOR_COUNT, rewards + _PRIOR_COUNT * overall_means
    means = np.where(counts > 0, rewards / np.maximum(counts, 1), overall_means)
    return lambda rows: Predictions(means, folds[rows].astype(np.intp))


def _fit_regressions(log: Log, folds: NDArray[np.uint8], fold_count: int) -> RewardModel:
    counts = np.ones(len(log)) if log.counts is None else log.counts
    fold_runtimes = []
    for fold in range(fold_count):
        runtime = runtimes.create_runtime(log, "linear-thompson", log.context)
        contexts = runtimes.encode_contexts(runtime, log)  # the same for every fold
        is_training = (folds != fold) | (fold_count == 1)
        runtime.learn_history(
            contexts[is_training],
            log.arms[is_training].astype(np.int64),
            counts[is_training],
            log.rewards[is_training],
            log.reward_squares[is_training],
        )
        fold_runtimes.append(runtime)

    def predict_rewards(rows: slice) -> Predictions:
        means = np.empty((rows.stop - rows.start, len(log.arm_names)))
        for fold, runtime in enumerate(fold_runtimes):
            if (is_held_out := folds[rows] == fold).any():
                means[is_held_out] = runtimes.predict_means(runtime, contexts[rows][is_held_out])
        return Predictions(means, np.arange(len(means)))

    return predict_rewards
