"""New processes with a compile cache of their own, which is empty at first."""

import os
import subprocess
import sys
import time

import pytest

DECIDE = """
import sys, time, kuji
bandit = kuji.Bandit(list("abc"), context={"city": str}, policy="ucb", seed=1)

def decide():
    decision = bandit.choose({"city": "x"})
    bandit.learn(decision, decision.id % 3 == 0)
    return decision.arm
"""
EXIT_AFTER_STARTING_THE_COMPILER = """
while "kuji.engine.jit.background" not in sys.modules:
    decide()
"""


@pytest.fixture
def run_python(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "KUJI_WAIT_FOR_COMPILER": "0"}

    def run_script(script):
        command = [sys.executable, "-W", "error", "-c", script]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.split()

    return run_script


def list_cached_code(tmp_path):
    return list(tmp_path.rglob("*.nbc"))


@pytest.mark.parametrize(
    "script",
    [
        "b = kuji.Bandit(list('ab'), context={'age': float}); b.learn(b.choose({'age': 3}), 1)",
        "kuji.split({'arm': ['a', 'b'], 'impressions': [900, 900], 'clicks': [20, 30]})",
        "kuji.report({'arm': ['a', 'b'], 'impressions': [900, 900], 'clicks': [20, 30]})",
    ],
)
def test_a_small_job_neither_imports_numba_nor_compiles(run_python, tmp_path, script):
    assert run_python(f"import sys, kuji; {script}; print('numba' in sys.modules)") == ["False"]
    assert not (tmp_path / "cache").exists()


def test_a_long_job_changes_to_machine_code_and_makes_the_decisions_of_a_warm_start(run_python, tmp_path):
    loop = "while 'numba' not in sys.modules:\n    print(decide())\nfor _ in range(500):\n    print(decide())"
    cold_arms = run_python(DECIDE + loop)
    assert len(cold_arms) > 600
    assert len(list_cached_code(tmp_path)) == 1
    warm_script = f"assert 'numba' in sys.modules\nfor _ in range({len(cold_arms)}):\n    print(decide())"
    assert run_python(DECIDE + warm_script) == cold_arms


def test_a_process_exits_without_its_compiler_which_then_fills_the_cache(run_python, tmp_path):
    run_python(DECIDE + EXIT_AFTER_STARTING_THE_COMPILER)
    assert not list_cached_code(tmp_path)
    deadline = time.monotonic() + 200
    while not list_cached_code(tmp_path):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_large_batch_waits_for_machine_code(run_python, tmp_path):
    assert run_python(DECIDE + "print(len(bandit.choose_many(1_000_000, {'city': 'x'})))") == ["1000000"]
    assert len(list_cached_code(tmp_path)) == 1


def test_a_host_that_cannot_start_python_compiles_in_its_own_process(run_python, tmp_path):
    run_python(DECIDE + "sys.executable = '/usr/bin/uwsgi'" + EXIT_AFTER_STARTING_THE_COMPILER)
    assert len(list_cached_code(tmp_path)) == 1


def test_the_compile_command_leaves_nothing_to_compile(run_python, tmp_path):
    run_python(
        "import sys, kuji.cli; sys.stderr = sys.stdout; assert not kuji.cli.main(['compile', 'random'])"
    )
    paths = list_cached_code(tmp_path)
    script = "import sys, kuji; kuji.Bandit(policy='random', reward='amount'); print('numba' in sys.modules)"
    assert run_python(script) == ["True"]
    assert list_cached_code(tmp_path) == paths


def test_an_interrupt_never_leaves_an_interpreted_call_half_done(run_python):
    script = """
import os, signal
from kuji.engine.pending import PendingDecisions
mark_settled = PendingDecisions.mark_settled
PendingDecisions.mark_settled = lambda *each: (os.kill(os.getpid(), signal.SIGINT), mark_settled(*each))
try:
    decide()
except KeyboardInterrupt:
    print(bandit.pending, bandit.estimates({"city": "x"})["count"].sum())
"""
    assert run_python(DECIDE + script) == ["0", "1.0"]


def test_a_fork_while_another_thread_loads_machine_code_can_load_it_too(run_python):
    script = """
import os, sys, threading, time, warnings, kuji
warnings.simplefilter("ignore", DeprecationWarning)
create_bandit = lambda: kuji.Bandit(["a"], policy="random")
threading.Thread(target=create_bandit).start()
while "llvmlite" not in sys.modules:
    time.sleep(0.001)
if not os.fork():
    print(create_bandit().choose().arm, flush=True)
    os._exit(0)
os.wait()
"""
    run_python(
        "import os, kuji; os.environ['KUJI_WAIT_FOR_COMPILER'] = '1'; kuji.Bandit(['a'], policy='random')"
    )
    assert run_python(script) == ["a"]
