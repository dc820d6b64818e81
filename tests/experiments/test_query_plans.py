"""The work of an operation, counted in SQLite's instructions, must not depend on the size of the log."""

import polars as pl
import pytest
import sqlalchemy as sa

INSTRUCTIONS_PER_CALLBACK = 10
UNITS = pl.DataFrame({"unit": [f"u{index}" for index in range(20)]})

OPERATIONS = {
    "choose": lambda experiment: experiment.choose(unit="new"),
    "assign": lambda experiment: experiment.assign(UNITS),
    "reward": lambda experiment: experiment.reward(unit="u1"),
    "cancel": lambda experiment: experiment.cancel(unit="u2"),
    "reward_many": lambda experiment: experiment.reward_many(UNITS),
    "cancel_many": lambda experiment: experiment.cancel_many(UNITS[:5]),
    "reward a metric": lambda experiment: experiment.reward(unit="u3", metric="unsubscribe"),
    "import a metric": lambda experiment: experiment.reward_many(UNITS, metric="unsubscribe"),
    "choose after corrections": lambda experiment: experiment.choose(unit="another"),
    "update a guardrail": lambda experiment: experiment.update_settings(guardrails={"unsubscribe": 0.8}),
    "list_changes": lambda experiment: experiment.list_changes(),
    "status": lambda experiment: experiment.status(),
    "report": lambda experiment: experiment.report(),
}


@pytest.fixture
def count_instructions():
    callbacks = []

    def install_handler(connection, *_):
        connection.set_progress_handler(lambda: callbacks.append(None), INSTRUCTIONS_PER_CALLBACK)

    def count_during(operation, experiment):
        callbacks.clear()
        operation(experiment)
        return len(callbacks) * INSTRUCTIONS_PER_CALLBACK

    sa.event.listen(sa.Pool, "checkout", install_handler)
    yield count_during
    sa.event.remove(sa.Pool, "checkout", install_handler)


def test_operations_do_not_scan_the_log(create_experiment, sqlite_path, clock, count_instructions):
    counts = []
    create_experiment(sqlite_path)  # with another experiment, both logs are written in steps
    for row_count in (200, 5000):
        metrics = {"unsubscribe": {"minimize": True, "guardrail": 0.9}}
        experiment = create_experiment(sqlite_path, name=f"log{row_count}", metrics=metrics, holdout=0.1)
        units = pl.select(unit=pl.format("u{}", pl.int_range(row_count)))
        experiment.assign(units)
        experiment.reward_many(units[100::3])
        experiment.reward_many(units[100::4], metric="unsubscribe")
        clock.advance("2h")
        experiment.report()
        experiment.shares()
        counts.append({name: count_instructions(call, experiment) for name, call in OPERATIONS.items()})
        experiment.reward(unit="new", metric="unsubscribe")
        clock.advance("2h")
        counts[-1]["report after closing"] = count_instructions(OPERATIONS["report"], experiment)
    for name in counts[0]:
        assert 0 < counts[1][name] <= 1.2 * counts[0][name] + 500, name
