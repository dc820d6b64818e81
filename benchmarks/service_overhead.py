"""What routing, CORS and the upload timeout cost, by implementation: `python benchmarks/service_overhead.py`.

All figures are CPU time of interleaved in-process ASGI calls, so they exclude sockets and HTTP parsing. The
first tables show each component alone, around a handler that does nothing. The last shows whole decisions,
where the same component costs more, because it shares the CPU's caches with the rest of the service.
"""

from timing import print_header, print_row  # isort: skip

import asyncio
import gc
import itertools
import math
import os
import random
import re
import statistics
import tempfile
import time
from unittest import mock

import uvloop
from litestar import Litestar, Request, post
from litestar.params import FromPath
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router

import kuji
from kuji.experiments.db.database import Database
from kuji.service.app import CLIENT_ROUTES, build_client_stack
from kuji.service.asgi import send_json
from kuji.service.errors import format_error
from kuji.service.middleware import limits
from kuji.service.middleware.deadlines import DeadlineTimer
from kuji.service.middleware.origins import OriginMiddleware
from kuji.service.routes.router import ClientRouter
from kuji.service.state import ServiceState

REPETITION_COUNT = 25
REQUEST_COUNT = 2_000
BATCH_COUNT = 1_000
CONCURRENT_REQUEST_COUNT = 64
ORIGIN = b"https://shop.example"
DECISIONS_PATH = "/v1/experiments/headline/decisions"
FLAG_PATH = "/ofrep/v1/evaluate/flags/headline"
HEADERS = [
    (b"host", b"localhost"),
    (b"authorization", b"Bearer key"),
    (b"content-type", b"application/json"),
    (b"content-length", b"2"),
]
PAGE_HEADERS = [*HEADERS, (b"origin", ORIGIN)]
ALLOWED_ORIGINS = [ORIGIN.decode()]


class EmptyEndpoint:
    async def __call__(self, scope, receive, send):
        await receive()
        await send_json(send, 200, {})


class DisabledTimer:
    def __init__(self, timeout_seconds):
        pass

    def start_timeout(self):
        return None

    def stop_timeout(self, task):
        return False


def create_starlette_router(apps_by_path):
    return Router([Route(path, app) for path, app in apps_by_path.items()], redirect_slashes=False)


def create_regex_router(endpoint):
    """A minimal hand-written router: one regular expression for all routes."""
    pattern = re.compile("|".join(re.sub(r"\{.*\}", "([^/]+)", route.path) + "/?" for route in CLIENT_ROUTES))

    async def route_request(scope, receive, send):
        match = pattern.fullmatch(scope["path"])
        scope["path_params"] = {"name": match[match.lastindex]}
        await endpoint(scope, receive, send)

    return route_request


def create_litestar_app():
    @post([re.sub(r"\{.*\}", "{name:str}", route.path) for route in CLIENT_ROUTES], status_code=200)
    async def handle_request(request: Request, name: FromPath[str]) -> dict:
        await request.body()
        return {}

    return Litestar([handle_request], logging_config=None, openapi_config=None)


def create_handwritten_cors(endpoint):
    """A minimal hand-written CORS middleware, without preflights."""
    cors_headers = [
        (b"access-control-allow-origin", ORIGIN),
        (b"access-control-expose-headers", b"retry-after"),
        (b"vary", b"origin"),
    ]

    def handle_request(scope, receive, send):
        def send_with_headers(message):
            if message["type"] == "http.response.start":
                message["headers"] += cors_headers
            return send(message)

        is_allowed = dict(scope["headers"]).get(b"origin") == ORIGIN
        return endpoint(scope, receive, send_with_headers if is_allowed else send)

    return handle_request


def wrap_in_asyncio_timeout(endpoint):
    async def handle_request(scope, receive, send):
        async with asyncio.timeout(30):
            await endpoint(scope, receive, send)

    return handle_request


def wrap_in_deadline_timer(endpoint):
    timer = DeadlineTimer(30)

    async def handle_request(scope, receive, send):
        task = timer.start_timeout()
        try:
            await endpoint(scope, receive, send)
        finally:
            timer.stop_timeout(task)

    return handle_request


def build_scope(path, headers):
    return {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}


async def receive_body():
    return {"type": "http.request", "body": b"{}", "more_body": False}


async def check_status(message):
    assert message.get("status", 200) == 200


async def measure_cpu_seconds(app, path, headers):
    scope = build_scope(path, headers)
    start_time = time.process_time()
    for _ in range(REQUEST_COUNT):
        await app(scope.copy(), receive_body, check_status)
    await asyncio.sleep(0)  # the loop releases cancelled timers
    return (time.process_time() - start_time) / REQUEST_COUNT


async def compare_apps(title, apps, path=DECISIONS_PATH, headers=HEADERS):
    apps = {"baseline": EmptyEndpoint(), **apps}
    min_seconds = dict.fromkeys(apps, math.inf)
    for _ in range(REPETITION_COUNT):
        for label, app in apps.items():
            min_seconds[label] = min(min_seconds[label], await measure_cpu_seconds(app, path, headers))
    baseline_seconds = min_seconds.pop("baseline")
    print_header(title, "CPU time a request")
    for label, seconds in min_seconds.items():
        print_row(label, f"{(seconds - baseline_seconds) * 1e6:.1f} µs")


async def compare_components():
    endpoint = EmptyEndpoint()
    endpoints = {route.path: endpoint for route in CLIENT_ROUTES}
    routers = {
        "Hand-written": create_regex_router(endpoint),
        "Starlette's routes, cached by path (used)": ClientRouter(endpoints, default=None),
        "Starlette's `Router`": create_starlette_router(endpoints),
        "Litestar, with its request handling": create_litestar_app(),
    }
    await compare_apps("Routing a decision", routers)
    await compare_apps("Routing a flag, the last route", routers, path=FLAG_PATH)

    cors_apps = {
        "Hand-written": create_handwritten_cors(endpoint),
        "Starlette, only with an `Origin` (used)": OriginMiddleware(endpoint, ALLOWED_ORIGINS, format_error),
        "Starlette, for every request": CORSMiddleware(
            endpoint, ALLOWED_ORIGINS, expose_headers=["retry-after"]
        ),
    }
    await compare_apps("CORS, from a backend", cors_apps)
    await compare_apps("CORS, from a page", cors_apps, headers=PAGE_HEADERS)

    timeouts = {
        "Hand-written (used)": wrap_in_deadline_timer(endpoint),
        "`asyncio.timeout`": wrap_in_asyncio_timeout(endpoint),
    }
    await compare_apps("The upload timeout", timeouts)


async def measure_batch_cpu_seconds(app, headers, unit_numbers):
    async def post_decision(unit_number):
        async def receive_unit():
            return {"type": "http.request", "body": b'{"unit": %d}' % unit_number, "more_body": False}

        await app(build_scope(DECISIONS_PATH, headers), receive_unit, check_status)

    start_time = time.process_time()
    await asyncio.gather(*map(post_decision, itertools.islice(unit_numbers, CONCURRENT_REQUEST_COUNT)))
    return (time.process_time() - start_time) / CONCURRENT_REQUEST_COUNT


async def compare_whole_requests(db):
    os.environ["KUJI_CLIENT_KEY"] = "key"
    kuji.Experiment.create("headline", list("abcdefghij"), window="1h", db=db).close()
    state = ServiceState(Database(db))

    def build_stacks():
        return {route.path: build_client_stack(route, state, ALLOWED_ORIGINS) for route in CLIENT_ROUTES}

    service = ClientRouter(build_stacks(), default=None)
    with mock.patch.object(limits, "DeadlineTimer", DisabledTimer):
        service_without_timer = ClientRouter(build_stacks(), default=None)
    variants = {
        "As served": (service, HEADERS),
        "With Starlette's `Router`": (create_starlette_router(build_stacks()), HEADERS),
        "With `asyncio.timeout`": (wrap_in_asyncio_timeout(service_without_timer), HEADERS),
        "With CORS for every request": (CORSMiddleware(service, ALLOWED_ORIGINS), HEADERS),
        "As served, from a page": (service, PAGE_HEADERS),
    }
    seconds, unit_numbers = {label: [] for label in variants}, itertools.count()
    async with state.run_components():
        gc.disable()  # a collection would be charged to whichever variant is running
        for _ in range(BATCH_COUNT):
            for label, (app, headers) in random.sample(list(variants.items()), len(variants)):
                seconds[label].append(await measure_batch_cpu_seconds(app, headers, unit_numbers))
            gc.collect(0)
    print_header(
        f"Whole decisions, {CONCURRENT_REQUEST_COUNT} at once", "CPU time a request", "Median paired ratio"
    )
    for label, samples in seconds.items():
        ratios = [sample / baseline for sample, baseline in zip(samples, seconds["As served"], strict=True)]
        print_row(label, f"{statistics.median(samples) * 1e6:.1f} µs", f"{statistics.median(ratios):.2f}")


if __name__ == "__main__":
    uvloop.run(compare_components())
    with tempfile.TemporaryDirectory() as directory:
        uvloop.run(compare_whole_requests(f"{directory}/kuji.db"))
