"""History for a bandit without declared arms: each row describes its item in `attribute.NAME` columns."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from kuji.arrays import Floats
from kuji.bandit.runtime import BanditRuntime
from kuji.errors import KujiError
from kuji.features.candidates import CandidateReader, Candidates
from kuji.features.reading import read_columns
from kuji.features.schema import Schema, flatten_schema, list_components
from kuji.tables import Table
from kuji.tables.logs import ATTRIBUTE_PREFIX, reject_later_slots
from kuji.tables.outcomes import OutcomeOptions, Outcomes, read_outcomes


class CandidateHistory(NamedTuple):
    outcomes: Outcomes
    vectors: Any  # the remaining rows' contexts, if the table gave them as vectors
    items: dict[int, Candidates]  # each distinct one
    item_indices: list[int]  # each row's key in `items`
    sums: list[tuple[float, float, float]]  # each row's count, total and squares


def learn_candidate_history(
    runtime: BanditRuntime, table: Table, vectors: Any, options: OutcomeOptions
) -> None:
    """Raises `KujiError` for an invalid row, before any is learned. `vectors` is as for `encode_table`."""
    schema = runtime.spec.attributes or {}
    history = read_candidate_history(table, vectors, schema, runtime.contexts.fields, options)
    contexts = runtime.contexts.encode_table(history.outcomes.table, history.vectors)
    learn_item_rows(runtime, contexts, map(history.items.__getitem__, history.item_indices), history.sums)


def learn_item_rows(
    runtime: BanditRuntime,
    contexts: Floats,
    items: Iterable[Candidates],
    sums: Iterable[tuple[float, float, float]],
) -> None:
    """Learn rows, oldest first, each with an encoded context, one item, and its count, total and squares."""
    items, rows = list(items), np.array(list(sums)).reshape(-1, 3)
    for fraction, order in runtime.plan_history_passes(rows[:, 0]):
        for row in order.tolist():
            runtime.contexts.row[:] = contexts[row]
            runtime.set_candidates(items[row])
            count, total, squares = fraction * rows[row]
            runtime.learn_outcomes(0, (count, total, squares), count)


def read_candidate_history(
    table: Table, vectors: Any, schema: Schema, context_fields: Collection[str], options: OutcomeOptions
) -> CandidateHistory:
    """Read outcomes of items that have the attributes of `schema`. Raises `KujiError` for an invalid row."""
    fields, reader = list(filter(table.has_column, context_fields)), CandidateReader(schema)
    columns = find_attribute_columns(table, schema, context_fields)
    # As context, an attribute such as `impressions` is not taken for the count or the reward.
    scalar_columns = [column for column, kind in columns.items() if not isinstance(kind, int)]
    options = replace(options, context=[*fields, *scalar_columns], is_history=True)
    outcomes = replace(read_outcomes(replace(table, has_candidates=True), options), fields=fields)
    if outcomes.counts is not None:
        outcomes = outcomes.drop_rows(outcomes.counts == 0)
    table, row_count = outcomes.table, len(outcomes.table)
    reject_later_slots(table, "history")
    frame = read_attribute_columns(table, schema, columns)
    keys = pl.DataFrame([outcomes.arms.alias(""), *frame]).to_struct()
    item_indices = (keys.rank("dense") - 1).to_list()
    items: dict[int, Candidates] = {}
    for row in keys.arg_unique():
        record = group_vectors(frame.row(row, named=True), schema) if schema else {}
        try:
            items[item_indices[row]] = reader.read_items([outcomes.arms[row]], [record], "item")
        except KujiError as error:
            raise KujiError(f"{table.source}, {table.row_location(row)}: {error}") from None
    counts = [1.0] * row_count if outcomes.counts is None else outcomes.counts
    sums = zip(counts, outcomes.rewards, outcomes.compute_reward_squares(), strict=True)
    if vectors is not None:
        vectors = [vectors[index] for index in table.locate_rows(pl.int_range(row_count, eager=True))]
    return CandidateHistory(outcomes, vectors, items, item_indices, list(sums))


def find_attribute_columns(
    table: Table, schema: Schema, context_fields: Collection[str], advice: str = ""
) -> Schema:
    """Return `schema` with the table's names. `advice` ends the error for a missing column.

    An attribute's column needs no prefix, unless a context field has the same name.
    """
    columns, table_columns = {}, set(table.columns)
    for name, kind in schema.items():
        is_context_name = name in context_fields or f"{name}[0]" in context_fields
        names = [ATTRIBUTE_PREFIX + name, *([] if is_context_name else [name])]
        column = next((each for each in names if {each, f"{each}[0]"} & table_columns), None)
        if column is None:
            raise KujiError(f"{table.source} has no column {names[0]!r}, which the bandit needs{advice}")
        columns[column] = kind
    return columns


def read_attribute_columns(table: Table, schema: Schema, columns: Schema) -> pl.DataFrame:
    """Return a column for each of `flatten_schema(schema)`. `columns` is from `find_attribute_columns`."""
    values = read_columns(table, flatten_schema(columns)).values()
    return pl.DataFrame(dict(zip(flatten_schema(schema), values, strict=True)))


def group_vectors(record: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Invert `flatten_schema` for one row. A vector with a missing component is None."""
    values = {}
    for name, kind in schema.items():
        if isinstance(kind, int):
            vector = [record[component] for component in list_components(name, kind)]
            values[name] = None if None in vector else vector
        else:
            values[name] = record[name]
    return values
