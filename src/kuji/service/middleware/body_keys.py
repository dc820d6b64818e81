"""Accepts the key in the body, for browsers: `sendBeacon` sets no headers, and a header costs a preflight."""

from collections.abc import Awaitable

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kuji.service.asgi import get_headers
from kuji.service.errors import HTTPError
from kuji.service.middleware.limits import InFlightTotals, LimitsMiddleware

MAX_BODY_BYTES = 64 * 2**10  # it is read before authentication. Browsers limit a beacon to the same size
_HEADERS_BY_FIELD = {"key": (b"authorization", b"Bearer "), "idempotency_key": (b"idempotency-key", b"")}
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class BodyKeyMiddleware:
    """Moves the fields `key` and `idempotency_key` of a text/plain JSON object to their headers."""

    def __init__(self, app: ASGIApp, in_flight: InFlightTotals) -> None:
        self._app = app
        self._buffering_app = LimitsMiddleware(self._move_fields_to_headers, in_flight)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        headers = get_headers(scope)
        has_body_key = (
            b"authorization" not in headers
            and headers.get(b"content-type", b"").startswith(b"text/plain")
            and 0 < int(headers.get(b"content-length", 0)) <= MAX_BODY_BYTES
        )
        return (self._buffering_app if has_body_key else self._app)(scope, receive, send)

    async def _move_fields_to_headers(self, scope: Scope, receive: Receive, send: Send) -> None:
        message = await receive()
        try:
            fields = _decode_object(message["body"])
            for name, (header, prefix) in _HEADERS_BY_FIELD.items():
                if name in fields:
                    value = msgspec.json.decode(fields.pop(name), type=str)
                    get_headers(scope)[header] = prefix + value.encode()
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            raise HTTPError(
                401, "without an Authorization header, the body must be a JSON object with a string key"
            ) from None
        pending_messages = [{**message, "body": msgspec.json.encode(fields)}]

        async def replay_body() -> Message:
            return pending_messages.pop() if pending_messages else await receive()

        await self._app(scope, replay_body, send)
