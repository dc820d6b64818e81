"""Alembic's entry point, which `upgrade_schema` runs."""

from alembic import context

from kuji.experiments.db.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
