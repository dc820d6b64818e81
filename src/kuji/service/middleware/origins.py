"""Cross-origin requests: CORS for the allowed origins, and 403 for all others."""

from collections.abc import Awaitable, Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kuji.service.asgi import get_headers, send_json
from kuji.service.errors import ErrorFormatter, HTTPError

_PREFLIGHT_MAX_AGE_SECONDS = 7200
_DEFAULT_HEADER_NAMES = b"authorization, content-type, idempotency-key"
_REJECTION_MESSAGE = "requests from this origin are refused: --origin opens the client routes to a site"


class OriginMiddleware:
    """Applies Starlette's CORS to `allowed_origins`, and rejects other cross-origin requests.

    CORS alone only hides the response, so a cross-site form would still be executed. This middleware wraps
    `ErrorMiddleware`, so that error responses get CORS headers too.
    """

    def __init__(self, app: ASGIApp, allowed_origins: Collection[str], format_error: ErrorFormatter) -> None:
        self._app, self._format_error = app, format_error
        self._cors = CORSMiddleware(
            app,
            allow_origins=frozenset(allowed_origins),
            allow_methods=["POST"],
            allow_headers=["*"],  # a page's tracing library adds headers such as traceparent
            expose_headers=["retry-after"],
            max_age=_PREFLIGHT_MAX_AGE_SECONDS,
        )

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        headers = get_headers(scope)
        if b"origin" not in headers:
            return self._app(scope, receive, send)
        origin = headers[b"origin"].decode("latin-1")
        if self._cors.is_allowed_origin(origin):
            if scope["method"] != "OPTIONS":
                return self._cors(scope, receive, send)
            # Every preflight gets 200. The browser compares the allowed method with that of its request.
            header_names = headers.get(b"access-control-request-headers", _DEFAULT_HEADER_NAMES)
            preflight_headers = Headers(
                {
                    "origin": origin,
                    "access-control-request-method": "POST",
                    "access-control-request-headers": header_names.decode("latin-1"),
                }
            )
            return self._cors.preflight_response(preflight_headers)(scope, receive, send)
        if _is_same_origin(headers):
            return self._app(scope, receive, send)
        response = self._format_error(HTTPError(403, _REJECTION_MESSAGE), scope["path_params"])
        return send_json(send, response.status, response.body, response.headers)


def _is_same_origin(headers: dict[bytes, bytes]) -> bool:
    """A proxy may rewrite `Host`. `Sec-Fetch-Site` is set by the browser, and a page cannot forge it."""
    origin_host = headers[b"origin"].partition(b"://")[2]
    return origin_host == headers.get(b"host") or headers.get(b"sec-fetch-site") == b"same-origin"
