"""`kuji create`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy import msgspec

from kuji.cli.formatting import format_count, format_names, format_safeguards
from kuji.cli.options import DbOption, JsonOption, parse_assignments, split_commas
from kuji.cli.outcome_options import build_row_options
from kuji.cli.read_options import add_read_options
from kuji.cli.update import (
    GuardrailsOption,
    HoldoutArmOption,
    HoldoutShareOption,
    build_holdout_options,
    parse_guardrails,
)
from kuji.errors import KujiError, build_unknown_name_error
lazy from kuji import Experiment
lazy from kuji.cli.settings_file import read_settings_file
lazy from kuji.cli.terminal import print_json, print_lines, show_progress
lazy from kuji.experiments.api import get_database_label
lazy from kuji.tables import ReadOptions
lazy from kuji.validation import convert_value

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_METRIC_FLAGS = {"binary": ("type", "binary"), "amount": ("type", "amount"), "minimize": ("minimize", True)}
_FIELD_KINDS = ("category", "number", "str", "float", "int", "bool")


@add_read_options
def create_experiment(
    name: Annotated[
        str, Argument(metavar="name", help="The experiment's name, or a TOML file that holds it.")
    ],
    settings_path: Annotated[
        Path | None, Argument(metavar="file", help="A TOML file of settings. Options override it.")
    ] = None,
    arm_lists: Annotated[list[str] | None, Option("--arms", help="The arms, as in a,b,c.")] = None,
    single_arms: Annotated[
        list[str] | None, Option("--arm", help="One arm, which may have commas. Repeatable.")
    ] = None,
    attribute_lists: Annotated[
        list[str] | None,
        Option(
            "--attributes",
            help="In place of arms: the attributes of each request's candidates, as in "
            "section,price:number,embedding:384.",
        ),
    ] = None,
    has_candidates: Annotated[
        bool,
        Option("--candidates", help="In place of arms: each request gives candidates, without attributes."),
    ] = False,
    window: Annotated[
        str | None, Option("--window", help="How long a reward may take, as in 10m or 2d.")
    ] = None,
    policy: Annotated[
        str | None, Option("--policy", help="The policy, as in thompson:floor=0.1. By default auto.")
    ] = None,
    reward_type: Annotated[
        str | None, Option("--reward", help="The type of reward: binary (the default) or amount.")
    ] = None,
    minimize: Annotated[bool, Option("--minimize", help="A lower reward is better.")] = False,
    metric_items: Annotated[
        list[str] | None,
        Option(
            "--metric",
            help="A further outcome, as in open, revenue:amount or unsubscribe:minimize. Repeatable.",
        ),
    ] = None,
    guardrail_items: GuardrailsOption = None,
    holdout_share: HoldoutShareOption = None,
    holdout_arm: HoldoutArmOption = None,
    context: Annotated[
        list[str] | None, Option("--context", help="The context's fields, as in device,age:number,user:384.")
    ] = None,
    caps: Annotated[
        list[str] | None, Option("--caps", "--cap", help="An arm's maximum number of decisions, as in a=500.")
    ] = None,
    terms: Annotated[
        list[str] | None, Option("--terms", help="A regression's exact features, as in design,device:design.")
    ] = None,
    sticky: Annotated[
        str | None,
        Option("--sticky", help="Whether a unit keeps its decision: true (the default), false or as in 7d."),
    ] = None,
    seed: Annotated[int | None, Option("--seed", help="For decisions that can be reproduced.")] = None,
    history_path: Annotated[
        Path | None, Option("--history", help="A table of earlier results for the model.")
    ] = None,
    history_arm: Annotated[str | None, Option("--history-arm", help="The history's column of arms.")] = None,
    history_reward: Annotated[
        str | None, Option("--history-reward", help="The history's column of rewards.")
    ] = None,
    history_count: Annotated[
        str | None, Option("--history-count", help="The history's column of counts.")
    ] = None,
    has_no_count: Annotated[
        bool, Option("--no-history-count", help="Each row of the history is one outcome.")
    ] = False,
    history_unit: Annotated[
        str | None, Option("--history-unit", help="The history's column of units.")
    ] = None,
    has_no_unit: Annotated[
        bool, Option("--no-history-unit", help="Count the history's rows even if an id repeats.")
    ] = False,
    is_cumulative: Annotated[
        bool | None,
        Option(
            "--history-cumulative/--no-history-cumulative", help="Whether the history has running totals."
        ),
    ] = None,
    exist_ok: Annotated[
        bool, Option("--exist-ok", help="Succeed if it already exists with these settings.")
    ] = False,
    db: DbOption = None,
    as_json: JsonOption = False,
    *,
    read_options: ReadOptions,
) -> None:
    """Start an experiment.

    It needs --window, and --arms or, if each request gives its own candidates, --attributes. A decision
    without a reward counts as 0 once its window closes. The database is created if necessary.
    """
    settings: dict[str, Any]
    if settings_path is None and name.lower().endswith(".toml"):
        settings = {"name": Path(name).stem} | read_settings_file(Path(name))
    else:
        settings = (read_settings_file(settings_path) if settings_path else {}) | {"name": name}
    overrides = {
        "arms": [*split_commas(arm_lists), *(single_arms or [])] or None,
        "attributes": _parse_fields(attribute_lists, "--attributes"),
        "window": window,
        "policy": policy,
        "reward": reward_type,
        "minimize": minimize or None,
        "metrics": _merge_metrics(settings.get("metrics"), metric_items, guardrail_items),
        "holdout": _merge_holdout(settings.get("holdout"), build_holdout_options(holdout_share, holdout_arm)),
        "context": _parse_fields(context, "--context"),
        "caps": parse_assignments(split_commas(caps), "--caps") or None,
        "terms": split_commas(terms) or None,
        "sticky": sticky and _BOOLEANS.get(sticky.lower(), sticky),
        "seed": seed,
        "history": history_path,
    }
    settings |= {key: value for key, value in overrides.items() if value is not None}
    columns = {name: value for name, value in (("arm", history_arm), ("reward", history_reward)) if value}
    columns |= build_row_options(history_count, has_no_count, history_unit, has_no_unit, is_cumulative)
    readings: list[str] = []
    settings |= {"history_columns": settings.get("history_columns", {}) | columns, "on_read": readings.append}
    settings.update(read_options)
    if has_candidates and "arms" in settings:
        raise KujiError("give the arms or --candidates, not both")
    if not (has_candidates or "arms" in settings or "attributes" in settings):
        raise KujiError("give the arms, as in --arms a,b,c, or for changing candidates, their --attributes")
    with show_progress("Creating"), Experiment.create(**settings, db=db, exist_ok=exist_ok) as experiment:
        status, database_label = experiment.status(), get_database_label(experiment)
    if as_json:
        print_json(msgspec.to_builtins(status) | {"reading": next(iter(readings), None)})
        return
    history = settings.get("history")
    arms = f"with {format_count(len(status.arms), 'arm')}: {format_names([arm.name for arm in status.arms])}"
    if status.attributes is not None:
        arms = "for candidates" + (
            f" with {format_names(list(status.attributes))}" if status.attributes else ""
        )
    print_lines(
        f"{status.name!r} {'is' if exist_ok else 'was created'} in {database_label}, {arms}.",
        f"The policy is {status.policy}, and an outcome is learned {status.window} after its decision.",
        "A lower reward is better." if status.minimize else "",
        f"It also records {format_names(list(status.metrics))}." if status.metrics else "",
        *format_safeguards(status),
        *readings,
        f"{history} teaches the model, and stays out of the verdict." if history else "",
    )


def _merge_metrics(
    file_metrics: Any, items: list[str] | None, guardrail_items: list[str] | None
) -> dict[str, Any]:
    """Apply the options --metric and --guardrail to the metrics of a settings file."""
    parsed = convert_value(file_metrics or {}, dict[str, dict[str, Any]] | list[str], "metrics")
    metrics: dict[str, Any] = parsed if isinstance(parsed, dict) else {name: {} for name in parsed}
    for item in split_commas(items):
        name, *flags = item.split(":")
        for flag in flags:
            if flag not in _METRIC_FLAGS:
                raise KujiError(f"--metric {item}: {build_unknown_name_error('option', flag, _METRIC_FLAGS)}")
        metrics[name] = metrics.get(name, {}) | dict(map(_METRIC_FLAGS.__getitem__, flags))
    for name, bound in parse_guardrails(guardrail_items).items():
        if name not in metrics:
            raise KujiError(f"--guardrail: {build_unknown_name_error('metric', name, metrics)}")
        metrics[name]["guardrail"] = bound
    return metrics


def _merge_holdout(file_holdout: Any, options: dict[str, Any]) -> Any:
    if not options or file_holdout is None:
        return options or None
    return (file_holdout if isinstance(file_holdout, dict) else {"share": file_holdout}) | options


def _parse_fields(items: list[str] | None, option: str) -> dict[str, str | int] | None:
    return dict(_parse_field(text, option) for text in split_commas(items)) or None


def _parse_field(text: str, option: str) -> tuple[str, str | int]:
    """Return the name and kind of NAME, NAME:KIND or NAME:LENGTH."""
    name, separator, kind = text.rpartition(":")
    if not separator:
        return text, "category"
    if kind.isdecimal() and len(kind) < 10:
        return name, int(kind)
    if kind not in _FIELD_KINDS:
        raise KujiError(
            f"{option}: write {text!r} as {name}:number or {name}:category, or a vector as {name}:384"
        )
    return name, kind
