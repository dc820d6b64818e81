"""`Metric`: an outcome that is recorded beside the objective, and that the policy does not learn."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from kuji.bandit.rewards import MAX_AMOUNT
from kuji.errors import KujiError, build_unknown_name_error
from kuji.spec import RewardType
from kuji.validation import convert_value, to_builtin, to_list
lazy from kuji.tables.logs import RESERVED_COLUMNS

MAX_METRICS = 20

type MetricsLike = Mapping[str, Mapping[str, Any] | None] | Iterable[str] | None
_METRIC_NAME = re.compile(r"\w(?:[\w. -]{0,58}\w)?")
_COLUMN_SUFFIXES = ("", "_late", "_so_far")
_OPTIONAL_LOG_COLUMNS = ("holdout", "minimize")
_OPTION_NAMES = ("type", "minimize", "guardrail")


class Metric(msgspec.Struct, frozen=True):
    """The definition of a metric.

    Attributes:
        type: "binary" or "amount".
        minimize: Whether a lower value is better.
        guardrail: The bound on each arm's mean: an upper one with `minimize`, otherwise a lower one.
    """

    type: RewardType = field(name="type")
    minimize: bool = field(name="minimize")
    guardrail: float | None = field(name="guardrail")

    @property
    def is_binary(self) -> bool:
        return self.type == "binary"


_DEFAULT_METRIC = Metric("binary", minimize=False, guardrail=None)


def read_metrics(metrics: MetricsLike, field_names: Collection[str]) -> dict[str, Metric]:
    """Validate the argument `metrics` of `Experiment.create`, given the names of the context fields."""
    options_by_name = _read_options_by_name(metrics)
    if len(options_by_name) > MAX_METRICS:
        raise KujiError(f"metrics: the limit is {MAX_METRICS}, not {len(options_by_name):,}")
    used_columns = {*RESERVED_COLUMNS, *_OPTIONAL_LOG_COLUMNS, *field_names} if options_by_name else set()
    for name in options_by_name:
        if not _METRIC_NAME.fullmatch(name):
            raise KujiError(
                f"a metric's name must be up to 60 letters or digits, with - _ . or spaces inside, "
                f"not {name[:100]!r}"
            )
        for column in list_metric_columns(name):
            if column in used_columns:
                raise KujiError(f"metric {name!r} would repeat the log's column {column!r}: rename it")
            used_columns.add(column)
    return {name: _apply_options(name, _DEFAULT_METRIC, each) for name, each in options_by_name.items()}


def update_metrics(metrics: dict[str, Metric], updates: MetricsLike) -> dict[str, Metric]:
    """Return `metrics` with the guardrails in `updates`. Raises `KujiError` for any other change."""
    updated_metrics = dict(metrics)
    for name, options in _read_options_by_name(updates).items():
        if name not in metrics:
            raise KujiError(
                f"{build_unknown_name_error('metric', name, metrics)} (a metric cannot be added later, "
                "because the earlier decisions would count as 0)"
            )
        old = metrics[name]
        new = updated_metrics[name] = _apply_options(name, old, options)
        if (new.type, new.minimize) != (old.type, old.minimize):
            raise KujiError(
                f"metric {name!r}: only its guardrail can change, because its values so far were recorded "
                f"and tested with type={old.type!r} and minimize={old.minimize}"
            )
    return updated_metrics


def list_metric_columns(name: str) -> list[str]:
    """Return a metric's columns in the log: its final value, the late part of it, and its value so far."""
    return [name + suffix for suffix in _COLUMN_SUFFIXES]


def _read_options_by_name(metrics: MetricsLike) -> dict[str, Any]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        metrics = dict.fromkeys(convert_value(to_list(metrics), list[str], "metrics"))
    options_by_name: dict[str, Any] = convert_value(dict(metrics), dict[str, Any], "metrics")
    return options_by_name


def _apply_options(name: str, metric: Metric, options: Any) -> Metric:
    label = f"metric {name!r}"
    options = msgspec.to_builtins(options) if isinstance(options, Metric) else options
    options = convert_value(options, dict[str, Any] | None, label) or {}
    for key in options:
        if key not in _OPTION_NAMES:
            raise KujiError(f"{label}: {build_unknown_name_error('option', key, _OPTION_NAMES)}")
    if (metric_type := to_builtin(options.get("type", metric.type))) not in ("binary", "amount"):
        raise KujiError(f"{label}: {build_unknown_name_error('type', metric_type, ['binary', 'amount'])}")
    min_bound, max_bound = (0, 1) if metric_type == "binary" else (-MAX_AMOUNT, MAX_AMOUNT)
    bound_type = Annotated[float, Meta(gt=min_bound, lt=max_bound)] | None
    return Metric(
        type=metric_type,
        minimize=convert_value(options.get("minimize", metric.minimize), bool, f"minimize of {label}"),
        guardrail=convert_value(
            options.get("guardrail", metric.guardrail), bound_type, f"guardrail of {label}"
        ),
    )
