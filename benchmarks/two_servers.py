"""Two servers that share PostgreSQL against one: `python benchmarks/two_servers.py [RUNS]`.

KUJI_TEST_POSTGRES names the database. All runs of `ten-arms` advance in lockstep, so both configurations
have the same request rate and window even on a busy machine. The target is a regret ratio of at most 1.2.
"""

from timing import format_duration, print_header, print_row  # isort: skip

import contextlib
import http.client
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from processes import ADMIN_KEY, BACKENDS, create_temporary_database, start_server

import kuji

STEP_COUNT = 200
STEP_SECONDS = 0.8
WINDOW = "2s"
BATCH_SIZE = 25  # decisions in each step, by each of a run's two clients: 10,000 in all
BOOTSTRAP_SAMPLE_COUNT = 10_000
RATES = dict(kuji.Scenario.load("ten-arms").rates.rows())


class Client(NamedTuple):
    """It sends half of a run's traffic."""

    experiment_name: str
    decision_server: Any
    reward_server: Any


def open_connection(server):
    return contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://")))


def post_json(connection, path, body):
    connection.request(
        "POST", f"/v1/experiments{path}", json.dumps(body), {"Authorization": f"Bearer {ADMIN_KEY}"}
    )
    response = connection.getresponse()
    content = json.load(response)
    assert response.status < 300, content
    return content


def run_client(client, seed, step_barrier):
    """Request decisions and send their clicks, and return their total regret."""
    rng, best_rate, regret = np.random.default_rng(seed), max(RATES.values()), 0.0
    path = f"/{client.experiment_name}"
    try:
        with (
            open_connection(client.decision_server) as decision_connection,
            open_connection(client.reward_server) as reward_connection,
        ):
            for _ in range(STEP_COUNT):
                step_barrier.wait()
                decisions = post_json(decision_connection, f"{path}/decisions", [{}] * BATCH_SIZE)
                rates_by_id = {decision["id"]: RATES[decision["arm"]] for decision in decisions}
                regret += sum(best_rate - rate for rate in rates_by_id.values())
                clicks = [{"id": key} for key, rate in rates_by_id.items() if rng.random() < rate]
                post_json(reward_connection, f"{path}/rewards", clicks)
    except BaseException:
        step_barrier.abort()
        raise
    return regret


def create_clients(servers, run_count):
    """Create an experiment for each configuration and run, and return two clients for each."""
    clients = []
    for server_count in (1, 2):
        for run_index in range(run_count):
            name = f"servers-{server_count}-run-{run_index}"
            first, second = servers if server_count == 2 else [servers[run_index % 2]] * 2
            with open_connection(first) as connection:
                post_json(connection, "", {"name": name, "arms": list(RATES), "window": WINDOW})
            clients += [Client(name, first, second), Client(name, second, first)]
    return clients


def execute_runs(servers, run_count):
    """Return the regrets by configuration and run, and the mean duration of a step in seconds."""
    clients, step_start_times = create_clients(servers, run_count), []

    def wait_for_next_step():
        if step_start_times:
            time.sleep(max(0, step_start_times[-1] + STEP_SECONDS - time.monotonic()))
        step_start_times.append(time.monotonic())

    step_barrier = threading.Barrier(len(clients), wait_for_next_step)
    with ThreadPoolExecutor(len(clients)) as executor:
        futures = [
            executor.submit(run_client, client, seed, step_barrier) for seed, client in enumerate(clients)
        ]
    client_regrets = np.reshape([future.result() for future in futures], (2, run_count, 2))
    return client_regrets.sum(axis=2), np.diff(step_start_times).mean()


def format_with_interval(value, bootstrap_samples, decimals):
    low, high = np.percentile(bootstrap_samples, [2.5, 97.5])
    return f"{value:.{decimals}f} ({low:.{decimals}f} to {high:.{decimals}f})"


def main(run_count):
    if "PostgreSQL" not in BACKENDS:
        sys.exit("Set KUJI_TEST_POSTGRES to a PostgreSQL URL.")
    with (
        create_temporary_database("PostgreSQL") as db,
        start_server("kuji", "serve", "--db", db) as first,
        start_server("kuji", "serve", "--db", db) as second,
    ):
        regrets, step_seconds = execute_runs([first, second], run_count)
    rng = np.random.default_rng(0)
    one_server_mean, two_servers_mean = regrets.mean(axis=1)
    one_server_samples, two_servers_samples = (
        rng.choice(run_regrets, (BOOTSTRAP_SAMPLE_COUNT, run_count)).mean(axis=1) for run_regrets in regrets
    )
    step = format_duration(step_seconds)
    print(f"{run_count} runs each, {2 * BATCH_SIZE} visitors every {step}, window {WINDOW}.")
    print_header("Scenario", "Regret, one server", "Regret, two servers", "Ratio (95% interval)")
    print_row(
        "`ten-arms`",
        format_with_interval(one_server_mean, one_server_samples, 0),
        format_with_interval(two_servers_mean, two_servers_samples, 0),
        format_with_interval(two_servers_mean / one_server_mean, two_servers_samples / one_server_samples, 2),
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 40)
