"""Parses database addresses, and configures SQLite and PostgreSQL connections."""

import os
import re
import sqlite3
import time
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from kuji.errors import KujiError
from kuji.experiments.db.address import is_plain_path

LOCK_TIMEOUT_SECONDS = 120  # to wait for another writer, such as a large batch
WAL_LIMIT_BYTES = 2**24
_CACHE_KIB = 2**13
_BULK_CACHE_KIB = 2**17  # a large batch touches every page of an index
_SCHEME = re.compile(r"(?P<backend>[a-z\d]+)(\+\w+)?:(?=/)", re.IGNORECASE)
_INVALID_ADDRESS_MESSAGE = "db is not a valid URL: write it as postgresql://user:password@host/name"
_SQLITE_SETUP = [
    "PRAGMA synchronous = FULL",
    "PRAGMA fullfsync = ON",
    "PRAGMA secure_delete = ON",
    f"PRAGMA cache_size = -{_CACHE_KIB}",
    f"PRAGMA journal_size_limit = {WAL_LIMIT_BYTES}",
    "PRAGMA wal_autocheckpoint = 0",  # `WriteAheadLog` runs the checkpoints
]
# With these, each side drops a connection after about 10 seconds in which the other host does not respond.
_KEEPALIVE_SETTINGS = {"keepalives_idle": 4, "keepalives_interval": 2, "keepalives_count": 3}
_TCP_TIMEOUT_MILLISECONDS = 10_000
_POSTGRESQL_DEFAULTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": _TCP_TIMEOUT_MILLISECONDS,
    **_KEEPALIVE_SETTINGS,
}
_POSTGRESQL_SETUP = [
    "SELECT set_config('synchronous_commit', 'on', false)"
    " WHERE current_setting('synchronous_commit') = 'off'",
    f"SET lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'",
    f"SET idle_in_transaction_session_timeout = '{LOCK_TIMEOUT_SECONDS}s'",  # releases a hung node's locks
    *(f"SET tcp_{name} = {value}" for name, value in _KEEPALIVE_SETTINGS.items()),
    f"SET tcp_user_timeout = {_TCP_TIMEOUT_MILLISECONDS}",
    # A log grows faster than its statistics are updated, and a plan made for a small table would scan it.
    "SET plan_cache_mode = force_custom_plan",
    "SET enable_seqscan = off",
    "SET enable_hashjoin = off",
    "SET enable_mergejoin = off",
    "SET enable_material = off",
    "SET jit = off",
]


class ParsedAddress(NamedTuple):
    text: str  # an absolute path, or a connection string with its password
    label: str  # without the password
    postgresql_parameters: dict[str, Any] | None = None


def parse_address(address: object) -> ParsedAddress:
    """Convert a path, or any connection string of libpq. No error repeats it, since it may be secret."""
    text = os.fspath(address) if isinstance(address, os.PathLike) else address
    if not isinstance(text, str) or "\0" in text:
        raise KujiError("db must be a file's path or a postgresql:// URL")
    if (isinstance(address, os.PathLike) and ":/" not in text) or is_plain_path(text):
        return _parse_path(text)
    if not (scheme := _SCHEME.match(text)):
        return _parse_connection_string(text)
    backend = scheme["backend"].lower()
    if backend in ("postgres", "postgresql"):
        return _parse_connection_string(f"postgresql:{text[scheme.end() :]}")
    if backend != "sqlite":
        raise KujiError(f"db must be a file or a postgresql:// URL, not a {backend} URL")
    try:
        return _parse_path(sa.make_url(text).database)
    except sa.exc.ArgumentError, ValueError:
        raise KujiError("db is not a valid URL: give the path of the SQLite file") from None


def _parse_path(path: str | None) -> ParsedAddress:
    if not path or path == ":memory:":
        raise KujiError("db must be a file, since an experiment is durable: to stay in memory, use Bandit")
    absolute_path = str(Path(path).expanduser().absolute())
    return ParsedAddress(absolute_path, absolute_path)


def _parse_connection_string(text: str) -> ParsedAddress:
    try:
        from psycopg import ProgrammingError, conninfo
    except ImportError:
        raise KujiError("PostgreSQL needs kuji's extra 'postgres', which installs psycopg") from None
    try:
        parameters = conninfo.conninfo_to_dict(text)
    except ProgrammingError, UnicodeError:
        raise KujiError(f"{_INVALID_ADDRESS_MESSAGE}, or as host=... dbname=...") from None
    user, host, port, name = (str(parameters.get(key) or "") for key in ("user", "host", "port", "dbname"))
    if "://" in text and "@" in host + port + name:
        raise KujiError("db is not a valid URL: write an @ in the password as %40, and a / as %2F")
    if not re.fullmatch(r"[\d,]*", port):
        raise KujiError(_INVALID_ADDRESS_MESSAGE)
    hosts, ports = (host or str(parameters.get("hostaddr") or "")).split(","), port.split(",")
    locations = (
        f"{each}:{each_port}".removesuffix(":")
        for each, each_port in zip(hosts, ports * len(hosts), strict=False)
    )
    label = f"postgresql://{user and f'{user}@'}{','.join(locations)}/{name}"
    return ParsedAddress(text, label, _POSTGRESQL_DEFAULTS | parameters | {"client_encoding": "utf8"})


def create_engine(address: ParsedAddress) -> sa.Engine:
    """Return a connection pool."""
    options: dict[str, Any]
    if address.postgresql_parameters is None:
        url, setup_statements = sa.URL.create("sqlite", database=address.text), _SQLITE_SETUP
        options = {"connect_args": {"timeout": LOCK_TIMEOUT_SECONDS, "isolation_level": None}}
    else:
        url, setup_statements = sa.URL.create("postgresql+psycopg"), [";".join(_POSTGRESQL_SETUP)]
        options = {
            "connect_args": address.postgresql_parameters,
            "pool_pre_ping": True,
            "isolation_level": "READ COMMITTED",
        }
    engine = sa.create_engine(url, hide_parameters=True, max_overflow=-1, pool_use_lifo=True, **options)

    @sa.event.listens_for(engine, "connect")
    def configure_connection(driver_connection: Any, _: object) -> None:
        for statement in setup_statements:
            driver_connection.execute(statement)
        driver_connection.commit()

    return engine


def set_sqlite_cache_size(connection: sa.Connection, *, is_bulk: bool) -> None:
    if connection.info.get("is_bulk", False) != is_bulk:
        connection.info["is_bulk"] = is_bulk
        connection.exec_driver_sql(f"PRAGMA cache_size = -{_BULK_CACHE_KIB if is_bulk else _CACHE_KIB}")


def acquire_sqlite_write_lock(
    driver_connection: sqlite3.Connection, timeout_seconds: float | None = None
) -> None:
    """Poll for the lock. SQLite's busy handler retries only every 100 ms, so a busy writer can starve it."""
    driver_connection.execute("PRAGMA busy_timeout = 0")
    try:
        poll_sqlite_write_lock(driver_connection, timeout_seconds)
    finally:
        driver_connection.execute(f"PRAGMA busy_timeout = {LOCK_TIMEOUT_SECONDS * 1_000}")


def poll_sqlite_write_lock(
    driver_connection: sqlite3.Connection, timeout_seconds: float | None = None
) -> None:
    """Begin a write transaction on a connection whose `busy_timeout` is 0."""
    start_time = time.monotonic()
    while True:
        try:
            driver_connection.execute("BEGIN IMMEDIATE")
            return
        except sqlite3.OperationalError as error:
            elapsed_seconds = time.monotonic() - start_time
            max_seconds = LOCK_TIMEOUT_SECONDS if timeout_seconds is None else timeout_seconds
            if elapsed_seconds >= max_seconds or not is_busy_error(error):
                raise
        time.sleep(0.001 + elapsed_seconds / 1_000)


def is_busy_error(error: sqlite3.Error) -> bool:
    return error.sqlite_errorname.startswith("SQLITE_BUSY")
