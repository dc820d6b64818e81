"""The commands for experiments load only the libraries that they use."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def list_loaded_modules(code, directory):
    script = f"import sys; {code}; print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=directory, capture_output=True, text=True, check=True
    )
    return set(result.stdout.splitlines()[-1].split())


def test_creating_and_reporting_load_no_migration_and_no_replica(tmp_path):
    for command in ("create e --arms a,b --window 1h", "report e"):
        modules = list_loaded_modules(
            f"from kuji.cli import main; assert main({command.split()}) == 0", tmp_path
        )
        assert "kuji.experiments.store" in modules
        assert not modules & {"alembic", "kuji.experiments.projections.replica"}


def test_the_server_loads_no_analysis_before_a_report(tmp_path):
    modules = list_loaded_modules("import kuji.service.app", tmp_path)
    assert "litestar" in modules
    assert not modules & {"polars", "kuji.analysis.report", "matplotlib"}
