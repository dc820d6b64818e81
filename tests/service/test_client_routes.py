import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

import kuji

ARMS = {"a": {"price": 9.5, "design": "plain"}, "b": {"price": 12, "design": "bold"}}


def test_a_decision_is_stored_before_its_response(server):
    path = server.create_experiment("stored", arms=ARMS, context={"audience": "category"})
    decision = server.post_as_client(f"{path}/decisions", {"unit": 17, "context": {"audience": "学生"}}).body
    assert list(decision) == ["id", "arm", "attributes", "probability"]
    assert decision["attributes"] == ARMS[decision["arm"]]
    with kuji.Experiment.open("stored", server.db) as experiment:
        stored = experiment.log().select("id", "arm", "probability", "unit", "audience").rows()
    assert stored == [(decision["id"], decision["arm"], decision["probability"], "17", "学生")]


def test_a_list_is_answered_in_order_and_units_are_sticky(server):
    path = server.create_experiment() + "/decisions"
    first, second, repeated = server.post_as_client(
        path, [{"unit": "u", "eligible": ["b"]}, {"eligible": ["a"]}, {"unit": "u"}]
    ).body
    assert (first["arm"], first["probability"], second["arm"]) == ("b", 1, "a")
    assert repeated == first == server.post_as_client(path, {"unit": "u"}).body
    assert server.post_as_client(path, []).body == []
    assert server.post_as_client(path + "/").body["arm"] in "ab"


def test_names_may_be_japanese_and_arms_numbers(server):
    path = quote(server.create_experiment("件名 1", arms=[1, 2], caps={"1": 0}))
    assert server.post_as_client(f"{path}/decisions").body["arm"] == 2
    assert quote("件名 1") in server.send_as_admin("GET", f"{path}/export").headers["content-disposition"]


@pytest.mark.parametrize(
    ("last_item", "status"), [({"unit": ""}, 400), ({"eligible": ["z"]}, 400), ({}, 409)]
)
def test_a_list_is_all_or_nothing(server, last_item, status):
    path = server.create_experiment(caps={"a": 1, "b": 1})
    assert server.post_as_client(f"{path}/decisions", [{}, {}, last_item]).status == status
    assert server.send_as_admin("GET", path).body["decisions"] == 0


def test_rewards_and_cancellations_get_a_status_each(server):
    path = server.create_experiment()
    ids = [
        decision["id"]
        for decision in server.post_as_client(f"{path}/decisions", [{"unit": unit} for unit in range(5)]).body
    ]
    assert server.post_as_client(f"{path}/rewards", {"id": ids[0]}).body == {"status": "counted"}
    rewards = [
        {"unit": 0},
        {"unit": 1, "value": True},
        {"id": ids[2], "at": "2100-01-01T00:00:00Z"},
        {"id": "x"},
    ]
    statuses = [item["status"] for item in server.post_as_client(f"{path}/rewards", rewards).body]
    assert statuses == ["duplicate", "counted", "late", "unknown"]
    assert server.post_as_client(f"{path}/cancellations", {"id": ids[3]}).body == {"status": "cancelled"}
    results = server.post_as_client(f"{path}/cancellations", [{"id": ids[3]}, {"unit": 4}, {"unit": 9}]).body
    assert [item["status"] for item in results] == ["duplicate", "cancelled", "unknown"]
    assert server.post_as_client(f"{path}/rewards", []).body == []


def test_amounts_add_up_by_event(server):
    path = server.create_experiment("amounts", reward="amount")
    server.post_as_client(f"{path}/decisions", {"unit": "u"})
    orders = [{"unit": "u", "value": value, "event": event} for value, event in [(2.5, 1), (4, 2), (4, 2)]]
    assert server.post_as_client(f"{path}/rewards", orders).body[2] == {"status": "duplicate"}
    assert "value is missing" in server.post_as_client(f"{path}/rewards", {"unit": "u"}).body["error"]
    with kuji.Experiment.open("amounts", server.db) as experiment:
        assert experiment.log()["reward_so_far"].to_list() == [6.5]


@pytest.mark.parametrize(("body", "count"), [({}, 1), ([{}, {}, {}], 3)])
def test_retries_count_once_even_when_they_race(server, body, count):
    path, barrier = server.create_experiment(), threading.Barrier(8)

    def post_with_key(key):
        barrier.wait()
        response = server.post_as_client(f"{path}/decisions", body, headers={"Idempotency-Key": key})
        return response.status, response.body

    with ThreadPoolExecutor(8) as executor:
        responses = list(executor.map(post_with_key, ["one", "two"] * 8))
    assert responses == responses[:2] * 8
    assert responses[0] != responses[1]
    assert server.send_as_admin("GET", path).body["decisions"] == 2 * count


def test_an_idempotency_key_is_bound_to_one_body(server):
    path, headers = server.create_experiment() + "/decisions", {"Idempotency-Key": "k"}
    assert (
        server.post_as_client(path, {"eligible": ["z"]}, headers=headers).status == 400
    )  # does not consume it
    assert server.post_as_client(path, {"unit": 1}, headers=headers).status == 200
    assert server.post_as_client(path, {"unit": 2}, headers=headers).status == 409
    assert (
        "Idempotency-Key" in server.post_as_client(path, headers={"Idempotency-Key": "k" * 513}).body["error"]
    )


def test_amounts_with_different_idempotency_keys_add_up(server):
    path = server.create_experiment(reward="amount")
    server.post_as_client(f"{path}/decisions", {"unit": 1})
    statuses = [
        server.post_as_client(
            f"{path}/rewards", {"unit": 1, "value": value}, headers={"Idempotency-Key": key}
        )
        for value, key in ((30, "first"), (12, "second"), (12, "second"))
    ]
    assert [response.body["status"] for response in statuses] == ["counted", "counted", "duplicate"]
    assert ",42.0,pending" in server.send_as_admin("GET", f"{path}/export").body


@pytest.fixture(scope="module")
def contextual_path(server):
    return server.create_experiment(arms=ARMS, context={"age": "number"})


@pytest.mark.parametrize(
    ("route", "body", "expected_text"),
    [
        ("decisions", "{", "not valid JSON"),
        ("decisions", b'{"unit": "\xff"}', "not valid JSON"),
        ("decisions", '{"unit": "\\ud800"}', "not valid JSON"),
        ("decisions", "7", "body"),
        ("decisions", {"context": 7}, "`object | array | null`, got `int` - at `context`"),
        ("decisions", {"user": 1}, "user"),
        ("decisions", {}, "age"),
        ("decisions", {"context": {"age": "old"}}, "age"),
        ("decisions", {"context": {"age": 10**400}}, "age"),
        ("decisions", '{"context": {"age": 1e999}}', "context"),
        ("decisions", {"context": {"age": 1, "height": 2}}, "height"),
        ("decisions", {"context": {"age": 1}, "unit": "a\0"}, "unit"),
        ("decisions", {"context": {"age": 1}, "eligible": "a"}, "eligible"),
        ("decisions", [{"context": {"age": 1}}, {"unit": 1.5}], "[1].unit"),
        ("decisions", [{"context": {"age": 1}}, {"unit": ""}], "[1]: unit"),
        ("rewards", {}, "id or a unit"),
        ("rewards", {"id": "x", "value": 2}, "value"),
        ("rewards", {"id": "x", "value": "1"}, "value"),
        ("rewards", {"id": "x", "at": "2030-01-01T00:00:00"}, "`at`"),
        ("rewards", {"id": "x", "at": 1.9e12}, "at must"),
        ("cancellations", {"id": "x", "unit": 1}, "not both"),
        ("cancellations", {"id": "x", "value": 1}, "value"),
    ],
    ids=lambda value: json.dumps(value, default=repr)[:30],
)
def test_errors_name_the_invalid_field(server, contextual_path, route, body, expected_text):
    response = server.post_as_client(f"{contextual_path}/{route}", body)
    assert response.status == 400
    assert expected_text in response.body["error"]


def test_an_unknown_experiment_reveals_no_other(server):
    server.create_experiment("secret-plan")
    for name in ("secret-plam", "%00", "x" * 200):
        response = server.post_as_client(f"/v1/experiments/{name}/decisions")
        assert response.status == 404
        assert "secret-plan" not in response.body["error"]


def test_only_post_is_allowed(server, contextual_path):
    response = server.send_request("GET", f"{contextual_path}/decisions", key=server.client_key)
    assert (response.status, response.headers["allow"]) == (405, "POST")


def test_another_process_may_create_delete_and_create_again(server):
    path = "/v1/experiments/again"

    def recreate_experiment(arms, **settings):
        with kuji.Experiment.open("again", server.db) as experiment:
            experiment.delete()
        if arms:
            kuji.Experiment.create("again", arms, window="1h", db=server.db, **settings).close()

    kuji.Experiment.create("again", ["a", "b"], window="1h", db=server.db).close()
    old_decision = server.post_as_client(f"{path}/decisions").body
    recreate_experiment(["c", "d"])
    assert server.post_as_client(f"{path}/decisions").body["arm"] in "cd"
    assert server.post_as_client(f"{path}/rewards", {"id": old_decision["id"]}).body == {"status": "unknown"}
    recreate_experiment(["e", "f"], context={"age": float})  # the old settings would reject the next request
    assert server.post_as_client(f"{path}/decisions", {"context": {"age": 3}}).body["arm"] in "ef"
    recreate_experiment(["g", "h"])
    assert server.send_as_admin("GET", path).body["arms"][0]["name"] == "g"
    recreate_experiment(None)
    assert (
        server.post_as_client(f"{path}/decisions").status == server.send_as_admin("GET", path).status == 404
    )
