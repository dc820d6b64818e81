"""`kuji pause`, `kuji resume` and `kuji finish`."""

from kuji.cli.formatting import format_pending
from kuji.cli.lookup import open_experiment
from kuji.cli.options import ArmArgument, DbOption, NameArgument
lazy from kuji.cli.terminal import print_lines


def pause_experiment(name: NameArgument, db: DbOption = None) -> None:
    """Refuse decisions until resume.

    Rewards and cancellations still count, and windows still close.
    """
    with open_experiment(name, db, "Pausing") as experiment:
        experiment.pause()
        status = experiment.status()
    print_lines(f"Paused {name!r}. Rewards still count.", format_pending(status))


def resume_experiment(name: NameArgument, db: DbOption = None) -> None:
    """Continue after pause or finish."""
    with open_experiment(name, db, "Resuming") as experiment:
        experiment.resume()
    print_lines(f"{name!r} is running.")


def finish_experiment(name: NameArgument, arm: ArmArgument, db: DbOption = None) -> None:
    """Give one arm to everyone from now on.

    Those decisions are logged, but stay out of the verdict. `kuji resume` lets the policy decide again.
    """
    with open_experiment(name, db, "Finishing") as experiment:
        experiment.finish(arm)
        status = experiment.status()
    print_lines(
        f"Finished {name!r}: everyone now gets {arm!r}, and stays out of the verdict.", format_pending(status)
    )
