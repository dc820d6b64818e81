"""Opens an experiment by name, and resolves an argument that may name an experiment or a file."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from kuji.errors import KujiError, NotFoundError
lazy from kuji import Experiment
lazy from kuji.cli.terminal import show_progress
lazy from kuji.experiments.api import probe_default_database

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".xlsx", ".xls", ".parquet", ".jsonl", ".ndjson", ".json")


@contextlib.contextmanager
def open_experiment(name: str, db: str | None, progress_label: str) -> Iterator[Experiment]:
    """Yield the open experiment while a progress bar shows."""
    with show_progress(progress_label), Experiment.open(name, db) as experiment:
        yield experiment


def open_unless_file(name: str, db: str | None) -> Experiment | None:
    """Return the open experiment `name`, or None if `name` refers to a file.

    Raises:
        KujiError: The name refers to both, or to neither.
    """
    path = Path(name)
    is_bare_name = path.name == name and (name[:1].isalnum() or name.startswith("_"))
    if not is_bare_name:
        return None
    is_file = os.path.exists(name) and not path.is_dir()  # noqa: PTH110 - Path.exists raises on long names
    has_table_suffix = path.suffix.lower() in _TABLE_SUFFIXES
    is_likely_file = is_file or has_table_suffix
    if db is None and is_likely_file:
        # Reading a file should wait neither for SQLAlchemy's import nor for a database server.
        is_experiment = probe_default_database(name)
        if is_experiment is False or (is_experiment is None and has_table_suffix):
            return None
    try:
        experiment = Experiment.open(name, db)
    except KujiError as error:
        if is_likely_file and (db is None or type(error) in (KujiError, NotFoundError)):
            return None
        if isinstance(error, NotFoundError):
            raise NotFoundError(f"there is no file {name!r}, nor such an experiment: {error}") from None
        raise
    if is_file:
        experiment.close()
        raise KujiError(
            f"{name!r} is both a file and an experiment: write ./{name} for the file, "
            "or run this in another directory, with --db, for the experiment"
        )
    return experiment


def reject_file_options(experiment_name: str, values_by_option: Mapping[str, object]) -> None:
    """Raise `KujiError` if any of these options, which apply only to files, was given."""
    for option, value in values_by_option.items():
        if value:
            raise KujiError(f"{option} is for files, and {experiment_name!r} is an experiment")
