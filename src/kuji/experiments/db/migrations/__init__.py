"""Alembic migrations, which `Database` runs when it finds an older schema."""

import threading

import sqlalchemy as sa
lazy from alembic import command, config

from kuji.experiments.db.schema import SCHEMA_VERSION, metadata

VERSION_TABLE = "kuji_version"
_version_table = sa.Table(  # as Alembic defines it
    VERSION_TABLE,
    sa.MetaData(),
    sa.Column("version_num", sa.String(32), nullable=False),
    sa.PrimaryKeyConstraint("version_num", name=f"{VERSION_TABLE}_pkc"),
)
_alembic_lock = threading.Lock()  # Alembic's context is a module global


def read_schema_version(connection: sa.Connection) -> int:
    """Return 0 if the database has no kuji schema."""
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return 0
    return int(connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}")) or 0)


def upgrade_schema(connection: sa.Connection) -> None:
    """Create the schema or run the outstanding migrations, within the connection's transaction."""
    version = read_schema_version(connection)
    if version == 0:  # Alembic is slow to load, and a test checks that its migrations give the same tables
        metadata.create_all(connection, checkfirst=False)
        _version_table.create(connection, checkfirst=True)
        connection.execute(_version_table.insert().values(version_num=str(SCHEMA_VERSION)))
    elif version < SCHEMA_VERSION:
        run_migrations(connection)


def run_migrations(connection: sa.Connection) -> None:
    alembic_config = config.Config(attributes={"connection": connection})
    alembic_config.set_main_option("script_location", "kuji.experiments.db:migrations")
    with _alembic_lock:
        command.upgrade(alembic_config, "head")
