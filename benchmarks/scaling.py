"""Scaling with each size, through Python, the command line and HTTP: `python benchmarks/scaling.py`."""

from timing import (
    create_workload,
    format_duration,
    measure_interleaved,
    print_header,
    print_row,
    run_sections,
)

# isort: split

from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from processes import create_temporary_database, run_kuji, start_server

import kuji

RNG = np.random.default_rng(0)
ROUNDS = 1_000


class SizedProblem:
    """A problem of one size, with traffic for it."""

    def __init__(self, arms=10, features=0, categories=0):
        self.arms = [f"arm-{index}" for index in range(arms)]
        self.context = features or ({"site": "category"} if categories else None)
        self.rates = dict(zip(self.arms, RNG.uniform(0.02, 0.1, arms), strict=True))
        self.contexts, self.table = [None] * ROUNDS, 10 * ROUNDS
        if features:
            self.table = RNG.normal(size=(10 * ROUNDS, features))
            self.contexts = list(self.table[:ROUNDS])
        elif categories:
            self.table = pl.DataFrame({"site": RNG.integers(categories, size=10 * ROUNDS)}).cast(pl.String)
            self.contexts = self.table.head(ROUNDS).to_dicts()


def run_single_decisions(problem):
    bandit = kuji.Bandit(problem.arms, context=problem.context)
    for context in problem.contexts:
        decision = bandit.choose(context)
        bandit.learn(decision, RNG.random() < problem.rates[decision.arm])
    return ROUNDS


def run_batch(problem):
    return len(kuji.Bandit(problem.arms, context=problem.context).choose_many(problem.table))


def run_stored_batch(problem):
    with (
        create_temporary_database("SQLite") as db,
        kuji.Experiment.create("x", problem.arms, context=problem.context, window="1d", db=db) as experiment,
    ):
        return len(experiment.choose_many(problem.table))


def measure_http(server, name, problem):
    server.send_request(
        "/v1/experiments", {"name": name, "arms": problem.arms, "context": problem.context, "window": "1s"}
    )
    bodies = [
        {"context": each.tolist() if isinstance(each, np.ndarray) else each} for each in problem.contexts
    ]
    return 1 / server.run_load([f"/v1/experiments/{name}/decisions"], bodies, 4).rate


def measure_decisions():
    """`auto`, from a new start; creating it is included, except over HTTP."""
    sizes = [
        ("arms", 2, 100, 1_000, 10_000),
        ("features", 1, 10, 100, 1_000),
        ("categories", 100, 1_000, 10_000),
    ]
    print_header("A decision", "`choose` and `learn`", "`choose_many`", "`Experiment.choose_many`", "HTTP")
    with create_temporary_database("SQLite") as db, start_server("kuji", "serve", "--db", db) as server:
        for name, size in ((name, size) for name, *each in sizes for size in each):
            problem = SizedProblem(**{name: size})
            times = measure_interleaved(
                2,
                **{
                    workload.__name__: partial(workload, problem)
                    for workload in (run_single_decisions, run_batch, run_stored_batch)
                },
            )
            print_row(
                f"{size:,} {name}",
                *map(format_duration, [*times.values(), measure_http(server, f"{name}{size}", problem)]),
            )


def save_and_load(bandit, file):
    bandit.save(file)
    kuji.Bandit.load(file)


def measure_arms():
    print_header("Arms", "`simulate`, 20,000 rounds", "`split`", "Save and load", "`add_arm`")
    for size in (2, 100, 1_000, 10_000):
        problem = SizedProblem(size)
        counts = pl.DataFrame(
            {"arm": problem.arms, "count": 1_000, "reward": RNG.binomial(1_000, 0.05, size)}
        )
        bandit, rates = kuji.Bandit(problem.arms), list(problem.rates.values())
        with create_temporary_database("SQLite") as file:
            times = measure_interleaved(
                2,
                simulate=create_workload(1, kuji.simulate, rates, "auto", runs=2, horizon=10_000, workers=1),
                split=create_workload(1, kuji.split, counts),
                save=create_workload(1, save_and_load, bandit, file),
                add=create_workload(1, lambda bandit: bandit.add_arm(f"new-{RNG.random()}"), bandit),
            )
        print_row(f"{size:,}", *map(format_duration, times.values()))


def measure_logs():
    print_header("Rows of a log", "`report`", "`evaluate`", "`kuji report`", "`kuji evaluate`", "Peak memory")
    for size in (100, 100_000, 1_000_000, 10_000_000):
        with create_temporary_database("SQLite") as unused_db:
            columns = {
                "arm": RNG.integers(10, size=size),
                "reward": 1 * (RNG.random(size) < 0.05),
                "probability": 0.1,
            }
            pl.DataFrame(columns).write_csv(file := Path(unused_db).with_name("log.csv"))
            times = measure_interleaved(
                2,
                report=create_workload(1, kuji.report, file),
                evaluate=create_workload(1, kuji.evaluate, file, "random"),
            )
            commands = run_kuji("report", file), run_kuji("evaluate", file, "--policy", "random")
        seconds, peaks = zip(*commands, strict=True)
        print_row(
            f"{size:,}", *map(format_duration, [*times.values(), *seconds]), f"{max(peaks) / 1e6:.0f} MB"
        )


def measure_commands_at(scale):
    """Each command's seconds and peak bytes, at the usual size times `scale`."""
    with create_temporary_database("SQLite") as db:
        directory, db_options, measured = Path(db).parent, ["--db", db], {}
        people, wide, days = (directory / name for name in ("people.csv", "wide.csv", "days.csv"))
        units = pl.Series("email", RNG.integers(2**62, size=100_000 * scale)).cast(pl.String) + "@example.org"
        pl.DataFrame({"email": units, "clicked": RNG.random(len(units)) < 0.05}).write_csv(people)
        for file, arms, periods in ((wide, 30 * scale, 30), (days, 10, 300 * scale)):
            day, arm = np.divmod(np.arange(arms * periods), arms)
            clicks = RNG.binomial(1_000, 0.05, len(day))
            pl.DataFrame({"period": day, "arm": arm, "count": 1_000, "reward": clicks}).write_csv(file)
        for name in range(10 * scale):
            kuji.Experiment.create(f"x{name}", list("abcde"), window="1s", db=db).close()
        recipient_options = [people, "--unit", "email", *db_options]
        for size, *arguments in (
            ("100,000 recipients", "assign", "x0", *recipient_options, "--out", directory / "out.csv"),
            ("100,000 rows", "reward", "x0", *recipient_options),
            ("100,000 decisions", "report", "x0", *db_options),
            ("100,000 decisions", "evaluate", "x0", "--policy", "random", *db_options),
            ("100,000 decisions", "export", "x0", "--out", directory / "log.csv", *db_options),
            ("100,000 decisions", "rebuild", "x0", *db_options),
            ("100,000 decisions", "erase", "x0", units[0], *db_options),
            ("10 experiments", "list", *db_options),
            ("30 arms", "report", wide),
            ("300 periods", "report", days),
            ("300 periods", "split", days),
            ("10,000 rounds", "simulate", "ten-arms", "--horizon", 10_000 * scale),
            ("500 runs", "simulate", "ten-arms", "--runs", 500 * scale),
        ):
            measured[f"`kuji {arguments[0]}`, {size}"] = run_kuji(*arguments)
        return measured


def measure_tenfold():
    print_header("The usual size", "Time", "At ten times", "Peak memory", "At ten times")
    usual, larger = measure_commands_at(1), measure_commands_at(10)
    for name in usual:
        seconds, peaks = zip(usual[name], larger[name], strict=True)
        print_row(name, *map(format_duration, seconds), *(f"{peak / 1e6:.0f} MB" for peak in peaks))


if __name__ == "__main__":
    run_sections(measure_decisions, measure_arms, measure_logs, measure_tenfold)
