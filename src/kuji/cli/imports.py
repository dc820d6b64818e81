"""`kuji imports` and `kuji undo`."""

from typing import Annotated

from typer import Argument
lazy import msgspec

from kuji.cli.formatting import format_count, format_local_time
from kuji.cli.lookup import open_experiment
from kuji.cli.options import DbOption, JsonOption, NameArgument
lazy from kuji.cli.terminal import print_json, print_lines, print_records
lazy from kuji.experiments import api


def list_imports(name: NameArgument, db: DbOption = None, as_json: JsonOption = False) -> None:
    """Show the imported files of rewards and cancellations."""
    with open_experiment(name, db, "Reading") as experiment:
        statuses = api.list_imports(experiment)
    if as_json:
        print_json({"imports": msgspec.to_builtins(statuses)})
    elif statuses:
        print_records(list(map(_format_import_row, statuses)))
    else:
        print_lines("There are no imports.")


def undo_import(
    name: NameArgument,
    import_id: Annotated[
        int | None, Argument(metavar="id", help="As `kuji imports` shows it. By default, the latest.")
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Revert an import, as if it had never been made.

    Decisions that were made since then stay. It reads the whole log.
    """
    with open_experiment(name, db, "Undoing") as experiment:
        status = experiment.undo_import(import_id)
    if as_json:
        print_json(msgspec.to_builtins(status))
    else:
        rows = format_count(status.rows, "row")
        print_lines(
            f"Undid import {status.id}: {rows} of {status.source}, from {format_local_time(status.time)}."
        )


def _format_import_row(status: api.ImportStatus) -> dict[str, str]:
    counts = {
        "Rows": status.rows,
        "Applied": status.counted + status.cancelled,
        "Late": status.late,
        "Duplicate": status.duplicate,
        "Unknown": status.unknown,
    }
    return {
        "Id": str(status.id),
        "Time": format_local_time(status.time),
        "Kind": (status.metric or status.kind) + (", undone" if status.undone else ""),
        "Source": status.source,
        **{heading: f"{count:,}" for heading, count in counts.items()},
    }
