"""SIGKILL for a server under load over several experiments. KUJI_TEST_KILLS sets the number of kills."""

import contextlib
import http.client
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import kuji

pytestmark = pytest.mark.slow
KILL_COUNT = int(os.environ.get("KUJI_TEST_KILLS", "5"))
NAMES = [f"experiment-{index}" for index in range(6)]
# It forks each server, which then starts in a fraction of a second. Lists get transactions of their own.
SUPERVISOR_SCRIPT = """
import os, socket, sys
import uvicorn, kuji
from kuji.experiments.commands import group_commit
from kuji.service.app import create_app

group_commit._MAX_SHARED_ROWS = 20
kuji.Experiment.open("experiment-0", sys.argv[1]).shares()
config = uvicorn.Config(create_app(sys.argv[1]), log_level="warning")
config.load()
while sys.stdin.readline():
    if not (process_id := os.fork()):
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
        os._exit(1)
    print(process_id, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), flush=True)
"""


class LoadGenerator:
    """Sends each request until it is acknowledged."""

    def __init__(self, port):
        self.port, self.stop_event, self.retry_count = port, threading.Event(), 0
        self.arms_by_id, self.rewarded_ids = {}, []
        self._request_numbers = itertools.count()

    def send_until_stopped(self):
        while not self.stop_event.is_set():
            number = next(self._request_numbers)
            name, items = NAMES[number % len(NAMES)], [{}] * (30 if number % 7 == 0 else 1)
            decisions = self._post_with_retry(f"{name}/decisions", items, number)
            self.arms_by_id |= {decision["id"]: decision["arm"] for decision in decisions}
            for event in ("first", "second"):
                rewards = [{"id": decision["id"], "value": 1, "event": event} for decision in decisions]
                results = self._post_with_retry(f"{name}/rewards", rewards, number)
                statuses = {result["status"].replace("late", "counted") for result in results}
                assert statuses in ({"counted"}, {"duplicate"})  # a list is stored whole or not at all
                self.rewarded_ids += [decision["id"] for decision in decisions]

    def _post_with_retry(self, route, body, number):
        headers = {"Authorization": "Bearer client-key-for-tests", "Idempotency-Key": str(number)}
        for _ in range(100):
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
            with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
                connection.request("POST", f"/v1/experiments/{route}", json.dumps(body), headers)
                response = connection.getresponse()
                content = response.read()
                assert response.status == 200, content
                return json.loads(content)
            self.retry_count += 1
        raise AssertionError("no server accepted the request")


def test_killed_servers_lose_and_double_nothing_acknowledged(db, wait_until):
    for name in NAMES:
        kuji.Experiment.create(
            name, ["a", "b"], window="1s", policy="thompson", reward="amount", db=db
        ).close()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        command = [sys.executable, "-W", "ignore", "-c", SUPERVISOR_SCRIPT, db, str(listener.fileno())]
        supervisor = stack.enter_context(
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=[listener.fileno()],
                env=os.environ | {"KUJI_CLIENT_KEY": "client-key-for-tests"},
            )
        )
        load, executor = LoadGenerator(listener.getsockname()[1]), ThreadPoolExecutor(12)
        futures = [executor.submit(load.send_until_stopped) for _ in range(12)]
        stack.callback(load.stop_event.set)
        for kill_number in range(KILL_COUNT + 1):
            print(file=supervisor.stdin, flush=True)
            process_id, min_count = int(supervisor.stdout.readline()), len(load.rewarded_ids) + 100
            try:
                wait_until(
                    lambda min_count=min_count: (
                        len(load.rewarded_ids) > min_count or any(future.done() for future in futures)
                    )
                )
                time.sleep(random.random() * 0.05)
                if kill_number == KILL_COUNT:
                    load.stop_event.set()
                    executor.shutdown()
            finally:
                os.kill(process_id, signal.SIGKILL)
            assert int(supervisor.stdout.readline()) == -signal.SIGKILL
    for future in futures:
        future.result()

    print(
        f"{len(load.arms_by_id):,} decisions, {len(load.rewarded_ids):,} rewards, {load.retry_count} retries"
    )
    assert load.retry_count >= KILL_COUNT
    arms_by_id, rewards_by_id = {}, {}
    for name in NAMES:
        with kuji.Experiment.open(name, db) as experiment:
            wait_until(lambda: not experiment.status().pending)
            log = experiment.log()
            assert experiment.estimates()["count"].sum() == experiment.status().decisions == len(log) > 0
        arms_by_id |= dict(log["id", "arm"].rows())
        rewards_by_id |= dict(log["id", "reward_so_far"].rows())
    assert arms_by_id == load.arms_by_id
    assert rewards_by_id == Counter(load.rewarded_ids)
