"""What the browser client needs of the server: keys in bodies, cancellation by request, and amount limits."""

import csv
import gzip
import io
import json
import math
import time

import pytest

from kuji.errors import KujiError
from kuji.service.amount_limits import get_max_amount, parse_max_amounts

TEXT_HEADERS = {"Content-Type": "text/plain;charset=UTF-8", "Origin": "https://shop.example"}


def read_log_column(server, path, column):
    log = server.send_as_admin("GET", f"{path}/export?raw=true").body
    return [row[column] for row in csv.DictReader(io.StringIO(log))]


def post_with_request_key(server, path, body, request_key):
    return server.post_as_client(f"{path}/decisions", body, headers={"Idempotency-Key": request_key})


def cancel_request(server, path, request_key):
    return server.post_as_client(f"{path}/cancellations", {"request": request_key}).body["status"]


def test_a_text_body_may_hold_the_key_and_the_request_key(server):
    path = server.create_experiment(policy="thompson")
    body = {"key": server.client_key, "idempotency_key": "page-1"}
    decision = server.send_request("POST", f"{path}/decisions", body, headers=TEXT_HEADERS).body
    assert post_with_request_key(server, path, {}, "page-1").body == decision
    oversized_body = json.dumps(body) + " " * 2**16
    for invalid_body in ({}, {"key": "wrong"}, {"key": 1}, [body], "{", b'{"key": "\xff"}', oversized_body):
        response = server.send_request("POST", f"{path}/decisions", invalid_body, headers=TEXT_HEADERS)
        assert response.status == 401
    admin_body = {"key": server.admin_key, "state": "paused"}
    assert (
        server.send_request("PUT", f"{path}/state", admin_body, headers={"Content-Type": "text/plain"}).status
        == 401
    )
    assert server.send_as_admin("GET", path).body["decisions"] == 1


def test_cancelling_a_request_spares_the_decisions_that_it_reused(server):
    path = server.create_experiment(policy="thompson")
    post_with_request_key(server, path, {"unit": "returning"}, "shown")
    post_with_request_key(server, path, {"unit": "returning"}, "reused")
    post_with_request_key(server, path, [{"unit": "new"}, {"unit": "returning"}, {}], "mixed")
    statuses = [cancel_request(server, path, key) for key in ("reused", "mixed", "mixed")]
    assert statuses == ["unknown", "cancelled", "duplicate"]
    assert read_log_column(server, path, "decision_status") == ["pending", "cancelled", "cancelled"]


def test_a_cancellation_that_overtakes_its_request_refuses_it(server):
    path = server.create_experiment(policy="thompson")
    assert [cancel_request(server, path, "slow") for _ in range(2)] == ["cancelled", "duplicate"]
    response = post_with_request_key(server, path, {}, "slow")
    assert (response.status, response.body["error"]) == (409, "the request with this key was cancelled")
    assert server.send_as_admin("GET", path).body["decisions"] == 0
    assert server.post_as_client(f"{path}/cancellations", {"request": "slow", "unit": "u"}).status == 400


def test_age_dates_a_reward_by_the_clock_of_the_server(server):
    path = server.create_experiment(policy="thompson", window="1ms")
    server.post_as_client(f"{path}/decisions", [{"unit": 1}, {"unit": 2}])
    time.sleep(0.005)
    responses = server.post_as_client(f"{path}/rewards", [{"unit": 1, "age": 60}, {"unit": 2}]).body
    assert [response["status"] for response in responses] == ["counted", "late"]
    assert server.post_as_client(f"{path}/rewards", {"unit": 1, "age": 1, "at": 1}).status == 400


@pytest.mark.parametrize("metric", [None, "revenue"])
def test_the_client_key_cannot_exceed_the_limit_in_one_amount_or_in_many(server, metric):
    path = server.create_experiment(
        policy="thompson", reward="amount", metrics={"revenue": {"type": "amount"}}
    )
    server.post_as_client(f"{path}/decisions", {"unit": "u"})
    target = {"unit": "u", "metric": metric}
    for value in (10_001, -1e49):
        response = server.post_as_client(f"{path}/rewards", target | {"value": value})
        assert response.status == 403
        assert "--max-amount" in response.body["error"]
    rewards = [target | {"value": 4_000, "event": event} for event in (1, 2, 3, 2)]
    statuses = [response["status"] for response in server.post_as_client(f"{path}/rewards", rewards).body]
    assert statuses == ["counted", "counted", "refused", "duplicate"]
    server.send_as_admin("POST", f"{path}/rewards", target | {"value": 1e6})
    assert read_log_column(server, path, f"{metric or 'reward'}_so_far") == ["1008000.0"]


@pytest.mark.slow
def test_the_limit_applies_without_any_origin(start_server):
    server = start_server()
    path = server.create_experiment(policy="thompson", reward="amount")
    server.post_as_client(f"{path}/decisions", {"unit": "u"})
    assert server.post_as_client(f"{path}/rewards", {"unit": "u", "value": 10_001}).status == 403
    assert read_log_column(server, path, "reward_so_far") == ["0.0"]


def test_the_limit_applies_unless_an_option_lifts_it():
    assert get_max_amount({}, "e") == 10_000
    limits = parse_max_amounts(["0", "wholesale = 2e4", "backend=inf"])
    assert [get_max_amount(limits, name) for name in ("e", "wholesale", "backend")] == [0, 20_000, math.inf]
    for options in (["-1"], ["nan"], ["many"], ["a/b=1"], ["1", "2"]):
        with pytest.raises(KujiError, match="--max-amount"):
            parse_max_amounts(options)


@pytest.mark.parametrize("path", ["/kuji.js", "/kuji.mjs", "/kuji.d.ts"])
def test_any_origin_loads_the_client_without_a_key(server, path):
    response = server.send_request("GET", path, headers={"Origin": "https://other.example"})
    assert (response.status, response.headers["access-control-allow-origin"]) == (200, "*")
    assert server.send_request("GET", path, headers={"If-None-Match": response.headers["etag"]}).status == 304
    assert len(gzip.compress(response.body.encode())) < 5_000
