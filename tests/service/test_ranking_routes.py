"""Rankings, candidates and vectors over HTTP."""

import numpy as np
import pytest

ATTRIBUTES = {"section": "str", "price": "float", "embedding": 2}
CANDIDATES = {
    name: {"section": "sport", "price": 9.5, "embedding": [0.5, index]} for index, name in enumerate("xyz")
}


@pytest.fixture
def create_recommender(server):
    return lambda **settings: server.create_experiment(arms=None, policy="thompson", **settings)


def test_a_ranking_of_candidates_is_repeatable_and_rewarded_by_unit(server, create_recommender):
    path = create_recommender(attributes=ATTRIBUTES, context={"user": 2}, sticky=False)
    query = {"context": {"user": [1, 0.5]}, "candidates": CANDIDATES}
    body, headers = query | {"slot_count": 2, "unit": "u"}, {"Idempotency-Key": "view-1"}
    first, repeated = (server.post_as_client(f"{path}/rankings", body, headers=headers) for _ in range(2))
    assert (first.status, first.body) == (200, repeated.body)
    assert [each["attributes"] for each in first.body] == [{"section": "sport", "price": 9.5}] * 2
    assert [each["probability"] for each in first.body] == pytest.approx([1 / 3, 1 / 2], abs=0.05)
    assert server.post_as_client(f"{path}/rewards", {"unit": "u"}).status == 400
    reward = {"unit": "u", "arm": first.body[1]["arm"]}
    assert server.post_as_client(f"{path}/rewards", reward).body == {"status": "counted"}
    assert server.post_as_client(f"{path}/rewards", {"id": first.body[1]["id"]}).body == {
        "status": "duplicate"
    }
    assert list(server.send_as_admin("POST", f"{path}/shares", query).body["shares"]) == list("xyz")
    assert len(server.send_as_admin("POST", f"{path}/estimates", query).body["estimates"]) == 3
    assert server.send_as_admin("GET", path).body["decisions"] == 2
    assert server.send_as_admin("GET", f"{path}/report").status == 200
    assert server.send_request("POST", f"{path}/rankings", body).status == 401


def test_declared_arms_are_ranked(server):
    path = server.create_experiment(arms=["a", "b", "c"], policy="thompson")
    ranking = server.post_as_client(f"{path}/rankings", {"slot_count": 2, "eligible": ["a", "c"]}).body
    assert sorted(each["arm"] for each in ranking) == ["a", "c"]


def test_each_item_of_a_list_has_its_own_candidates(server, create_recommender):
    path = create_recommender(attributes={})
    decisions = server.post_as_client(f"{path}/decisions", [{"candidates": [7]}, {"candidates": ["x"]}]).body
    assert [each["arm"] for each in decisions] == [7, "x"]
    refused = server.post_as_client(f"{path}/decisions", [{"candidates": [7]}, {"candidates": [8, 8]}])
    assert (refused.status, refused.body) == (400, {"error": "[1]: candidate '8' is listed twice"})
    assert server.send_as_admin("GET", path).body["decisions"] == 2


@pytest.mark.parametrize("value", [[1], [1, None], [1, "x"], "text"])
def test_an_error_names_the_invalid_candidate(server, create_recommender, value):
    path = create_recommender(attributes=ATTRIBUTES)
    candidates = CANDIDATES | {"wrong": CANDIDATES["x"] | {"embedding": value}}
    response = server.post_as_client(f"{path}/rankings", {"slot_count": 2, "candidates": candidates})
    assert response.status == 400
    assert "embedding of candidate 'wrong'" in response.body["error"]


def test_a_repeated_key_among_the_candidates_is_refused(server, create_recommender):
    path = create_recommender(attributes={})
    response = server.post_as_client(f"{path}/decisions", '{"candidates": {"x": {}, "y": {}, "x": {}}}')
    assert (response.status, response.body) == (400, {"error": "candidate 'x' is listed twice"})


def test_a_hundred_vectors_of_1536_numbers_fit_in_a_request(server, create_recommender):
    path = create_recommender(attributes={"embedding": 1_536})
    vectors = -np.random.default_rng(0).random((100, 1_536)) / 1e5  # the longest numbers as JSON
    candidates = {f"item-{index}": {"embedding": row} for index, row in enumerate(vectors.tolist())}
    assert (
        server.post_as_client(f"{path}/rankings", {"slot_count": 3, "candidates": candidates}).status == 200
    )
