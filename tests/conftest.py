import os
import re
import uuid
from urllib.parse import urlencode

import pytest
from hypothesis import settings

from kuji.experiments import times
from kuji.policies import POLICIES, parse_policy

os.environ.setdefault("KUJI_WAIT_FOR_COMPILER", "1")  # only test_cold_start.py starts in the interpreter
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# A new policy is included in every test that takes one of these fixtures.
ALL_POLICIES = [name + {"ab-test": ":explore=600"}.get(name, "") for name in POLICIES]
ADAPTIVE_POLICIES = [
    text for text in ALL_POLICIES if parse_policy(text).name not in ("random", "ab-test", "top-two")
]
POLICY_FIXTURES = {
    "policy": ALL_POLICIES,
    "adaptive_policy": ADAPTIVE_POLICIES,
    "exploiting_policy": [
        text for text in ALL_POLICIES if parse_policy(text).name not in ("random", "top-two")
    ],
    "amount_policy": [text for text in ADAPTIVE_POLICIES if text != "logistic-thompson"],
    "contextual_policy": [text for text in ALL_POLICIES if parse_policy(text).uses_context],
    "regression_policy": [text for text in ALL_POLICIES if parse_policy(text).uses_terms],
}
# These start servers, browsers, clusters or interpreters, or simulate at length. `make test-slow` runs them.
SLOW_TESTS = re.compile(
    "test_(docs|dashboard|examples|lifecycle|nodes|openapi|cluster|compile_cache|cold_start|interpreter)[.]py"
    "|test_(founding_experiments|auto_over_time|generated_tables|report_error_rates)[.]py"
    "|in_a_new_process|earns_what_the_simulator_says|intervals_cover"
    r"|in_any_currency\[auto|every_format_gives|may_drift_or_start|test_kills_lose|test_evaluate_replay"
)


def pytest_generate_tests(metafunc):
    parametrized = {
        mark.args[0]
        for mark in metafunc.definition.iter_markers("parametrize")
        if isinstance(mark.args[0], str)
    }
    parametrized |= {
        name for mark in metafunc.definition.iter_markers("parametrize") for name in mark.args[0]
    }
    for group in POLICY_FIXTURES.keys() & set(metafunc.fixturenames) - parametrized:
        metafunc.parametrize(group, POLICY_FIXTURES[group])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the slow tests, and assign each policy to one worker, so that a first run compiles it once."""
    for item in items:
        if SLOW_TESTS.search(item.nodeid):
            item.add_marker(pytest.mark.slow)
        has_features = re.search(
            "lin(ucb|ear)|logistic|regression|features|context|ads|auto|founding", item.nodeid
        )
        item.add_marker(pytest.mark.xdist_group("features" if has_features else "tables"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip((yield))


def forbid_skip(report):
    """Under KUJI_TEST_STRICT=1, a missing database or browser must not count as a success."""
    is_strict = os.environ.get("KUJI_TEST_STRICT") == "1"
    if is_strict and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if "KUJI_DATA" not in reason:
            report.outcome, report.longrepr = "failed", f"KUJI_TEST_STRICT allows no skip. {reason}"
    return report


@pytest.fixture
def postgres():
    """The URL of an empty PostgreSQL schema. Its name is also the `application_name` of its connections."""
    if not (server := os.environ.get("KUJI_TEST_POSTGRES")):
        pytest.skip("KUJI_TEST_POSTGRES is not set")
    import psycopg

    name = f"kuji_test_{uuid.uuid4().hex}"
    query = urlencode({"options": f"-csearch_path={name}", "application_name": name})
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE SCHEMA {name}")
        yield server + ("&" if "?" in server else "?") + query
        terminate_own = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s"
        admin.execute(terminate_own, [name])
        admin.execute(f"DROP SCHEMA {name} CASCADE")


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    """An address with no experiments yet: a SQLite file's path, or a PostgreSQL URL."""
    return str(tmp_path / "kuji.db") if request.param == "sqlite" else request.getfixturevalue("postgres")


class Clock:
    """A manual clock. Decisions at one timestamp are stored a microsecond apart."""

    def __init__(self):
        self.now = times.read_timestamp("2030-01-07T09:00:00Z", "now")

    def advance(self, duration):
        self.now += times.read_duration(duration, "duration")

    @property
    def datetime(self):
        return times.to_datetime(self.now)


@pytest.fixture
def clock(monkeypatch):
    """The time for experiments in this process and its forks: `clock.advance("61m")`."""
    clock = Clock()
    monkeypatch.setattr(times, "get_current_time", lambda: clock.now)
    return clock


@pytest.fixture
def add_settings():
    return lambda policy, text: policy + ("," if ":" in policy else ":") + text


@pytest.fixture
def scale_size():
    """Selects a smaller size, or its tolerance, when NUMBA_DISABLE_JIT=1 makes the engine interpreted."""
    is_interpreted = os.environ.get("NUMBA_DISABLE_JIT") == "1"
    return lambda compiled_size, interpreted_size: interpreted_size if is_interpreted else compiled_size
