"""`kuji report`."""

from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option
lazy import polars as pl

from kuji.cli.formatting import format_local_time
from kuji.cli.lookup import open_unless_file, reject_file_options
from kuji.cli.options import ArmColumnOption, DbOption, TableJsonOption
from kuji.cli.outcome_options import (
    AmountsOption,
    CountColumnOption,
    CumulativeOption,
    FixedSplitOption,
    MinimizeOption,
    NoCountOption,
    NoSlotOption,
    NoUnitOption,
    PeriodColumnOption,
    ProbabilityColumnOption,
    RewardColumnOption,
    SlotOption,
    UnitOption,
    build_row_options,
    build_slot_option,
    list_flags,
)
from kuji.cli.pages import PageOption, print_page_path, resolve_page_path
from kuji.cli.read_options import add_read_options
from kuji.errors import KujiError
lazy from kuji import Report, report
lazy from kuji.analysis.report import output, wording
lazy from kuji.cli.terminal import create_console, print_json, print_lines, print_table, show_progress


@add_read_options
def report_verdict(
    source: Annotated[
        str, Argument(metavar="file", help="A log, a sheet of counts, or an experiment's name.")
    ],
    arm_column: ArmColumnOption = None,
    reward_column: RewardColumnOption = None,
    count_column: CountColumnOption = None,
    has_no_count: NoCountOption = False,
    unit_column: UnitOption = None,
    has_no_unit: NoUnitOption = False,
    is_cumulative: CumulativeOption = None,
    probability_column: ProbabilityColumnOption = None,
    period_column: PeriodColumnOption = None,
    slot_column: SlotOption = None,
    has_no_slot: NoSlotOption = False,
    context_columns: Annotated[
        list[str] | None,
        Option(
            "--context",
            metavar="COLUMN",
            help="A column of audiences, each of which gets a verdict. Repeatable.",
        ),
    ] = None,
    has_no_context: Annotated[
        bool, Option("--no-context", help="The shares did not depend on any other column.")
    ] = False,
    control: Annotated[
        str | None, Option("--control", help="The baseline for lifts. By default, an even split.")
    ] = None,
    has_amounts: AmountsOption = False,
    is_fixed_split: FixedSplitOption = False,
    minimize: MinimizeOption = False,
    alpha: Annotated[
        float, Option("--alpha", help="The significance level: the bound on the chance of a false winner.")
    ] = 0.05,
    is_final: Annotated[
        bool, Option("--final", help="One look at a finished test with a fixed split. It needs less traffic.")
    ] = False,
    shows_all: Annotated[bool, Option("--all", help="Print every arm, audience and metric in full.")] = False,
    output_path: PageOption = None,
    db: DbOption = None,
    as_json: TableJsonOption = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Say which arm won, or how far off a verdict is. Ask as often as you like.

    The test is sequential: among equal arms, it names a winner with a probability of at most --alpha,
    however often it is repeated. The confidence intervals hold at all looks too. For one look at a finished
    A/B test, --final needs less traffic.

    Columns are found by their usual names, such as variant, impressions and clicks, unless an option
    names them. The last line of the output says how the table was read.

    Example: kuji report ads.csv --control A --out report.html
    """
    if context_columns and has_no_context:
        raise KujiError("give --context or --no-context, not both")
    row_options = build_row_options(count_column, has_no_count, unit_column, has_no_unit, is_cumulative)
    row_options |= build_slot_option(slot_column, has_no_slot)
    if experiment := open_unless_file(source, db):
        file_options = {
            "--arm": arm_column,
            "--reward": reward_column,
            "--probability": probability_column,
            "--period": period_column,
            "--context": context_columns,
            "--no-context": has_no_context,
            "--amounts": has_amounts,
            "--fixed-split": is_fixed_split,
            "--minimize": minimize,
        } | list_flags(row_options, read_options)
        with experiment, show_progress("Reading"):
            reject_file_options(source, file_options)
            result = experiment.report(control=control, alpha=alpha, final=is_final)
            status = experiment.status()
        _output_report(result, source, output_path, as_json=as_json, shows_all=shows_all)
        if status.closes and not as_json:
            print_lines(f"The last pending outcome is learned by {format_local_time(status.closes)}.")
        return
    with show_progress("Reading") as progress:
        result = report(
            source,
            arm=arm_column,
            reward=reward_column,
            probability=probability_column,
            period=period_column,
            context=[] if has_no_context else context_columns or None,
            control=control,
            amounts=has_amounts or None,
            fixed_split=is_fixed_split,
            minimize=minimize or None,
            alpha=alpha,
            final=is_final,
            progress=progress,
            **row_options,
            **read_options,
        )
    _output_report(result, Path(source).name, output_path, as_json=as_json, shows_all=shows_all)


def _output_report(
    result: Report, title: str, output_path: Path | None, *, as_json: bool, shows_all: bool
) -> None:
    if output_path:
        output_path = resolve_page_path(output_path)
        result.save(output_path, title)
    if as_json:
        print_json(result.to_dict())
    else:
        _print_report(result, shows_all=shows_all)
    if output_path:
        print_page_path(output_path)


def _print_report(result: Report, *, shows_all: bool) -> None:
    max_rows = None if shows_all else output.MAX_SUMMARY_ROWS
    _print_verdict(result)
    tables = [output.build_arms_table(result, max_rows)] if len(result.arms) else []
    if result.audiences:
        tables.insert(0, cast(pl.DataFrame, output.build_audiences_section(result, max_rows).table))
    if result.metrics:
        tables.append(cast(pl.DataFrame, output.build_metrics_section(result).table))
    for table in tables:
        print_table(table)
        create_console().print()
    for section in output.build_item_sections(result, max_rows):
        print_table(cast(pl.DataFrame, section.table))
        print_lines(str(section.text))
        create_console().print()
    details = output.list_detail_reports(result)
    omissions = (
        output.format_arm_omission(result),
        output.format_omission(len(result.audiences), "audiences"),
    )
    if shows_all:
        for heading, detail in details:
            _print_verdict(detail, f"{heading}: ")
            print_table(output.build_arms_table(detail))
            create_console().print()
    elif details or any(omissions):
        print_lines(" ".join([*filter(None, omissions), "For every table, add --all or --out report.html."]))
    print_lines(*wording.format_notes(result), result.reading or "")


def _print_verdict(result: Report, prefix: str = "") -> None:
    console = create_console()
    console.print(prefix + wording.format_headline(result), style="bold")
    console.print(*wording.format_explanation(result), sep="\n")
    for alarm in [result.alarm] if result.alarm else output.list_audience_alarms(result):
        console.print(alarm, style="bold red")
    console.print()
