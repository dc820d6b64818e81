"""Adds decisions to a table of recipients: to all rows, or to a wave of the units that have none."""

import contextlib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from kuji.errors import KujiError, StorageError
from kuji.experiments.commands import messages
from kuji.experiments.commands.group_commit import execute_command
from kuji.experiments.commands.messages import DecisionCommand
from kuji.experiments.ids import decode_ids, encode_ids
from kuji.experiments.ingest.decision_tables import build_decision_frame, read_contexts
from kuji.experiments.ingest.key_columns import (
    ASSIGNMENT_COLUMNS,
    ID_COLUMN,
    KeyColumn,
    contains_decision_ids,
    find_unit_column,
    is_workbook,
    read_recipient_units,
)
from kuji.experiments.ingest.reading import TableReading
from kuji.experiments.store import ExperimentStore
from kuji.files import open_scratch_file
from kuji.tables import ReadOptions, Table, TableLike, read_table
from kuji.tables.write import check_table_writable, write_table
from kuji.validation import convert_value

_SPILL_PAGE_ROWS = 50_000


class AssignmentOptions(NamedTuple):
    """The arguments of `Experiment.assign`, before validation."""

    unit_column: str | None
    wave_size: int | None
    takes_rest: bool  # a wave of all units that have no decision
    eligible: Any
    read_options: ReadOptions
    candidates: Any = None


class AssignmentResult(NamedTuple):
    frame: pl.DataFrame  # the selected rows, with `ASSIGNMENT_COLUMNS` added
    new_count: int  # the decisions that were made
    reused_count: int  # the units that kept an earlier decision
    duplicate_count: int  # the rows that repeat an earlier row's unit
    remaining_count: int  # after a wave, the units that still have no decision
    is_repeated: bool  # a stored response: `new_count` is 0; `reused_count` and `remaining_count` are unknown
    erased_count: int  # the rows of a stored response that are omitted because their units were erased
    reading: TableReading
    renamed_columns: dict[str, str]  # old to new, for input columns that collide with the added ones


class _DecisionColumns(NamedTuple):
    """A `DecisionBatch` in less memory."""

    row_indices: pl.Series
    frame: pl.DataFrame
    new_count: int
    remaining_count: int
    is_repeated: bool


def assign_table(
    store: ExperimentStore, source: TableLike, options: AssignmentOptions, request: str | None
) -> AssignmentResult:
    table, reading, command = _read_recipients(store, source, options)
    command.request_digest = messages.read_request_digest(request)
    return _join_decisions(store, _restore_date_cells(table), _make_decisions(store, command), reading)


def assign_to_file(
    store: ExperimentStore, source: Path, options: AssignmentOptions, output_path: Path, *, raw: bool
) -> AssignmentResult:
    """The same recipients and `output_path` get the same decisions, so an interrupted call can be retried."""
    table, reading, command = _read_recipients(store, source, options)
    check_table_writable(table.frame, output_path, command.wave_size or len(table))
    if output_path.exists() and output_path.samefile(table.source):
        raise KujiError(f"--out would replace the list of recipients, {source}: give another name")
    command.request_digest = messages.compute_file_request_digest(command, output_path.resolve())
    if command.wave_size and output_path.exists():
        _reject_wave_overwrite(store, command.request_digest, output_path)
    is_hand_edited = table.is_hand_edited
    # A large table and its commit each need much memory, so the table is spilled to disk meanwhile.
    with open_scratch_file(output_path) as spill_file:
        page_sizes = [
            spill_file.write(page.serialize())
            for page in _restore_date_cells(table).iter_slices(_SPILL_PAGE_ROWS)
        ]
        del table
        decisions = _make_decisions(store, command)
        del command
        spill_file.seek(0)
        recipients = pl.concat(pl.DataFrame.deserialize(spill_file.read(size)) for size in page_sizes)
    result = _join_decisions(store, recipients, decisions, reading)
    try:
        write_table(result.frame, output_path, raw=raw, is_hand_edited=is_hand_edited)
    except KujiError as error:
        raise StorageError(f"{error}. The decisions are stored: run the same command again") from None
    return result


def _read_recipients(
    store: ExperimentStore, source: TableLike, options: AssignmentOptions
) -> tuple[Table, TableReading, DecisionCommand]:
    wave_size = convert_value(options.wave_size, Annotated[int, msgspec.Meta(ge=1)] | None, "size")
    if options.takes_rest and wave_size:
        raise KujiError("give a size or ask for the rest, and not both")
    table = read_table(source, verbatim=True, **options.read_options)
    table, unit_column = find_unit_column(store, table, options.unit_column)
    if not len(table):
        raise KujiError(f"{table.source} has no rows")
    if options.takes_rest:
        wave_size = len(table)
    reading = KeyColumn(table, unit_column, has_ids=False).describe_reading()
    return (
        table,
        reading,
        DecisionCommand(
            units=read_recipient_units(table, unit_column),
            contexts=read_contexts(table, store.settings),
            eligible=[messages.read_eligible_names(options.eligible)] * len(table),
            wave_size=None if wave_size is None else min(wave_size, len(table)),
            candidates=messages.repeat_candidates(store.settings, options.candidates, len(table)),
        ),
    )


def _reject_wave_overwrite(store: ExperimentStore, request_digest: str, output_path: Path) -> None:
    """If an unsent wave's file were replaced, its units would never be mailed, and would count as zeros."""
    with store.begin_read() as transaction:
        if transaction.repository.find_requests([request_digest]):
            return
    has_decisions = False
    with contextlib.suppress(KujiError):  # any other file may be replaced
        has_decisions = contains_decision_ids(store, read_table(output_path, hidden_rows=True), ID_COLUMN)
    if has_decisions:
        raise KujiError(
            f"{output_path} holds earlier decisions, and this would draw new ones: give another --out. "
            "If those will never be sent, cancel them, or each counts as a reward of 0"
        )


def _make_decisions(store: ExperimentStore, command: DecisionCommand) -> _DecisionColumns:
    batch = execute_command(store, command)
    return _DecisionColumns(
        frame=build_decision_frame(command, batch).rename({"id": ID_COLUMN}).select(ASSIGNMENT_COLUMNS),
        row_indices=pl.Series(batch.row_indices, dtype=pl.Int64),
        new_count=batch.new_count,
        remaining_count=batch.remaining_count,
        is_repeated=batch.is_repeated,
    )


def _join_decisions(
    store: ExperimentStore, recipients: pl.DataFrame, decisions: _DecisionColumns, reading: TableReading
) -> AssignmentResult:
    columns = recipients.columns
    renamed_columns = {
        name: _find_unused_name(name, columns) for name in ASSIGNMENT_COLUMNS if name in columns
    }
    if len(decisions.row_indices) < len(recipients):
        recipients = recipients[decisions.row_indices]
    frame = recipients.rename(renamed_columns).hstack(decisions.frame)
    if decisions.is_repeated and len(frame) and len(erased_ids := _find_erased_ids(store, frame[ID_COLUMN])):
        frame = frame.filter(~pl.col(ID_COLUMN).is_in(erased_ids.implode()))
    distinct_count = len(frame) if decisions.new_count == len(frame) else frame[ID_COLUMN].n_unique()
    return AssignmentResult(
        frame=frame,
        new_count=decisions.new_count,
        reused_count=0 if decisions.is_repeated else distinct_count - decisions.new_count,
        duplicate_count=len(frame) - distinct_count,
        remaining_count=decisions.remaining_count,
        is_repeated=decisions.is_repeated,
        erased_count=len(decisions.row_indices) - len(frame),
        reading=reading,
        renamed_columns=renamed_columns,
    )


def _find_unused_name(name: str, columns: list[str]) -> str:
    while name in columns:
        name = f"previous_{name}"
    return name


def _restore_date_cells(table: Table) -> pl.DataFrame:
    """Return the table's frame without the "00:00:00" that the table reader adds to a workbook's dates."""
    if not is_workbook(table):
        return table.frame
    text = pl.col(pl.String)
    has_only_dates = text.str.contains(r"^\d{4}-\d\d-\d\d 00:00:00$").all()
    return table.frame.with_columns(pl.when(has_only_dates).then(text.str.head(10)).otherwise(text))


def _find_erased_ids(store: ExperimentStore, ids: pl.Series) -> pl.Series:
    """Return the ids of the erased decisions between the least and the greatest of `ids`."""
    salt = store.record.salt
    first_key, last_key = decode_ids([str(ids.min()), str(ids.max())], salt)
    with store.begin_read() as transaction:
        keys = transaction.repository.find_erased_keys(first_key, last_key)
    return pl.Series(encode_ids(np.array(keys, np.int64), salt), dtype=pl.String)
