"""The digests of the service's access keys, by role."""

from collections.abc import Mapping

from kuji.experiments.db.database import Database
from kuji.experiments.db.schema import secrets


def read_key_digests(database: Database) -> dict[str, str]:
    with database.begin_read() as connection:
        return {row.name: row.value for row in connection.execute(secrets.select())}


def write_key_digests(database: Database, digests: Mapping[str, str], *, replace: bool) -> list[str]:
    """Store digests by role. Without `replace`, a role keeps the one it has. Return the roles written."""
    with database.begin_write(lock_schema=True) as connection:
        if replace:
            connection.execute(secrets.delete().where(secrets.c.name.in_(digests)))
        existing_roles = {row.name for row in connection.execute(secrets.select())}
        new_roles = [role for role in digests if role not in existing_roles]
        for role in new_roles:
            connection.execute(secrets.insert().values(name=role, value=digests[role]))
    return new_roles
