"""Reads the `history` table of a new experiment."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import field

from kuji.bandit.batches import read_history_table, read_table_with_vectors
from kuji.bandit.candidate_history import read_candidate_history
from kuji.errors import KujiError
from kuji.experiments.ingest.decision_tables import read_contexts
from kuji.experiments.items import pack_attributes
from kuji.experiments.settings import HistoryRow, ItemHistoryRow, Settings
from kuji.tables import ReadOptions, Table
from kuji.tables.outcomes import OutcomeOptions
from kuji.validation import convert_value


class HistoryColumns(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of `history_columns`, which mean what the arguments of `Bandit.learn_many` do."""

    arm: str | None = field(name="arm", default=None)
    reward: str | None = field(name="reward", default=None)
    count: str | bool | None = field(name="count", default=None)
    unit: str | bool | None = field(name="unit", default=None)
    is_cumulative: bool | None = field(name="cumulative", default=None)


def read_history(
    source: Any, settings: Settings, history_columns: Mapping[str, Any], read_options: ReadOptions
) -> tuple[list[HistoryRow], str]:
    """Return the rows that have outcomes, and one line on how they were read.

    Raises:
        KujiError: A row or a key of `history_columns` is invalid, or the columns are ambiguous.
    """
    columns = convert_value(history_columns, HistoryColumns, "history_columns")
    if columns.count is True or columns.unit is True:
        raise KujiError("history_columns: count and unit must each be a column's name, or False")
    table, vectors = read_table_with_vectors(source, **read_options)
    if not len(table):
        return [], "Read 0 rows."
    if not isinstance(source, str | os.PathLike):
        table = dataclasses.replace(table, source="history")  # for error messages
    options = OutcomeOptions(
        **msgspec.structs.asdict(columns),
        is_binary=settings.is_binary,
        format_option=_format_history_option,
    )
    if settings.spec.has_candidates:
        return _read_item_rows(table, vectors, settings, options)
    arm_names = [each.name for each in settings.spec.arms]
    outcomes, vectors, arms, sums = read_history_table(table, vectors, arm_names, settings.fields, options)
    contexts = read_contexts(outcomes.table, settings, vectors)
    rows = map(HistoryRow, contexts, arms.tolist(), *(column.tolist() for column in sums), strict=True)
    return list(rows), outcomes.format_reading(outcomes.fields)


def _read_item_rows(
    table: Table, vectors: Any, settings: Settings, options: OutcomeOptions
) -> tuple[list[HistoryRow], str]:
    history = read_candidate_history(table, vectors, settings.spec.attributes or {}, settings.fields, options)
    unstored_items = {
        index: (str(item.names[0]), pack_attributes(settings.candidate_reader.get_attributes(item, 0)))
        for index, item in history.items.items()
    }
    contexts = read_contexts(history.outcomes.table, settings, history.vectors)
    rows: list[HistoryRow] = [
        ItemHistoryRow(context, index, *sums, unstored_items.pop(index, None))
        for context, index, sums in zip(contexts, history.item_indices, history.sums, strict=True)
    ]
    return rows, history.outcomes.format_reading(history.outcomes.fields)


def _format_history_option(option: str, *, is_negated: bool = False) -> str:
    """Name both the command's flag and the argument of `Experiment.create`."""
    value = "False" if is_negated else "True" if option == "cumulative" else "..."
    return f"--{'no-' if is_negated else ''}history-{option} (history_columns={{{option!r}: {value}}})"
