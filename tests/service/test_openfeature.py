import pytest
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext

FLAGS_PATH = "/ofrep/v1/evaluate/flags"


@pytest.fixture(scope="module")
def flag_client(server):
    arms = {"a": {"price": 9.5}, "b": {"price": 12.5}}
    server.create_experiment("banner", arms=arms, context={"audience": "category"})
    headers = {"Authorization": f"Bearer {server.client_key}"}
    provider = OFREPProvider(server.url, headers_factory=lambda: headers, timeout=300)
    api.set_provider_and_wait(provider)
    with provider.session:
        yield api.get_client()
    api.shutdown()


def test_the_sdk_gets_variants_and_ids_that_take_rewards(server, flag_client):
    contexts = [
        EvaluationContext(f"u{index}", {"audience": "young", "other": {"x": [1]}}) for index in range(40)
    ]
    details = [flag_client.get_string_details("banner", "none", context) for context in contexts]
    assert {
        (result.value, result.variant, result.reason, result.flag_metadata["price"]) for result in details
    } == {
        ("a", "a", "SPLIT", 9.5),
        ("b", "b", "SPLIT", 12.5),
    }
    assert all(0 < result.flag_metadata["probability"] <= 1 for result in details)
    assert flag_client.get_string_details("banner", "none", contexts[0]) == details[0]
    rewards = [{"id": result.flag_metadata["decisionId"]} for result in details]
    assert (
        server.post_as_client("/v1/experiments/banner/rewards", rewards).body == [{"status": "counted"}] * 40
    )


def test_arms_that_are_numbers_make_an_integer_flag(server, flag_client):
    server.create_experiment("discount", arms=[5, 10])
    details = flag_client.get_integer_details("discount", 0, EvaluationContext("u"))
    assert (details.value, details.variant) in [(5, "5"), (10, "10")]


@pytest.mark.parametrize(
    ("flag", "unit", "attributes", "code", "expected_text"),
    [
        ("none", "u", {}, "FLAG_NOT_FOUND", "'none'"),
        ("team/none", "u", {}, "FLAG_NOT_FOUND", "'team/none'"),
        ("banner", None, {"audience": "young"}, "TARGETING_KEY_MISSING", "targetingKey"),
        ("banner", "u\0", {"audience": "young"}, "INVALID_CONTEXT", "targetingKey"),
        ("banner", "u", {}, "INVALID_CONTEXT", "audience"),
        ("banner", "u", {"audience": {"a": 1}}, "INVALID_CONTEXT", "audience"),
    ],
)
def test_errors_give_the_default_and_a_code(flag_client, flag, unit, attributes, code, expected_text):
    details = flag_client.get_string_details(flag, "default", EvaluationContext(unit, attributes))
    assert (details.value, details.reason, details.error_code.value) == ("default", "ERROR", code)
    assert expected_text in details.error_message


@pytest.mark.parametrize(
    ("kind", "arms", "attributes", "expected_values"),
    [
        ("boolean", ["true", "false"], {}, [False, True]),
        ("float", ["0.5", "1"], {}, [0.5, 1.0]),
        ("object", ['{"size": 1}', '{"size": 2}'], {}, [{"size": 1}, {"size": 2}]),
        ("string", ["007", "7"], {}, ["007", "7"]),
        ("string", ["true", "false"], {"flagType": "string"}, ["false", "true"]),
        ("float", [5, 10], {"flagType": "float"}, [5.0, 10.0]),
        ("object", {"a": {"size": 1}, "b": {"size": 2}}, {"flagType": "object"}, [{"size": 1}, {"size": 2}]),
    ],
)
def test_flags_of_every_type(server, flag_client, kind, arms, attributes, expected_values):
    name = server.create_experiment(arms=arms).rpartition("/")[2]
    get_details, values = getattr(flag_client, f"get_{kind}_details"), []
    for unit in range(100):
        details = get_details(name, expected_values[0], EvaluationContext(str(unit), attributes))
        assert details.reason == "SPLIT", details.error_message
        assert details.value in expected_values
        values += [] if details.value in values else [details.value]
        if len(values) == 2:
            break
    assert len(values) == 2


def test_a_mismatch_that_can_be_foreseen_logs_nothing(server, flag_client):
    path = server.create_experiment("switch", arms=["true", "false"])
    stated = flag_client.get_float_details("switch", 0.5, EvaluationContext("u", {"flagType": "float"}))
    assert (stated.value, "type is float" in stated.error_message) == (0.5, True)
    server.send_as_admin("POST", f"{path}/arms", {"name": "maybe"})
    added = flag_client.get_boolean_details("switch", False, EvaluationContext("u"))
    assert (added.reason, "arm 'maybe'" in added.error_message) == ("ERROR", True)
    assert server.send_as_admin("GET", path).body["decisions"] == 0
    server.send_as_admin("DELETE", f"{path}/arms?arm=maybe")
    assert flag_client.get_boolean_details("switch", False, EvaluationContext("u")).reason == "SPLIT"


def test_a_paused_experiment_gives_the_default_without_an_error(server, flag_client):
    server.send_as_admin("PUT", server.create_experiment("paused") + "/state", {"state": "paused"})
    details = flag_client.get_string_details("paused", "default", EvaluationContext("u"))
    assert (details.value, details.reason, details.error_code) == ("default", "DISABLED", None)


def test_the_key_may_be_in_x_api_key(server):
    path, body = (
        f"{FLAGS_PATH}/{server.create_experiment().rpartition('/')[2]}",
        {"context": {"targetingKey": "u"}},
    )
    for key, status in ((server.client_key, 200), ("wrong", 401), ("", 401)):
        assert server.send_request("POST", path, body, headers={"X-API-Key": key}).status == status


def test_bulk_evaluation_is_refused_with_its_reason(server):
    assert server.send_request("POST", FLAGS_PATH).status == 401
    response = server.post_as_client(FLAGS_PATH, {"context": {"targetingKey": "u"}})
    assert (response.status, response.body.keys()) == (400, {"errorCode", "errorDetails"})
    assert "bulk evaluation is not supported" in response.body["errorDetails"]


def test_a_malformed_body_is_a_parse_error(server):
    response = server.post_as_client(f"{FLAGS_PATH}/banner", "{")
    assert response.status == 400
    assert (response.body["key"], response.body["errorCode"]) == ("banner", "PARSE_ERROR")


def test_a_retry_counts_once(server):
    path, body = server.create_experiment("non-sticky", sticky=False), {"context": {"targetingKey": "u"}}
    first, second = (
        server.post_as_client(f"{FLAGS_PATH}/non-sticky", body, headers={"Idempotency-Key": "k"})
        for _ in range(2)
    )
    assert first.body == second.body
    assert server.send_as_admin("GET", path).body["decisions"] == 1
