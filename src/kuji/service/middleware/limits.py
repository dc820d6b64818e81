"""Limits the size and upload time of each request body, and the requests in flight."""

from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kuji.service.asgi import get_headers
from kuji.service.errors import HTTPError
from kuji.service.middleware.deadlines import DeadlineTimer

MAX_BODY_BYTES = 4 * 2**20
MAX_IN_FLIGHT_REQUESTS = 4_096
MAX_IN_FLIGHT_BYTES = 64 * 2**20
UPLOAD_TIMEOUT_SECONDS = 30


@dataclass(slots=True)
class InFlightTotals:
    """The requests that a worker process is handling, over all routes."""

    request_count: int = 0
    byte_count: int = 0


class LimitsMiddleware:
    """Buffers the body within the limits, and passes it to `app` in one message. An empty one becomes {}."""

    def __init__(self, app: ASGIApp, in_flight: InFlightTotals) -> None:
        self._app, self._in_flight = app, in_flight
        self._upload_timer = DeadlineTimer(UPLOAD_TIMEOUT_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, is_replayed = bytearray(), False

        async def replay_body() -> Message:
            nonlocal is_replayed
            if is_replayed:
                return await receive()
            is_replayed = True
            return {"type": "http.request", "body": bytes(body) or b"{}", "more_body": False}

        self._in_flight.request_count += 1
        try:
            await self._read_body(receive, int(get_headers(scope).get(b"content-length", 0)), body)
            await self._app(scope, replay_body, send)
        finally:
            self._in_flight.request_count -= 1
            self._in_flight.byte_count -= len(body)

    async def _read_body(self, receive: Receive, content_length: int, body: bytearray) -> None:
        """Append to `body`, so that the caller knows how many bytes were counted even after an error."""
        in_flight, has_more = self._in_flight, True
        task = self._upload_timer.start_timeout()
        try:
            while True:
                if content_length > MAX_BODY_BYTES or len(body) > MAX_BODY_BYTES:
                    raise HTTPError(413, f"the body is too large: the limit is {MAX_BODY_BYTES // 2**20} MiB")
                if (
                    in_flight.request_count > MAX_IN_FLIGHT_REQUESTS
                    or in_flight.byte_count > MAX_IN_FLIGHT_BYTES
                ):
                    raise HTTPError(503, "too many requests at once: try again")
                if not has_more:
                    return
                message = await receive()
                if message["type"] != "http.request":  # a truncated body must not be handled as an empty one
                    raise HTTPError(400, "the connection was closed")
                body += message["body"]
                in_flight.byte_count += len(message["body"])
                has_more = message["more_body"]
        finally:
            if self._upload_timer.stop_timeout(task):
                raise HTTPError(
                    408, f"the body took over {UPLOAD_TIMEOUT_SECONDS} seconds to arrive"
                ) from None
