"""`ClientRouter`: dispatches the client routes.

They bypass Litestar, whose own work would add about half to the CPU time of a request.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from kuji.service.asgi import get_headers, send_json
from kuji.service.errors import ErrorFormatter, HTTPError, format_error
from kuji.service.schemas import ErrorResponse
from kuji.service.state import ServiceState

_MAX_CACHED_PATHS = 1_024
_MAX_CACHED_PATH_LENGTH = 256  # bounds the memory that unauthenticated requests can occupy

type ClientHandler = Callable[[ServiceState, str, bytes, str | None], Awaitable[object]]
"""It takes the state, the experiment's name, the body and the idempotency key."""


@dataclass(frozen=True, kw_only=True)
class ClientRoute:
    """A POST route that the client key may call. The handler's docstring is its OpenAPI description."""

    path: str  # a Starlette path template with the parameter `name`
    handler: ClientHandler
    operation_id: str
    metric_label: str
    request_type: Any
    response_type: Any
    error_type: Any = ErrorResponse
    format_error: ErrorFormatter = format_error
    accepts_idempotency_key: bool = False


@dataclass(slots=True)
class ClientEndpoint:
    """Adapts a handler to ASGI. It expects the whole body in one message, as `LimitsMiddleware` sends it."""

    handler: ClientHandler
    state: ServiceState

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            raise HTTPError(405, "use POST", {"allow": "POST"})
        body = (await receive())["body"]
        raw_key = get_headers(scope).get(b"idempotency-key")
        idempotency_key = None if raw_key is None else raw_key.decode("latin-1")
        response = await self.handler(self.state, scope["path_params"].get("name", ""), body, idempotency_key)
        await send_json(send, 200, response)


class _RouteMatch(NamedTuple):
    app: ASGIApp
    path_parameters: Mapping[str, str]


class ClientRouter:
    """Sends each client route's path to its application, and all other requests and events to `default`.

    A path may have a trailing slash. Any method matches, so that a route's middleware handles preflights,
    and checks the key before the method.
    """

    def __init__(self, apps_by_path: Mapping[str, ASGIApp], default: ASGIApp) -> None:
        self._default = default
        self._routes = [
            Route(path + suffix, app) for suffix in ("", "/") for path, app in apps_by_path.items()
        ]
        # Starlette's `Router` searches on every request; benchmarks/service_overhead.py shows the cost.
        self._match_cached_path = functools.lru_cache(_MAX_CACHED_PATHS)(self._match_path)

    @inspect.markcoroutinefunction  # servers use this to detect an ASGI 3 application
    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        app = self._default
        if scope["type"] == "http":
            path = scope["path"]
            match_path = self._match_cached_path if len(path) <= _MAX_CACHED_PATH_LENGTH else self._match_path
            app, scope["path_params"] = match_path(path)
        return app(scope, receive, send)

    def _match_path(self, path: str) -> _RouteMatch:
        for route in self._routes:
            match, child_scope = route.matches({"type": "http", "path": path})
            if match is Match.FULL:
                return _RouteMatch(route.app, frozendict(child_scope["path_params"]))
        return _RouteMatch(self._default, frozendict({}))
