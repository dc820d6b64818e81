"""`Status`: an experiment's settings, state and counters. Its declared names are the keys of JSON output."""

import datetime as dt
from typing import Literal

import msgspec
from msgspec import field

from kuji.errors import DamagedRecordError, NotFoundError
from kuji.experiments import times
from kuji.experiments.db import catalog
from kuji.experiments.db.database import Connection, Database
from kuji.experiments.db.records import ExperimentRecord
from kuji.experiments.holdout import Holdout
from kuji.experiments.metrics import Metric
from kuji.experiments.revisions import Change
from kuji.experiments.store import ExperimentStore
from kuji.experiments.transaction import Transaction
from kuji.features.attributes import ArmName, Attributes
from kuji.features.schema import Schema


class ArmStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    """One arm of an experiment.

    Attributes:
        name: Its name.
        attributes: Its attribute values.
        cap: Its maximum number of decisions, or None.
        live: False if it is retired.
        stopped: Why a guardrail has stopped it, or None, which JSON omits. It then gets no decisions.
    """

    name: ArmName = field(name="name")
    attributes: Attributes = field(name="attributes")
    cap: int | None = field(name="cap")
    live: bool = field(name="live")
    stopped: str | None = field(name="stopped", default=None)


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """An experiment at one point in time, as `Experiment.status` and `Experiment.all` return it.

    Attributes:
        name: Its name.
        state: "running", "paused" or "finished". In `Experiment.all`, also "damaged" if its stored settings
            cannot be read; then only `name` and `created` are known.
        final: The arm on which it is finished, or None.
        created: When it was created, in UTC.
        arms: All arms, retired ones included. With candidates, those that were capped, retired or stopped.
        attributes: If each request gives its candidates, each attribute's kind or vector's length, else None.
        context: Each context field's kind, or a vector's length.
        reward: "binary" or "amount".
        minimize: Whether a lower reward is better.
        metrics: Each metric's `type`, `minimize` and `guardrail`, by name.
        holdout: The holdout's `arm` and `share`, or None.
        policy: The policy's text form.
        window: The reward window, such as "2d".
        sticky: Whether a unit keeps its decision, or for how long.
        decisions: The number of decisions, including cancelled and erased ones.
        pending: The number of decisions whose windows are open.
        cancelled: The number of cancelled decisions.
        late: The number of rewards that happened after their windows.
        duplicate: The number of repeated rewards and cancellations.
        unknown: The number of rewards and cancellations that matched no decision.
        closes: When the last open window closes, or None if no decision is pending.
    """

    name: str = field(name="name")
    state: Literal["running", "paused", "finished", "damaged"] = field(name="state")
    final: ArmName | None = field(name="final")
    created: dt.datetime = field(name="created")
    arms: list[ArmStatus] = field(name="arms")
    attributes: Schema | None = field(name="attributes", default=None)
    context: Schema | int = field(name="context")
    reward: str = field(name="reward")
    minimize: bool = field(name="minimize", default=False)
    metrics: dict[str, Metric] = field(name="metrics", default_factory=dict)
    holdout: Holdout | None = field(name="holdout", default=None)
    policy: str = field(name="policy")
    window: str = field(name="window")
    sticky: bool | str = field(name="sticky")
    decisions: int = field(name="decisions")
    pending: int = field(name="pending")
    cancelled: int = field(name="cancelled")
    late: int = field(name="late")
    duplicate: int = field(name="duplicate")
    unknown: int = field(name="unknown")
    closes: dt.datetime | None = field(name="closes")

    def get_tallies(self) -> dict[str, int]:
        """Return the counters that `Report.tallies` shows, by name."""
        return {
            "pending": self.pending,
            "cancelled": self.cancelled,
            "late": self.late,
            "duplicate": self.duplicate,
            "unknown": self.unknown,
        }


def read_changes(store: ExperimentStore) -> list[Change]:
    """Return the changes of settings and the stops, oldest first."""
    store.record_stops()
    with store.begin_read() as transaction:
        return transaction.repository.read_setting_changes()


def read_all_statuses(database: Database) -> list[Status]:
    """Return every experiment's status, oldest first, from one read transaction."""
    with database.begin_read() as connection:
        return [
            _read_listed_status(database, connection, entry) for entry in catalog.read_entries(connection)
        ]


def _read_listed_status(database: Database, connection: Connection, entry: catalog.CatalogEntry) -> Status:
    try:
        store = ExperimentStore(database, entry.decode_record())
        transaction = store.open_transaction(connection, lock=False)
        transaction.experiment_state = store.compute_guarded_state(transaction)
        return read_status(store.record, transaction)
    except DamagedRecordError, NotFoundError:
        return Status(
            name=entry.name,
            state="damaged",
            final=None,
            created=times.to_datetime(entry.created_at),
            arms=[],
            context={},
            reward="",
            policy="",
            window="",
            sticky=False,
            decisions=0,
            pending=0,
            cancelled=0,
            late=0,
            duplicate=0,
            unknown=0,
            closes=None,
        )


def _get_closing_time(transaction: Transaction) -> dt.datetime:
    [last_decision] = transaction.repository.find_decisions([transaction.head.last_key])
    return times.to_datetime(transaction.get_deadline(last_decision))


def read_status(record: ExperimentRecord, transaction: Transaction) -> Status:
    settings, head, state = record.settings, transaction.head, transaction.experiment_state
    pending_count = transaction.repository.count_pending(head, transaction.last_closed_key)
    sticky = settings.sticky
    return Status(
        name=record.name,
        state=state.phase,
        final=state.final_arm_name,
        created=times.to_datetime(record.created_at),
        arms=[
            ArmStatus(arm.name, arm.attributes, arm.cap, arm.is_live, state.stop_reasons.get(str(arm.name)))
            for arm in state.arms
        ],
        attributes=settings.spec.attributes if state.has_candidates else None,
        context=settings.spec.context,
        reward=settings.spec.reward,
        minimize=settings.spec.minimize,
        metrics=dict(state.metrics),
        holdout=state.holdout,
        policy=state.get_policy(settings),
        window=times.format_duration(settings.window),
        sticky=sticky if isinstance(sticky, bool) else times.format_duration(sticky),
        decisions=head.decision_count,
        pending=pending_count,
        cancelled=head.cancelled_count,
        late=head.late_count,
        duplicate=head.duplicate_count,
        unknown=head.unknown_count,
        closes=_get_closing_time(transaction) if pending_count else None,
    )
