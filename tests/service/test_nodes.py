"""Two servers on a dedicated PostgreSQL cluster, which the test crashes."""

import contextlib
import http.client
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

import kuji

KEYS = {"KUJI_ADMIN_KEY": "admin-key-for-tests", "KUJI_CLIENT_KEY": "client-key-for-tests"}


class PostgresCluster:
    def __init__(self, program_directory, directory):
        self._program_directory, self._directory = program_directory, directory
        self._user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if self._user:
            shutil.chown(directory, self._user)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.url = f"postgresql://postgres@127.0.0.1:{self._port}/postgres"
        self._run_program("initdb", "-U", "postgres", "-A", "trust", "--no-sync", "--no-locale", "-E", "UTF8")

    def start_server(self):
        # Without fsync, commits still survive a crash of the database alone, and recovery is quick.
        options = f"-h 127.0.0.1 -p {self._port} -k {self._directory} -c fsync=off"
        self._run_program("pg_ctl", "-l", "log", "-t", "300", "-o", options, "start")

    def stop_immediately(self):
        if (self._directory / "data" / "postmaster.pid").exists():
            self._run_program("pg_ctl", "-m", "immediate", "stop")

    def _run_program(self, program, *arguments):
        command = [self._program_directory / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self._directory, user=self._user, check=True, stdout=subprocess.DEVNULL)


@pytest.fixture
def cluster():
    initdb_path = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if not initdb_path:
        pytest.skip("PostgreSQL's programs are not installed")
    with tempfile.TemporaryDirectory() as directory:  # other users cannot access pytest's
        cluster = PostgresCluster(Path(initdb_path).resolve().parent, Path(directory))
        cluster.start_server()
        yield cluster
        cluster.stop_immediately()


class Rejection(NamedTuple):
    status: int
    retry_after: str
    message: str


class LoadGenerator:
    """Requests decisions and rewards them, retrying on the other server after a failure."""

    def __init__(self, servers, path):
        self.servers, self.path, self.stop_event = servers, path, threading.Event()
        self.acknowledged, self.rejections = {}, []
        self._request_numbers = itertools.count()

    def send_until_stopped(self):
        while not self.stop_event.is_set():
            number = next(self._request_numbers)
            decision = self._post_with_retry(number, "decisions", {}, {"Idempotency-Key": str(number)})
            result = self._post_with_retry(number + 1, "rewards", {"id": decision["id"]}, {})
            assert result["status"] in ("counted", "duplicate")  # a duplicate, if only the response was lost
            self.acknowledged[decision["id"]] = decision["arm"]

    def _post_with_retry(self, first_attempt, route, body, headers):
        for attempt in range(first_attempt, first_attempt + 30_000):
            with contextlib.suppress(OSError, http.client.HTTPException):
                response = self.servers[attempt % 2].post_as_client(
                    f"{self.path}/{route}", body, headers=headers
                )
                if response.status == 200:
                    return response.body
                self.rejections.append(
                    Rejection(response.status, response.headers["retry-after"], response.body["error"])
                )
            assert not self.stop_event.is_set() or attempt < first_attempt + 100
            time.sleep(0.01)
        raise AssertionError("no server accepted the request")


def test_crashes_under_load_lose_nothing_acknowledged(cluster, start_server, wait_until):
    servers = [start_server(db=cluster.url, env=KEYS, wait=False) for _ in range(2)]  # both migrate at once
    first, second = (server.wait_until_ready() for server in servers)
    load = LoadGenerator(servers, first.create_experiment("load"))

    def wait_for_progress():
        target_count = len(load.acknowledged) + 60
        wait_until(lambda: len(load.acknowledged) > target_count or any(future.done() for future in futures))

    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(load.send_until_stopped) for _ in range(8)]
        try:
            wait_for_progress()
            cluster.stop_immediately()
            wait_until(lambda: load.rejections and first.send_request("GET", "/healthz").status == 503)
            cluster.start_server()
            wait_for_progress()
            assert first.post_as_client(f"{load.path}/rewards", []).status == 200
            first.kill_process_group()
            wait_for_progress()
        finally:
            load.stop_event.set()
    for future in futures:
        future.result()

    wait_until(lambda: second.send_request("GET", "/healthz").status == 200)
    second.kill_process_group()
    assert {(rejection.status, rejection.retry_after) for rejection in load.rejections} == {(503, "1")}
    assert not any("127.0.0.1" in rejection.message for rejection in load.rejections)
    assert "Traceback" not in first.output + second.output
    with kuji.Experiment.open("load", cluster.url) as experiment:
        log = experiment.log()
    assert dict(log.select("id", "arm").rows()) == load.acknowledged  # and no retry counted twice
    assert set(log["reward_so_far"]) == {1}
