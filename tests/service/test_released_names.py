"""Names that generated clients and Prometheus queries depend on. Later versions may only add to them.

released_names.json was recorded from a server of version 0.2.0. Never regenerate it.
"""

import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def openapi_document(server):
    return server.send_as_admin("GET", "/openapi.json").body


def test_operations_keep_their_ids_parameters_and_schemas(openapi_document):
    for route, expected in RELEASED["operations"].items():
        method, path = route.split()
        operation = openapi_document["paths"][path][method.lower()]
        parameter_names = {parameter["name"] for parameter in operation.get("parameters", [])}
        schema_names = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(operation)))
        assert operation["operationId"] == expected["id"]
        assert parameter_names >= set(expected["parameters"]), route
        assert schema_names == set(expected["schemas"]), route


def test_schemas_keep_their_names_titles_and_fields(openapi_document):
    for name, expected_fields in RELEASED["schemas"].items():
        schema = openapi_document["components"]["schemas"][name]
        assert schema["title"] == name
        assert schema["properties"].keys() >= set(expected_fields), name


def test_metrics_keep_their_names_and_labels(server):
    path = server.create_experiment("measured")
    for route in ("decisions", "rewards", "cancellations"):
        server.post_as_client(f"{path}/{route}", {"unit": 1})
    server.post_as_client("/ofrep/v1/evaluate/flags/measured", {"context": {"targetingKey": "u"}})
    families = text_string_to_metric_families(server.send_as_admin("GET", "/metrics").body)
    samples = [sample for family in families for sample in family.samples]
    label_names = {sample.name: sorted(sample.labels) for sample in samples}
    assert {name: label_names.get(name) for name in RELEASED["metrics"]} == RELEASED["metrics"]
    assert {sample.labels.get("route") for sample in samples} >= set(RELEASED["route_labels"])
