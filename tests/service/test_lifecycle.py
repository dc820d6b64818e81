"""Starting and stopping."""

import contextlib
import json
import os
import signal
import socket
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import kuji
from kuji.cli import main
from kuji.experiments.db.database import Database
from kuji.service import keys


def execute_sql(db, statement):
    with contextlib.closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(statement)


def get_startup_error(capsys, *options):
    """Return the one line that `kuji serve` prints when it fails to start."""
    port_option = [] if "--port" in options else ["--port", "0"]
    assert main(["serve", *port_option, *map(str, options)]) == 2
    output, error = capsys.readouterr()
    assert (output, error.count("\n")) == ("", 1)
    return error


def test_a_busy_port_is_reported_before_keys_are_generated(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "in use" in get_startup_error(capsys, "--db", tmp_path / "kuji.db", "--port", port)
    assert not (tmp_path / "kuji.db").exists()


def test_an_unreachable_database_is_reported_without_its_password(tmp_path, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        line = get_startup_error(
            capsys, "--db", f"postgresql://me:hunter2@127.0.0.1:{unused.getsockname()[1]}/kuji"
        )
    assert "127.0.0.1" in line
    assert "hunter2" not in line
    assert "missing" in get_startup_error(capsys, "--db", tmp_path / "missing" / "kuji.db")


def test_a_newer_schema_is_reported(tmp_path, capsys):
    Database(db := tmp_path / "kuji.db", create=True).close()
    execute_sql(db, "UPDATE kuji_version SET version_num = '999'")
    assert "newer kuji" in get_startup_error(capsys, "--db", db)


def stop_during_a_request(server, path, stop_server):
    """Return the response to a request whose body arrives after `stop_server` has begun the shutdown."""
    request_head = f"POST {path} HTTP/1.1\r\nHost: kuji\r\nAuthorization: Bearer {server.client_key}\r\n"
    with (
        contextlib.closing(server.open_connection()) as idle_connection,
        contextlib.closing(server.open_connection()) as active_connection,
    ):
        idle_connection.request("GET", "/healthz")
        idle_connection.getresponse().read()
        active_connection.send(f"{request_head}Content-Length: 2\r\nExpect: 100-continue\r\n\r\n".encode())
        with active_connection.sock.makefile("rb") as stream:
            assert stream.readline().startswith(b"HTTP/1.1 100")
            stop_server()
            assert idle_connection.sock.recv(1) == b""  # idle connections are closed first
            active_connection.send(b"{}")
            *_, status, body = stream.read().split(b"\r\n\r\n")
    assert b" 200 " in status
    server.process.wait(300)
    assert "Traceback" not in server.output
    return json.loads(body)


def test_a_second_start_with_damaged_experiments_then_sigterm(start_server, tmp_path, monkeypatch):
    db = tmp_path / "kuji.db"
    for name in ("unreadable", "unlearnable", "intact"):
        kuji.Experiment.create(name, ["a", "b"], window="1h", db=db).close()
    execute_sql(db, "UPDATE kuji_experiments SET settings = '{' WHERE name = 'unreadable'")
    execute_sql(db, "UPDATE kuji_experiments SET history = '{' WHERE name = 'unlearnable'")
    for role in keys.ROLES:
        monkeypatch.delenv(keys.ENVIRONMENT_VARIABLES[role], raising=False)
    with contextlib.closing(Database(db)) as database:
        generated_keys = keys.generate_missing_keys(database)

    server = start_server(db=db)
    assert server.admin_key is server.client_key is None  # they are not shown again
    server.admin_key, server.client_key = generated_keys["admin"], generated_keys["client"]
    for name in ("unreadable", "unlearnable"):
        assert f"{name!r} cannot be loaded" in server.output
        response = server.post_as_client(f"/v1/experiments/{name}/decisions")
        assert (response.status, "cannot be loaded" in response.body["error"]) == (500, True)
    assert server.send_as_admin("GET", "/v1/experiments/unlearnable/export").status == 200
    statuses = server.send_as_admin("GET", "/v1/experiments").body
    assert [status["state"] for status in statuses] == ["damaged", "running", "running"]
    assert "stored settings cannot be read" in server.send_as_admin("GET", "/dashboard").body
    for name in ("unreadable", "unlearnable"):
        assert server.send_as_admin("DELETE", f"/v1/experiments/{name}").status == 204

    decision = stop_during_a_request(server, "/v1/experiments/intact/decisions", server.process.terminate)
    assert server.process.returncode == 0
    with kuji.Experiment.open("intact", db) as experiment:
        assert experiment.log()["id"].to_list() == [decision["id"]]


def test_two_workers_sum_their_metrics_then_ctrl_c(start_server, wait_until, tmp_path):
    env = {
        "KUJI_ADMIN_KEY": "admin-key-for-tests",
        "KUJI_CLIENT_KEY": "client-key-for-tests",
        "TMPDIR": str(tmp_path),
    }
    server = start_server("--workers", "2", env=env)
    path, responses = server.create_experiment("shared") + "/decisions", []

    def have_both_workers_decided():
        responses.extend(executor.map(server.post_as_client, [path] * 8))
        return len(list(tmp_path.glob("*/counter_*"))) == 2  # a file for each worker that has counted

    with ThreadPoolExecutor(8) as executor:
        wait_until(have_both_workers_decided)
    assert len({response.body["id"] for response in responses}) == len(responses)
    assert (
        f'kuji_decisions_total{{experiment="shared"}} {len(responses)}.0'
        in server.send_as_admin("GET", "/metrics").body
    )

    # A terminal signals the whole process group.
    assert stop_during_a_request(server, path, lambda: os.killpg(server.process.pid, signal.SIGINT))["id"]
    assert server.process.returncode == 0
    assert server.output.splitlines() == [f"Serving {server.db} at {server.url}"]
    assert not list(tmp_path.iterdir())


def test_an_import_is_listed_and_undone(start_server, tmp_path):
    db, path = tmp_path / "kuji.db", "/v1/experiments/mail/imports"
    with kuji.Experiment.create("mail", ["a", "b"], window="1h", db=db) as experiment:
        experiment.choose(unit="u")
        experiment.reward_many({"unit": ["u"]})
        server = start_server(db=db)
        assert [(each["id"], each["undone"]) for each in server.send_as_admin("GET", path).body] == [
            (1, False)
        ]
        statuses = [server.send_as_admin("DELETE", f"{path}/{import_id}").status for import_id in (1, 1, 2)]
        assert statuses == [200, 409, 404]
        assert experiment.log()["reward_so_far"].to_list() == [0]


def test_new_keys_stay_out_of_the_journal(tmp_path, capfd, monkeypatch):
    stream = os.fstat(sys.stdout.fileno())
    monkeypatch.setenv("JOURNAL_STREAM", f"{stream.st_dev}:{stream.st_ino}")
    monkeypatch.setattr("kuji.service.server.run_server", lambda *_, **__: None)
    assert main(["serve", "--port", "0", "--db", str(tmp_path / "kuji.db")]) == 0
    output = capfd.readouterr().out
    assert "kuji keys --rotate both" in output
    assert "kuji_admin_" not in output
