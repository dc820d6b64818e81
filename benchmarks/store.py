"""Durable experiments: `python benchmarks/store.py [assign] [growth]`. KUJI_TEST_POSTGRES adds PostgreSQL."""

from timing import format_duration, print_header, print_row, run_sections  # isort: skip

import contextlib
import functools
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from processes import BACKENDS, create_temporary_database, run_kuji

import kuji

RNG = np.random.default_rng(0)
ARMS = list("abcde")
RECIPIENT_COUNT = 1_000_000
POPULATION_BATCH_SIZE = 500_000
INSERTED_COLUMNS = 'experiment, "key", number, unit, context, arm, probability, eligible, probabilities'


class PopulatedExperiment(NamedTuple):
    db: str
    experiment: kuji.Experiment
    units: list[str]  # a sample from the whole log, in random order


def generate_addresses(count):
    """Return e-mail addresses in random order, as real lists have."""
    return pl.Series("email", RNG.integers(2**62, size=count)).cast(pl.String) + "@example.org"


def time_baseline_insert(db):
    """Return the seconds that `executemany` takes to insert the same rows, with the same indexes."""
    with (
        contextlib.closing(sqlite3.connect(db)) as source,
        contextlib.closing(sqlite3.connect(f"{db}.baseline")) as target,
    ):
        schema = source.execute("SELECT sql FROM sqlite_master WHERE tbl_name = 'kuji_decisions'").fetchall()
        rows = source.execute(f"SELECT {INSERTED_COLUMNS} FROM kuji_decisions").fetchall()
        target.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -131072;"
        )
        target.executescript(";".join(sql for (sql,) in schema))
        placeholders = ", ".join("?" * len(rows[0]))
        start_time = time.perf_counter()
        with target:
            target.executemany(
                f"INSERT INTO kuji_decisions ({INSERTED_COLUMNS}) VALUES ({placeholders})", rows
            )
        return time.perf_counter() - start_time


def compare_assign_with_baseline(recipients):
    for label, context in (("", None), (", 12 segments", {"segment": str})):
        measurements = []
        for _ in range(3):
            with create_temporary_database("SQLite") as db:
                recipients.write_csv(input_path := Path(db).with_name("recipients.csv"))
                kuji.Experiment.create("mail", ARMS, window="2d", context=context, db=db).close()
                options = ["--unit", "email", "--out", input_path.with_name("out.csv"), "--db", db]
                seconds, peak_bytes = run_kuji("assign", "mail", input_path, *options)
                measurements.append((seconds, peak_bytes, time_baseline_insert(db)))
        seconds, peak_bytes, baseline_seconds = map(statistics.median, zip(*measurements, strict=True))
        print_row(
            f"`kuji assign`{label}",
            format_duration(seconds),
            f"{peak_bytes / 1e6:.0f} MB",
            format_duration(baseline_seconds),
            f"{seconds / baseline_seconds:.1f}x",
        )


def time_commands(recipients, backend):
    with create_temporary_database(backend) as db, tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        recipients.write_csv(directory / "recipients.csv")
        clicks = recipients.select("email", clicked=RNG.random(len(recipients)) < 0.05)
        clicks.write_csv(directory / "clicks.csv")
        kuji.Experiment.create("mail", ARMS, window="1s", db=db).close()
        for command, *arguments in (
            ("assign", directory / "recipients.csv", "--unit", "email", "--out", directory / "out.csv"),
            ("reward", directory / "clicks.csv", "--unit", "email"),
            ("report",),
            ("report",),  # from the snapshot that the first one saved
            ("export", "--out", directory / "log.csv"),
        ):
            seconds, peak_bytes = run_kuji(command, "mail", *arguments, "--db", db)
            print_row(
                f"`kuji {command}`, {backend}", format_duration(seconds), f"{peak_bytes / 1e6:.0f} MB", "", ""
            )


def measure_assign():
    print_header(f"{RECIPIENT_COUNT:,} recipients", "Time", "Peak memory", "Bare `executemany`", "Ratio")
    addresses = generate_addresses(RECIPIENT_COUNT)
    recipients = pl.DataFrame([addresses, pl.Series("segment", RNG.integers(12, size=RECIPIENT_COUNT))])
    compare_assign_with_baseline(recipients)
    for backend in BACKENDS:
        time_commands(recipients, backend)


@contextlib.contextmanager
def populate_experiment(backend, decision_count):
    """Yield a newly opened experiment with this many decisions, whose windows have all closed."""
    units = []
    with create_temporary_database(backend) as db:
        with kuji.Experiment.create("page", ARMS, window="1s", db=db) as experiment:
            for _ in range(0, decision_count, POPULATION_BATCH_SIZE):
                batch = generate_addresses(min(decision_count, POPULATION_BATCH_SIZE)).to_frame("unit")
                experiment.choose_many(batch)
                experiment.reward_many(batch.tail(len(batch) // 20), unit="unit")
                units += batch["unit"].head(1_000).to_list()
            time.sleep(2)
            experiment.shares()
            experiment.report()
        with kuji.Experiment.open("page", db) as experiment:
            yield PopulatedExperiment(db, experiment, RNG.permutation(units).tolist())


def measure_median_seconds(actions, repeat_count):
    """Interleave the actions, so that variation in the machine's load affects all of them equally."""
    samples_by_action = [[] for _ in actions]
    for _ in range(repeat_count):
        for action, samples in zip(actions, samples_by_action, strict=True):
            start_time = time.perf_counter()
            action()
            samples.append(time.perf_counter() - start_time)
    return list(map(statistics.median, samples_by_action))


def open_and_load_model(target):
    with kuji.Experiment.open("page", target.db) as experiment:
        experiment.shares()


def open_and_report(target):
    with kuji.Experiment.open("page", target.db) as experiment:
        experiment.report()


def choose_for_new_unit(target):
    target.experiment.choose(unit=f"{RNG.integers(2**62)}@example.org")


def reward_stored_unit(target):
    target.experiment.reward(unit=target.units.pop())


def measure_growth():
    operations = [
        ("Open, and load the model", open_and_load_model, 30),
        ("Open, and report", open_and_report, 30),
        ("Decide", choose_for_new_unit, 500),
        ("Reward", reward_stored_unit, 500),
    ]
    for backend in BACKENDS:
        with populate_experiment(backend, 10_000) as small, populate_experiment(backend, 10_000_000) as large:
            print_header(f"{backend}, decisions stored", "10,000", "10,000,000", "Ratio")
            for label, operation, repeat_count in operations:
                actions = [functools.partial(operation, target) for target in (small, large)]
                small_seconds, large_seconds = measure_median_seconds(actions, repeat_count)
                print_row(
                    label,
                    format_duration(small_seconds),
                    format_duration(large_seconds),
                    f"{large_seconds / small_seconds:.2f}x",
                )


if __name__ == "__main__":
    run_sections(measure_assign, measure_growth)
