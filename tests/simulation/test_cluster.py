"""A real scheduler and real worker processes, on loopback."""

import contextlib
import gc
import importlib
import io
import json
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from distributed import Client

import kuji
from kuji.cli import main
from kuji.simulation import dask_executor
from kuji.simulation import dask_worker as worker

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
WITHOUT_KUJI = ["--preload", "import sys; sys.modules['kuji'] = None"]
SMALL = {"runs": 20, "horizon": 300, "seed": 3}


@contextlib.contextmanager
def start_dask_process(directory, kind, *options):
    command = [sys.executable, "-m", f"distributed.cli.dask_{kind}", *LOOPBACK, *options]
    with (
        (directory / "log").open("a") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def start_dask_worker(directory, *options):
    joining = "--scheduler-file", "scheduler.json", "--local-directory", "."
    return start_dask_process(directory, "worker", *joining, "--nthreads", "1", "--no-nanny", *options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def client(directory):
    """The scheduler has no kuji, and the two workers live in a directory of their own."""
    options = "--port", "0", "--scheduler-file", "scheduler.json", *WITHOUT_KUJI
    with (
        start_dask_process(directory, "scheduler", *options),
        start_dask_worker(directory),
        start_dask_worker(directory),
        Client(scheduler_file=directory / "scheduler.json", set_as_default=False, timeout=60) as client,
    ):
        client.wait_for_workers(2, timeout=60)
        yield client


@pytest.fixture(autouse=True)
def _two_workers_are_left(request):
    yield
    if "client" in request.fixturenames:
        assert wait_until(lambda: len(request.node.funcargs["client"].nthreads()) == 2)


def assert_same(result, expected):
    assert list(result.run_results) == list(expected.run_results)
    for label, results in expected.run_results.items():
        for name, array in vars(results).items():
            np.testing.assert_array_equal(getattr(result.run_results[label], name), array, strict=True)


def test_a_sweep_with_contexts_and_delay_gives_the_local_numbers(client):
    arguments, options = ("ads", "epsilon-greedy", "epsilon", [0.1, 0.3]), SMALL | {"delay": 7}
    assert_same(kuji.sweep(*arguments, cluster=client, **options), kuji.sweep(*arguments, **options))


def test_the_command_sends_a_file_that_the_workers_cannot_see(client, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text("rates = [0.1, 0.2]")
    line = "simulate mine.toml --policy thompson --runs 20 --horizon 300 --seed 3 --json --cluster"
    assert main([*line.split(), client.scheduler.address]) == 0
    local = kuji.simulate("mine.toml", "thompson", **SMALL)
    assert json.loads(capsys.readouterr().out)["policies"] == local.summary.to_dicts()


def test_a_worker_killed_midway_changes_no_number(client, directory):
    job, killed = {"runs": 16, "horizon": 1_000_000, "seed": 5}, []
    others = set(client.nthreads())
    with start_dask_worker(directory) as extra_worker:
        client.wait_for_workers(3, timeout=60)
        (address,) = set(client.nthreads()) - others

        def kill_during_task(done, total):
            if not killed and client.call_stack().get(address):
                extra_worker.kill()
                killed.append(done < total)

        result = kuji.simulate("ten-arms", "thompson", cluster=client, progress=kill_during_task, **job)
    assert killed == [True]
    assert_same(result, kuji.simulate("ten-arms", "thompson", **job))


def test_ctrl_c_frees_the_workers_from_a_job_that_would_take_days(client):
    def interrupt_on_progress(done, total):
        if done:  # no task has ended, so this came from inside one
            raise KeyboardInterrupt

    def count_held_resources(dask_worker):
        gc.collect()
        return len(dask_worker.active_threads) + len(worker._runner_pools)

    with pytest.raises(KeyboardInterrupt):
        kuji.simulate(
            "ten-arms",
            "thompson",
            runs=10**6,
            horizon=10**7,
            cluster=client,
            progress=interrupt_on_progress,
        )
    assert wait_until(lambda: not any(client.run(count_held_resources).values()))


def test_your_own_class_and_its_exception_are_serialized(client):
    class RandomChoice:
        def choose(self, context, eligible, rng):
            return eligible[rng.integers(2)]

        def learn(self, arm, context, reward):
            pass

    assert_same(
        kuji.simulate([0.1, 0.2], RandomChoice, cluster=client, **SMALL),
        kuji.simulate([0.1, 0.2], RandomChoice, **SMALL),
    )
    with pytest.raises(IndexError):
        kuji.simulate([0.1], RandomChoice, cluster=client, **SMALL)


class First:
    def choose(self, context, eligible, rng):
        return eligible[0]

    def learn(self, arm, context, reward):
        pass


def test_a_policy_that_cannot_be_sent_is_named(client):
    with pytest.raises(kuji.KujiError, match=r"policy First cannot be sent .*No module named"):
        kuji.simulate([0.1, 0.2], First, cluster=client)
    locked = First()
    locked.lock = threading.Lock()
    with pytest.raises(kuji.KujiError, match=r"policy First cannot be sent .*lock"):
        kuji.simulate([0.1, 0.2], locked, cluster=client)


def test_a_worker_of_another_version_is_refused(client):
    def set_version(version):
        importlib.import_module("kuji.simulation.dask_worker").VERSION = version

    address = min(client.nthreads())
    client.run(set_version, "0.0.1", workers=[address])
    try:
        with pytest.raises(kuji.KujiError, match=f"worker at {address} has kuji 0.0.1"):
            kuji.simulate([0.1, 0.2], "thompson", cluster=client)
    finally:
        client.run(set_version, kuji.__version__, workers=[address])


def test_each_task_checks_the_version_again():
    with pytest.raises(kuji.KujiError, match=r"not 0\.0\.1"):
        worker.execute_task("0.0.1", io.BytesIO(), "topic", "thompson", range(1))


def test_a_worker_without_kuji_is_refused_even_if_it_joins_midway(client, directory):
    with contextlib.ExitStack() as stack:
        joined = []

        def add_worker(done, total):
            joined[:] = joined or [stack.enter_context(start_dask_worker(directory, *WITHOUT_KUJI))]

        for progress in (add_worker, None):
            with pytest.raises(kuji.KujiError, match=r"worker at tcp://\S+ cannot load kuji"):
                kuji.simulate(
                    "ten-arms", "thompson", runs=200, horizon=10**7, cluster=client, progress=progress
                )


def test_a_cluster_without_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(dask_executor, "_FIRST_WORKER_TIMEOUT_SECONDS", 0.1)
    with (
        start_dask_process(tmp_path, "scheduler", "--port", "0", "--scheduler-file", "scheduler.json"),
        Client(scheduler_file=tmp_path / "scheduler.json", set_as_default=False, timeout=60) as client,
        pytest.raises(kuji.KujiError, match="no workers"),
    ):
        kuji.simulate([0.1, 0.2], "thompson", cluster=client)
    with pytest.raises(kuji.KujiError, match="must be open"):
        kuji.simulate([0.1, 0.2], "thompson", cluster=client)


def test_no_scheduler_at_the_address(monkeypatch):
    monkeypatch.setattr(dask_executor, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening.getsockname()[1]}"
        with pytest.raises(kuji.KujiError, match=f"no Dask scheduler answers at {address}"):
            kuji.simulate([0.1, 0.2], "thompson", cluster=address)


@pytest.mark.parametrize("address", ["", 8786, "127.0.0.1", "tcp://127.0.0.1:port"])
def test_what_is_no_address_gets_an_example(address):
    with pytest.raises(kuji.KujiError, match="as in tcp://host:8786"):
        kuji.simulate([0.1, 0.2], "thompson", cluster=address)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, dask_executor.__name__)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(kuji.KujiError, match=r"pip install 'kuji\[cluster\]'"):
        kuji.simulate([0.1, 0.2], "thompson", cluster="")
