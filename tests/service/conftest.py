"""Real `kuji serve` processes on loopback. A start takes seconds, so tests share `server` where they can."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from typing import Any, NamedTuple

import pytest
from playwright.sync_api import sync_playwright

TIMEOUT_SECONDS = 300  # a first run compiles `auto`


@pytest.fixture(scope="session", autouse=True, params=["auto"])
def _select_xdist_group():
    """With "auto" in their ids, these tests run on the worker that compiles that policy."""


def _wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"the predicate was still false after {TIMEOUT_SECONDS} seconds"
        time.sleep(0.02)
    return value


class Response(NamedTuple):
    status: int
    body: Any  # decoded, if it is JSON
    headers: http.client.HTTPMessage


class Server:
    """A server process. `wait_until_ready` sets `url`, `port` and the keys that the server printed."""

    def __init__(self, directory, *options, db=None, env=None):
        env = env or {}
        self.db, self._log_path = str(db or directory / "kuji.db"), directory / "output"
        self.admin_key, self.client_key = env.get("KUJI_ADMIN_KEY"), env.get("KUJI_CLIENT_KEY")
        inherited = {name: value for name, value in os.environ.items() if not re.match(r"KUJI_.*KEY", name)}
        db_options = [] if "--demo" in options else ["--db", self.db]
        with self._log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "kuji", "serve", *db_options, "--port", "0", *options],
                stdout=log_file,
                stderr=log_file,
                env=inherited | env,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log_path.read_text("utf-8")

    def wait_until_ready(self):
        _wait_until(self._is_ready)
        for role, key in re.findall(r"^(Admin|Client) key: (\S+)", self.output, re.MULTILINE):
            setattr(self, f"{role.lower()}_key", key)
        return self

    def _is_ready(self):
        assert self.process.poll() is None, self.output
        if match := re.search(r"(http://127\.0\.0\.1:(\d+))\n", self.output):
            self.url, self.port = match[1], int(match[2])
            with contextlib.suppress(ConnectionError):
                return self.send_request("GET", "/healthz").status == 200
        return False

    def open_connection(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)

    def send_request(self, method, path, body=None, *, key=None, headers=None):
        """A list or a dict is encoded as JSON, and any other `body` is sent unchanged."""
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        encoded_body = json.dumps(body) if type(body) in (list, dict) else body
        with contextlib.closing(self.open_connection()) as connection:
            connection.request(method, path, encoded_body, headers)
            response = connection.getresponse()
            content = response.read()
        is_json = content and "json" in response.headers.get("content-type", "")
        decoded_body = json.loads(content) if is_json else content.decode()
        return Response(response.status, decoded_body, response.headers)

    def send_as_admin(self, method, path, body=None, **options):
        return self.send_request(method, path, body, key=self.admin_key, **options)

    def post_as_client(self, path, body=None, **options):
        return self.send_request("POST", path, body, key=self.client_key, **options)

    def create_experiment(self, name=None, **settings):
        """Return the new experiment's path."""
        name = name or f"test-{uuid.uuid4().hex[:12]}"
        settings = {"name": name, "arms": ["a", "b"], "window": "1h"} | settings
        response = self.send_as_admin("POST", "/v1/experiments", settings)
        assert response.status == 201, response.body
        return f"/v1/experiments/{name}"

    def kill_process_group(self):
        """Kill the server and its workers."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    """`start_server("--workers", "2", db=..., env=...)`. After `wait=False`, call `wait_until_ready`."""
    with contextlib.ExitStack() as stack:

        def create_server(*options, wait=True, **settings):
            server = Server(tmp_path_factory.mktemp("server"), *options, **settings)
            stack.callback(server.kill_process_group)
            return server.wait_until_ready() if wait else server

        yield create_server


@pytest.fixture(scope="session")
def server(start_server):
    """A server on SQLite, with generated keys, that allows the origin https://shop.example."""
    return start_server("--origin", "https://shop.example")


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    offline_flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=offline_flags)


@pytest.fixture(scope="session")
def wait_until():
    """A function that polls a predicate until it returns a true value, and returns that value."""
    return _wait_until
