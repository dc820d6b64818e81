"""Builds the OpenAPI document."""

from collections.abc import Sequence
from typing import Any

import msgspec
from litestar import Litestar
from litestar.di import Provide
from litestar.openapi import OpenAPIConfig
from litestar.openapi.spec import Components, SecurityScheme
from litestar.types import ControllerRouterHandler
from starlette.routing import compile_path

from kuji.service.routes.router import ClientRoute
from kuji.service.schemas import COMPONENT_NAMES, ErrorResponse
from kuji.version import VERSION

type _JSONObject = dict[str, Any]

_REFERENCE_PREFIX = "#/components/schemas/"
_REQUEST_CLASS_SUFFIXES = ("Request", "Options")
# Both Litestar and msgspec name a component after its class.
_COMPONENT_NAMES_BY_CLASS_NAME = {struct.__name__: name for struct, name in COMPONENT_NAMES.items()}


def build_document(
    client_routes: Sequence[ClientRoute],
    handlers: Sequence[ControllerRouterHandler],
    dependencies: dict[str, Provide],
) -> _JSONObject:
    """Describe `client_routes` and Litestar's `handlers`."""
    document = _describe_handlers(handlers, dependencies)
    schemas = document["components"]["schemas"]
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("400", None)  # it describes Litestar's own error format
            operation["responses"]["default"] = _describe_error(ErrorResponse, schemas)
    client_paths = {}
    for route in client_routes:
        _, path, _ = compile_path(route.path)
        client_paths[path] = {"post": _describe_client_route(route, schemas)}
    document["paths"] = client_paths | document["paths"]
    for class_name, schema in schemas.items():
        if class_name.endswith(_REQUEST_CLASS_SUFFIXES):
            _move_defaults_to_descriptions(schema)
    document["components"]["schemas"] = {
        (name := _COMPONENT_NAMES_BY_CLASS_NAME[class_name]): schema | {"title": name}
        for class_name, schema in schemas.items()
    }
    normalized_document: _JSONObject = _normalize_schemas(document)
    return normalized_document


def _describe_handlers(
    handlers: Sequence[ControllerRouterHandler], dependencies: dict[str, Provide]
) -> _JSONObject:
    """Use a separate application, since the serving one would also publish this incomplete document."""
    config = OpenAPIConfig(
        "kuji",
        VERSION,
        components=Components(security_schemes={"key": SecurityScheme("http", scheme="bearer")}),
        security=[{"key": []}],
        render_plugins=[],
        use_handler_docstrings=True,
    )
    app = Litestar(handlers, dependencies=dependencies, logging_config=None, openapi_config=config)
    document: _JSONObject = app.openapi_schema.to_schema()
    return document


def _describe_client_route(route: ClientRoute, schemas: _JSONObject) -> _JSONObject:
    parameters = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
    if route.accepts_idempotency_key:
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}})
    return {
        "operationId": route.operation_id,
        "tags": ["client"],
        "description": route.handler.__doc__,
        "parameters": parameters,
        "requestBody": _describe_body(route.request_type, schemas),
        "responses": {
            "200": {"description": "Stored.", **_describe_body(route.response_type, schemas)},
            "default": _describe_error(route.error_type, schemas),
        },
    }


def _describe_error(error_type: Any, schemas: _JSONObject) -> _JSONObject:
    return {"description": "Refused.", **_describe_body(error_type, schemas)}


def _describe_body(body_type: Any, schemas: _JSONObject) -> _JSONObject:
    """Return the description of a JSON body, and add the components that it refers to to `schemas`."""
    (schema,), components = msgspec.json.schema_components(
        [body_type], ref_template=_REFERENCE_PREFIX + "{name}"
    )
    schemas |= components
    return {"content": {"application/json": {"schema": schema}}}


def _move_defaults_to_descriptions(schema: _JSONObject) -> None:
    """Generators such as openapi-typescript make a field with a `default` required."""
    for field in schema["properties"].values():
        if (default := field.pop("default", None)) is not None:
            sentence = f"The default is {msgspec.json.encode(default).decode()}."
            field["description"] = f"{field.get('description', '')} {sentence}".lstrip()


def _normalize_schemas(node: Any) -> Any:
    """Point references at the declared component names, and replace `oneOf` with `anyOf`.

    Litestar writes a union as `oneOf`, under which 9 is invalid for being both an integer and a number.
    """
    match node:
        case {"$ref": str(reference)}:
            name = _COMPONENT_NAMES_BY_CLASS_NAME[reference.removeprefix(_REFERENCE_PREFIX)]
            return node | {"$ref": _REFERENCE_PREFIX + name}
        case {"type": "object"} if not node.keys() & {"properties", "additionalProperties"}:
            return node | {"additionalProperties": True}  # without it, generated types allow no key
        case dict():
            return {"anyOf" if key == "oneOf" else key: _normalize_schemas(node[key]) for key in node}
        case list():
            return list(map(_normalize_schemas, node))
    return node
