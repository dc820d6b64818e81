"""`kuji list`, `kuji export`, `kuji erase`, `kuji rebuild`, `kuji backup` and `kuji delete`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option
lazy import msgspec

from kuji.cli.formatting import (
    build_pending_json,
    build_unknown_keys_json,
    format_count,
    format_local_time,
    format_pending,
    format_reading,
    format_stops,
    format_unknown_keys,
)
from kuji.cli.lookup import open_experiment
from kuji.cli.options import DbOption, JsonOption, NameArgument, OutputTableOption
from kuji.cli.read_options import add_read_options
from kuji.errors import DamagedRecordError, KujiError
lazy from kuji import Experiment
lazy from kuji.cli.terminal import escape_control_characters, print_json, print_lines, print_records
lazy from kuji.experiments import api
lazy from kuji.tables import ReadOptions


def list_experiments(db: DbOption = None, as_json: JsonOption = False) -> None:
    """Show the experiments in a database.

    With --json, each one's settings, arms and counters are included.
    """
    statuses = Experiment.all(db)
    if as_json:
        print_json({"experiments": msgspec.to_builtins(statuses)})
    elif statuses:
        print_records(list(map(_format_status_row, statuses)))
        print_lines(*(line for status in statuses for line in format_stops(status)))
    else:
        print_lines("There are no experiments.")


def export_log(
    name: NameArgument,
    output_path: OutputTableOption,
    raw: Annotated[bool, Option("--raw", help="No apostrophe before text like =1+1.")] = False,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write an experiment's log to a file.

    It has a row for each decision, with its context, propensity and reward. `kuji report` and `kuji
    evaluate` read it without options.
    """
    with open_experiment(name, db, "Exporting") as experiment:
        row_count, status = experiment.export(output_path, raw=raw), experiment.status()
    if as_json:
        print_json({"out": str(output_path), "rows": row_count} | build_pending_json(status))
    else:
        print_lines(f"Wrote {format_count(row_count, 'decision')} to {output_path}.", format_pending(status))


@add_read_options
def erase_units(
    name: NameArgument,
    units: Annotated[
        list[str] | None, Argument(metavar="units", help="The units, such as e-mail addresses.")
    ] = None,
    source: Annotated[Path | None, Option("--file", help="A table of further units.")] = None,
    unit_column: Annotated[str | None, Option("--unit", help="The column of units in --file.")] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
    *,
    read_options: ReadOptions,
) -> None:
    """Remove some units' data permanently.

    Their names, contexts and rewards leave the log, the model and the verdict. On SQLite this rewrites the
    file, so give many units in one call. Backups and exports are not changed.
    """
    if not (units or source) or ((unit_column or read_options) and not source):
        raise KujiError("give the units after the experiment's name, or a table of them with --file")
    with open_experiment(name, db, "Erasing") as experiment:
        result = api.erase_units(experiment, units or [], source, unit_column, **read_options)
    reading = result.reading and format_reading(result.reading, "as a unit each")
    if as_json:
        counts = {"units": result.unit_count, "decisions": result.decision_count, "reading": reading}
        print_json(counts | build_unknown_keys_json(result.unknown))
    else:
        print_lines(
            reading or "",
            f"Erased {format_count(result.decision_count, 'decision')} "
            f"of {format_count(result.unit_count, 'unit')}.",
            *format_unknown_keys(result.unknown),
        )


def rebuild_model(name: NameArgument, db: DbOption = None) -> None:
    """Recompute the model from the log.

    The report's sums are recomputed too. Running servers continue, and switch to the result.
    """
    with open_experiment(name, db, "Rebuilding") as experiment:
        experiment.rebuild()
        decision_count = experiment.status().decisions
    print_lines(f"Rebuilt the model and the report's sums from {format_count(decision_count, 'decision')}.")


def back_up_database(
    output_path: Annotated[Path, Argument(metavar="file", help="The copy. An existing file is replaced.")],
    db: DbOption = None,
) -> None:
    """Copy a SQLite database, also while it is in use.

    To restore, stop every process, remove the -wal and -shm files, and replace the database with the copy.
    For PostgreSQL, use pg_dump.
    """
    output_path = output_path.expanduser()
    with api.open_database(db) as database:
        api.back_up_database(database, output_path)
    print_lines(f"Copied {database.label} to {output_path} ({output_path.stat().st_size / 1e6:,.1f} MB).")


def delete_experiment(
    name: NameArgument,
    is_confirmed: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    db: DbOption = None,
) -> None:
    """Remove an experiment and its log permanently."""
    with api.open_database(db) as database:
        try:
            decision_count = Experiment.open(name, database).status().decisions
            description = f"{name!r} and its {format_count(decision_count, 'decision')}"
        except DamagedRecordError:
            description = f"the damaged experiment {name!r}"
        if not is_confirmed:
            _confirm_deletion(f"Delete {description} from {database.label}, permanently? [y/N] ")
        Experiment.delete_by_name(name, database)
    print_lines(f"Deleted {description}.")


def _format_status_row(status: api.Status) -> dict[str, str]:
    row = {
        "Name": status.name,
        "State": status.state if status.final is None else f"finished on {status.final}",
        "Live arms": f"{sum(arm.live and not arm.stopped for arm in status.arms):,}"
        if status.attributes is None
        else "candidates",
        "Window": status.window,
        "Decisions": f"{status.decisions:,}",
        "Pending": f"{status.pending:,}",
        "All learned by": format_local_time(status.closes) if status.closes else "-",
    }
    return (
        dict.fromkeys(row, "-") | {"Name": status.name, "State": "damaged"}
        if status.state == "damaged"
        else row
    )


def _confirm_deletion(prompt: str) -> None:
    """Raise `KujiError` unless the user answers yes on a terminal."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise KujiError("nothing was deleted: there is no terminal to ask on, so give --yes")
    print(escape_control_characters(prompt), end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise KujiError("nothing was deleted")
