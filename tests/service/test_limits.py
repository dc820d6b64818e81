"""Limits: on a real server where they are cheap to reach, and otherwise in-process, with reduced values."""

import asyncio
import contextlib
import threading

import httpx
import pytest

import kuji
from kuji.experiments.db.database import Database
from kuji.service import commit_queue
from kuji.service.app import CLIENT_ROUTES, build_client_stack
from kuji.service.middleware import limits
from kuji.service.routes import client
from kuji.service.routes.router import ClientRouter
from kuji.service.schemas import MAX_LIST_ITEMS
from kuji.service.state import ServiceState

DECISIONS_PATH = "/v1/experiments/x/decisions"


@pytest.mark.parametrize("is_chunked", [False, True])
def test_body_size_limit(server, is_chunked):
    path = server.create_experiment()
    for excess_bytes, expected_status in [(0, 200), (1, 413)]:
        body = b"{}".ljust(limits.MAX_BODY_BYTES + excess_bytes)
        payload = iter([body[:9], body[9:]]) if is_chunked else body
        assert server.post_as_client(f"{path}/decisions", payload).status == expected_status
    payload = iter([body]) if is_chunked else body
    assert "4 MiB" in server.send_as_admin("POST", f"{path}/arms", payload).body["error"]
    assert server.send_as_admin("GET", path).body["decisions"] == 1


def test_list_length_limit(server):
    path = server.create_experiment()
    response = server.post_as_client(f"{path}/decisions", [{}] * (MAX_LIST_ITEMS + 1))
    assert response.status == 413
    assert response.body["error"] == "a list may hold at most 10,000 items, not 10,001"
    assert server.post_as_client(f"{path}/rewards", [{"unit": 1}] * (MAX_LIST_ITEMS + 1)).status == 413
    assert len(server.post_as_client(f"{path}/decisions", [{}] * MAX_LIST_ITEMS).body) == MAX_LIST_ITEMS


def test_nesting_limit(server):
    path = server.create_experiment("nested")
    body = '{"context": {"targetingKey": "u", "x": ' + "[" * 500_000 + "]" * 500_000 + "}}"
    for route in (f"{path}/decisions", f"{path}/shares", "/ofrep/v1/evaluate/flags/nested"):
        assert server.send_as_admin("POST", route, body).status == 400
    assert server.send_as_admin("GET", path).body["decisions"] == 0


class InProcessService:
    """The client routes and their middleware. Commits block while `commit_allowed` is clear."""

    def __init__(self, experiment):
        self.experiment = experiment
        self.commit_started = threading.Event()
        self.commit_allowed = threading.Event()
        self.commit_allowed.set()

    def post_decisions(self, body=None, **options):
        return asyncio.create_task(self.http_client.post(DECISIONS_PATH, json=body, **options))

    async def block_next_commit(self):
        """Return the request whose commit is blocked."""
        self.commit_allowed.clear()
        request = self.post_decisions()
        await asyncio.to_thread(self.commit_started.wait)
        return request

    async def wait_until_queued(self, command_count):
        while self.state.commit_queue.queued_command_count < command_count:
            await asyncio.sleep(0)

    def run_test(self, send_requests, origins=()):
        """Await `send_requests` while the service runs, and return the number of stored decisions."""

        async def serve_requests():
            self.state = state = ServiceState(Database(self.experiment.store.database.label))
            apps = {route.path: build_client_stack(route, state, origins) for route in CLIENT_ROUTES}
            self.http_client = httpx.AsyncClient(
                transport=httpx.ASGITransport(ClientRouter(apps, default=None)),
                headers={"Authorization": "Bearer key"},
                base_url="http://localhost",
            )
            async with asyncio.timeout(300), state.run_components(), self.http_client:
                with contextlib.ExitStack() as stack:
                    stack.callback(self.commit_allowed.set)
                    await send_requests()
            assert state.in_flight == limits.InFlightTotals(request_count=0, byte_count=0)

        asyncio.run(serve_requests())
        return self.experiment.status().decisions


@pytest.fixture
def service(tmp_path, monkeypatch):
    def commit_when_allowed(group, commit=commit_queue.GroupCommit.commit):
        service.commit_started.set()
        service.commit_allowed.wait()
        commit(group)

    monkeypatch.setenv("KUJI_CLIENT_KEY", "key")
    monkeypatch.setattr(commit_queue.GroupCommit, "commit", commit_when_allowed)
    with kuji.Experiment.create("x", ["a", "b"], window="1h", db=tmp_path / "kuji.db") as experiment:
        yield (service := InProcessService(experiment))


@pytest.mark.parametrize(
    ("module", "limit_name", "value", "queued_count"),
    [
        (commit_queue, "MAX_QUEUED_ROWS", 5, 2),
        (commit_queue, "MAX_COMMIT_SECONDS", 0, 0),
        (limits, "MAX_IN_FLIGHT_REQUESTS", 4, 3),
        (limits, "MAX_IN_FLIGHT_BYTES", 10, 1),
    ],
)
def test_overload_is_rejected_and_not_stored(service, monkeypatch, module, limit_name, value, queued_count):
    monkeypatch.setattr(commit_queue, "MAX_COMMIT_SECONDS", 300)
    monkeypatch.setattr(module, limit_name, value)

    async def send_requests():
        accepted = [await service.block_next_commit()]
        for index in range(queued_count):
            accepted.append(service.post_decisions([{}, {}]))
            await service.wait_until_queued(index + 1)
        rejected = await service.post_decisions([{}, {}])
        assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
        assert not any(request.done() for request in accepted)  # no response before its commit
        service.commit_allowed.set()
        assert {response.status_code for response in await asyncio.gather(*accepted)} == {200}
        assert (await service.post_decisions()).status_code == 200

    assert service.run_test(send_requests) == 2 + 2 * queued_count


def test_a_slow_upload_times_out(service, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_TIMEOUT_SECONDS", 0.01)

    async def generate_unfinished_body():
        yield b"{}"
        await asyncio.Event().wait()

    async def send_requests():
        for _ in range(2):  # the timer must advance to the next deadline, and restart after being idle
            first = service.post_decisions(content=generate_unfinished_body())
            await asyncio.sleep(0.005)
            second = service.post_decisions(content=generate_unfinished_body())
            assert [response.status_code for response in await asyncio.gather(first, second)] == [408, 408]

    assert service.run_test(send_requests) == 0


def test_an_invalid_request_does_not_affect_others_in_its_commit(service, monkeypatch):
    monkeypatch.setattr(commit_queue, "MAX_COMMIT_SECONDS", 300)

    async def send_requests():
        requests = [await service.block_next_commit()]
        requests += map(service.post_decisions, [{}, {"eligible": ["z"]}, {}])
        await service.wait_until_queued(3)
        service.commit_allowed.set()
        responses = await asyncio.gather(*requests)
        assert [response.status_code for response in responses] == [200, 200, 400, 200]

    assert service.run_test(send_requests) == 3


def test_an_internal_error_is_json_with_cors_headers(service, monkeypatch, caplog):
    monkeypatch.setattr(client, "decode_body", lambda *_: 1 / 0)

    async def send_requests():
        response = await service.post_decisions(headers={"Origin": "https://any.example"})
        assert response.status_code == 500
        assert response.json() == {"error": "something went wrong in the server"}
        assert response.headers["access-control-allow-origin"] == "*"

    assert service.run_test(send_requests, origins=["*"]) == 0
    assert "ZeroDivisionError" in caplog.text
