"""What a static target and the reward model give for each row of a chunk."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from kuji.analysis.evaluate.log import Log
from kuji.analysis.evaluate.reward_model import Predictions
from kuji.analysis.evaluate.targets import StaticTarget
from kuji.analysis.numerics import IndexArray
from kuji.arrays import Floats


class RowTerms(NamedTuple):
    """By row. A target without distributions has only `probabilities`."""

    probabilities: Floats  # the target's, of the logged arm
    unassigned: Floats | None = None  # its probability on none of the row's eligible arms
    unsupported: Floats | None = None  # its probability on arms to which the log gave none
    unsupported_arms: IndexArray | None = None  # the likeliest of those
    direct: Floats | None = None  # the model's expected reward under the target
    predicted: Floats | None = None  # the model's expected reward of the logged arm

    @classmethod
    def concatenate_chunks(cls, chunks: Sequence[Self]) -> Self:
        by_field: Iterator[Any] = zip(*chunks, strict=True)
        fields: list[Any] = [None if arrays[0] is None else np.concat(arrays) for arrays in by_field]
        return cls(*fields)

    def select_rows(self, rows: IndexArray) -> Self:
        fields: list[Any] = [None if values is None else values[rows] for values in self]
        return type(self)(*fields)


def compute_row_terms(
    log: Log, rows: slice, target: StaticTarget, predictions: Predictions | None
) -> RowTerms:
    if target.compute_distributions is None:
        assert target.logged_arm_probabilities is not None
        return RowTerms(target.logged_arm_probabilities[rows])
    arms, distributions = log.arms[rows].astype(np.intp), target.compute_distributions(rows)
    compute_terms = _compute_dense_terms if log.support.lists is None else _compute_sparse_terms
    terms = compute_terms(log, rows, arms, distributions, predictions)
    if predictions is None:
        return terms
    assert terms.direct is not None
    assert terms.unassigned is not None
    means, row_indices = predictions
    return terms._replace(
        direct=terms.direct + terms.unassigned * log.mean_reward,
        predicted=means.take(row_indices * means.shape[1] + arms),
    )


def _compute_dense_terms(
    log: Log, rows: slice, arms: IndexArray, distributions: Floats, predictions: Predictions | None
) -> RowTerms:
    is_constant = len(distributions) == 1
    probabilities = distributions[0].take(arms) if is_constant else distributions[np.arange(len(arms)), arms]
    is_possible = log.has_outcomes if log.support.is_possible is None else log.support.is_possible[rows]
    unsupported = distributions * ~is_possible if not is_possible.all() else np.zeros((1, 1))
    direct = None
    if predictions is not None:
        means, row_indices = predictions
        if is_constant:
            direct = (means @ distributions[0]).take(row_indices)
        else:
            direct = np.einsum("ij,ij->i", means[row_indices], distributions)
    return RowTerms(
        probabilities,
        np.full(len(arms), np.maximum(1 - distributions.sum(axis=1), 0)),
        np.full(len(arms), unsupported.sum(axis=1)),
        np.broadcast_to(unsupported.argmax(axis=1), arms.shape),
        direct,
    )


def _compute_sparse_terms(
    log: Log, rows: slice, arms: IndexArray, distributions: Floats, predictions: Predictions | None
) -> RowTerms:
    """A candidate without a logged probability is taken to have had a chance, even if it was never shown."""
    assert log.support.lists is not None
    lists = log.support.lists.slice_rows(rows)
    unsupported = distributions * (lists.probabilities == 0)
    entries, unsupported_arms = np.flatnonzero(unsupported), np.zeros(len(arms), np.intp)
    entries = entries[np.argsort(unsupported[entries], kind="stable")]
    unsupported_arms[np.searchsorted(lists.offsets, entries, side="right") - 1] = lists.arms[entries]
    direct = None
    if predictions is not None:
        means = predictions.means[lists.repeat_for_entries(predictions.row_indices), lists.arms]
        direct = lists.sum_by_row(distributions * means)
    return RowTerms(
        distributions[lists.flag_entries(arms)],
        np.maximum(1 - lists.sum_by_row(distributions), 0),
        lists.sum_by_row(unsupported),
        unsupported_arms,
        direct,
    )
