"""Serves the browser client as a classic script and as a module, with its type declarations."""

import gzip
import hashlib
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_MAX_AGE_SECONDS = 3600
_MODULE_SYNTAX = {
    "const SCRIPT_URL = import.meta.url;": "const SCRIPT_URL = document.currentScript?.src;",
    "export { createClient };": "globalThis.kuji = { createClient };\n"
    "if (document.currentScript?.dataset.key) {\n"
    "  Object.assign(kuji, createClient({ ...document.currentScript.dataset })).bindElements();\n"
    "}",
}


def create_browser_routes() -> list[Route]:
    """The routes need no key, and any origin may load them."""
    module, declarations = (
        (files("kuji.service.browser") / name).read_text("utf-8") for name in ("kuji.mjs", "kuji.d.ts")
    )
    return [
        _create_file_route("/kuji.js", _convert_to_classic_script(module), "text/javascript"),
        _create_file_route("/kuji.mjs", module, "text/javascript"),
        _create_file_route("/kuji.d.ts", declarations, "text/plain"),
    ]


def _convert_to_classic_script(module: str) -> str:
    """The result defines the global `kuji`, which is also a client if the script tag has `data-key`."""
    for module_statement, script_statement in _MODULE_SYNTAX.items():
        module = module.replace(module_statement, script_statement)
    return f'(() => {{\n"use strict";\n{module}}})();\n'


def _create_file_route(path: str, text: str, media_type: str) -> Route:
    content = text.encode()
    compressed_content = gzip.compress(content, mtime=0)
    headers = {
        "access-control-allow-origin": "*",
        "cache-control": f"public, max-age={_MAX_AGE_SECONDS}",
        "cross-origin-resource-policy": "cross-origin",
        "etag": f'W/"{hashlib.sha256(content).hexdigest()[:32]}"',
        "vary": "accept-encoding",
        "x-content-type-options": "nosniff",
    }

    async def get_file(request: Request) -> Response:
        if request.headers.get("if-none-match") == headers["etag"]:
            return Response(status_code=304, headers=headers)
        if "gzip" in request.headers.get("accept-encoding", ""):
            return Response(compressed_content, 200, headers | {"content-encoding": "gzip"}, media_type)
        return Response(content, 200, headers, media_type)

    return Route(path, get_file)
