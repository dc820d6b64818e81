"""`kuji serve` against its peer: `python benchmarks/service.py [speed] [more] [memory]`. Needs `wrk`.

Without arguments it runs `speed`. `more` has other kinds of request, and `memory` a million requests.
"""

from timing import format_duration, print_header, print_row  # isort: skip

import sys
import uuid
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ads
from processes import BACKENDS, create_temporary_database, start_server

LOAD_SECONDS = 2
REPETITION_COUNT = 3
EXPERIMENT_COUNT = 60
TEN_ARMS_SETTINGS = {"arms": list("abcdefghij")}
ADS_SETTINGS = {"arms": ads.ARMS, "context": {"audience": "category"}}
UNIT_BODIES = [{"unit": "user-#"}]  # the load generator replaces # with the request's number
PEER_ARGUMENTS = ("uvicorn", "service_peer:app", "--no-access-log", "--log-level=error")


class Workload(NamedTuple):
    label: str
    run_load: Callable
    items_per_request: int = 1
    connection_count: int = 64


def create_experiment(server, settings):
    """Return its path. The window is short, so that outcomes are learned throughout the run."""
    name = uuid.uuid4().hex
    server.send_request("/v1/experiments", {"name": name, "window": "2s", **settings})
    return f"/v1/experiments/{name}"


def load_decisions(
    server,
    connection_count,
    settings=TEN_ARMS_SETTINGS,
    bodies=UNIT_BODIES,
    experiment_count=1,
    route="decisions",
):
    paths = [f"{create_experiment(server, settings)}/{route}" for _ in range(experiment_count)]
    return server.run_load(paths, bodies, LOAD_SECONDS, connection_count)


def load_rewards(server, connection_count, experiment_count=1):
    """Each request is the first click of a unit that has a decision."""
    paths = [create_experiment(server, TEN_ARMS_SETTINGS) for _ in range(experiment_count)]
    for path_index, path in enumerate(paths):
        units = [{"unit": f"user-{number}"} for number in range(path_index, 60_000, experiment_count)]
        for start in range(0, len(units), 10_000):
            server.send_request(f"{path}/decisions", units[start : start + 10_000])
    return server.run_load([f"{path}/rewards" for path in paths], UNIT_BODIES, LOAD_SECONDS, connection_count)


def load_flags(server, connection_count):
    path = create_experiment(server, TEN_ARMS_SETTINGS).replace("/v1/experiments", "/ofrep/v1/evaluate/flags")
    return server.run_load([path], [{"context": {"targetingKey": "user-#"}}], LOAD_SECONDS, connection_count)


def list_main_workloads(server):
    spread = f"over {EXPERIMENT_COUNT} experiments"
    workloads = [
        Workload("Decisions", load_decisions),
        Workload(f"Decisions {spread}", partial(load_decisions, experiment_count=EXPERIMENT_COUNT)),
        Workload("Decisions, one connection", load_decisions, connection_count=1),
        Workload("Rewards", load_rewards),
        Workload(f"Rewards {spread}", partial(load_rewards, experiment_count=EXPERIMENT_COUNT)),
    ]
    if "/v1/experiments/{name}/rankings" in server.send_request("/openapi.json")["paths"]:
        bodies = [{"unit": "user-#", "slot_count": 3}]
        workloads.append(
            Workload("Rankings of 3 slots", partial(load_decisions, bodies=bodies, route="rankings"))
        )
    return workloads


def list_further_workloads(_server):
    ads_bodies = [{"unit": "user-#", "context": {"audience": audience}} for audience in ads.AUDIENCES]
    list_bodies = [[{"unit": f"user-#-{index}"} for index in range(100)]]
    return [
        Workload("OpenFeature flags", load_flags),
        Workload("Decisions on `ads`", partial(load_decisions, settings=ADS_SETTINGS, bodies=ads_bodies)),
        Workload("Decisions in lists of 100", partial(load_decisions, bodies=list_bodies), 100),
    ]


def select_median_result(results):
    return sorted(results, key=lambda result: result.rate)[len(results) // 2]


def print_result(label, result, peer_result, items_per_request=1):
    rate = result.rate * items_per_request
    print_row(
        label,
        f"{rate:,.0f}",
        f"{rate / peer_result.rate:.1f}x",
        format_duration(result.median),
        format_duration(result.p99),
    )


def measure_speed(list_workloads):
    """The peer and each workload take turns, so that a change in the machine's speed affects all alike."""
    for backend in BACKENDS:
        with (
            create_temporary_database(backend) as db,
            create_temporary_database("SQLite") as peer_db,
            start_server("kuji", "serve", "--db", db) as server,
            start_server(*PEER_ARGUMENTS, PEER_DB=peer_db) as peer,
        ):
            results = {workload: [] for workload in list_workloads(server)}
            peer_results = {workload.connection_count: [] for workload in results}
            for _ in range(REPETITION_COUNT):
                for connection_count, own_results in peer_results.items():
                    own_results.append(
                        peer.run_load(["/decisions"], UNIT_BODIES, LOAD_SECONDS, connection_count)
                    )
                for workload, own_results in results.items():
                    own_results.append(workload.run_load(server, workload.connection_count))
            resident_bytes, peer_bytes = server.read_resident_bytes(), peer.read_resident_bytes()
            experiment_count = len(server.send_request("/v1/experiments"))

        print_header(f"64 connections, kuji on {backend}", "A second", "Over the peer", "Median", "p99")
        peer_medians = {count: select_median_result(each) for count, each in peer_results.items()}
        for count, result in peer_medians.items():
            print_result(f"The peer, on SQLite{', one connection' * (count == 1)}", result, result)
        for workload, own_results in results.items():
            peer_result = peer_medians[workload.connection_count]
            print_result(
                workload.label, select_median_result(own_results), peer_result, workload.items_per_request
            )
        print(
            f"\nMemory afterwards: {resident_bytes / 1e6:.0f} MB with {experiment_count} experiments; "
            f"the peer, {peer_bytes / 1e6:.0f} MB."
        )


def measure_memory():
    print_header("Requests", "The server's memory")
    with create_temporary_database("SQLite") as db, start_server("kuji", "serve", "--db", db) as server:
        path, request_count = create_experiment(server, TEN_ARMS_SETTINGS), 0
        while request_count < 1_000_000:
            bodies = [{"unit": f"user-{request_count}-#"}]
            request_count += server.run_load([f"{path}/decisions"], bodies, 20).request_count
            request_count += server.run_load([f"{path}/rewards"], bodies, 2).request_count
            print_row(f"{request_count:,}", f"{server.read_resident_bytes() / 1e6:.0f} MB")


if __name__ == "__main__":
    parts = {
        "speed": partial(measure_speed, list_main_workloads),
        "more": partial(measure_speed, list_further_workloads),
        "memory": measure_memory,
    }
    for part_name in sys.argv[1:] or ["speed"]:
        parts[part_name]()
