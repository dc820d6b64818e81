"""`kuji update` and `kuji changes`, and the options that `kuji update` shares with `kuji create`."""

from typing import Annotated, Any

from typer import Option
lazy import msgspec

from kuji.cli.formatting import format_count, format_local_time, format_safeguards, format_stops
from kuji.cli.lookup import open_experiment
from kuji.cli.options import DbOption, JsonOption, NameArgument, parse_assignments
lazy from kuji.cli.terminal import print_json, print_lines

GuardrailsOption = Annotated[
    list[str] | None,
    Option("--guardrail", help="A bound on a metric's mean, as in unsubscribe=0.01, or none. Repeatable."),
]
HoldoutShareOption = Annotated[
    float | None, Option("--holdout", help="The share of units that the policy does not decide for.")
]
HoldoutArmOption = Annotated[
    str | None, Option("--holdout-arm", help="The arm that they get. By default an even split.")
]


def update_settings(
    name: NameArgument,
    policy: Annotated[
        str | None, Option("--policy", help="The new policy, as in top-two. It learns from the whole log.")
    ] = None,
    guardrail_items: GuardrailsOption = None,
    holdout_share: HoldoutShareOption = None,
    holdout_arm: HoldoutArmOption = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change the policy, a guardrail or the holdout.

    Sticky units keep their arms. --holdout 0 ends the holdout. Other settings cannot change.
    """
    options = {
        "policy": policy,
        "guardrails": parse_guardrails(guardrail_items) or None,
        "holdout": build_holdout_options(holdout_share, holdout_arm) or None,
    }
    with open_experiment(name, db, "Updating") as experiment:
        experiment.update_settings(**{key: value for key, value in options.items() if value is not None})
        status = experiment.status()
    if as_json:
        print_json(msgspec.to_builtins(status))
    else:
        print_lines(
            f"The policy of {name!r} is {status.policy}.", *format_safeguards(status), *format_stops(status)
        )


def list_changes(name: NameArgument, db: DbOption = None, as_json: JsonOption = False) -> None:
    """Show the changes of settings, and the guardrails' stops."""
    with open_experiment(name, db, "Reading") as experiment:
        changes = experiment.list_changes().to_dicts()
    if as_json:
        print_json({"changes": msgspec.to_builtins(changes)})
    else:
        print_lines(*map(_format_change, changes), "" if changes else "Nothing has changed.")


def parse_guardrails(items: list[str] | None) -> dict[str, Any]:
    bounds = parse_assignments(items or [], "--guardrail")
    return {name: None if str(bound).lower() == "none" else bound for name, bound in bounds.items()}


def build_holdout_options(share: float | None, arm: str | None) -> dict[str, Any]:
    return {key: value for key, value in (("share", share), ("arm", arm)) if value is not None}


def _format_change(change: dict[str, Any]) -> str:
    subject = change["setting"] + ("" if change["target"] is None else f" of {change['target']!r}")
    return (
        f"{format_local_time(change['time'])}, after {format_count(change['decisions'], 'decision')}: "
        f"{subject}: {change['old'] or 'none'} -> {change['new'] or 'none'}"
    )
