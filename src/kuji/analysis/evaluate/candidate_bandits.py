"""A `Bandit` without declared arms as a target. It is asked for its shares of each row's candidates."""

import copy
from collections.abc import Collection, Iterator
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import polars as pl

from kuji.analysis.evaluate.log import Log
from kuji.analysis.evaluate.targets import DistributionFunction
from kuji.analysis.numerics import IndexArray
from kuji.arrays import Floats
from kuji.bandit.bandit import Bandit
from kuji.bandit.candidate_history import find_attribute_columns, group_vectors, read_attribute_columns
from kuji.bandit.runtime import BanditRuntime
from kuji.errors import KujiError
from kuji.features.reading import read_columns
from kuji.features.schema import Schema, flatten_schema
from kuji.spec import Spec

_ADVICE = (
    "Compute its probability of each logged item with `shares`, and name that column in target_probability"
)


def build_candidate_distributions(log: Log, bandit: Bandit, runtime: BanditRuntime) -> DistributionFunction:
    """Raises `KujiError` unless the log has the bandit's context, and the attributes of every candidate."""
    bandit, names = copy.deepcopy(bandit), log.arm_names
    spec, contexts = runtime.spec, pl.DataFrame(read_columns(log.table, runtime.contexts.fields))
    attributes = _read_item_attributes(log, spec.attributes or {}, runtime.contexts.fields)

    def compute_distributions(rows: slice) -> Floats:
        row_shares = []
        for context, arms in zip(
            _iter_contexts(contexts, spec, rows), _iter_candidates(log, rows), strict=True
        ):
            shares = bandit.shares(context, candidates={names[arm]: attributes[arm] for arm in arms})
            row_shares.append(np.array([shares.get(names[arm], 0.0) for arm in arms]))
        if log.support.lists is not None:
            return np.concat(row_shares)
        matrix = np.zeros((len(row_shares), len(names)))
        for row, arms, values in zip(matrix, _iter_candidates(log, rows), row_shares, strict=True):
            row[arms] = values
        return matrix

    return compute_distributions


def _iter_candidates(log: Log, rows: slice) -> Iterator[IndexArray]:
    if log.support.lists is not None:
        lists = log.support.lists.slice_rows(rows)
        return (lists.arms[start:stop].astype(np.intp) for start, stop in pairwise(lists.offsets))
    if log.support.is_eligible is None:
        return repeat(np.arange(len(log.arm_names)), rows.stop - rows.start)
    return map(np.flatnonzero, log.support.is_eligible[rows])


def _read_item_attributes(log: Log, schema: Schema, context_fields: Collection[str]) -> list[dict[str, Any]]:
    """Return each arm's attributes, from the rows in which it was shown."""
    if not schema:
        return [{}] * len(log.arm_names)
    table, columns = log.table, find_attribute_columns(log.table, schema, context_fields, f". {_ADVICE}")
    frame = read_attribute_columns(table, schema, columns)
    if not log.has_outcomes.all():
        example = log.arm_names[int(log.has_outcomes.argmin())]
        raise KujiError(
            f"{table.source} lacks the attributes of the candidates that were never shown, such as "
            f"{example!r}, and the bandit needs them. {_ADVICE}"
        )
    first_rows = np.unique(log.arms, return_index=True)[1]
    for column, values in zip(flatten_schema(columns), frame, strict=True):
        has_changed = values.ne_missing(values[first_rows[log.arms]])
        problem = f"differs from the item's first value, so it is unknown where it was not shown. {_ADVICE}"
        table.reject(has_changed, column if column in table.columns else column.rpartition("[")[0], problem)
    return [group_vectors(record, schema) for record in frame[first_rows].iter_rows(named=True)]


def _iter_contexts(contexts: pl.DataFrame, spec: Spec, rows: slice) -> Iterator[Any]:
    schema = spec.context
    if not schema:
        return repeat(None, rows.stop - rows.start)
    if isinstance(schema, int):
        return iter(contexts[rows].to_numpy())
    return (group_vectors(record, schema) for record in contexts[rows].iter_rows(named=True))
