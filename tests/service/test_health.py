"""`/healthz` while decisions can and cannot be stored, and requests for an experiment that is locked."""

import contextlib
import resource
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import kuji

pytestmark = pytest.mark.slow
SETTINGS = {"policy": "thompson"}


@pytest.fixture(scope="module")
def own_server(start_server):
    return start_server()


def wait_for_health(server, wait_until, status):
    wait_until(lambda: server.send_request("GET", "/healthz").status == status)
    response = server.send_request("HEAD", "/healthz")
    assert (response.status, response.body) == (status, "")


def test_the_address_is_printed_once_the_port_listens(start_server, wait_until):
    server = start_server(wait=False)
    wait_until(lambda: "Serving" in server.output)
    socket.create_connection(("127.0.0.1", int(server.output.rpartition(":")[2]))).close()
    server.kill_process_group()


def test_a_held_write_lock_is_unhealthy(own_server, wait_until):
    path = own_server.create_experiment(**SETTINGS)
    with contextlib.closing(sqlite3.connect(own_server.db)) as connection, ThreadPoolExecutor(1) as executor:
        connection.execute("BEGIN IMMEDIATE")
        request = executor.submit(own_server.post_as_client, f"{path}/decisions")
        wait_for_health(own_server, wait_until, 503)
        connection.rollback()
        assert request.result().status == 200
    wait_for_health(own_server, wait_until, 200)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs Linux")
def test_a_full_disk_is_unhealthy_without_any_traffic(own_server, wait_until):
    path = own_server.create_experiment(**SETTINGS)
    limits = resource.prlimit(own_server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(own_server.process.pid, resource.RLIMIT_FSIZE, (4_096, limits[1]))
    try:
        wait_for_health(own_server, wait_until, 503)
        assert own_server.post_as_client(f"{path}/decisions").status == 503
    finally:
        resource.prlimit(own_server.process.pid, resource.RLIMIT_FSIZE, limits)
    wait_for_health(own_server, wait_until, 200)
    assert own_server.post_as_client(f"{path}/decisions").status == 200
    assert own_server.send_as_admin("GET", path).body["decisions"] == 1


def test_postgresql_with_a_locked_experiment_and_then_read_only(postgres, start_server, wait_until):
    with psycopg.connect(postgres, autocommit=True, application_name="admin") as admin:
        name = admin.execute("SELECT current_schema()").fetchone()[0]
        admin.execute(f"CREATE ROLE {name} SUPERUSER")
        admin.execute(f"ALTER ROLE {name} LOGIN PASSWORD '{name}'")
        server = start_server(db=f"{postgres}&user={name}&password={name}")
        try:
            locked, other = (server.create_experiment(each, **SETTINGS) for each in ("locked", "other"))
            with kuji.Experiment.open("locked", postgres) as experiment, ThreadPoolExecutor(1) as executor:
                with experiment.store.begin_write():  # as a writer that is stopped would
                    request = executor.submit(server.post_as_client, f"{locked}/decisions")
                    assert {server.post_as_client(f"{other}/decisions").status for _ in range(50)} == {200}
                    assert (server.send_request("GET", "/healthz").status, request.done()) == (200, False)
                assert request.result().status == 200

            admin.execute(f"ALTER ROLE {name} SET default_transaction_read_only = on")
            admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", [name])
            wait_until(lambda: "no writes" in str(server.send_request("GET", "/healthz").body))
            assert server.post_as_client(f"{other}/decisions").status == 503
        finally:
            server.kill_process_group()
            admin.execute(f"DROP OWNED BY {name} CASCADE")
            admin.execute(f"DROP ROLE {name}")
