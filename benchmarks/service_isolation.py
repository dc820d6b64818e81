"""How long decisions wait while another experiment is busy: `python benchmarks/service_isolation.py [ROWS]`.

Four connections ask a server for decisions in four experiments. Each operation runs on a further experiment,
in the server or in another process. ROWS is the size of the assignment, by default 1,000,000.
"""

from timing import format_duration, print_header, print_row  # isort: skip

import contextlib
import http.client
import itertools
import json
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from processes import ADMIN_KEY, BACKENDS, create_temporary_database, get_default_environment, start_server

ROW_COUNT = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
PROBE_COUNT = 4
PROBE_INTERVAL_SECONDS = 0.02
HOLD_SECONDS = 3
ARMS = list("abcd")
WIDE_FIELDS = [f"field{index}" for index in range(10)]
LOCK_SCRIPT = """
import sys, kuji
with kuji.Experiment.open("mail", sys.argv[1]).store.begin_write():
    print(flush=True)
    sys.stdin.read()
"""


def send_request(connection, method, path, body=None):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    connection.request(method, f"/v1/experiments{path}", None if body is None else json.dumps(body), headers)
    response = connection.getresponse()
    content = response.read()
    assert response.status < 300, content
    return content


class Deployment:
    def __init__(self, server, db, directory):
        self.host, self.db, self.directory = server.url.removeprefix("http://"), db, Path(directory)
        self._unit_numbers = itertools.count()
        for index in range(PROBE_COUNT):
            self.call_server("POST", "", {"name": f"probe{index}", "arms": ARMS, "window": "10s"})

    def call_server(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection(self.host)) as connection:
            return send_request(connection, method, path, body)

    def run_command(self, *arguments):
        command = [sys.executable, "-m", "kuji", *map(str, arguments), "--db", self.db]
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, cwd=self.directory, env=get_default_environment()
        )

    def write_table(self, name, header, rows):
        (self.directory / name).write_text("\n".join([header, *rows, ""]))

    @contextlib.contextmanager
    def measure_waits(self, label):
        """Print the latencies of the other experiments' decisions while the block runs."""
        latencies, is_finished = [], threading.Event()

        def send_decisions(index):
            with contextlib.closing(http.client.HTTPConnection(self.host)) as connection:
                while not is_finished.wait(PROBE_INTERVAL_SECONDS):
                    start_time = time.perf_counter()
                    try:
                        send_request(
                            connection, "POST", f"/probe{index}/decisions", {"unit": next(self._unit_numbers)}
                        )
                    except AssertionError:
                        start_time = -float("inf")  # a refusal counts as an infinite wait
                    latencies.append(time.perf_counter() - start_time)

        threads = [threading.Thread(target=send_decisions, args=[index]) for index in range(PROBE_COUNT)]
        start_time = time.perf_counter()
        for thread in threads:
            thread.start()
        try:
            yield
            seconds = time.perf_counter() - start_time
            time.sleep(0.2)
        finally:
            is_finished.set()
            for thread in threads:
                thread.join()
        latencies.sort()
        waits = latencies[len(latencies) * 99 // 100], latencies[-1]
        print_row(label, format_duration(seconds), f"{len(latencies):,}", *map(format_duration, waits))


def measure_campaign(deployment):
    units = [f"{number:x}@example.com" for number in random.Random(0).sample(range(2**40), ROW_COUNT)]
    deployment.write_table("list.csv", "unit", units)
    deployment.write_table("clicks.csv", "unit", units[::10])
    deployment.call_server("POST", "", {"name": "mail", "arms": ARMS, "window": "1s"})
    with deployment.measure_waits("Nothing"):
        time.sleep(HOLD_SECONDS)
    with deployment.measure_waits(f"`kuji assign` of {ROW_COUNT:,} rows"):
        deployment.run_command("assign", "mail", "list.csv", "--out", "wave.csv")
    with deployment.measure_waits(f"`kuji reward` of {ROW_COUNT // 10:,} rows"):
        deployment.run_command("reward", "mail", "clicks.csv")
    with deployment.measure_waits("The server learns them, and reports"):
        deployment.call_server("POST", "/mail/decisions")
        deployment.call_server("GET", "/mail/report")
    with deployment.measure_waits("An undo and its rebuild, in the server"):
        deployment.call_server("DELETE", "/mail/imports/1")
    with deployment.measure_waits("`kuji erase`"):
        deployment.run_command("erase", "mail", units[0])
    if "://" not in deployment.db:
        with deployment.measure_waits("`kuji backup`"):
            deployment.run_command("backup", "copy.db")
    command = [sys.executable, "-c", LOCK_SCRIPT, deployment.db]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        writer.send_signal(signal.SIGSTOP)
        threading.Timer(HOLD_SECONDS, writer.kill).start()
        with deployment.measure_waits("A writer is stopped with its experiment's lock"):
            deployment.call_server("POST", "/mail/decisions")
    with (
        hold_long_read(deployment.db),
        deployment.measure_waits("A deletion during a long read, in the server"),
    ):
        deployment.call_server("DELETE", "/mail")


@contextlib.contextmanager
def hold_long_read(db):
    """On PostgreSQL it is `pg_dump`, whose output is not read for a while."""
    if "://" in db:
        schema = db.rpartition("%3D")[2]
        with subprocess.Popen(["pg_dump", "--schema", schema, db], stdout=subprocess.PIPE) as dump:
            dump.stdout.read(2**16)
            threading.Timer(HOLD_SECONDS, dump.kill).start()
            yield
            dump.wait()
    else:
        connection = sqlite3.connect(db, check_same_thread=False)
        connection.execute("BEGIN")
        connection.execute("SELECT count(*) FROM kuji_heads").fetchall()
        threading.Timer(HOLD_SECONDS, connection.close).start()
        yield


def measure_large_models(deployment):
    rng = random.Random(0)
    context = dict.fromkeys(WIDE_FIELDS, "category")
    deployment.call_server("POST", "", {"name": "wide", "arms": ARMS, "window": "1s", "context": context})
    with deployment.measure_waits("Lists with 10 fields of 100 values, in the server"):
        for _ in range(3):
            items = [
                {"context": {name: f"v{rng.randrange(100)}" for name in WIDE_FIELDS}} for _ in range(2_000)
            ]
            decisions = json.loads(deployment.call_server("POST", "/wide/decisions", items))
            deployment.call_server("POST", "/wide/rewards", [{"id": each["id"]} for each in decisions[::10]])
            time.sleep(1)

    row_count = ROW_COUNT // 5
    deployment.call_server(
        "POST", "", {"name": "late", "arms": ARMS, "window": "1s", "context": {"age": "number"}}
    )
    deployment.write_table("ages.csv", "unit,age", (f"u{index},{rng.random()}" for index in range(row_count)))
    deployment.run_command("assign", "late", "ages.csv", "--out", "late.csv")
    time.sleep(1)
    with deployment.measure_waits(f"500 late clicks on {row_count:,} decisions, in the server"):
        deployment.call_server("POST", "/late/decisions", {"context": {"age": 0.5}})
        deployment.call_server("POST", "/late/rewards", [{"unit": f"u{index}"} for index in range(500)])
        deployment.call_server("POST", "/late/decisions", {"context": {"age": 0.5}})
    with (
        deployment.measure_waits("An erasure during a long read, in the server"),
        hold_long_read(deployment.db),
    ):
        deployment.call_server("POST", "/late/erasures", {"units": ["u1"]})


if __name__ == "__main__":
    for backend in BACKENDS:
        print_header(f"On {backend}, during", "It takes", "Other decisions", "Their p99", "Longest wait")
        with (
            tempfile.TemporaryDirectory() as directory,
            create_temporary_database(backend) as db,
            start_server("kuji", "serve", "--db", db) as server,
        ):
            deployment = Deployment(server, db, directory)
            measure_campaign(deployment)
            measure_large_models(deployment)
