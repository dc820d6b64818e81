"""Records request latency."""

import time
from collections.abc import Awaitable
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kuji.service.metrics import get_request_histogram


@dataclass(slots=True)
class MetricsMiddleware:
    """Observes the time until the response starts, by `route_label` and status."""

    app: ASGIApp
    route_label: str

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        start_time = time.perf_counter()

        def observe_and_send(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                histogram = get_request_histogram(self.route_label, int(message["status"]))
                histogram.observe(time.perf_counter() - start_time)
            return send(message)

        return self.app(scope, receive, observe_and_send)
