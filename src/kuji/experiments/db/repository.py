"""`ExperimentRepository`: the reads and writes of one experiment's rows.

Every writer first locks the experiment's head. So keys and sequence numbers increase in commit order, and a
reader that has seen one has seen all before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat, starmap
from operator import attrgetter
from typing import Any

import numpy as np
import sqlalchemy as sa
from msgspec.structs import astuple

from kuji.arrays import Flags
from kuji.experiments import times
from kuji.experiments.db import queries
from kuji.experiments.db.base_repository import Repository, select_rows
from kuji.experiments.db.database import Connection
from kuji.experiments.db.documents import decode_document, encode_document
from kuji.experiments.db.group_queries import SELECT_NUMBER_RANGE
from kuji.experiments.db.probabilities import StoredDistributions, pack_eligible
from kuji.experiments.db.records import (
    ERASED,
    Enrollment,
    ExperimentRecord,
    Head,
    LoggedEvent,
    Outcome,
    OutcomeChange,
    StoredDecision,
    StoredRequest,
)
from kuji.experiments.db.schema import batches, changes, decisions, experiments, revisions
from kuji.experiments.db.snapshot_repository import SnapshotRepository
from kuji.experiments.db.statements import (
    BulkStatement,
    bind_values,
    is_in_experiment,
    is_in_values,
)
from kuji.experiments.revisions import Change, Difference
from kuji.experiments.settings import ExperimentState, ItemHistoryRow
lazy from kuji.experiments.db.import_repository import ImportRepository
lazy from kuji.experiments.db.item_repository import ItemRepository
lazy from kuji.experiments.db.metric_repository import MetricRepository
lazy from kuji.experiments.db.scan_repository import ScanRepository

_RESPONSE_TYPE = np.dtype("<i8")  # a stored response is its row indices, followed by their decision keys


class ExperimentRepository(Repository):
    """The head, settings, decisions and requests. Its properties give the other repositories."""

    metric: str | None = None  # the metric that takes the place of the reward

    def __init__(self, connection: Connection, record: ExperimentRecord) -> None:
        super().__init__(connection, record.id)
        self._record = record

    @property
    def imports(self) -> ImportRepository:
        return ImportRepository(self._connection, self._id)

    @property
    def items(self) -> ItemRepository:
        return ItemRepository(self._connection, self._id)

    @property
    def scans(self) -> ScanRepository:
        return ScanRepository(self._connection, self._id)

    @property
    def snapshots(self) -> SnapshotRepository:
        return SnapshotRepository(self._connection, self._id)

    def select_metric(self, metric: str) -> ExperimentRepository:
        return MetricRepository(self._connection, self._record, metric)

    # The experiment

    def read_head(self, *, lock: bool = False) -> Head | None:
        """Return None if the experiment has been deleted. With `lock`, wait for other writers."""
        query = queries.SELECT_HEAD_FOR_UPDATE if lock else queries.SELECT_HEAD
        rows = query.fetch_rows(self._connection, {"experiment_id": self._id})
        return Head(*rows[0]) if rows else None

    def write_head(self, head: Head) -> None:
        self._write_rows(queries.UPDATE_HEAD, [(*astuple(head), self._id)])

    def read_state(self) -> ExperimentState:
        return self._read_document("lineup", ExperimentState)

    def write_state(self, state: ExperimentState) -> None:
        update = experiments.update().where(experiments.c.id == self._id)
        self._connection.execute(update.values(lineup=encode_document(state)))

    def append_revision(self, head: Head, time: int, differences: list[Difference]) -> None:
        values = {"revision": head.revision, "time": time, "decisions": head.decision_count}
        insert = revisions.insert().values(experiment=self._id, differences=encode_document(differences))
        self._connection.execute(insert.values(values))

    def read_setting_changes(self) -> list[Change]:
        """Return the changes of every revision, oldest first."""
        query = select_rows(revisions.c.time, revisions.c.decisions, revisions.c.differences)
        return [
            Change(times.to_datetime(time), decision_count, *difference)
            for time, decision_count, text in self._execute(query.order_by(revisions.c.revision))
            for difference in decode_document(text, list[Difference], self._record.name, "differences")
        ]

    def read_history(self) -> list[ItemHistoryRow]:
        return self._read_document("history", list[ItemHistoryRow])

    # Writing decisions

    def append_decisions(
        self,
        *,
        keys: range,
        numbers: range,
        time: int | None,
        units: Sequence[str | None],
        contexts: Sequence[str | None],
        arms: Sequence[int],
        probabilities: Sequence[float],
        is_eligible: Flags,
        distributions: StoredDistributions,
        enrollments: Sequence[Enrollment] | None,
    ) -> None:
        """Insert decisions with the same eligible arms. A decision's number counts those before it."""
        masks = repeat(pack_eligible(is_eligible))
        columns = keys, numbers, repeat(time), units, contexts, arms, probabilities, masks, *distributions
        enrollment_columns = (
            zip(*enrollments, strict=True) if enrollments else [repeat(None)] * len(Enrollment._fields)
        )
        rows = list(zip(repeat(self._id), *columns, *enrollment_columns, strict=False))
        self._write_rows(queries.INSERT_DECISIONS, rows)

    def append_batches(self, key_ranges: Iterable[range]) -> None:
        """Record the keys of the decisions that each of several calls made."""
        rows = [(self._id, keys[-1], len(keys)) for keys in key_ranges]
        self._write_rows(queries.INSERT_BATCHES, rows)

    def delete_decisions_after(self, key: int) -> None:
        self._execute(decisions.delete().where(is_in_experiment(decisions), decisions.c.key > key))

    def update_outcomes(self, outcomes_by_key: Mapping[int, Outcome]) -> None:
        rows = [(*astuple(outcomes_by_key[key]), self._id, key) for key in sorted(outcomes_by_key)]
        self._write_rows(queries.UPDATE_OUTCOMES, rows)

    def append_changes(self, new_changes: Iterable[OutcomeChange]) -> None:
        rows = [(self._id, *astuple(change)) for change in new_changes]
        self._write_rows(queries.INSERT_CHANGES, rows)

    def update_event_statuses(self, events: Iterable[LoggedEvent]) -> None:
        rows = [(event.status, self._id, event.sequence_number) for event in events]
        queries.UPDATE_EVENT_STATUSES.execute_rows(self._connection, rows)

    def redact_decisions(self, keys: Sequence[int]) -> None:
        """Clear these decisions' units and contexts, and their changes' events, timestamps and rewards."""
        queries.REDACT_DECISIONS.execute_rows(self._connection, [(None, None, self._id, key) for key in keys])
        blanks = [0.0 if name.endswith("reward") else None for name in queries.REDACTED_CHANGE_COLUMNS]
        rows = [(*blanks, self._id, event.sequence_number) for event, _ in self._find_changes(keys)]
        queries.REDACT_CHANGES.execute_rows(self._connection, rows)

    # Reading decisions

    def find_decisions(self, keys: Iterable[int]) -> list[StoredDecision]:
        """Return the decisions with these keys, in any order."""
        return self._build_decisions(self._fetch_matching(queries.SELECT_BY_KEY, keys))

    def find_unit_decisions(self, units: Iterable[str]) -> list[StoredDecision]:
        """Return all decisions of these units, oldest first."""
        rows = self._fetch_matching(queries.SELECT_BY_UNIT, units)
        return sorted(self._build_decisions(rows), key=attrgetter("key"))

    def find_latest_decisions(self, units: Iterable[str]) -> list[StoredDecision]:
        """Return the latest decision of each unit that has one, whatever its status."""
        return self._build_decisions(self._fetch_matching(queries.SELECT_LATEST_BY_UNIT, units))

    def find_enrollments(self, units: Iterable[str]) -> dict[str, Enrollment]:
        rows = self._fetch_matching(queries.SELECT_ENROLLMENTS, units)
        return {unit: Enrollment(bool(flag), share, bucket) for unit, flag, share, bucket in rows}

    def find_metric_values(self, keys: Iterable[int]) -> dict[str | None, dict[int, tuple[float, float]]]:
        """Return each reported value and its late part, by metric and decision key."""
        values: dict[str | None, dict[int, tuple[float, float]]] = defaultdict(dict)
        for key, metric, value, late_value in self._fetch_matching(queries.SELECT_METRIC_VALUES, keys):
            values[metric][key] = value, late_value
        return values

    def find_events(self, keys: Iterable[int]) -> list[LoggedEvent]:
        """Return the rewards and cancellations of these decisions that were not undone, oldest first."""
        events = (
            event
            for event, metric in self._find_changes(keys)
            if event.kind == "cancel" or (event.kind == "reward" and metric == self.metric)
        )
        return sorted(events, key=attrgetter("sequence_number"))

    def find_erased_keys(self, first_key: int, last_key: int) -> Sequence[int]:
        """Return the keys of the erased decisions in an inclusive range."""
        predicates = decisions.c.key.between(first_key, last_key), decisions.c.status >= ERASED
        return self._execute(select_rows(decisions.c.key).where(*predicates)).scalars().all()

    def find_batches(self, first_key: int, last_key: int) -> list[range]:
        """Return the keys of each batch that overlaps an inclusive range."""
        batch = batches.c
        predicates = batch.last_key >= first_key, batch.last_key - batch.size < last_key
        rows = self._execute(select_rows(batch.last_key, batch.size).where(*predicates))
        return [range(end - size + 1, end + 1) for end, size in rows]

    def search_recent_units(
        self, normalized_units: Iterable[str], ignored_prefix_characters: str, decision_limit: int
    ) -> Sequence[str]:
        """Return the latest decisions' units that match once in lower case and without that prefix."""
        recent = select_rows(decisions.c.unit).order_by(decisions.c.key.desc()).limit(decision_limit)
        unit = recent.subquery().c.unit
        normalized = sa.func.ltrim(sa.func.lower(unit), ignored_prefix_characters, type_=sa.Text)
        query = sa.select(unit).where(is_in_values(normalized))
        return self._execute(query, **bind_values(normalized_units)).scalars().all()

    def read_first_key(self) -> int | None:
        return self._read_first(select_rows(decisions.c.key).order_by(decisions.c.key))

    def has_punctual_decision(self, after_key: int, last_key: int) -> bool:
        """Return whether a decision in this range of keys has its key as its time."""
        predicates = decisions.c.key > after_key, decisions.c.key <= last_key, decisions.c.time.is_(None)
        query = select_rows(decisions.c.key).where(*predicates).order_by(decisions.c.key)
        return self._read_first(query) is not None

    def find_last_displaced_key(self, max_time: int) -> int | None:
        """Return the key of the latest decision, up to `max_time`, whose key is not its time."""
        query = select_rows(decisions.c.key).where(decisions.c.time <= max_time)
        return self._read_first(query.order_by(decisions.c.time.desc(), decisions.c.key.desc()))

    def count_pending(self, head: Head, last_closed_key: int) -> int:
        """Return the number of active decisions after `last_closed_key`, without scanning them."""
        first_number = self._read_first(
            select_rows(decisions.c.number).where(decisions.c.key > last_closed_key).order_by(decisions.c.key)
        )
        if first_number is None:
            return 0
        is_committed = changes.c.sequence + 0 <= head.change_count  # adding 0 selects the other index
        deltas = select_rows(changes.c.outcomes).where(changes.c.decision > last_closed_key, is_committed)
        outcome_count_delta = self._execute(
            deltas.with_only_columns(sa.func.sum(changes.c.outcomes))
        ).scalar()
        return int(head.decision_count - first_number + (outcome_count_delta or 0))

    def has_more_decisions_than(self, count: int, after_key: int, last_key: int) -> bool:
        """Return whether a range of keys has more than `count` decisions, without scanning them."""
        if last_key - after_key <= count:
            return False
        parameters = {"experiment_id": self._id, "after_key": after_key, "last_key": last_key}
        [(first_number, last_number)] = SELECT_NUMBER_RANGE.fetch_rows(self._connection, parameters)
        return None not in (first_number, last_number) and last_number - first_number >= count

    # Request keys

    def find_requests(self, digests: Iterable[str]) -> dict[str, StoredRequest]:
        requests = {}
        for digest, checksum, response in self._fetch_matching(queries.SELECT_REQUESTS, digests):
            values = np.frombuffer(response, _RESPONSE_TYPE)
            row_count = len(values) // 2
            row_indices, keys, trailer = np.split(values, [row_count, 2 * row_count])
            first_created_key = int(trailer[0]) if len(trailer) else None
            requests[digest] = StoredRequest(digest, checksum, row_indices.tolist(), keys, first_created_key)
        return requests

    def append_requests(self, requests: Iterable[StoredRequest]) -> None:
        rows = []
        for request in requests:
            response = np.array([request.row_indices, request.decision_keys], _RESPONSE_TYPE).tobytes()
            if request.first_created_key is not None:
                response += np.array(request.first_created_key, _RESPONSE_TYPE).tobytes()
            rows.append((self._id, request.digest, request.checksum, response))
        self._write_rows(queries.INSERT_REQUESTS, rows)

    def _build_decisions(self, rows: Iterable[tuple[Any, ...]]) -> list[StoredDecision]:
        return list(starmap(StoredDecision, rows))

    def _find_changes(self, keys: Iterable[int]) -> Iterator[tuple[LoggedEvent, str | None]]:
        """Yield each change of these decisions with its metric."""
        return (
            (LoggedEvent(*row[:-1]), row[-1]) for row in self._fetch_matching(queries.SELECT_EVENTS, keys)
        )

    def _write_rows(self, statement: BulkStatement, rows: list[tuple[Any, ...]]) -> None:
        """Execute a write that a group commit may merge with those of other experiments."""
        statement.execute_rows(self._connection, rows)

    def _read_document[T](self, column: str, document_type: type[T]) -> T:
        query = sa.select(experiments.c[column]).where(experiments.c.id == self._id)
        text = self._connection.execute(query).scalar_one()
        return decode_document(text, document_type, self._record.name, column)
