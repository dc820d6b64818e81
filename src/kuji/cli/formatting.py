"""The phrases that several commands print."""

import datetime as dt
import shlex
from collections.abc import Sequence
from typing import Any

lazy from kuji.experiments.api import Status, TableReading, UnknownKeys

_MAX_LISTED_NAMES = 10


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return text such as "1,200 rows". `plural` defaults to `singular` with an s."""
    noun = singular if count == 1 else plural or f"{singular}s"
    return f"{count:,} {noun}"


def format_names(names: Sequence[object]) -> str:
    """Return the first few names, quoted, and the number of the others."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + suffix


def format_local_time(timestamp: dt.datetime) -> str:
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def format_reading(reading: TableReading, meaning: str) -> str:
    """Return the line that says how a table was read. `meaning` is a phrase such as "as recipients"."""
    keys = f"{'ids' if reading.has_ids else 'units'} from {reading.key_column!r}"
    return "; ".join([f"Read {format_count(reading.row_count, 'row')} {meaning}", keys, *reading.notes]) + "."


def format_pending(status: Status) -> str:
    if status.closes is None:
        return "No decision is pending."
    return (
        f"{format_count(status.pending, 'decision is', 'decisions are')} pending: an outcome is learned "
        f"{status.window} after its decision, and the last by {format_local_time(status.closes)}."
    )


def format_safeguards(status: Status) -> list[str]:
    """Return a line for each guardrail, and one for the holdout."""
    lines = [
        f"An arm is stopped once its mean of {name!r} is shown to be "
        f"{'above' if metric.minimize else 'below'} {metric.guardrail:g}."
        for name, metric in status.metrics.items()
        if metric.guardrail is not None
    ]
    if (holdout := status.holdout) and holdout.share:
        treatment = "an even split" if holdout.arm is None else repr(holdout.arm)
        lines.append(f"A holdout of {100 * holdout.share:g}% of new units gets {treatment}.")
    elif holdout:
        lines.append("The holdout has ended.")
    return lines


def format_stops(status: Status) -> list[str]:
    """Return a line for each arm that a guardrail has stopped."""
    return [
        f"{arm.name!r} is stopped: {arm.stopped}. To lift the stop: "
        + shlex.join(["kuji", "resume-arm", status.name, str(arm.name)])
        for arm in status.arms
        if arm.stopped
    ]


def build_pending_json(status: Status) -> dict[str, Any]:
    return {"pending": status.pending, "closes": status.closes and status.closes.isoformat()}


def format_unknown_keys(unknown: UnknownKeys) -> list[str]:
    """Return lines that list the unknown units or ids, and the likely cause."""
    if not unknown.keys:
        return []
    noun = "id" if unknown.are_ids else "unit"
    subject = format_count(len(unknown.keys), f"{noun} is", f"{noun}s are")
    lines = [f"{subject} unknown: {format_names(unknown.keys)}."]
    if unknown.similar_units:
        unknown_unit, stored_unit = next(iter(unknown.similar_units.items()))
        difference = "letter case" if unknown_unit.lower() == stored_unit.lower() else "leading zeros or +"
        lines.append(
            f"Units are exact text, and some would match apart from {difference}: "
            f"{unknown_unit!r} was assigned as {stored_unit!r}."
        )
    return lines


def build_unknown_keys_json(unknown: UnknownKeys) -> dict[str, list[str]]:
    return {"unknown_ids" if unknown.are_ids else "unknown_units": unknown.keys}
