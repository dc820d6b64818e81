"""The statements that run often, built once. `ExperimentRepository` executes them."""

import functools
from typing import Any

import msgspec
import sqlalchemy as sa

from kuji.experiments.db import log_reader
from kuji.experiments.db.log_reader import IncrementalLogReader
from kuji.experiments.db.records import (
    Head,
    LoggedEvent,
    ModelReaderOptions,
    Outcome,
    OutcomeChange,
    StoredDecision,
)
from kuji.experiments.db.schema import batches, changes, decisions, heads, metric_values, requests
from kuji.experiments.db.statements import (
    BulkDelete,
    BulkInsert,
    BulkUpdate,
    CompiledQuery,
    build_values_table,
    is_in_experiment,
)

REDACTED_CHANGE_COLUMNS = (
    *("event", "at", "value"),
    *("old_reward", "old_late_reward", "new_reward", "new_late_reward"),
)
_ENROLLMENT_COLUMNS = ("holdout", "holdout_share", "holdout_bucket")


def list_columns(row_type: type[msgspec.Struct]) -> tuple[str, ...]:
    """Return the SQL columns that the fields of `row_type` declare, in field order."""
    return tuple(field.encode_name for field in msgspec.structs.fields(row_type))


def _build_lookup(match_column: sa.Column[Any], columns: tuple[str, ...]) -> CompiledQuery:
    """Select the rows in which `match_column` is one of `bind_values`, and nulls for a value that has none.

    An outer join makes both planners probe the index for each value, whatever their statistics say. A
    secondary index gives only the primary key, since SQLite prefers a scan to an index that does not cover.
    """
    table, values = match_column.table, build_values_table()
    indexed = table if match_column.primary_key else table.alias()
    value = sa.cast(values.c.value, match_column.type)
    source = values.outerjoin(indexed, is_in_experiment(indexed) & (indexed.c[match_column.name] == value))
    if indexed is not table:
        source = source.outerjoin(table, sa.and_(*(key == indexed.c[key.name] for key in table.primary_key)))
    return CompiledQuery(sa.select(*table.c[columns]).select_from(source))


def _build_latest_by_unit(columns: tuple[str, ...], *, is_enrolled: bool = False) -> CompiledQuery:
    units, candidate, row = build_values_table(), decisions.alias(), decisions.alias()
    # A subquery reads the flag, so that the index on units still covers `candidate`.
    is_same_row = is_in_experiment(row), row.c.key == candidate.c.key
    holdout_flag = sa.select(row.c.holdout).where(*is_same_row).correlate(candidate).scalar_subquery()
    latest_key = (
        sa.select(candidate.c.key)
        .where(is_in_experiment(candidate), candidate.c.unit == units.c.value)
        .where(*([holdout_flag.is_not(None)] if is_enrolled else []))
        .order_by(candidate.c.unit.desc(), candidate.c.key.desc())
        .limit(sa.literal_column("1"))
        .correlate(units)
        .scalar_subquery()
    )
    source = units.outerjoin(decisions, is_in_experiment(decisions) & (decisions.c.key == latest_key))
    return CompiledQuery(sa.select(*decisions.c[columns]).select_from(source))


_HEAD_QUERY = sa.select(*heads.c[list_columns(Head)]).where(
    heads.c.experiment == sa.bindparam("experiment_id")
)
SELECT_HEAD = CompiledQuery(_HEAD_QUERY)
SELECT_HEAD_FOR_UPDATE = CompiledQuery(_HEAD_QUERY.with_for_update())
SELECT_BY_KEY = _build_lookup(decisions.c.key, list_columns(StoredDecision))
SELECT_BY_UNIT = _build_lookup(decisions.c.unit, list_columns(StoredDecision))
SELECT_LATEST_BY_UNIT = _build_latest_by_unit(list_columns(StoredDecision))
SELECT_ENROLLMENTS = _build_latest_by_unit(("unit", *_ENROLLMENT_COLUMNS), is_enrolled=True)
SELECT_METRIC_VALUES = _build_lookup(metric_values.c.decision, ("decision", "metric", "value", "late_value"))
SELECT_DISTRIBUTIONS = _build_lookup(decisions.c.key, ("key", "probabilities"))
SELECT_EVENTS = _build_lookup(changes.c.decision, (*list_columns(LoggedEvent), "metric"))
SELECT_REQUESTS = _build_lookup(requests.c.digest, ("digest", "checksum", "answer"))

INSERT_DECISIONS = BulkInsert(
    decisions,
    [
        *("experiment", "key", "number", "time", "unit", "context"),
        *("arm", "probability", "eligible", "probabilities", "distribution"),
        *_ENROLLMENT_COLUMNS,
    ],
)
INSERT_CHANGES = BulkInsert(changes, ["experiment", *list_columns(OutcomeChange)])
INSERT_REQUESTS = BulkInsert(requests, ["experiment", "digest", "checksum", "answer"])
INSERT_BATCHES = BulkInsert(batches, ["experiment", "last_key", "size"])
INSERT_METRIC_VALUES = BulkInsert(metric_values, metric_values.c.keys())
DELETE_METRIC_VALUES = BulkDelete(metric_values)

UPDATE_HEAD = BulkUpdate(heads, list_columns(Head))
UPDATE_OUTCOMES = BulkUpdate(decisions, list_columns(Outcome))
UPDATE_EVENT_STATUSES = BulkUpdate(changes, ["status"])
REDACT_DECISIONS = BulkUpdate(decisions, ["unit", "context"])
REDACT_CHANGES = BulkUpdate(changes, REDACTED_CHANGE_COLUMNS)


@functools.cache
def get_model_reader(options: ModelReaderOptions) -> IncrementalLogReader:
    return log_reader.create_model_reader(options)


@functools.cache
def get_report_reader(*, reads_metric: bool, with_holdout: bool) -> IncrementalLogReader:
    return log_reader.create_report_reader(reads_metric=reads_metric, with_holdout=with_holdout)
