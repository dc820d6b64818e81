"""Maps errors to HTTP statuses, headers and messages."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from kuji.errors import ConflictError, DamagedRecordError, KujiError, NotFoundError, StorageError
from kuji.service.schemas import ErrorResponse

INTERNAL_ERROR_MESSAGE = "something went wrong in the server"
_STATUS_BY_ERROR_TYPE = {NotFoundError: 404, ConflictError: 409, DamagedRecordError: 500, StorageError: 503}
_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class HTTPError(KujiError):
    """An error with an explicit status, for conditions that exist only in the service."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}


class FormattedError(NamedTuple):
    status: int
    body: msgspec.Struct
    headers: dict[str, str]


type ErrorFormatter = Callable[[KujiError, Mapping[str, str]], FormattedError]
"""It takes the error and the request's path parameters."""


def format_error(error: KujiError, _path_parameters: Mapping[str, str]) -> FormattedError:
    """The `ErrorFormatter` of every route but OpenFeature's."""
    if isinstance(error, HTTPError):
        status, headers = error.status, dict(error.headers)
    else:
        status, headers = (
            next((code for kind, code in _STATUS_BY_ERROR_TYPE.items() if isinstance(error, kind)), 400),
            {},
        )
    body = ErrorResponse(get_public_message(error))
    return FormattedError(status, body, headers | _HEADERS_BY_STATUS.get(status, {}))


def get_public_message(error: KujiError) -> str:
    """Return the message for clients: valid UTF-8, without the database's address or error text."""
    if isinstance(error, StorageError):
        return "the database is unavailable: try again"
    return str(error).encode(errors="replace").decode()
