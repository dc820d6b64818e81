"""Runs the service under uvicorn."""

import contextlib
import json
import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence

import uvicorn
lazy from starlette.types import ASGIApp

from kuji.errors import KujiError
lazy from kuji.service.app import create_app

_OPTIONS_VARIABLE = "KUJI_SERVER_OPTIONS"  # passes the arguments of `create_app` to the worker processes
_ORIGIN_PATTERN = re.compile(
    r"(?P<origin>(?P<scheme>[a-z][a-z\d+.-]*)://(?:[\w.-]+|\[[\da-f:.]+\])(?::\d+)?)/?"
)
_DEFAULT_PORT_SUFFIXES = {"http": ":80", "https": ":443"}
_KEEP_ALIVE_TIMEOUT_SECONDS = 75  # longer than the usual idle timeout of a load balancer
_SHUTDOWN_TIMEOUT_SECONDS = 30
_LISTEN_POLL_SECONDS = 0.02
_WORKER_HEALTH_TIMEOUT_SECONDS = 120  # allows for compiling a policy


def resolve_listen_address(host: str, port: int) -> tuple[str, int]:
    """Return the IP address of `host`, and `port` or, for 0, a free port.

    Raises:
        KujiError: The address cannot be resolved or bound.
    """
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address[:2], family=family) as listener:
            bound_host, bound_port, *_ = listener.getsockname()
            return bound_host, bound_port
    except socket.gaierror, UnicodeError:
        reason = "no such host"
    except OSError as error:
        reason = os.strerror(error.errno or 0)
    raise KujiError(f"cannot listen on {host}, port {port}: {reason}")


def read_origin(origin: str) -> str:
    """Normalize `origin` to the form of a browser's Origin header. Raises `KujiError` if it is invalid."""
    if origin == "*":
        return origin
    if not (match := _ORIGIN_PATTERN.fullmatch(origin.strip().lower())):
        raise KujiError(f"origin must be like https://shop.example, or * for all sites, not {origin!r}")
    return match["origin"].removesuffix(_DEFAULT_PORT_SUFFIXES.get(match["scheme"], ""))


def run_server(
    db: str | None,
    host: str,
    port: int,
    workers: int,
    origins: Sequence[str],
    *,
    on_listening: Callable[[], object],
    **app_options: object,
) -> None:
    """Serve with `workers` processes until SIGINT or SIGTERM. `app_options` go to `create_app`, as JSON.

    `on_listening` is called, in another thread, once the port accepts connections.
    """
    threading.Thread(target=_wait_until_listening, args=(host, port, on_listening), daemon=True).start()
    os.environ[_OPTIONS_VARIABLE] = json.dumps({"db": db, "origins": list(origins), **app_options})
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has shut down
    with contextlib.ExitStack() as stack:
        if workers > 1:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        uvicorn.run(
            f"{__name__}:{_create_worker_app.__name__}",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            http="kuji.service.http_protocol:CoalescingProtocol",
            ws="none",
            lifespan="on",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
            timeout_worker_healthcheck=_WORKER_HEALTH_TIMEOUT_SECONDS,
        )


def _wait_until_listening(host: str, port: int, on_listening: Callable[[], object]) -> None:
    """uvicorn has no such callback for several workers. Each listens once it has loaded the models."""
    own_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    while True:
        with contextlib.suppress(OSError), socket.create_connection((own_host, port)) as connection:
            if connection.getsockname() != connection.getpeername():  # TCP can connect a socket to itself
                break
        time.sleep(_LISTEN_POLL_SECONDS)
    on_listening()


def _create_worker_app() -> ASGIApp:
    return create_app(**json.loads(os.environ[_OPTIONS_VARIABLE]))
