"""Commands, servers and HTTP load, for the benchmarks. The load comes from `wrk`, on loopback."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path
from typing import NamedTuple

ADMIN_KEY = "benchmark-admin-key"
BACKENDS = ["SQLite", "PostgreSQL"][: 2 if "KUJI_TEST_POSTGRES" in os.environ else 1]
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""
_WRK_SCRIPT = """
local paths, bodies, count = {%s}, {%s}, 0
local headers = {["Authorization"] = "Bearer %s", ["Content-Type"] = "application/json"}
function request()
  count = count + 1
  local body = bodies[count %% #bodies + 1]:gsub("#", count)
  return wrk.format("POST", paths[count %% #paths + 1], headers, body)
end
function done(summary, latency)
  local errors = summary.errors.status + summary.errors.timeout + summary.errors.read
  print("result", summary.requests, summary.duration, latency:percentile(50), latency:percentile(99), errors)
end
"""


def get_default_environment():
    """Return the environment variables, without the limits on threads that `timing` sets."""
    return {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")}


def run_kuji(*arguments):
    """Return a command's seconds and peak bytes. A small process starts it, since a child inherits a peak."""
    command = [sys.executable, "-c", _MEASUREMENT_SCRIPT, sys.executable, "-m", "kuji", *map(str, arguments)]
    output = subprocess.check_output(command, text=True, env=get_default_environment())
    return tuple(map(float, output.split()))


@contextlib.contextmanager
def create_temporary_database(backend):
    """Yield the address of a new SQLite file, or of a new schema on the server KUJI_TEST_POSTGRES."""
    if backend == "SQLite":
        with tempfile.TemporaryDirectory() as directory:
            yield f"{directory}/kuji.db"
        return
    import psycopg

    server_url, schema = os.environ["KUJI_TEST_POSTGRES"], f"kuji_{uuid.uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        try:
            yield f"{server_url}?options=-csearch_path%3D{schema}"
        finally:
            # One by one, since the number of locks in a transaction is limited.
            query = "SELECT tablename FROM pg_tables WHERE schemaname = %s"
            for (table,) in connection.execute(query, [schema]):
                connection.execute(f"DROP TABLE {schema}.{table}")
            connection.execute(f"DROP SCHEMA {schema}")


class LoadResult(NamedTuple):
    request_count: int
    rate: float  # requests per second
    median: float  # latency in seconds
    p99: float


class Server(NamedTuple):
    url: str
    pid: int

    def send_request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {ADMIN_KEY}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    def run_load(self, paths, bodies, seconds, connection_count=64):
        """Post the bodies to the paths in rotation. A # in a body is replaced by the request's number."""
        lists = [", ".join(f"[==[{text}]==]" for text in texts) for texts in (paths, map(json.dumps, bodies))]
        with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
            print(_WRK_SCRIPT % (*lists, ADMIN_KEY), file=script, flush=True)
            options = ["-t1", f"-c{connection_count}", f"-d{seconds}s", "--timeout", "30s", "-s", script.name]
            output = subprocess.check_output(["wrk", *options, self.url], text=True)
        request_count, microseconds, median, p99, error_count = map(
            float, re.search("result(.*)", output)[1].split()
        )
        assert not error_count, output
        return LoadResult(int(request_count), request_count / microseconds * 1e6, median / 1e6, p99 / 1e6)

    def read_resident_bytes(self):
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) * 1024


@contextlib.contextmanager
def start_server(*module_and_arguments, **variables):
    """Run `python -m ... --port PORT` until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", *module_and_arguments, "--port", str(port)]
    environment = get_default_environment() | {"KUJI_ADMIN_KEY": ADMIN_KEY} | variables
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env=environment, cwd=Path(__file__).parent
    ) as process:
        server = Server(f"http://127.0.0.1:{port}", process.pid)
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    server.send_request("/healthz")
                    break
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()
