"""Tables of contexts and outcomes for a bandit. Every row is validated before any is learned."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np
import polars as pl

from kuji.arrays import Floats, Ints
from kuji.bandit.candidate_history import learn_candidate_history
from kuji.bandit.tracking import MIN_DECISION_ID, TrackingRuntime
from kuji.errors import KujiError
from kuji.features.attributes import ArmName
from kuji.features.candidates import Candidates
from kuji.tables import ReadOptions, Table, read_table
from kuji.tables.logs import reject_later_slots
from kuji.tables.names import match_names
from kuji.tables.outcomes import OutcomeOptions, Outcomes, read_outcomes
from kuji.tables.roles import infer_role, normalize_column_name
from kuji.tables.table import get_category_names

_VECTOR_COLUMN = "context"
_PLACEHOLDER_ARM_COLUMN = "arm of the decision"


class OutcomeSums(NamedTuple):
    """For each row: its number of outcomes, their sum and their sum of squares."""

    counts: Floats
    totals: Floats
    squares: Floats


class History(NamedTuple):
    """The rows that have outcomes. `vectors` has their contexts, if the table has them as a matrix."""

    outcomes: Outcomes
    vectors: Any
    arms: Ints
    sums: OutcomeSums


def is_matrix(source: Any) -> bool:
    if isinstance(source, np.ndarray):
        return source.ndim > 1
    return isinstance(source, list) and bool(source) and isinstance(source[0], list | tuple | np.ndarray)


def read_table_with_vectors(source: Any, **read_options: Unpack[ReadOptions]) -> tuple[Table, Any]:
    """Return a table, and the matrix in its `context` column or None. Raises `KujiError` if unreadable."""
    if isinstance(source, Mapping) and is_matrix(vectors := source.get(_VECTOR_COLUMN, ())):
        others = {name: column for name, column in source.items() if name != _VECTOR_COLUMN}
        table = read_table(others or {"row": np.arange(len(vectors))})
        if len(vectors) != len(table):
            raise KujiError(f"context has {len(vectors):,} rows, and the other columns {len(table):,}")
        table = read_table(table.reset_row_indices(), **read_options)
        return table, _select_vectors(vectors, table)
    if isinstance(source, np.ndarray) and source.dtype.names:
        return read_table_with_vectors({name: source[name] for name in source.dtype.names}, **read_options)
    table = read_table(source, **read_options)
    dtype = table.frame.schema.get(_VECTOR_COLUMN)
    if isinstance(dtype, pl.Array):
        return table, table.frame[_VECTOR_COLUMN].to_numpy()
    return table, table.frame[_VECTOR_COLUMN].to_list() if isinstance(dtype, pl.List) else None


def choose_for_rows(
    runtime: TrackingRuntime, source: Any, candidates: Candidates | None, **read_options: Unpack[ReadOptions]
) -> pl.DataFrame:
    """Return a decision for each row of a table or a matrix of contexts."""
    if is_matrix(source):
        reject_read_options(read_options)
        runtime.reserve_decisions(len(source))
        return choose_for_encoded_rows(runtime, runtime.contexts.encode_matrix(source), candidates)
    table, vectors = read_table_with_vectors(source, **read_options)
    runtime.reserve_decisions(len(table))
    return choose_for_encoded_rows(runtime, runtime.contexts.encode_table(table, vectors), candidates)


def choose_for_encoded_rows(
    runtime: TrackingRuntime, rows: Floats, candidates: Candidates | None
) -> pl.DataFrame:
    """Return `id`, `arm` and `probability` of a reserved decision for each row."""
    ids, arms, probabilities = runtime.choose_batch(rows)
    if candidates is not None:
        runtime.record_batch(ids, arms, candidates)
    frame = pl.DataFrame(
        {
            "id": ids,
            "arm": pl.Series(runtime.arm_names, strict=False).gather(arms),
            "probability": probabilities,
        }
    )
    return (
        frame if runtime.computes_probabilities else frame.with_columns(probability=pl.lit(None, pl.Float64))
    )


def reject_read_options(read_options: ReadOptions) -> None:
    for name, value in read_options.items():
        if value is not None:
            raise KujiError(f"the argument {name!r} is for tables, and contexts is not one")


def learn_table(
    runtime: TrackingRuntime, source: Any, options: OutcomeOptions, **read_options: Unpack[ReadOptions]
) -> None:
    """Settle the decisions in a table that has their ids, or else learn it as history."""
    table, vectors = read_table_with_vectors(source, **read_options)
    if not len(table):
        return
    fields = runtime.contexts.fields
    options = replace(options, is_binary=runtime.spec.is_binary)
    if id_column := _find_decision_id_column(table, fields, options):
        _settle_decisions(runtime, table, id_column, options)
        return
    if runtime.spec.has_candidates:
        learn_candidate_history(runtime, table, vectors, options)
        return
    history = read_history_table(table, vectors, runtime.arm_names, fields, options)
    contexts = runtime.contexts.encode_table(history.outcomes.table, history.vectors)
    runtime.learn_history(contexts, history.arms, *history.sums)


def read_history_table(
    table: Table, vectors: Any, arm_names: list[ArmName], fields: Iterable[str], options: OutcomeOptions
) -> History:
    """Read outcomes for these arms and context fields. Raises `KujiError` for an invalid row."""
    context = list(filter(table.has_column, fields))  # the context's encoder names a missing field
    outcomes = read_outcomes(table, replace(options, context=context, is_history=True))
    reject_later_slots(outcomes.table, "history")
    arms = encode_arms(outcomes.table, outcomes.arms, arm_names)
    if outcomes.counts is not None:
        arms, outcomes = arms[(outcomes.counts > 0).to_numpy()], outcomes.drop_rows(outcomes.counts == 0)
    counts = np.ones(len(arms)) if outcomes.counts is None else outcomes.counts.to_numpy()
    sums = OutcomeSums(counts, outcomes.rewards.to_numpy(), outcomes.compute_reward_squares().to_numpy())
    return History(outcomes, _select_vectors(vectors, outcomes.table), arms, sums)


def encode_arms(table: Table, arms: pl.Series, arm_names: list[ArmName]) -> Ints:
    """Return the index in `arm_names` of each value of an Enum. Raises `KujiError` for an unknown arm."""
    indices_by_name = {str(name): index for index, name in enumerate(arm_names)}
    names = match_names(get_category_names(arms), indices_by_name)
    indices_by_code = np.array([indices_by_name.get(name, -1) for name in names], np.int64)
    indices: Ints = indices_by_code[arms.to_physical().to_numpy()]
    table.reject(indices < 0, arms.name, "is not an arm of this bandit")
    return indices


def _select_vectors(vectors: Any, table: Table) -> Any:
    """Return the vectors of the rows that `table` has retained."""
    if vectors is None or len(vectors) == len(table):
        return vectors
    indices = table.locate_rows(pl.int_range(len(table), eager=True)).to_numpy()
    return vectors[indices] if isinstance(vectors, np.ndarray) else [vectors[index] for index in indices]


def _find_decision_id_column(table: Table, fields: Collection[str], options: OutcomeOptions) -> str | None:
    """Beside an arm, a column `id` is the user's own unless it has a number that a decision could have."""
    columns = [name for name in table.columns if name not in fields and name != options.arm]
    column = next((name for name in columns if normalize_column_name(name) == "id"), None)
    if column is None or not (options.arm or any(infer_role(name) == "arm" for name in columns)):
        return column
    cells = table.frame[column]
    numbers = (cells if cells.dtype.is_numeric() else table.text(column)).cast(pl.Float64, strict=False)
    return column if numbers.is_between(MIN_DECISION_ID, 2**53).any() else None


def _settle_decisions(
    runtime: TrackingRuntime, table: Table, id_column: str, options: OutcomeOptions
) -> None:
    table = table.with_frame(table.frame.drop(runtime.contexts.fields, strict=False))
    if (arm_column := table.find("arm", options.arm)) is None:
        table = table.with_columns(
            pl.repeat("any", len(table), dtype=pl.Enum(["any"]), eager=True).alias(_PLACEHOLDER_ARM_COLUMN)
        )
    arm = arm_column or _PLACEHOLDER_ARM_COLUMN
    outcomes = read_outcomes(
        table, replace(options, arm=arm, unit=False, is_cumulative=False, is_history=True)
    )
    table = outcomes.table
    if outcomes.counts is not None:
        table.reject(outcomes.counts != 1, outcomes.counts.name, "must be 1, since an id is one decision")
    ids = table.numbers(id_column).to_numpy()
    entries = runtime.find_entries(np.where((ids % 1 == 0) & (np.abs(ids) < 2**53), ids, -1).astype(np.int64))
    table.reject(entries < 0, id_column, "is not a pending decision (to load history, drop this column)")
    if (np.diff(entries) <= 0).any():
        table.reject(~pl.Series(entries).is_first_distinct(), id_column, "is listed twice")
    if arm_column and runtime.spec.has_candidates:
        names = pl.Series(map(str, runtime.get_entry_names(entries)), dtype=pl.String)
        table.reject(outcomes.arms.cast(pl.String) != names, arm_column, "is not that decision's candidate")
    elif arm_column:
        arms = encode_arms(table, outcomes.arms, runtime.arm_names)
        table.reject(arms != runtime.get_entry_arms(entries), arm_column, "is not that decision's arm")
    runtime.settle_entries(entries, outcomes.rewards.to_numpy())
