"""Moves each experiment's tables into shared ones, and adds imports, batches, metrics and candidates."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_REWARD_COLUMNS = ("old_reward", "old_late_reward", "new_reward", "new_late_reward")
_DECISION_COLUMNS = (
    "key, number, unit, context, arm, probability, eligible, probabilities, status, reward, late_reward"
)
_COPY_STATEMENTS = (
    f"""
    INSERT INTO kuji_decisions (experiment, {_DECISION_COLUMNS})
    SELECT {{id}}, {_DECISION_COLUMNS} FROM kuji_{{id}}_decisions ORDER BY key
    """,
    # Schema 1 has no kinds and values, but they follow from the outcome before and after the change.
    # A change that leaves the reward equal is a timely click that replaced a late one.
    f"""
    INSERT INTO kuji_changes (experiment, sequence, decision, kind, event, at, value, status,
        outcomes, {", ".join(_REWARD_COLUMNS)})
    SELECT {{id}}, sequence, decision,
        CASE WHEN outcomes = 0 THEN 'reward' WHEN d.status = 2 THEN 'erase' ELSE 'cancel' END,
        event, at,
        CASE WHEN outcomes <> 0 OR d.status >= 2 THEN NULL
            WHEN new_reward = old_reward AND new_late_reward <> old_late_reward THEN new_reward
            ELSE new_reward - old_reward END,
        CASE WHEN outcomes <> 0 THEN CASE WHEN d.status <> 2 THEN 'cancelled' END
            WHEN new_reward = old_reward AND new_late_reward <> old_late_reward THEN 'duplicate'
            WHEN new_late_reward <> old_late_reward THEN 'late' ELSE 'counted' END,
        outcomes, {", ".join(_REWARD_COLUMNS)}
    FROM kuji_{{id}}_changes LEFT JOIN kuji_{{id}}_decisions d ON d.key = decision ORDER BY sequence
    """,
    "INSERT INTO kuji_requests SELECT {id}, digest, checksum, answer FROM kuji_{id}_requests",
    # The keys of a batch are consecutive.
    """
    INSERT INTO kuji_batches SELECT {id}, max(key), count(*) FROM kuji_{id}_decisions
    GROUP BY key - number HAVING count(*) > 1
    """,
)


def upgrade() -> None:
    connection = op.get_bind()
    if connection.dialect.name == "postgresql":
        op.execute("LOCK TABLE kuji_heads IN EXCLUSIVE MODE")  # excludes the writers of an older release
    _create_log_tables()
    _create_auxiliary_tables()
    for experiment_id in connection.scalars(sa.text("SELECT id FROM kuji_experiments ORDER BY id")).all():
        for statement in _COPY_STATEMENTS:
            op.execute(statement.format(id=experiment_id))
        for suffix in ("decisions", "changes", "requests"):
            op.drop_table(f"kuji_{experiment_id}_{suffix}")
    for name, column in (("kuji_units", "unit"), ("kuji_times", "time")):
        predicate = sa.text(f"{column} IS NOT NULL")
        columns = ["experiment", column, "key"]
        op.create_index(name, "kuji_decisions", columns, sqlite_where=predicate, postgresql_where=predicate)
    op.create_index("kuji_changed_decisions", "kuji_changes", ["experiment", "decision"])


def _create_log_tables() -> None:
    _create_table(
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
        sa.Column("status", sa.SmallInteger, nullable=False, server_default=sa.text("0")),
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
    _create_table(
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
        *_define_required_columns(sa.Double, *_REWARD_COLUMNS),
        sa.Column("metric", sa.Text),
        sa.Column("time", sa.BigInteger),
        sa.Column("last_key", sa.BigInteger),
    )
    _create_table(
        "kuji_requests",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("checksum", sa.BigInteger, nullable=False),
        sa.Column("answer", sa.LargeBinary, nullable=False),
    )
    _create_table(
        "kuji_batches",
        sa.Column("last_key", sa.BigInteger, primary_key=True),
        sa.Column("size", sa.BigInteger, nullable=False),
    )
    counters = "row_count", "counted", "late", "cancelled", "duplicate", "unknown"
    _create_table(
        "kuji_imports",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("time", sa.BigInteger, nullable=False),
        *_define_required_columns(sa.Text, "kind", "source", "digest"),
        *_define_required_columns(sa.BigInteger, *counters, "first_sequence", "last_sequence"),
        sa.Column("undone", sa.BigInteger),
        sa.Column("metric", sa.Text),
        *_define_required_columns(sa.LargeBinary, "unknown_rows", "zero_keys"),
    )


def _create_auxiliary_tables() -> None:
    op.create_table(
        "kuji_leases",
        sa.Column("experiment", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("token", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    _create_table(
        "kuji_rollback_steps",
        sa.Column("token", sa.BigInteger, primary_key=True),
        sa.Column("step", sa.Integer, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    _create_table(
        "kuji_metric_values",
        sa.Column("decision", sa.BigInteger, primary_key=True),
        sa.Column("metric", sa.Text, primary_key=True),
        *_define_required_columns(sa.Double, "value", "late_value"),
    )
    _create_table(
        "kuji_revisions",
        sa.Column("revision", sa.BigInteger, primary_key=True),
        *_define_required_columns(sa.BigInteger, "time", "decisions"),
        sa.Column("differences", sa.Text, nullable=False),
    )
    op.create_table(
        "kuji_candidates",
        sa.Column("experiment", sa.Integer, primary_key=True),
        sa.Column("id", sa.BigInteger, primary_key=True),
        *_define_required_columns(sa.Text, "name", "digest"),
        sa.Column("attributes", sa.LargeBinary, nullable=False),
    )
    op.create_index("kuji_candidate_digests", "kuji_candidates", ["experiment", "digest"], unique=True)
    op.create_table(
        "kuji_candidate_lists",
        sa.Column("experiment", sa.Integer, primary_key=True),
        sa.Column("key", sa.BigInteger, primary_key=True),
        sa.Column("names", sa.Text),
        sa.Column("names_key", sa.BigInteger),
        sa.Column("probabilities", sa.LargeBinary, nullable=False),
    )


def _create_table(name: str, *columns: sa.Column[Any]) -> None:
    experiment = sa.Column("experiment", sa.Integer, primary_key=True)
    op.create_table(name, experiment, *columns, sqlite_with_rowid=False)


def _define_required_columns(column_type: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=False) for name in names]
