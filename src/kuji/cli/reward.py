"""`kuji reward` and `kuji cancel`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kuji.cli.formatting import (
    build_pending_json,
    build_unknown_keys_json,
    format_count,
    format_pending,
    format_reading,
    format_stops,
    format_unknown_keys,
)
from kuji.cli.lookup import open_experiment
from kuji.cli.options import DbOption, JsonOption, NameArgument
from kuji.cli.read_options import add_read_options
from kuji.errors import KujiError
lazy from kuji.cli.terminal import print_json, print_lines
lazy from kuji.experiments import api
lazy from kuji.tables import ReadOptions

UnitColumnOption = Annotated[str | None, Option("--unit", help="The column of units, such as email.")]
IdColumnOption = Annotated[
    str | None, Option("--id", help="The column of decision ids. decision_id needs no flag.")
]


@add_read_options
def import_rewards(
    name: NameArgument,
    source: Annotated[
        Path, Argument(metavar="file", help="Those who clicked, or everyone with a column of rewards.")
    ],
    unit_column: UnitColumnOption = None,
    id_column: IdColumnOption = None,
    reward_column: Annotated[
        str | None, Option("--reward", help="The column of clicks or amounts. Empty cells are 0.")
    ] = None,
    value: Annotated[
        float | None, Option("--value", help="One reward for every row, whatever the columns.")
    ] = None,
    event_column: Annotated[
        str | None, Option("--event", help="The column that tells a unit's amounts apart.")
    ] = None,
    time_column: Annotated[
        str | None, Option("--at", help="The column of the rewards' times. By default it is inferred.")
    ] = None,
    has_no_times: Annotated[bool, Option("--no-at", help="No column says when the rewards came.")] = False,
    metric: Annotated[
        str | None, Option("--metric", help="The metric to count, in place of the objective.")
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
    *,
    read_options: ReadOptions,
) -> None:
    """Count the clicks or amounts in a file.

    A reward counts once, so the same file, or a longer export, can be given again. `kuji undo` reverts it.
    """
    if has_no_times and time_column is not None:
        raise KujiError("give --at or --no-at, not both")
    with open_experiment(name, db, "Counting") as experiment:
        options = api.RewardOptions(
            unit_column,
            id_column,
            reward_column,
            event_column,
            False if has_no_times else time_column,
            value,
            metric,
        )
        result = api.import_rewards(experiment, source, options, **read_options)
        status = experiment.status()
    reading = _format_reward_reading(result, value)
    if as_json:
        counts = result.status_counts
        summary = {
            "rows": counts.total(),
            "zeros": _count_zeros(result),
            "reward_column": result.reward_column,
            "time_column": result.time_column,
            "counted": counts["counted"],
            "late": counts["late"],
            "duplicate": counts["duplicate"],
            "unknown": counts["unknown"],
            "early": result.early_count,
        }
        print_json(summary | _build_common_json(result, status, reading))
        return
    print_lines(
        reading,
        *_format_reward_counts(result, status, metric, has_event_column=bool(event_column)),
        *_format_unmatched_rows(result),
        _format_import(name, result),
        *format_stops(status),
        format_pending(status),
    )


@add_read_options
def import_cancellations(
    name: NameArgument,
    source: Annotated[Path, Argument(metavar="file", help="Those who never saw their arm, such as bounces.")],
    unit_column: UnitColumnOption = None,
    id_column: IdColumnOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
    *,
    read_options: ReadOptions,
) -> None:
    """Cancel decisions that were never shown.

    --where may also name only a column, which has yes or 1 on the rows to cancel. `kuji undo` reverts it.
    """
    with open_experiment(name, db, "Cancelling") as experiment:
        result = api.import_cancellations(experiment, source, unit_column, id_column, **read_options)
        status = experiment.status()
    counts, reading = result.status_counts, format_reading(result.reading, "as a cancellation each")
    if as_json:
        summary = {
            "rows": counts.total(),
            "cancelled": counts["cancelled"],
            "duplicate": counts["duplicate"],
            "unknown": counts["unknown"],
        }
        print_json(summary | _build_common_json(result, status, reading))
        return
    line = f"Cancelled {format_count(counts['cancelled'], 'decision')}."
    if counts["duplicate"]:
        line += f" {format_count(counts['duplicate'], 'was', 'were')} already cancelled."
    print_lines(
        reading, line, *_format_unmatched_rows(result), _format_import(name, result), format_pending(status)
    )


def _count_zeros(result: api.ImportResult) -> int:
    return result.status_counts.total() - result.nonzero_status_counts.total()


def _build_common_json(result: api.ImportResult, status: api.Status, reading: str) -> dict[str, Any]:
    summary = {"import": result.import_id, "repeated": result.is_repeated, "reading": reading}
    return summary | build_unknown_keys_json(result.unknown) | build_pending_json(status)


def _format_reward_reading(result: api.ImportResult, value: float | None) -> str:
    if result.reward_column:
        rewards = f"with rewards from {result.reward_column!r}"
    else:
        rewards = f"as a reward of {1 if value is None else value:g} each"
    times = f", and times from {result.time_column!r}" if result.time_column else ""
    return format_reading(result.reading, rewards + times)


def _format_import(name: str, result: api.ImportResult) -> str:
    if result.import_id is None:
        return ""
    if result.is_repeated:
        return f"These are the rows of import {result.import_id}, so nothing changed."
    return (
        f"This is import {result.import_id}. To revert it: kuji undo {shlex.quote(name)} {result.import_id}"
    )


def _format_reward_counts(
    result: api.ImportResult, status: api.Status, metric: str | None, *, has_event_column: bool
) -> list[str]:
    counts = result.nonzero_status_counts
    is_binary = status.reward == "binary" if metric is None else status.metrics[metric].is_binary
    noun = "click" if is_binary else "amount"
    if metric is not None:
        noun = f"{metric!r} {'event' if is_binary else 'amount'}"
    summary = f"Counted {format_count(counts['counted'], noun)}."
    if zero_count := _count_zeros(result):
        summary += f" {format_count(zero_count, 'row has', 'rows have')} no {noun}."
    lines = [summary]
    if counts["late"]:
        lines.append(
            f"{format_count(counts['late'], noun)} came late, after the window of {status.window}: "
            + ("the model learns from those, and the verdict leaves" if metric is None else "reports leave")
            + " them out."
        )
    if counts["duplicate"]:
        duplicates = format_count(counts["duplicate"], f"{noun} was a duplicate", f"{noun}s were duplicates")
        advice = "" if is_binary or has_event_column else " Further amounts add up only with --event."
        lines.append(f"{duplicates}, and changed nothing.{advice}")
    return lines


def _format_unmatched_rows(result: api.ImportResult) -> list[str]:
    lines = []
    if result.earlier_count:
        lines.append(
            f"{format_count(result.earlier_count, 'row repeats', 'rows repeat')} an earlier import, for a "
            "unit that has a newer decision. To apply such a row to that one, give its decision id or time."
        )
    if result.early_count:
        rows = format_count(result.early_count, "row is", "rows are")
        lines.append(f"{rows} dated before the decision, or imported before it, and not counted.")
    if result.inactive_key_count and not result.is_repeated:
        keys = format_count(result.inactive_key_count, "id" if result.unknown.are_ids else "unit")
        lines.append(f"Skipped {keys} whose decision was cancelled or erased.")
    return lines + format_unknown_keys(result.unknown)
