"""Schemathesis against the service's own document. KUJI_TEST_EXAMPLES is the request count for each route."""

import json
import os
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

EXAMPLE_COUNT = int(os.environ.get("KUJI_TEST_EXAMPLES", 6))
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def document(server):
    return schemathesis.openapi.from_url(
        f"{server.url}/openapi.json", headers={"Authorization": f"Bearer {server.admin_key}"}, timeout=300
    )


def test_the_document_is_valid_and_the_only_one(server, document):
    document.validate()
    assert document.raw_schema["openapi"] == "3.1.0"
    assert server.send_as_admin("GET", "/schema/openapi.json").status == 404


def test_no_optional_field_of_a_request_becomes_required_in_generated_types(document):
    """openapi-typescript requires a field that has a `default`, and allows no key in a bare object."""
    schemas, paths = document.raw_schema["components"]["schemas"], document.raw_schema["paths"]
    texts = [
        json.dumps(operation.get("requestBody")) for path in paths.values() for operation in path.values()
    ]
    for text in texts:
        texts += [json.dumps(schemas[name]) for name in re.findall(r"#/components/schemas/(\w+)", text)]
    assert any('"unit"' in text for text in texts)
    assert [text for text in texts if '"default":' in text or '{"type": "object"}' in text] == []


def test_integers_are_valid_where_the_schema_allows_any_number(server, document):
    path = server.create_experiment(arms={"a": {"price": 9}, "b": {"price": 9.5}})
    case = document["/v1/experiments/{name}"]["GET"].Case(path_parameters={"name": path.rpartition("/")[2]})
    headers = {"Authorization": f"Bearer {server.admin_key}"}
    assert case.call_and_validate(headers=headers, checks=CHECKS, timeout=300).status_code == 200


@pytest.mark.parametrize("has_candidates", [False, True])
def test_no_request_gets_a_5xx_and_responses_match_the_document(server, document, has_candidates):
    headers, statuses = {"Authorization": f"Bearer {server.admin_key}"}, set()
    for operation in (result.ok() for result in document.get_all_operations()):
        if has_candidates and "client" not in operation.definition.raw.get("tags", ()):
            continue
        arms = {"a": {"price": 9}, "b": {"price": 9.5}}
        options = {"arms": None, "attributes": {"price": "float"}} if has_candidates else {"arms": arms}
        name = server.create_experiment(**options).rpartition("/")[2]
        has_input = operation.body or operation.path_parameters
        modes = schemathesis.GenerationMode if operation.body else [schemathesis.GenerationMode.POSITIVE]
        cases = [operation.as_strategy(mode) for mode in modes]

        @settings(
            max_examples=EXAMPLE_COUNT if has_input else 1,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(case=st.one_of(cases), name=st.just(name))
        def send_case(case, name):
            # A generated name gets 404, so repeat the request with an existing one.
            for overrides in [{}, {"name": name}] if case.path_parameters else [{}]:
                case.path_parameters = {**(case.path_parameters or {}), **overrides}
                statuses.add(case.call_and_validate(headers=headers, checks=CHECKS, timeout=300).status_code)

        send_case()
    assert statuses >= {200, 400, 404}
