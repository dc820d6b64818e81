import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def simulate_log():
    """The generator of logs with slots and candidates, which the benchmarks share."""
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "item_simulation.py"))[
        "simulate_log"
    ]
