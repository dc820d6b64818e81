"""The operations that the commands need beyond the methods of `Experiment`.

Its imports are lazy, so that `probe_default_database` loads neither SQLAlchemy nor Numba.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Unpack

lazy from kuji.experiments.commands.imports import execute_import
lazy from kuji.experiments.commands.messages import read_key
lazy from kuji.experiments.db.address import Address
lazy from kuji.experiments.db.backup import back_up_database
lazy from kuji.experiments.db.database import Database
lazy from kuji.experiments.db.probe import probe_default_database
lazy from kuji.experiments.experiment import Experiment
lazy from kuji.experiments.imports import ImportStatus, read_import_statuses
lazy from kuji.experiments.ingest import assignment, feedback_tables, key_columns, key_lookup
lazy from kuji.experiments.ingest.assignment import AssignmentResult
lazy from kuji.experiments.ingest.feedback_tables import RewardOptions
lazy from kuji.experiments.ingest.reading import TableReading
lazy from kuji.experiments.status import Status
lazy from kuji.features.context import FieldKind
lazy from kuji.tables import ReadOptions, TableLike, read_table

__all__ = [
    "AssignmentResult",
    "ErasureResult",
    "ImportResult",
    "ImportStatus",
    "RewardOptions",
    "Status",
    "TableReading",
    "UnknownKeys",
    "assign_to_file",
    "back_up_database",
    "erase_units",
    "get_context_fields",
    "get_database_label",
    "import_cancellations",
    "import_rewards",
    "list_imports",
    "open_database",
    "probe_default_database",
]


class UnknownKeys(NamedTuple):
    """The units or decision ids of an input that are not in the log."""

    keys: list[str]
    are_ids: bool
    similar_units: dict[str, str]  # unknown to stored, where only letter case or a leading 0 or + differs


class ImportResult(NamedTuple):
    """The result of importing a table of rewards or cancellations."""

    status_counts: Counter[str]  # all rows, by `FeedbackStatus`
    nonzero_status_counts: Counter[str]  # only the rows with a reward other than 0
    import_id: int | None  # None if there were no rows
    is_repeated: bool  # the import `import_id` had the same rows
    reading: TableReading
    reward_column: str | None
    time_column: str | None
    early_count: int  # the unknown events that precede their decisions
    earlier_count: int  # the duplicates of events that a unit's earlier decision has
    inactive_key_count: int  # the units or ids that were skipped because of a cancellation or an erasure
    unknown: UnknownKeys


class ErasureResult(NamedTuple):
    unit_count: int  # the units that had decisions
    decision_count: int
    reading: TableReading | None
    unknown: UnknownKeys


def open_database(address: Address, *, create: bool = False) -> contextlib.closing[Database]:
    """Return a context manager for the database at `address`. `Database` describes the errors."""
    return contextlib.closing(Database(address, create=create))


def get_database_label(experiment: Experiment) -> str:
    """Return the path or URL of the experiment's database, without a password."""
    return experiment.store.database.label


def get_context_fields(experiment: Experiment) -> dict[str, FieldKind]:
    """Return the kind of each context column of the experiment's log."""
    return dict(experiment.store.settings.fields)


def assign_to_file(
    experiment: Experiment,
    source: Path,
    output_path: Path,
    *,
    unit_column: str | None = None,
    wave_size: int | None = None,
    takes_rest: bool = False,
    eligible: list[str] | None = None,
    raw: bool = False,
    **read_options: Unpack[ReadOptions],
) -> AssignmentResult:
    """Write the result of `Experiment.assign` to `output_path`. The same call writes the same decisions.

    Raises:
        StorageError: The decisions are stored but the file could not be written, or the database failed.
        KujiError: An argument is invalid, or a new wave would replace the file of an earlier one.
    """
    options = assignment.AssignmentOptions(unit_column, wave_size, takes_rest, eligible, read_options)
    return assignment.assign_to_file(experiment.store, source, options, output_path, raw=raw)


def import_rewards(
    experiment: Experiment, source: TableLike, options: RewardOptions, **read_options: Unpack[ReadOptions]
) -> ImportResult:
    """Do what `Experiment.reward_many` does, and return a summary."""
    table = feedback_tables.read_rewards(experiment.store, source, options, read_options)
    return _import_feedback(experiment, table)


def import_cancellations(
    experiment: Experiment,
    source: TableLike,
    unit_column: str | None = None,
    id_column: str | None = None,
    **read_options: Unpack[ReadOptions],
) -> ImportResult:
    """Do what `Experiment.cancel_many` does, and return a summary."""
    table = feedback_tables.read_cancellations(experiment.store, source, unit_column, id_column, read_options)
    return _import_feedback(experiment, table)


def list_imports(experiment: Experiment) -> list[ImportStatus]:
    """Return the rows of `Experiment.list_imports`."""
    return read_import_statuses(experiment.store)


def erase_units(
    experiment: Experiment,
    units: Iterable[str],
    source: TableLike | None = None,
    unit_column: str | None = None,
    **read_options: Unpack[ReadOptions],
) -> ErasureResult:
    """Do what `Experiment.erase` does, for `units` and those in the table `source`, and return a summary."""
    store = experiment.store
    table_units, reading = [], None
    if source is not None:
        table, unit_column = key_columns.find_unit_column(
            store, read_table(source, **read_options), unit_column
        )
        reading = key_columns.KeyColumn(table, unit_column, has_ids=False).describe_reading()
        table_units = key_columns.read_key_column(table, unit_column)
    validated_units = [read_key(unit, "unit") for unit in units]
    distinct_units = list(dict.fromkeys(filter(None, [*validated_units, *table_units])))
    known_units = key_lookup.find_known_units(store, distinct_units)
    decision_count = experiment.erase(distinct_units)
    unknown_units = [unit for unit in distinct_units if unit not in known_units]
    unknown = _describe_unknown_keys(experiment, unknown_units, are_ids=False)
    return ErasureResult(len(known_units), decision_count, reading, unknown)


def _import_feedback(experiment: Experiment, table: feedback_tables.FeedbackTable) -> ImportResult:
    store, events, has_ids = experiment.store, table.command.events, table.key_column.has_ids
    outcome = execute_import(store, table.command)
    statuses = outcome.statuses
    unmatched_rows = (row for row, status in enumerate(statuses) if status == "unknown")
    unmatched_events = (events[row] for row in unmatched_rows if row not in outcome.early_rows)
    unmatched_keys = list(dict.fromkeys(str(event.id or event.unit) for event in unmatched_events))
    find_known_keys = key_lookup.find_valid_ids if has_ids else key_lookup.find_known_units
    inactive_keys = find_known_keys(store, unmatched_keys)
    unknown_keys = [key for key in unmatched_keys if key not in inactive_keys]
    return ImportResult(
        status_counts=Counter(statuses),
        nonzero_status_counts=Counter(
            status for event, status in zip(events, statuses, strict=True) if event.value
        ),
        import_id=outcome.import_id,
        is_repeated=outcome.is_repeated,
        reading=table.key_column.describe_reading(),
        early_count=len(outcome.early_rows),
        earlier_count=outcome.earlier_row_count,
        reward_column=table.reward_column,
        time_column=table.time_column,
        inactive_key_count=len(inactive_keys),
        unknown=_describe_unknown_keys(experiment, unknown_keys, are_ids=has_ids),
    )


def _describe_unknown_keys(experiment: Experiment, keys: list[str], *, are_ids: bool) -> UnknownKeys:
    similar_units = {} if are_ids else key_lookup.find_similar_units(experiment.store, keys)
    return UnknownKeys(keys, are_ids, similar_units)
