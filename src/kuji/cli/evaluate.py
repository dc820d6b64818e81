"""`kuji evaluate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy import polars as pl

from kuji.cli.lookup import open_unless_file, reject_file_options
from kuji.cli.options import ArmColumnOption, DbOption, TableJsonOption, split_commas
from kuji.cli.outcome_options import (
    AmountsOption,
    CountColumnOption,
    CumulativeOption,
    FixedSplitOption,
    MinimizeOption,
    NoCountOption,
    NoSlotOption,
    NoUnitOption,
    ProbabilityColumnOption,
    RewardColumnOption,
    SlotOption,
    UnitOption,
    build_row_options,
    build_slot_option,
    list_flags,
    parse_context_types,
)
from kuji.cli.read_options import add_read_options
from kuji.errors import KujiError
lazy from kuji import Bandit, evaluate
lazy from kuji.analysis.evaluate import result
lazy from kuji.cli.terminal import create_console, print_json, print_lines, print_table, show_progress
lazy from kuji.experiments.api import get_context_fields
lazy from kuji.tables import Table


@add_read_options
def evaluate_targets(
    source: Annotated[
        str, Argument(metavar="file", help="A log with arm, probability and reward, or an experiment's name.")
    ],
    policies: Annotated[
        list[str] | None, Option("--policy", help="A policy to evaluate. Repeat any target to compare.")
    ] = None,
    fixed_arms: Annotated[list[str] | None, Option("--always", help="An arm to show to everyone.")] = None,
    shares: Annotated[
        list[str] | None, Option("--shares", help="Shares, as in a=0.7,b=0.3, or a file of them.")
    ] = None,
    bandit_paths: Annotated[
        list[Path] | None, Option("--bandit", help="A saved Bandit, as it stands.")
    ] = None,
    target_probability_columns: Annotated[
        list[str] | None,
        Option(
            "--target-probability",
            metavar="COLUMN",
            help="A column with the target's probability of the logged arm.",
        ),
    ] = None,
    estimators: Annotated[
        list[str] | None,
        Option("--estimator", help="Some of ips, snips, dm, dr and replay. By default, all that apply."),
    ] = None,
    arm_column: ArmColumnOption = None,
    reward_column: RewardColumnOption = None,
    count_column: CountColumnOption = None,
    has_no_count: NoCountOption = False,
    unit_column: UnitOption = None,
    has_no_unit: NoUnitOption = False,
    is_cumulative: CumulativeOption = None,
    probability_column: ProbabilityColumnOption = None,
    period_column: Annotated[
        str | None,
        Option("--period", metavar="COLUMN", help="The column of days, which gives replay its order."),
    ] = None,
    slot_column: SlotOption = None,
    has_no_slot: NoSlotOption = False,
    context_columns: Annotated[
        list[str] | None,
        Option(
            "--context", metavar="COLUMN", help="Context columns. hour:category keeps numbers as categories."
        ),
    ] = None,
    arms: Annotated[
        list[str] | None, Option("--arms", help="All the arms, where the log lacks some.")
    ] = None,
    has_amounts: AmountsOption = False,
    is_fixed_split: FixedSplitOption = False,
    minimize: MinimizeOption = False,
    seed: Annotated[int, Option("--seed", help="The seed for replay and the model's folds.")] = 0,
    db: DbOption = None,
    as_json: TableJsonOption = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Estimate from a log what other policies would have earned.

    This is off-policy evaluation. Each target, given by --policy, --always, --shares, --bandit or
    --target-probability, gets a mean reward with a 95% confidence interval, or the reason why the log cannot
    answer. The log needs each decision's propensity, unless it is that of a randomised test.

    Columns are found by their usual names, such as variant, impressions and clicks, unless an option
    names them. The last line of the output says how the table was read.

    Example: kuji evaluate log.csv --policy random --always b --shares a=30%,b=70%
    """
    targets: list[Any] = [
        *(policies or []),
        *({arm: 1} for arm in fixed_arms or []),
        *map(_parse_shares, shares or []),
    ]
    if not (targets or bandit_paths or target_probability_columns):
        raise KujiError("give a target, as in --policy random, --always a or --shares a=0.7,b=0.3")
    context_types = parse_context_types(context_columns)
    row_options = build_row_options(count_column, has_no_count, unit_column, has_no_unit, is_cumulative)
    row_options |= build_slot_option(slot_column, has_no_slot)
    readings: list[str] = []
    log: str | Table = source
    with show_progress("Evaluating") as progress:
        if experiment := open_unless_file(source, db):
            file_options = {
                "--arm": arm_column,
                "--reward": reward_column,
                "--probability": probability_column,
            } | list_flags(row_options, read_options)
            with experiment:
                reject_file_options(source, file_options)
                log, fields = Table(experiment.log(), source), get_context_fields(experiment)
                has_amounts = experiment.status().reward == "amount"
            if not len(log):
                raise KujiError(f"{source!r} has no decisions yet")
            if not context_types:
                context_types = {name: str if kind == "category" else float for name, kind in fields.items()}
        estimates = evaluate(
            log,
            targets + [Bandit.load(path) for path in bandit_paths or []],
            target_probability=target_probability_columns,
            estimators=split_commas(estimators) or None,
            arm=arm_column,
            reward=reward_column,
            probability=probability_column,
            period=period_column,
            context=context_types or None,
            arms=split_commas(arms) or None,
            amounts=has_amounts or None,
            fixed_split=is_fixed_split,
            minimize=minimize or None,
            seed=seed,
            progress=progress,
            on_read=readings.append,
            **row_options,
            **read_options,
        )
    if as_json:
        print_json({"estimates": estimates.to_dicts(), "reading": readings[0]})
    else:
        _print_estimates(estimates)
        create_console().print()
        print_lines(readings[0])


def _parse_shares(text: str) -> Path | dict[str, float]:
    if "=" not in text or Path(text).exists():
        return Path(text)
    shares: dict[str, float] = {}
    for item in split_commas([text]):
        arm, _, share = (part.strip() for part in item.rpartition("="))
        if arm in shares:
            raise KujiError(f"--shares: {arm!r} is listed twice")
        try:
            shares[arm] = float(share.replace("%", "e-2"))
        except ValueError:
            raise KujiError(f"--shares: write {item!r} as in a=0.7 or a=70%") from None
    return shares


def _print_estimates(estimates: pl.DataFrame) -> None:
    console = create_console()
    console.print(result.HEADING)
    for rows in estimates.partition_by("target"):
        console.print(f"\n{rows['target'][0]}", style="bold")
        if len(rows_with_value := rows.drop_nulls("value")):
            print_table(result.build_estimates_table(rows_with_value))
        for note in result.format_notes(rows):
            console.print(note)
