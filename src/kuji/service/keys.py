"""The admin key and the client key. Only their digests are stored, and the environment overrides those."""

import hashlib
import os
import secrets
from collections.abc import Iterable
from typing import Literal

from kuji.errors import KujiError
from kuji.experiments.db.database import Database
from kuji.experiments.db.key_digests import read_key_digests, write_key_digests

type Role = Literal["admin", "client"]

ROLES: tuple[Role, ...] = ("admin", "client")
ENVIRONMENT_VARIABLES: dict[Role, str] = {"admin": "KUJI_ADMIN_KEY", "client": "KUJI_CLIENT_KEY"}
_MIN_KEY_LENGTH = 16


def compute_digest(key: bytes) -> str:
    """A fast hash suffices for random keys, and a lookup by digest leaks nothing through timing."""
    return hashlib.sha256(key).hexdigest()


def read_roles_by_digest(database: Database) -> dict[str, Role]:
    digests = read_key_digests(database)
    digests |= {role: compute_digest(os.fsencode(key)) for role, key in _read_environment_keys().items()}
    return {digests[role]: role for role in ROLES if role in digests}


def generate_missing_keys(database: Database) -> dict[Role, str]:
    """Generate and return keys for the roles that have none.

    Raises:
        KujiError: The keys in the environment are equal, or too short.
    """
    environment_keys = _read_environment_keys()
    if len(set(environment_keys.values())) < len(environment_keys):
        raise KujiError("KUJI_ADMIN_KEY and KUJI_CLIENT_KEY must differ")
    for role, key in environment_keys.items():
        if len(key) < _MIN_KEY_LENGTH:  # also on loopback, which a proxy may expose
            raise KujiError(f"{ENVIRONMENT_VARIABLES[role]} needs at least {_MIN_KEY_LENGTH} characters")
    return _generate_keys(database, [role for role in ROLES if role not in environment_keys], replace=False)


def rotate_keys(database: Database, roles: Iterable[Role]) -> dict[Role, str]:
    """Replace the stored keys of `roles`, and return the new ones.

    Raises:
        KujiError: The environment overrides one of them.
    """
    roles, environment_keys = list(roles), _read_environment_keys()
    for role in roles:
        if role in environment_keys:
            raise KujiError(
                f"{ENVIRONMENT_VARIABLES[role]} is set, and overrides the stored key in any server that has "
                "it: change it there, or unset it to rotate the stored key"
            )
    return _generate_keys(database, roles, replace=True)


def _generate_keys(database: Database, roles: list[Role], *, replace: bool) -> dict[Role, str]:
    keys = {role: f"kuji_{role}_{secrets.token_hex(20)}" for role in roles}
    digests: dict[str, str] = {role: compute_digest(key.encode()) for role, key in keys.items()}
    written_roles = write_key_digests(database, digests, replace=replace)
    return {role: key for role, key in keys.items() if role in written_roles}


def _read_environment_keys() -> dict[Role, str]:
    keys = {role: os.environ.get(variable, "").strip() for role, variable in ENVIRONMENT_VARIABLES.items()}
    return {role: key for role, key in keys.items() if key}
