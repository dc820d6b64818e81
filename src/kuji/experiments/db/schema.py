"""The tables. docs/formats.md describes them; a change needs a migration and a new `SCHEMA_VERSION`."""

from typing import Any

import sqlalchemy as sa

from kuji.experiments.db.records import ACTIVE

SCHEMA_VERSION = 2
SNAPSHOT_KINDS = ("model", "report")
METRIC_SNAPSHOT_KINDS = ("guardrails",)  # only for an experiment with metrics
HEAD_COUNTERS = (
    *("revision", "generation", "last_key", "decisions", "changes"),
    *("cancelled", "late", "duplicate", "unknown"),
)

metadata = sa.MetaData()


def _define_table(name: str, *columns: sa.Column[Any]) -> sa.Table:
    """Define a table that all experiments share, clustered by experiment."""
    experiment = sa.Column("experiment", sa.Integer, primary_key=True)
    return sa.Table(name, metadata, experiment, *columns, sqlite_with_rowid=False)


def _define_partial_index(name: str, predicate: sa.ColumnElement[bool], *columns: sa.Column[Any]) -> None:
    sa.Index(name, *columns, sqlite_where=predicate, postgresql_where=predicate)


experiments = sa.Table(
    "kuji_experiments",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("created", sa.BigInteger, nullable=False),
    sa.Column("salt", sa.BigInteger, nullable=False),
    sa.Column("settings", sa.Text, nullable=False),
    sa.Column("lineup", sa.Text, nullable=False),  # the `ExperimentState`
    sa.Column("history", sa.Text, nullable=False),
    sqlite_autoincrement=True,  # a deleted experiment's id is never used again
)
heads = sa.Table(
    "kuji_heads",
    metadata,
    sa.Column("experiment", sa.Integer, primary_key=True, autoincrement=False),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in HEAD_COUNTERS),
)
snapshots = sa.Table(
    "kuji_snapshots",
    metadata,
    sa.Column("experiment", sa.Integer, primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary),
)
secrets = sa.Table(
    "kuji_secrets",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)
# These two are empty except during a stepped transaction on SQLite: see `leases`.
leases = sa.Table(
    "kuji_leases",
    metadata,
    sa.Column("experiment", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("token", sa.BigInteger, nullable=False),
    sqlite_with_rowid=False,
)
rollback_steps = _define_table(
    "kuji_rollback_steps",
    sa.Column("token", sa.BigInteger, primary_key=True),
    sa.Column("step", sa.Integer, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

decisions = _define_table(
    "kuji_decisions",
    sa.Column("key", sa.BigInteger, primary_key=True),
    sa.Column("number", sa.BigInteger, nullable=False),
    sa.Column("time", sa.BigInteger),
    sa.Column("unit", sa.Text),
    sa.Column("context", sa.Text),
    sa.Column("arm", sa.Integer, nullable=False),
    sa.Column("probability", sa.Double, nullable=False),
    sa.Column("eligible", sa.LargeBinary, nullable=False),
    sa.Column("probabilities", sa.LargeBinary),
    sa.Column("distribution", sa.BigInteger),
    sa.Column("status", sa.SmallInteger, nullable=False, server_default=sa.text(str(ACTIVE))),
    sa.Column("reward", sa.Double),
    sa.Column("late_reward", sa.Double),
    sa.Column("holdout", sa.Boolean),
    sa.Column("holdout_share", sa.Double),
    sa.Column("holdout_bucket", sa.SmallInteger),
    sa.Column("ranking", sa.BigInteger),
    sa.Column("slot_count", sa.SmallInteger),
    sa.Column("slot", sa.SmallInteger),
    sa.Column("slot_weight", sa.Double),
    sa.Column("neighbours", sa.LargeBinary),
    sa.Column("item", sa.BigInteger),
)
_define_partial_index("kuji_units", decisions.c.unit.is_not(None), *decisions.c["experiment", "unit", "key"])
_define_partial_index("kuji_times", decisions.c.time.is_not(None), *decisions.c["experiment", "time", "key"])

changes = _define_table(
    "kuji_changes",
    sa.Column("sequence", sa.BigInteger, primary_key=True),
    sa.Column("decision", sa.BigInteger, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("import_id", sa.Integer),
    sa.Column("event", sa.Text),
    sa.Column("at", sa.BigInteger),
    sa.Column("value", sa.Double),
    sa.Column("status", sa.Text),
    sa.Column("outcomes", sa.SmallInteger, nullable=False),
    *(
        sa.Column(name, sa.Double, nullable=False)
        for name in ("old_reward", "old_late_reward", "new_reward", "new_late_reward")
    ),
    sa.Column("metric", sa.Text),
    *(sa.Column(name, sa.BigInteger) for name in ("time", "last_key")),
)
sa.Index("kuji_changed_decisions", *changes.c["experiment", "decision"])

requests = _define_table(
    "kuji_requests",
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("checksum", sa.BigInteger, nullable=False),
    sa.Column("answer", sa.LargeBinary, nullable=False),
)
batches = _define_table(
    "kuji_batches",
    sa.Column("last_key", sa.BigInteger, primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
)
imports = _define_table(
    "kuji_imports",
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("time", sa.BigInteger, nullable=False),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("kind", "source", "digest")),
    *(
        sa.Column(name, sa.BigInteger, nullable=False)
        for name in ("row_count", "counted", "late", "cancelled", "duplicate", "unknown")
    ),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("first_sequence", "last_sequence")),
    sa.Column("undone", sa.BigInteger),
    sa.Column("metric", sa.Text),
    *(sa.Column(name, sa.LargeBinary, nullable=False) for name in ("unknown_rows", "zero_keys")),
)
metric_values = _define_table(
    "kuji_metric_values",
    sa.Column("decision", sa.BigInteger, primary_key=True),
    sa.Column("metric", sa.Text, primary_key=True),
    *(sa.Column(name, sa.Double, nullable=False) for name in ("value", "late_value")),
)
revisions = _define_table(
    "kuji_revisions",
    sa.Column("revision", sa.BigInteger, primary_key=True),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("time", "decisions")),
    sa.Column("differences", sa.Text, nullable=False),
)

# On SQLite these two keep their row ids: without them, a row above 1 KB would take a whole page.
candidates = sa.Table(
    "kuji_candidates",
    metadata,
    sa.Column("experiment", sa.Integer, primary_key=True),
    sa.Column("id", sa.BigInteger, primary_key=True),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "digest")),
    sa.Column("attributes", sa.LargeBinary, nullable=False),
)
sa.Index("kuji_candidate_digests", *candidates.c["experiment", "digest"], unique=True)
candidate_lists = sa.Table(
    "kuji_candidate_lists",
    metadata,
    sa.Column("experiment", sa.Integer, primary_key=True),
    sa.Column("key", sa.BigInteger, primary_key=True),
    sa.Column("names", sa.Text),
    sa.Column("names_key", sa.BigInteger),
    sa.Column("probabilities", sa.LargeBinary, nullable=False),
)
