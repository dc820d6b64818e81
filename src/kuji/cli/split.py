"""`kuji split`."""

from typing import Annotated, Any

from typer import Argument, Option
lazy import polars as pl

from kuji.cli.options import ArmColumnOption, TableJsonOption, split_commas
from kuji.cli.outcome_options import (
    AmountsOption,
    CountColumnOption,
    CumulativeOption,
    MinimizeOption,
    NoCountOption,
    NoUnitOption,
    RewardColumnOption,
    UnitOption,
    build_row_options,
)
from kuji.cli.read_options import add_read_options
lazy from kuji import split
lazy from kuji.cli.terminal import create_console, print_json, print_lines, print_table, show_progress


@add_read_options
def split_traffic(
    source: Annotated[
        str,
        Argument(metavar="file", help="Impressions and clicks or a CTR for each arm, or a row an outcome."),
    ],
    policy: Annotated[str, Option("--policy", help="A policy, as in thompson:floor=0.1.")] = "auto",
    traffic: Annotated[
        int | None, Option("--traffic", help="Allocate this many decisions, in whole numbers.")
    ] = None,
    arm_column: ArmColumnOption = None,
    reward_column: RewardColumnOption = None,
    count_column: CountColumnOption = None,
    has_no_count: NoCountOption = False,
    unit_column: UnitOption = None,
    has_no_unit: NoUnitOption = False,
    is_cumulative: CumulativeOption = None,
    period_column: Annotated[
        str | None,
        Option("--period", metavar="COLUMN", help="The column of days, to allow for rates that drift."),
    ] = None,
    context_columns: Annotated[
        list[str] | None,
        Option("--context", metavar="COLUMN", help="Columns of audiences, each with its own split."),
    ] = None,
    has_amounts: AmountsOption = False,
    minimize: MinimizeOption = False,
    as_json: TableJsonOption = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Share the coming traffic among the arms, given their results so far.

    The file is a CSV, Excel, Parquet or JSON Lines table of totals, outcomes or events. The shares are those
    that the policy would use next. They are no verdict: for that, use `kuji report`.

    Columns are found by their usual names, such as variant, impressions and clicks, unless an option
    names them. The last line of the output says how the table was read.

    Example: kuji split ads.csv --policy thompson --traffic 5000
    """
    row_options = build_row_options(count_column, has_no_count, unit_column, has_no_unit, is_cumulative)
    readings: list[str] = []
    with show_progress("Splitting"):
        rows = split(
            source,
            policy,
            traffic=traffic,
            arm=arm_column,
            reward=reward_column,
            period=period_column,
            context=split_commas(context_columns) or None,
            amounts=has_amounts or None,
            minimize=minimize or None,
            on_read=readings.append,
            **row_options,
            **read_options,
        )
    fields = rows.columns[: rows.columns.index("arm")]
    audiences = rows.partition_by(fields) if fields else [rows]
    if as_json:
        document = _sum_by_arm(rows, fields) | {
            "policy": policy,
            "arms": rows.to_dicts(),
            "reading": readings[0],
        }
        if fields:
            document["audiences"] = [
                {"context": audience.select(fields).row(0, named=True)} | _sum_by_arm(audience, [])
                for audience in audiences
            ]
        print_json(document)
        return
    console = create_console()
    goal = ", where lower is better" if minimize else ""
    console.print(f"The split under {policy}, from {rows['count'].sum():,} outcomes{goal}")
    has_click_rates = not has_amounts and rows["rate"].drop_nulls().is_between(0, 1).all()
    for audience in audiences:
        console.print("", *[f"{field}: {audience[field][0] or '(empty)'}" for field in fields], sep="\n")
        print_table(_format_table(audience, rate_format=".2%" if has_click_rates else ",.4g"))
    console.print()
    if traffic is None:
        console.print("This assumes as much traffic again. To split a known amount, add --traffic N.")
    print_lines(*readings)


def _sum_by_arm(rows: pl.DataFrame, audience_fields: list[str]) -> dict[str, Any]:
    """Return "shares" and, if allocated, "traffic". Audiences are weighted by their outcome counts."""
    if audience_fields:
        outcome_fraction = pl.sum("count").over(audience_fields) / pl.sum("count")
        weight = outcome_fraction.fill_nan(1 / rows.n_unique(audience_fields))
        weighted_rows = rows.with_columns(pl.col("share") * weight).drop(audience_fields)
        rows = weighted_rows.group_by("arm", maintain_order=True).sum()
    totals = {"shares": dict(rows.select("arm", "share").rows())}
    if "traffic" in rows.columns:
        totals["traffic"] = dict(rows.select("arm", "traffic").rows())
    return totals


def _format_table(rows: pl.DataFrame, rate_format: str) -> pl.DataFrame:
    formats = {"count": ",", "reward": ",.12g", "rate": rate_format, "share": ".1%", "traffic": ","}
    number_columns = {
        column.title(): ["-" if value is None else f"{value:{number_format}}" for value in rows[column]]
        for column, number_format in formats.items()
        if column in rows.columns
    }
    return pl.DataFrame({"Arm": rows["arm"]} | number_columns)
