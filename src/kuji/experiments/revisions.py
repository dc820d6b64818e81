"""`Change`: the record of a change to a setting. Its declared names are the keys of JSON output."""

import datetime as dt
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec import field
lazy import polars as pl

from kuji.experiments.db.documents import encode_document
from kuji.experiments.settings import ArmState, ExperimentState, Settings


class Change(msgspec.Struct, frozen=True):
    """One change to a running experiment.

    Attributes:
        time: When it was made, in UTC.
        decisions: The number of decisions before it.
        setting: "policy", "guardrail", "holdout" or "state"; or of an arm, "live", "cap", "attributes" or
            "stop".
        target: The name of the metric or the arm, or None.
        old: The previous value as text, or None if there was none.
        new: The new value, likewise.
    """

    time: dt.datetime = field(name="time")
    decisions: int = field(name="decisions")
    setting: str = field(name="setting")
    target: str | None = field(name="target")
    old: str | None = field(name="old")
    new: str | None = field(name="new")


type Difference = tuple[str, str | None, str | None, str | None]  # the last four fields of a `Change`


def list_differences(settings: Settings, old: ExperimentState, new: ExperimentState) -> list[Difference]:
    """Compare two states of the experiment that was created with `settings`."""
    return [
        (setting, target, _format_value(old_value), _format_value(new_value))
        for setting, target, old_value, new_value in _iter_value_pairs(settings, old, new)
        if old_value != new_value
    ]


def build_changes_frame(changes: list[Change]) -> pl.DataFrame:
    dtypes = {"time": pl.Datetime("us", "UTC"), "decisions": pl.Int64()}
    schema = {each.encode_name: dtypes.get(each.name, pl.String()) for each in msgspec.structs.fields(Change)}
    return pl.DataFrame(list(map(msgspec.structs.astuple, changes)), schema, orient="row")


def _iter_value_pairs(
    settings: Settings, old: ExperimentState, new: ExperimentState
) -> Iterator[tuple[str, str | None, Any, Any]]:
    yield "policy", None, old.get_policy(settings), new.get_policy(settings)
    for name, metric in new.metrics.items():
        yield "guardrail", name, old.metrics[name].guardrail, metric.guardrail
    yield "holdout", None, old.holdout, new.holdout
    yield "state", None, _format_phase(old), _format_phase(new)
    for old_arm, new_arm in zip_longest(old.arms, new.arms):
        if old_arm is not new_arm:
            old_values = _get_arm_values(old_arm) if old_arm else {}
            for setting, value in _get_arm_values(new_arm).items():
                yield setting, str(new_arm.name), old_values.get(setting), value


def _get_arm_values(arm: ArmState) -> dict[str, Any]:
    reason = arm.stop and arm.stop.format_reason()
    return {"live": arm.is_live, "cap": arm.cap, "attributes": arm.attributes or None, "stop": reason}


def _format_phase(state: ExperimentState) -> str:
    return state.phase if state.final_arm_name is None else f"finished on {state.final_arm_name}"


def _format_value(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else encode_document(value)
