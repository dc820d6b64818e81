"""Composes the service's ASGI application from routes and middleware."""

import contextlib
import gc
import sys
from collections.abc import AsyncIterator, Collection, Mapping
from typing import cast

from starlette.convertors import StringConvertor, register_url_convertor
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from kuji.experiments.db.database import Database
from kuji.service.admin_app import create_admin_app
from kuji.service.browser.routes import create_browser_routes
from kuji.service.dashboard.routes import create_dashboard_router
from kuji.service.dashboard.worker import RenderWorker
from kuji.service.demo.page import create_demo_route
from kuji.service.errors import format_error
from kuji.service.middleware.body_keys import BodyKeyMiddleware
from kuji.service.middleware.errors import ErrorMiddleware
from kuji.service.middleware.keys import KeyMiddleware
from kuji.service.middleware.limits import LimitsMiddleware
from kuji.service.middleware.metrics import MetricsMiddleware
from kuji.service.middleware.origins import OriginMiddleware
from kuji.service.routes import client, ofrep
from kuji.service.routes.limited_rewards import LimitedRewardsEndpoint
from kuji.service.routes.router import ClientEndpoint, ClientRoute, ClientRouter
from kuji.service.state import ServiceState

CLIENT_ROUTES = [*client.ROUTES, ofrep.ROUTE]
# Any other path needs the admin key, so a new route is protected by default.
_PUBLIC_PATHS = ("/", "/healthz", "/assets/{name:file_name}")
_ADMIN_METRIC_LABEL = "admin"
_GC_THRESHOLD = 50_000  # more objects than the requests in flight hold, so that collections rarely scan those
# After each system call, the event loop waits this long for the GIL while a report or an erasure computes.
_THREAD_SWITCH_SECONDS = 0.0005


class _FileNameConvertor(StringConvertor):
    regex = r"\w+\.\w+"


register_url_convertor("file_name", _FileNameConvertor())


def create_app(
    db: str | None,
    origins: Collection[str] = (),
    max_amounts: Mapping[str, float] = frozendict(),
    demo_keys: Mapping[str, str] | None = None,
) -> ASGIApp:
    """Return the service for the database at `db`. Pages of `origins` may call the client routes.

    `max_amounts` is from `parse_max_amounts`. With `demo_keys`, the demo's page is served, and shows them.
    """
    state, render_worker = ServiceState(Database(db)), RenderWorker()

    @contextlib.asynccontextmanager
    async def manage_lifespan(_app: object) -> AsyncIterator[None]:
        async with state.run_components():
            gc.freeze()  # otherwise each full collection scans the libraries' objects while requests wait
            gc.set_threshold(_GC_THRESHOLD)
            sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
            with contextlib.closing(render_worker):
                yield

    admin_app = create_admin_app(state, create_dashboard_router(render_worker, db), CLIENT_ROUTES)
    admin_stack = _build_admin_stack(cast(ASGIApp, admin_app), state)
    public_routes = [*create_browser_routes(), *([create_demo_route(demo_keys)] if demo_keys else [])]
    return ClientRouter(
        {
            route.path: build_client_stack(route, state, origins, max_amounts)
            for route in (*CLIENT_ROUTES, ofrep.BULK_ROUTE)
        },
        # This router also runs the lifespan, so the middleware sees nothing but requests.
        default=Router(public_routes, default=admin_stack, redirect_slashes=False, lifespan=manage_lifespan),
    )


def build_client_stack(
    route: ClientRoute,
    state: ServiceState,
    origins: Collection[str],
    max_amounts: Mapping[str, float] = frozendict(),
) -> ASGIApp:
    """Wrap a client route in its middleware, from the innermost to the outermost."""
    app: ASGIApp = ClientEndpoint(route.handler, state)
    if route.handler is client.record_rewards:
        app = LimitedRewardsEndpoint(state, max_amounts)
    app = LimitsMiddleware(app, state.in_flight)
    app = KeyMiddleware(app, state.monitor, required_role="client")
    app = BodyKeyMiddleware(app, state.in_flight)
    app = ErrorMiddleware(app, route.format_error, state.monitor, is_streaming=False)
    app = OriginMiddleware(app, origins, route.format_error)
    return MetricsMiddleware(app, route.metric_label)


def _build_admin_stack(admin_app: ASGIApp, state: ServiceState) -> ASGIApp:
    """Like `build_client_stack`, but it allows no other origin, and the public paths need no key."""
    app: ASGIApp = LimitsMiddleware(admin_app, state.in_flight)
    app = KeyMiddleware(app, state.monitor, required_role="admin")
    app = Router([Route(path, admin_app) for path in _PUBLIC_PATHS], redirect_slashes=False, default=app)
    app = ErrorMiddleware(app, format_error, state.monitor, is_streaming=True)
    app = OriginMiddleware(app, (), format_error)
    return MetricsMiddleware(app, _ADMIN_METRIC_LABEL)
