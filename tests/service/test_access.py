"""Keys and origins."""

import contextlib
import hashlib
import re
import sqlite3
from pathlib import Path

import pytest

from kuji.cli import main
from kuji.errors import KujiError
from kuji.experiments.db.database import Database
from kuji.service import keys
from kuji.service.admin_app import create_admin_app
from kuji.service.dashboard.routes import create_dashboard_router
from kuji.service.dashboard.worker import RenderWorker
from kuji.service.server import read_origin
from kuji.service.state import ServiceState

ALLOWED_ORIGIN, OTHER_ORIGIN = "https://shop.example", "https://other.example"
PUBLIC_PATHS = {"/", "/healthz", "/assets/{name}"}
CLIENT_PATHS = {f"/v1/experiments/{{name}}/{route}" for route in ("decisions", "rewards", "cancellations")}
CLIENT_PATHS |= {"/v1/experiments/{name}/rankings"}
CLIENT_PATHS |= {"/ofrep/v1/evaluate/flags/{name}"}


@pytest.fixture(scope="module")
def protected_routes(server):
    """Each method and path in the OpenAPI document and in Litestar's routes, except the public ones."""
    server.create_experiment("protected")
    paths = server.send_as_admin("GET", "/openapi.json").body["paths"]
    routes = {(method.upper(), path) for path in paths for method in paths[path]}
    with contextlib.closing(Database(server.db)) as database:
        app = create_admin_app(ServiceState(database), create_dashboard_router(RenderWorker(), None), [])
    routes |= {(method, route.path_format) for route in app.routes for method in route.methods}
    expected_paths = PUBLIC_PATHS | CLIENT_PATHS | {"/metrics", "/openapi.json", "/dashboard"}
    assert {path for _, path in routes} > expected_paths
    return sorted((method, path) for method, path in routes if path not in PUBLIC_PATHS)


def test_every_protected_route_requires_its_key(server, protected_routes):
    for method, path in protected_routes:
        concrete_path = path.replace("{name}", "protected")
        for key in (None, "wrong", hashlib.sha256(server.admin_key.encode()).hexdigest()):
            response = server.send_request(method, concrete_path, key=key)
            assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer"), path
        client_response = server.send_request(method, concrete_path, key=server.client_key)
        assert (client_response.status == 403) == (path not in CLIENT_PATHS), path


@pytest.mark.parametrize(
    "path", ["/assets/../metrics", "/assets/..%2Fmetrics", "/healthz/../metrics", "//metrics", "/healthz%0A"]
)
def test_paths_that_resemble_public_ones_need_a_key(server, path):
    assert server.send_request("GET", path).status == 401


def test_the_admin_key_is_valid_on_client_routes(server):
    assert server.send_as_admin("POST", server.create_experiment() + "/decisions").status == 200


def test_a_cross_site_form_changes_nothing_even_with_a_key(server, protected_routes):
    original_status = server.send_as_admin("GET", "/v1/experiments/protected").body
    for method, path in protected_routes:
        rejected_origins = (
            [OTHER_ORIGIN, "null"] if path in CLIENT_PATHS else [OTHER_ORIGIN, "null", ALLOWED_ORIGIN]
        )
        for origin in rejected_origins:
            headers = {"Origin": origin, "Content-Type": "text/plain", "Sec-Fetch-Site": "cross-site"}
            response = server.send_as_admin(method, path.replace("{name}", "protected"), headers=headers)
            assert (response.status, response.headers["access-control-allow-origin"]) == (403, None), path
    assert server.send_as_admin("GET", "/v1/experiments/protected").body == original_status


def test_an_allowed_origin_passes_preflight_and_reads_errors_too(server):
    path = server.create_experiment() + "/decisions"
    preflight = server.send_request("OPTIONS", path, headers={"Origin": ALLOWED_ORIGIN})
    assert (preflight.status, preflight.headers["access-control-allow-methods"]) == (200, "POST")
    assert {"authorization", "idempotency-key"} < {
        *preflight.headers["access-control-allow-headers"].split(", ")
    }
    for key, status in [(server.client_key, 200), (None, 401)]:
        response = server.send_request("POST", path, key=key, headers={"Origin": ALLOWED_ORIGIN})
        assert (response.status, response.headers["access-control-allow-origin"]) == (status, ALLOWED_ORIGIN)


def test_cors_headers_match_the_documented_policy(server):
    path = server.create_experiment() + "/decisions"
    requested = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "traceparent"}
    preflight = server.send_request("OPTIONS", path, headers={"Origin": ALLOWED_ORIGIN, **requested})
    assert (preflight.status, preflight.headers["access-control-allow-origin"]) == (200, ALLOWED_ORIGIN)
    assert preflight.headers["access-control-max-age"] == "7200"
    assert preflight.headers["access-control-allow-headers"] == "traceparent"
    headers = server.post_as_client(path, headers={"Origin": ALLOWED_ORIGIN}).headers
    assert (headers["access-control-expose-headers"], headers["vary"].lower()) == ("retry-after", "origin")
    assert "access-control-allow-credentials" not in headers


def test_same_origin_requests_pass_also_behind_a_proxy(server):
    for headers in ({"Origin": server.url}, {"Origin": OTHER_ORIGIN, "Sec-Fetch-Site": "same-origin"}):
        assert server.send_as_admin("GET", "/v1/experiments", headers=headers).status == 200


def test_origins_are_normalized_as_browsers_send_them():
    assert list(map(read_origin, ["HTTPS://Shop.example:443/", "http://localhost:3000", "*"])) == [
        ALLOWED_ORIGIN,
        "http://localhost:3000",
        "*",
    ]
    for invalid_origin in (
        "shop.example",
        f"{ALLOWED_ORIGIN}/cart",
        "https://*.example",
        "http://[",
        "https://a.example,b.example",
    ):
        with pytest.raises(KujiError, match="origin must be"):
            read_origin(invalid_origin)


def test_the_first_start_stores_only_hashes(server):
    with contextlib.closing(sqlite3.connect(server.db)) as connection:
        stored_digests = dict(connection.execute("SELECT name, value FROM kuji_secrets"))
    for role, key in [("admin", server.admin_key), ("client", server.client_key)]:
        assert stored_digests[role] == hashlib.sha256(key.encode()).hexdigest()
        assert server.output.count(key) == 1
        assert all(key.encode() not in file.read_bytes() for file in Path(server.db).parent.glob("kuji.db*"))


def test_rotation_reaches_a_running_server(server, wait_until, capsys):
    path, old_key = server.create_experiment() + "/decisions", server.client_key
    assert main(["keys", "--rotate", "client", "--db", server.db]) == 0
    (new_key,) = re.findall(r"key: (\S+)", capsys.readouterr().out)
    wait_until(lambda: server.send_request("POST", path, key=new_key).status == 200)
    assert server.send_request("POST", path, key=old_key).status == 401
    assert server.send_as_admin("POST", path).status == 200
    # Restore the old key, which other tests use.
    with contextlib.closing(sqlite3.connect(server.db)) as connection, connection:
        connection.execute(
            "UPDATE kuji_secrets SET value = ? WHERE name = 'client'", [keys.compute_digest(old_key.encode())]
        )
    wait_until(lambda: server.post_as_client(path).status == 200)


def test_the_environment_overrides_stored_keys(db, monkeypatch):
    for role in keys.ROLES:
        monkeypatch.delenv(keys.ENVIRONMENT_VARIABLES[role], raising=False)
    with contextlib.closing(Database(db, create=True)) as database:
        generated_keys = keys.generate_missing_keys(database)
        monkeypatch.setenv("KUJI_ADMIN_KEY", "sixteen-letters!")
        assert keys.generate_missing_keys(database) == {}
        roles = {
            keys.compute_digest(b"sixteen-letters!"): "admin",
            keys.compute_digest(generated_keys["client"].encode()): "client",
        }
        assert keys.read_roles_by_digest(database) == roles
        with pytest.raises(KujiError, match=r"KUJI_ADMIN_KEY is set.* unset it"):
            keys.rotate_keys(database, ["admin"])
        monkeypatch.setenv("KUJI_CLIENT_KEY", "sixteen-letters!")
        with pytest.raises(KujiError, match="must differ"):
            keys.generate_missing_keys(database)
        monkeypatch.setenv("KUJI_ADMIN_KEY", "fifteen-letters")
        with pytest.raises(KujiError, match="KUJI_ADMIN_KEY needs at least 16"):
            keys.generate_missing_keys(database)
