"""Reads headers and sends JSON at the ASGI level, without request and response objects."""

from collections.abc import Mapping

import msgspec
from starlette.types import Scope, Send

_HEADERS_SCOPE_KEY = "kuji.headers"
_JSON_CONTENT_TYPE = (b"content-type", b"application/json")
_encode_json = msgspec.json.Encoder().encode


def get_headers(scope: Scope) -> dict[bytes, bytes]:
    """Return the request's headers by lowercase name. The result is cached in `scope`."""
    headers: dict[bytes, bytes] | None = scope.get(_HEADERS_SCOPE_KEY)
    if headers is None:
        headers = scope[_HEADERS_SCOPE_KEY] = dict(scope["headers"])
    return headers


async def send_json(send: Send, status: int, body: object, headers: Mapping[str, str] | None = None) -> None:
    content = _encode_json(body)
    raw_headers = [_JSON_CONTENT_TYPE, (b"content-length", b"%d" % len(content))]
    if headers:
        raw_headers += [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": raw_headers})
    await send({"type": "http.response.body", "body": content})
