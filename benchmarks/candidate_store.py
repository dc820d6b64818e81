"""Candidates in an `Experiment`: `python benchmarks/candidate_store.py [speed] [learning] [memory]`.

`speed` times requests on SQLite, in Python and over HTTP, and measures the bytes stored. `learning` compares
the regret with that of a `Bandit` that is told every outcome. `memory` takes several minutes.
"""

from timing import format_duration, print_header, print_row  # isort: skip

import contextlib
import heapq
import http.client
import itertools
import json
import os
import sqlite3
import statistics
import sys
import tempfile
import time
from unittest import mock

import numpy as np
from processes import ADMIN_KEY, Server, start_server

import kuji
from kuji.experiments import times

VECTOR_LENGTH = 384
SETTINGS = {"attributes": {"embedding": VECTOR_LENGTH}, "context": {"audience": "str"}}
AUDIENCES = [{"audience": name} for name in "abcdef"]
REQUEST_COUNTS = {10: 400, 100: 200, 1_000: 40}


def build_requests(candidate_count, request_count, rng):
    """Each request's candidates are a new sample from a catalog of twice their number."""
    vectors = rng.normal(size=(2 * candidate_count, VECTOR_LENGTH)).astype(np.float32)
    items = [(f"item-{index}", {"embedding": vector}) for index, vector in enumerate(vectors)]
    return [
        dict(items[index] for index in rng.permutation(len(items))[:candidate_count])
        for _ in range(request_count)
    ]


def time_requests(requests, decide, reward):
    """Return the median seconds of `decide`. Every tenth request is rewarded, so that the model learns."""
    durations = []
    for index, request in enumerate(requests):
        start = time.perf_counter()
        decision_id = decide(AUDIENCES[index % len(AUDIENCES)], request)
        durations.append(time.perf_counter() - start)
        if index % 10 == 0:
            reward(decision_id)
    return statistics.median(durations)


def measure_log_bytes(path):
    """Return the bytes in the tables and indexes of the log, except the attributes, which are stored once."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        query = "SELECT tbl_name, sum(pgsize) FROM dbstat JOIN sqlite_master USING (name) GROUP BY 1"
        sizes = dict(connection.execute(query))
    return sum(sizes[f"kuji_{name}"] for name in ("decisions", "changes", "candidate_lists"))


def time_in_python(path, requests, slot_count):
    with kuji.Experiment.create("news", window="1d", db=path, **SETTINGS) as experiment:

        def decide(context, candidates):
            if slot_count == 1:
                return experiment.choose(context, candidates=candidates).id
            return experiment.rank(slot_count, context, candidates=candidates)[0].id

        return time_requests(requests, decide, experiment.reward)


def time_over_http(server, requests, slot_count):
    """Bodies are encoded beforehand, with six decimals."""
    name = f"news-{len(requests[0])}-{slot_count}"
    server.send_request("/v1/experiments", {"name": name, "window": "1d", **SETTINGS})
    route, options = ("decisions", {}) if slot_count == 1 else ("rankings", {"slot_count": slot_count})
    encoded_items, bodies = {}, []
    for request, context in zip(requests, itertools.cycle(AUDIENCES)):
        for key in request.keys() - encoded_items.keys():
            encoded_items[key] = (
                f'"{key}":{{"embedding":[{",".join(map("{:.6f}".format, request[key]["embedding"]))}]}}'
            )
        head = json.dumps({"context": context, **options})[:-1]
        bodies.append(f'{head},"candidates":{{{",".join(map(encoded_items.get, request))}}}}}'.encode())
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:

        def post_body(route, body):
            connection.request(
                "POST", f"/v1/experiments/{name}/{route}", body, {"Authorization": f"Bearer {ADMIN_KEY}"}
            )
            response = connection.getresponse()
            content = json.load(response)
            assert response.status == 200, content
            return content[0] if isinstance(content, list) else content

        return time_requests(
            bodies,
            lambda _context, body: post_body(route, body)["id"],
            lambda decision_id: post_body("rewards", json.dumps({"id": decision_id})),
        )


def measure_speed(directory):
    print_header("Candidates", "Slots", "Python", "HTTP", "Bytes a decision")
    with start_server("kuji", "serve", "--db", f"{directory}/served.db") as server:
        for (candidate_count, request_count), slot_count in itertools.product(REQUEST_COUNTS.items(), (1, 3)):
            requests = build_requests(candidate_count, request_count, np.random.default_rng(0))
            path = f"{directory}/{candidate_count}-{slot_count}.db"
            durations = (
                time_in_python(path, requests, slot_count),
                time_over_http(server, requests, slot_count),
            )
            size = measure_log_bytes(path) / (request_count * slot_count)
            print_row(f"{candidate_count:,}", slot_count, *map(format_duration, durations), f"{size:,.0f}")


def simulate_regret(choose, report_outcome, mean_delay, seed, request_count=6_000):
    """A request a second, among 30 articles that each live for 1,200. Delays are exponential, in seconds."""
    rng = np.random.default_rng(seed)
    topics, tastes = (
        rng.normal(size=(30 + request_count // 40, 8)),
        rng.normal(size=(len(AUDIENCES), 8)) / 8**0.5,
    )
    vectors = topics @ rng.normal(size=(8, VECTOR_LENGTH)) / 8**0.5 + rng.normal(
        size=(len(topics), VECTOR_LENGTH)
    )
    rates = 1 / (1 + np.exp(3 - tastes @ topics.T - 0.3 * rng.normal(size=len(topics))))
    regret, arrivals, start = 0.0, [], times.get_current_time()
    with mock.patch.object(times, "get_current_time") as clock:
        for step in range(request_count):
            clock.return_value = start + step * times.SECOND
            while arrivals and arrivals[0][0] <= step:
                report_outcome(*heapq.heappop(arrivals)[2:])
            audience, live = rng.integers(len(AUDIENCES)), range(step // 40, step // 40 + 30)
            decision = choose(
                AUDIENCES[audience], candidates={item: {"embedding": vectors[item]} for item in live}
            )
            regret += rates[audience, live].max() - rates[audience, decision.arm]
            is_click = rng.random() < rates[audience, decision.arm]
            heapq.heappush(arrivals, (step + rng.exponential(mean_delay), step, decision, is_click))
    return regret


def measure_learning(directory, seeds=range(4)):
    """The experiment is told only of clicks, and its window of a day never closes."""
    print_header("Mean delay, in requests", "Regret of `Bandit`", "Regret of `Experiment`")
    for mean_delay in (0, 30, 300):
        regrets = []
        for seed in seeds:
            bandit, path = kuji.Bandit(seed=seed, **SETTINGS), f"{directory}/{mean_delay}-{seed}.db"
            with kuji.Experiment.create("news", window="1d", db=path, seed=seed, **SETTINGS) as experiment:
                learners = [
                    (bandit.choose, bandit.learn),
                    (experiment.choose, lambda decision, is_click: is_click and experiment.reward(decision)),
                ]
                regrets.append([simulate_regret(*learner, mean_delay, seed) for learner in learners])
        print_row(mean_delay, *(f"{regret:.0f}" for regret in np.mean(regrets, axis=0)))


def measure_memory(directory):
    """Every candidate is new, and all are shown."""
    print_header("Distinct items", "Resident memory")
    settings = {"attributes": {"section": str, "price": float}, "window": "1s"}
    with kuji.Experiment.create("shop", db=f"{directory}/memory.db", **settings) as experiment:
        for first in range(0, 1_000_000, 50):
            items = {item: {"section": item % 20, "price": item % 97} for item in range(first, first + 50)}
            experiment.reward(experiment.rank(50, candidates=items)[0])
            if (first + 50) % 200_000 == 0:
                print_row(f"{first + 50:,}", f"{Server('', os.getpid()).read_resident_bytes() / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        for section in sys.argv[1:] or ["speed"]:
            globals()[f"measure_{section}"](temporary_directory)
