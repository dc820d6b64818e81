"""Database addresses. This module imports no driver, so that it is fast to load."""

import os
import re

DEFAULT_ADDRESS = "kuji.db"
# A URL, or libpq's keyword form. A path that only contains an equals sign, like date=1/kuji.db, is neither.
_SERVER_ADDRESS = re.compile(
    r"://|^postgres\w*:|\bpassword ?=|(^|\s)(host|hostaddr|port|dbname|user|service)\s*=", re.IGNORECASE
)

type Address = str | os.PathLike[str] | None


def is_plain_path(address: str) -> bool:
    return not _SERVER_ADDRESS.search(address)


def get_default_address() -> str:
    return os.environ.get("KUJI_DB") or DEFAULT_ADDRESS
