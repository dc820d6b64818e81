"""`kuji add-arm`, `kuji update-arm`, `kuji retire-arm`, `kuji resume-arm` and `kuji cap`."""

from typing import Annotated

from typer import Argument, Option

from kuji.cli.formatting import format_count, format_names
from kuji.cli.lookup import open_experiment
from kuji.cli.options import ArmArgument, DbOption, NameArgument, parse_assignments, parse_scalar
lazy from kuji import Experiment
lazy from kuji.cli.terminal import print_lines


def add_arm(
    name: NameArgument,
    arm: ArmArgument,
    attribute_items: Annotated[
        list[str] | None, Option("--attribute", help="An attribute, as in design=plain. Repeatable.")
    ] = None,
    cap: Annotated[int | None, Option("--cap", help="Its maximum number of decisions.")] = None,
    db: DbOption = None,
) -> None:
    """Add an arm, or restore a retired one.

    A new arm needs the attributes that the others have. A restored one keeps what was learned about it.
    """
    attributes = parse_assignments(attribute_items or [], "--attribute")
    with open_experiment(name, db, "Adding") as experiment:
        has_integer_names = any(isinstance(each.name, int) for each in experiment.status().arms)
        experiment.add_arm(parse_scalar(arm) if has_integer_names else arm, attributes, cap=cap)
        live_arms = _format_live_arms(experiment)
    print_lines(f"Added {arm!r}. {live_arms}")


def update_arm(
    name: NameArgument,
    arm: ArmArgument,
    attribute_items: Annotated[
        list[str], Option("--attribute", help="An attribute, as in design=plain. Repeatable.")
    ],
    db: DbOption = None,
) -> None:
    """Correct an arm's attributes.

    The model is rebuilt as if the arm had always had them. For different content, add a new arm.
    """
    attributes = parse_assignments(attribute_items, "--attribute")
    with open_experiment(name, db, "Updating") as experiment:
        experiment.update_arm(arm, attributes)
    print_lines(f"Updated {format_names(list(attributes))} of {arm!r}.")


def resume_arm(name: NameArgument, arm: ArmArgument, db: DbOption = None) -> None:
    """Lift a guardrail's stop of an arm.

    Only its later decisions can stop it again.
    """
    with open_experiment(name, db, "Resuming") as experiment:
        experiment.resume_arm(arm)
    print_lines(f"{arm!r} is no longer stopped. Only its further decisions can stop it again.")


def retire_arm(name: NameArgument, arm: ArmArgument, db: DbOption = None) -> None:
    """Stop choosing an arm.

    Its decisions still take rewards, and its sticky units get new ones. `kuji add-arm` restores it.
    """
    with open_experiment(name, db, "Retiring") as experiment:
        experiment.retire_arm(arm)
        live_arms = _format_live_arms(experiment)
    print_lines(f"Retired {arm!r}. Its decisions still take rewards. {live_arms}")


def set_cap(
    name: NameArgument,
    arm: ArmArgument,
    cap_text: Annotated[str, Argument(metavar="cap", help="Its maximum total number of decisions, or none.")],
    db: DbOption = None,
) -> None:
    """Set or remove the limit on an arm's decisions.

    Its earlier decisions count toward the cap, except cancelled ones. A candidate's count from its first
    cap.
    """
    cap = None if cap_text.lower() == "none" else parse_scalar(cap_text)
    with open_experiment(name, db, "Capping") as experiment:
        experiment.set_cap(arm, cap)
        has_candidates = experiment.status().attributes is not None
    if cap is None:
        print_lines(f"{arm!r} has no cap.")
    else:
        counted = "those since it first had a cap" if has_candidates else "those that it has had"
        print_lines(f"{arm!r} gets at most {format_count(int(cap), 'decision')}, counting {counted}.")


def _format_live_arms(experiment: Experiment) -> str:
    if (status := experiment.status()).attributes is not None:
        return "Each request gives its own candidates."
    if names := [arm.name for arm in status.arms if arm.live and not arm.stopped]:
        return f"The live arms are {format_names(names)}."
    return "No arm is live: add one to get decisions."
