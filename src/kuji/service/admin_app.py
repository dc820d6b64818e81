"""The Litestar application: the admin routes, monitoring, the OpenAPI document and the dashboard."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from litestar import Litestar, Request, Response, Router, get
from litestar.exceptions import HTTPException
from litestar.types import ControllerRouterHandler

from kuji.errors import KujiError, StorageError
from kuji.service.errors import INTERNAL_ERROR_MESSAGE, HTTPError, format_error
from kuji.service.openapi import build_document
from kuji.service.routes import admin, analysis, monitoring
from kuji.service.routes.dependencies import build_dependencies
from kuji.service.routes.router import ClientRoute
from kuji.service.state import ServiceState

_SECURITY_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "form-action 'none'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "x-content-type-options": "nosniff",
}

logger = logging.getLogger("kuji")


def create_admin_app(
    state: ServiceState, dashboard: Router, client_routes: Sequence[ClientRoute]
) -> Litestar:
    """The application checks no keys itself. `client_routes` are only described, in the OpenAPI document."""
    dependencies = build_dependencies(state)
    api_handlers: list[ControllerRouterHandler] = [
        admin.ROUTER,
        analysis.ROUTER,
        monitoring.get_health,
        monitoring.get_health_status,
        monitoring.get_metrics,
    ]
    get_cached_document = functools.cache(lambda: build_document(client_routes, api_handlers, dependencies))

    @get("/openapi.json", sync_to_thread=True)
    def get_openapi_document() -> dict[str, Any]:
        return get_cached_document()

    return Litestar(
        [*api_handlers, dashboard, get_openapi_document],
        dependencies=dependencies,
        exception_handlers={Exception: _handle_exception},
        logging_config=None,
        openapi_config=None,
        response_headers=_SECURITY_HEADERS,
    )


def _handle_exception(_request: Request[Any, Any, Any], error: Exception) -> Response[Any]:
    if isinstance(error, HTTPException) and error.status_code < 500:
        error = HTTPError(error.status_code, _describe_http_exception(error), error.headers)
    elif isinstance(error, StorageError):
        logger.error("%s", error)
    elif not isinstance(error, KujiError):
        logger.error("A request failed.", exc_info=error)
        error = HTTPError(500, INTERNAL_ERROR_MESSAGE)
    response = format_error(error, {})
    return Response(response.body, status_code=response.status, headers=_SECURITY_HEADERS | response.headers)


def _describe_http_exception(error: HTTPException) -> str:
    """Name the invalid parameters, if Litestar lists any."""
    causes = error.extra if isinstance(error.extra, list) else []
    return "; ".join(f"{cause.get('key')}: {cause.get('message')}" for cause in causes) or error.detail
