import csv
import json

import pytest

from kuji.cli import main


def sample_arms(server, path, count=20):
    return {decision["arm"] for decision in server.post_as_client(f"{path}/decisions", [{}] * count).body}


def get_decision_time(decision_id):
    """Return the seconds since 1970. An id starts with 48 bits of milliseconds."""
    return int(decision_id.replace("-", "")[:12], 16) / 1e3


def test_create_list_and_delete(server):
    path = server.create_experiment("listed", window=90, sticky="1d")
    status = server.send_as_admin("GET", path).body
    assert (status["window"], status["sticky"], status["policy"]) == ("90s", "1d", "auto")
    assert status in server.send_as_admin("GET", "/v1/experiments").body
    duplicate = {"name": "listed", "arms": ["a", "b"], "window": "1h"}
    assert server.send_as_admin("POST", "/v1/experiments", duplicate).status == 409
    assert server.send_as_admin("DELETE", path).status == 204
    assert (
        server.send_as_admin("DELETE", path).status
        == server.post_as_client(f"{path}/decisions").status
        == 404
    )
    assert "listed" not in [status["name"] for status in server.send_as_admin("GET", "/v1/experiments").body]


def test_arms_and_caps_change_the_next_decision(server):
    path = server.create_experiment(arms=["1", "2"])
    assert server.send_as_admin("POST", f"{path}/arms", {"name": "x/y", "cap": 0}).status == 201
    assert not server.send_as_admin("DELETE", f"{path}/arms?arm=1").body["arms"][0]["live"]
    assert sample_arms(server, path) == {"2"}
    server.send_as_admin("PUT", f"{path}/caps", {"arm": "2", "cap": 20})
    server.send_as_admin("PUT", f"{path}/caps", {"arm": "x/y", "cap": None})
    assert sample_arms(server, path) == {"x/y"}
    server.send_as_admin("POST", f"{path}/arms", {"name": "1"})
    server.send_as_admin("DELETE", f"{path}/arms?arm=x%2Fy")
    assert sample_arms(server, path) == {"1"}


def test_pause_finish_and_resume(server):
    path = server.create_experiment()
    assert server.send_as_admin("PUT", f"{path}/state", {"state": "paused"}).body["state"] == "paused"
    assert server.post_as_client(f"{path}/decisions").status == 409
    assert (
        server.send_as_admin("PUT", f"{path}/state", {"state": "finished", "arm": "b"}).body["final"] == "b"
    )
    assert sample_arms(server, path) == {"b"}
    server.send_as_admin("PUT", f"{path}/state", {"state": "running"})
    assert sample_arms(server, path, 100) == {"a", "b"}


def test_history_shows_in_shares_and_estimates_also_after_a_rebuild(server):
    history = [{"arm": "a", "reward": 10, "count": 1_000}, {"arm": "b", "reward": 300, "count": 1_000}]
    path = server.create_experiment(history=history)
    assert server.send_as_admin("POST", f"{path}/rebuild").body["decisions"] == 0
    assert server.send_as_admin("POST", f"{path}/shares").body["shares"]["b"] > 0.8
    assert server.send_as_admin("POST", f"{path}/shares", {"eligible": ["a"]}).body["shares"]["a"] == 1
    estimates = server.send_as_admin("POST", f"{path}/estimates", {}).body["estimates"]
    assert [estimate["mean"] for estimate in estimates] == pytest.approx([0.01, 0.3], abs=0.02)


def test_the_report_equals_that_of_the_cli(server, wait_until, capsys):
    path = server.create_experiment("reported", window="1ms")
    decisions = server.post_as_client(f"{path}/decisions", [{}] * 400).body
    clicked_ids = [decision["id"] for decision in decisions if decision["arm"] == "b"]
    clicks = [{"id": decision_id, "at": get_decision_time(decision_id)} for decision_id in clicked_ids]
    server.post_as_client(f"{path}/rewards", clicks)
    wait_until(lambda: not server.send_as_admin("GET", path).body["pending"])
    report = server.send_as_admin("GET", f"{path}/report?control=a").body
    assert report["winner"] == "b"
    assert main(["report", "reported", "--db", server.db, "--control", "a", "--json"]) == 0
    assert report == json.loads(capsys.readouterr().out)


def test_export_and_erase(server):
    path = server.create_experiment()

    def export_units(query=""):
        response = server.send_as_admin("GET", f"{path}/export{query}")
        assert response.headers["content-type"].startswith("text/csv")
        return [row["unit"] for row in csv.DictReader(response.body.splitlines())]

    server.post_as_client(f"{path}/decisions", [{"unit": "=1+1"}, {"unit": 7}])
    assert export_units() == ["'=1+1", "7"]
    assert server.send_as_admin("POST", f"{path}/erasures", {"units": [7, 8]}).body == {"decisions": 1}
    assert export_units("?raw=true") == ["=1+1"]
    assert server.send_as_admin("GET", "/v1/experiments/none/export").status == 404


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"name": "a/b"}, "name"),
        ({"arms": ["a", 1.5]}, "arms[1]"),
        ({"window": "soon"}, "window"),
        ({"policy": "tompson"}, "policy"),
        ({"context": {"age": "old"}}, "age"),
        ({"caps": {"z": 1}}, "'z'"),
        ({"history": "/etc/hostname"}, "history"),
        ({"db": "other.db"}, "db"),
    ],
)
def test_errors_name_the_invalid_setting(server, overrides, expected_text):
    settings = {"name": "refused", "arms": ["a", "b"], "window": "1h"} | overrides
    response = server.send_as_admin("POST", "/v1/experiments", settings)
    assert response.status == 400
    assert expected_text in response.body["error"]
    assert server.send_as_admin("GET", "/v1/experiments/refused").status == 404


def test_errors_name_the_invalid_field_of_an_update(server):
    path = server.create_experiment()
    for method, route, body, expected_text in [
        ("POST", "arms", None, "`name`"),
        ("POST", "arms", "{", "not valid JSON"),
        ("POST", "arms", b'{"name": "\xff"}', "not valid JSON"),
        ("DELETE", "arms", None, "'arm'"),
        ("PUT", "caps", {"arm": "a", "cap": -1}, "cap"),
        ("PUT", "caps", {"arm": "a", "cap": "null"}, "`cap`"),
        ("PUT", "caps", '{"arm": 1e999, "cap": 1}', "`arm`"),
        ("POST", "estimates", {"eligible": ["a"]}, "`eligible`"),
        ("PUT", "state", {"state": "finished"}, "arm"),
        ("PUT", "state", {"state": "over"}, "state"),
        ("GET", "report?control=z", None, "control"),
        ("GET", "export?raw=perhaps", None, "raw"),
    ]:
        response = server.send_as_admin(method, f"{path}/{route}", body)
        assert (response.status, expected_text in response.body["error"]) == (400, True), response


def test_metrics_count_what_was_stored(server):
    path = server.create_experiment("counted")
    for _ in range(2):
        server.post_as_client(f"{path}/decisions", [{"unit": 1}, {"unit": 2}])
        server.post_as_client(f"{path}/rewards", {"unit": 1})
    server.post_as_client("/v1/experiments/uncounted/decisions")
    text = server.send_as_admin("GET", "/metrics").body
    assert 'kuji_decisions_total{experiment="counted"} 2.0' in text
    assert 'kuji_rewards_total{experiment="counted",status="duplicate"} 1.0' in text
    assert 'kuji_request_seconds_count{route="decide",status="404"}' in text
    assert "uncounted" not in text  # otherwise clients could create unbounded label values


def test_metrics_guardrails_and_updates(server, wait_until):
    metrics = {"unsubscribe": {"minimize": True, "guardrail": 0.05}}
    arms = {"a": {"text": "x"}, "b": {"text": "y"}}
    path = server.create_experiment(
        arms=arms, window=0.1, policy="random", metrics=metrics, holdout={"share": 0.1}
    )
    decisions = server.post_as_client(f"{path}/decisions", [{"eligible": ["b"]}] * 20).body
    rewards = [
        {"id": each["id"], "metric": "unsubscribe", "at": get_decision_time(each["id"])} for each in decisions
    ]
    assert server.post_as_client(f"{path}/rewards", rewards).body == [{"status": "counted"}] * 20
    assert server.post_as_client(f"{path}/rewards", rewards[0] | {"metric": "spam"}).status == 400
    reason = wait_until(lambda: server.send_as_admin("GET", path).body["arms"][1].get("stopped"))
    assert sample_arms(server, path) == {"a"}
    report = server.send_as_admin("GET", f"{path}/report?alpha=0.01").body
    assert (report["stopped"], report["metrics"]["unsubscribe"]["alpha"]) == ({"b": reason}, 0.01)
    assert "stopped" not in server.send_as_admin("DELETE", f"{path}/stops?arm=b").body["arms"][1]

    assert server.send_request("PATCH", path, {"policy": "ucb"}, key=server.client_key).status == 403
    refusal = server.send_as_admin("PATCH", path, {"policy": "thompson", "window": "2h"})
    assert refusal.status == 400
    assert "window cannot change" in refusal.body["error"]
    update = {"policy": "thompson", "guardrails": {"unsubscribe": None}, "holdout": None}
    assert server.send_as_admin("PATCH", path, update).body["policy"] == "thompson"
    server.send_as_admin("PATCH", f"{path}/arms", {"arm": "b", "attributes": {"text": "z"}})
    assert server.post_as_client(f"{path}/decisions", {"eligible": ["b"]}).body["attributes"] == {"text": "z"}
    settings = [change["setting"] for change in server.send_as_admin("GET", f"{path}/changes").body]
    assert settings == ["stop", "stop", "policy", "guardrail", "holdout", "attributes"]


@pytest.mark.slow
def test_a_plan_gives_the_days_or_names_an_invalid_argument(server):
    arguments = {"baseline": 0.19, "lift": 0.05, "daily_traffic": 5000, "final": True}
    assert server.send_as_admin("POST", "/v1/plans", arguments).body["day_count"] == 11
    refusal = server.send_as_admin("POST", "/v1/plans", arguments | {"arm_count": 1})
    assert (refusal.status, "arm_count" in refusal.body["error"]) == (400, True)


@pytest.mark.slow
def test_targeting_finds_each_audiences_arm(server, wait_until):
    path = server.create_experiment(window=0.1, policy="random", context={"likes": "category"}, seed=1)
    tastes = ["a", "b"] * 200
    decisions = server.post_as_client(
        f"{path}/decisions", [{"context": {"likes": each}} for each in tastes]
    ).body
    ids = [
        decision["id"] for decision, taste in zip(decisions, tastes, strict=True) if decision["arm"] == taste
    ]
    server.post_as_client(f"{path}/rewards", [{"id": each, "at": get_decision_time(each)} for each in ids])
    wait_until(lambda: server.send_as_admin("GET", path).body["pending"] == 0)
    targeting = server.send_as_admin("GET", f"{path}/targeting?context=likes").body
    assert sorted(rule["arm"] for rule in targeting["rules"]) == ["a", "b"]
    assert server.send_as_admin("GET", f"{path}/targeting?context=age").status == 400
