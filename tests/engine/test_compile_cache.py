"""Each case runs a script in new processes, with a copy of kuji's source and a cache directory of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kuji

SCRIPT = """
import logging, resource, signal, sys
from kuji.engine.jit import bind
from kuji.engine.random import Random

logging.basicConfig(level=logging.INFO)
if sys.argv[1] != "None":  # writes past this size fail, as on a full disk
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
rng = Random()
print(bind(rng.sample_integer)(1))
"""


@pytest.fixture
def run_script(tmp_path):
    """Returns a function that gives the script's result, and whether it compiled."""
    shutil.copytree(Path(kuji.__file__).parent, tmp_path / "kuji", ignore=shutil.ignore_patterns("*.nbc"))
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
        "PYTHONPATH": str(tmp_path),
        "TMPDIR": str(tmp_path),
    }

    def run_process(max_file_size=None):
        command = [sys.executable, "-B", "-c", SCRIPT, str(max_file_size)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return int(result.stdout), "Compiling" in result.stderr

    return run_process


def test_a_failed_write_after_a_source_change_never_leaves_the_old_code_in_use(run_script, tmp_path):
    assert run_script() == (0, True)
    source = tmp_path / "kuji/engine/random.py"  # edit a callee, so the entry point's bytecode is unchanged
    source.write_text(source.read_text("utf-8").replace("/ 2.0**53", "/ 2.0**53 + 7"), "utf-8")
    assert run_script(max_file_size=2_000) == (7, True)  # enough for an index, but not for the code
    assert run_script() == (7, True)
    assert run_script() == (7, False)
    assert len(list((tmp_path / "cache").rglob("*.nbc"))) == 1


def test_code_in_a_directory_that_others_can_write_to_is_not_loaded(run_script, tmp_path):
    assert run_script() == (0, True)
    (tmp_path / "cache/kuji").chmod(0o777)
    assert run_script() == (0, True)
    assert run_script() == (0, False)  # from the temporary directory


def test_a_damaged_or_unwritable_cache_costs_only_time(run_script, tmp_path):
    run_script()
    (path,) = (tmp_path / "cache").rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:-100])
    assert run_script(max_file_size=0)[0] == 0
    path.unlink()
    path.mkdir()  # neither readable nor replaceable, even for root
    assert run_script()[0] == 0
