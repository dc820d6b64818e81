"""`kuji target`."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kuji.cli.lookup import open_unless_file, reject_file_options
from kuji.cli.options import ArmColumnOption, DbOption, TableJsonOption
from kuji.cli.outcome_options import (
    AmountsOption,
    CountColumnOption,
    CumulativeOption,
    FixedSplitOption,
    MinimizeOption,
    NoCountOption,
    NoUnitOption,
    PeriodColumnOption,
    ProbabilityColumnOption,
    RewardColumnOption,
    UnitOption,
    build_row_options,
    list_flags,
    parse_context_types,
)
from kuji.cli.pages import PageOption, write_page
from kuji.cli.read_options import add_read_options
lazy from kuji import Targeting, learn_targeting
lazy from kuji.analysis.targeting import output
lazy from kuji.cli.terminal import create_console, print_json, print_lines, print_table, show_progress


@add_read_options
def learn_rules(
    source: Annotated[
        str, Argument(metavar="file", help="A log with context, arm and reward, or an experiment's name.")
    ],
    context_columns: Annotated[
        list[str] | None,
        Option(
            "--context",
            metavar="COLUMN",
            help="Columns known before the decision. zip:category keeps numbers as categories.",
        ),
    ] = None,
    arm_column: ArmColumnOption = None,
    reward_column: RewardColumnOption = None,
    count_column: CountColumnOption = None,
    has_no_count: NoCountOption = False,
    unit_column: UnitOption = None,
    has_no_unit: NoUnitOption = False,
    is_cumulative: CumulativeOption = None,
    probability_column: ProbabilityColumnOption = None,
    period_column: PeriodColumnOption = None,
    has_amounts: AmountsOption = False,
    is_fixed_split: FixedSplitOption = False,
    minimize: MinimizeOption = False,
    max_depth: Annotated[
        int, Option("--max-depth", help="The most splits that lead to a rule, from 1 to 5.")
    ] = 3,
    seed: Annotated[int, Option("--seed", help="The seed for the folds of cross-validation.")] = 0,
    output_path: PageOption = None,
    db: DbOption = None,
    as_json: TableJsonOption = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Learn who should get which arm, and what that gains over the best single arm.

    The rules are a small decision tree on the --context columns. Their gain is cross-validated, and they are
    shown only if its 95% confidence interval is above 0. The log of a bandit needs its propensities.

    Columns are found by their usual names, such as variant, impressions and clicks, unless an option
    names them. The last line of the output says how the table was read.

    Example: kuji target campaign.csv --context age,city
    """
    context_types = parse_context_types(context_columns)
    row_options = build_row_options(count_column, has_no_count, unit_column, has_no_unit, is_cumulative)
    experiment = open_unless_file(source, db)
    with experiment or contextlib.nullcontext(), show_progress("Learning"):
        if experiment:
            file_options = {
                "--arm": arm_column,
                "--probability": probability_column,
                "--period": period_column,
                "--amounts": has_amounts,
                "--fixed-split": is_fixed_split,
            }
            reject_file_options(source, file_options | list_flags(row_options))
        targeting = learn_targeting(
            experiment or source,
            context=context_types or None,
            arm=arm_column,
            reward=reward_column,
            probability=probability_column,
            period=period_column,
            amounts=has_amounts or None,
            fixed_split=is_fixed_split,
            minimize=minimize or None,
            max_depth=max_depth,
            seed=seed,
            **row_options,
            **read_options,
        )
    if output_path:
        write_page(output_path, targeting.html(Path(source).name))
    if as_json:
        print_json(targeting.to_dict())
    else:
        _print_targeting(targeting)


def _print_targeting(targeting: Targeting) -> None:
    console = create_console()
    console.print(output.format_headline(targeting), style="bold")
    print_lines(output.format_explanation(targeting))
    console.print()
    if targeting.has_gain:
        print_table(output.build_rules_table(targeting))
        console.print()
    print_lines(output.format_importances(targeting), *output.format_notes(targeting), targeting.reading)
