"""New processes with an empty compile cache, and with a full one: `python benchmarks/cold_start.py`."""

from timing import format_duration, print_header, print_row  # isort: skip

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import get_default_environment, start_server

TURN_COUNT = 3
PEER_JOB = "MABWiser's first decision"
MABWISER = """
from mabwiser.mab import MAB, LearningPolicy
bandit = MAB(["a", "b", "c"], LearningPolicy.LinUCB())
bandit.fit(["a", "b", "c"], [0, 1, 0], [[1, 30], [0, 40], [1, 50]])
bandit.partial_fit([bandit.predict([[1, 31]])], [1], [[1, 31]])
"""
KUJI = """
import kuji
bandit = kuji.Bandit(["a", "b", "c"], context={"country": str, "age": float})
bandit.learn(bandit.choose({"country": "jp", "age": 31}), 1)
"""


def run_python(*arguments):
    start = time.perf_counter()
    no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run([sys.executable, *arguments], check=True, env=get_default_environment(), **no_output)
    return time.perf_counter() - start


def run_command(text):
    return run_python("-m", "kuji", *text.split())


def run_server():
    start = time.perf_counter()
    with start_server("kuji", "serve", "--db", str(Path("kuji.db").absolute())) as server:
        server.send_request("/v1/experiments/mail/decisions", {})
        return time.perf_counter() - start


def measure_turn(cache_directory):
    """Return each job's seconds, in a new working directory."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["NUMBA_CACHE_DIR"] = cache_directory or f"{directory}/cache"
        Path("people.csv").write_text("email\n" + "".join(f"{each}@example.org\n" for each in range(100)))
        Path("counts.csv").write_text("arm,count,reward\na,1000,50\nb,1000,70\nc,1000,61\n")
        times = {
            PEER_JOB: run_python("-c", MABWISER),
            "A contextual decision, and learning from it": run_python("-c", KUJI),
            "`kuji split`": run_command("split counts.csv"),
            "`kuji report`, of a file": run_command("report counts.csv"),
            "`kuji create`": run_command("create mail --arms a,b --window 1d"),
            "`kuji assign`, 100 recipients": run_command("assign mail people.csv --unit email --out out.csv"),
            "`kuji report`, of an experiment": run_command("report mail"),
            "`kuji serve`, until its first decision": run_server(),
        }
        assert cache_directory or not Path("cache").exists(), "a small job compiled"
        return times


def main():
    os.environ["KUJI_WAIT_FOR_COMPILER"] = "0"
    print_header("A new process", "Empty cache", "Over MABWiser", "Full cache", "Over MABWiser")
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["NUMBA_CACHE_DIR"] = cache_directory
        long_jobs = {
            f"`kuji {command}`": [run_command(command), run_command(command)]
            for command in ("compile", "simulate ten-arms")
        }
        turns = [(measure_turn(None), measure_turn(cache_directory)) for _ in range(TURN_COUNT)]
    for name in turns[0][0]:
        cells = []
        for times in zip(*turns, strict=True):
            seconds, peer_seconds = (
                statistics.median(each[key] for each in times) for key in (name, PEER_JOB)
            )
            cells += [format_duration(seconds), f"{seconds / peer_seconds:.2f}"]
        print_row(name, *cells)
    for name, (cold_seconds, warm_seconds) in long_jobs.items():
        print_row(name, format_duration(cold_seconds), "", format_duration(warm_seconds), "")


if __name__ == "__main__":
    main()
