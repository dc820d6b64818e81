"""Converts between tables and decision commands: units and contexts in, decisions out."""

from numbers import Number
from typing import Annotated, Any

import numpy as np
import polars as pl
from msgspec import Meta

from kuji.errors import KujiError
from kuji.experiments.commands.messages import MAX_ROWS, DecisionBatch, DecisionCommand
from kuji.experiments.contexts import read_context, serialize_contexts
from kuji.experiments.settings import Settings
from kuji.features.categories import to_category
from kuji.features.context import CATEGORY
from kuji.features.reading import read_columns, read_matrix
from kuji.validation import convert_value
lazy from kuji.bandit.batches import is_matrix, read_table_with_vectors
lazy from kuji.experiments.ingest.key_columns import read_recipient_units
lazy from kuji.tables import ReadOptions, Table, read_table

type TextColumn = list[str | None]


def read_decision_rows(
    source: Any, shared_context: Any, settings: Settings, unit_column: str | None, read_options: ReadOptions
) -> tuple[TextColumn, TextColumn]:
    """Return the units and contexts of a table or a matrix, or of a number of rows with `shared_context`.

    `unit_column` defaults to a column named "unit", if there is one.
    """
    if isinstance(source, Number):
        count = convert_value(source, Annotated[int, Meta(ge=0, le=MAX_ROWS)], "the number of decisions")
        if option := "unit" if unit_column is not None else next(iter(read_options), None):
            raise KujiError(f"{option} applies to a table, not to a number of decisions")
        return [None] * count, [read_context(shared_context, settings)] * count
    if shared_context is not None:
        raise KujiError("give a table of contexts, or a number and one context, not both")
    if read_options:
        source = read_table(source, **read_options)
    if is_matrix(source):
        return [None] * len(source), _read_vector_contexts(source, settings)
    table, vectors = read_table_with_vectors(source)
    column = unit_column or next((name for name in table.columns if name.lower() == "unit"), None)
    units: TextColumn = read_recipient_units(table, column) if column else [None] * len(table)
    return units, read_contexts(table, settings, vectors)


def read_contexts(table: Table, settings: Settings, vectors: Any = None) -> TextColumn:
    """Return each row's stored context, from `vectors` if given, and otherwise from the table's columns."""
    if vectors is not None:
        return _read_vector_contexts(vectors, settings)
    if not settings.fields:
        return [None] * len(table)
    frame = pl.DataFrame(read_columns(table, settings.fields))
    # Most rows repeat an earlier context, so only first occurrences are serialized.
    first_occurrences = _find_first_occurrences(frame)
    distinct_rows, columns = first_occurrences.unique(), []
    for name, cells in frame[distinct_rows].to_dict().items():
        values = cells.to_list()
        if settings.fields[name] == CATEGORY:
            categories = {value: to_category(value, name) for value in set(values)}
            values = list(map(categories.get, values))
        columns.append(values)
    serialized = np.empty(len(table), object)
    serialized[distinct_rows.to_numpy()] = serialize_contexts(zip(*columns, strict=True))
    contexts: TextColumn = serialized[first_occurrences.to_numpy()].tolist()
    return contexts


def build_decision_frame(command: DecisionCommand, batch: DecisionBatch) -> pl.DataFrame:
    """All rows of `command` must have the same candidates, if any."""
    names = command.candidates[0].names if command.candidates else batch.experiment_state.arm_names
    arm_names = pl.Series(names, strict=False)
    return pl.DataFrame(
        {
            "id": pl.Series(batch.ids, dtype=pl.String),
            "arm": arm_names.gather(pl.Series(batch.arms, dtype=pl.Int64)),
            "probability": pl.Series(batch.probabilities, dtype=pl.Float64),
        }
    )


def _find_first_occurrences(frame: pl.DataFrame) -> pl.Series:
    """Return for each row the index of the first row that equals it."""
    numbered = pl.DataFrame({str(index): cells for index, cells in enumerate(frame)})  # one may be "index"
    return numbered.with_row_index().select(pl.col("index").min().over(numbered.columns)).to_series()


def _read_vector_contexts(matrix: Any, settings: Settings) -> TextColumn:
    return list(serialize_contexts(row.tolist() for row in read_matrix(matrix, settings.fields)))
