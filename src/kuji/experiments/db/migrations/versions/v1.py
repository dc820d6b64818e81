"""The tables that all experiments share."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "kuji_experiments",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False, unique=True),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("created", "salt")),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("settings", "lineup", "history")),
        sqlite_autoincrement=True,
    )
    counters = ["revision", "generation", "last_key", "decisions", "changes"]
    counters += ["cancelled", "late", "duplicate", "unknown"]
    op.create_table(
        "kuji_heads",
        sa.Column("experiment", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counters),
    )
    op.create_table(
        "kuji_snapshots",
        sa.Column("experiment", sa.Integer, primary_key=True),
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("data", sa.LargeBinary),
    )
    op.create_table(
        "kuji_secrets",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
