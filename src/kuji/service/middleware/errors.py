"""Turns exceptions into JSON responses."""

import logging
from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

from kuji.errors import KujiError, StorageError
from kuji.service.asgi import send_json
from kuji.service.errors import INTERNAL_ERROR_MESSAGE, ErrorFormatter, HTTPError
from kuji.service.monitor import DatabaseMonitor

logger = logging.getLogger("kuji")


@dataclass(slots=True)
class ErrorMiddleware:
    """Responds to a `KujiError` with its status, and to any other exception with 500.

    If `app` streams its responses, one may have started already, so other exceptions propagate instead.
    """

    app: ASGIApp
    format_error: ErrorFormatter
    monitor: DatabaseMonitor
    is_streaming: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
            return
        except KujiError as error:
            if isinstance(error, StorageError) and self.monitor.is_healthy:  # the monitor logs outages
                logger.error("%s", error)
            response = self.format_error(error, scope["path_params"])
        except Exception:
            if self.is_streaming:
                raise
            logger.exception("A request failed.")
            response = self.format_error(HTTPError(500, INTERNAL_ERROR_MESSAGE), scope["path_params"])
        await send_json(send, response.status, response.body, response.headers)
