"""`kuji simulate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kuji.cli.options import TableJsonOption
from kuji.cli.outcome_options import (
    CumulativeOption,
    NoCountOption,
    NoUnitOption,
    UnitOption,
    build_row_options,
    list_flags,
)
from kuji.cli.read_options import add_read_options
from kuji.errors import KujiError
lazy from kuji import Result, Scenario, simulate, sweep
lazy from kuji.cli.terminal import create_console, print_json, print_lines, print_table, show_progress
lazy from kuji.policies import parse_setting
lazy from kuji.simulation import output
lazy from kuji.tables import is_table_file, read_table
lazy from kuji.tables.roles import infer_role


@add_read_options
def simulate_policies(
    source: Annotated[
        str | None,
        Argument(
            metavar="scenario",
            help="ten-arms, ads, news, a TOML file, a table of counts, or with --label a labelled table.",
        ),
    ] = None,
    rates: Annotated[
        str | None, Option("--rates", help="Click rates instead of a scenario, as in .05,.07.")
    ] = None,
    label_column: Annotated[
        str | None, Option("--label", help="The column of a labelled table that holds the class.")
    ] = None,
    arm_column: Annotated[
        str | None, Option("--arm", help="In a table of counts, the column of arms.")
    ] = None,
    reward_column: Annotated[str | None, Option("--reward", help="Its column of clicks.")] = None,
    count_column: Annotated[str | None, Option("--count", help="Its column of impressions.")] = None,
    has_no_count: NoCountOption = False,
    unit_column: UnitOption = None,
    has_no_unit: NoUnitOption = False,
    is_cumulative: CumulativeOption = None,
    policies: Annotated[
        list[str] | None,
        Option("--policy", help="A policy, as in epsilon-greedy:epsilon=0.2. Repeat it to compare."),
    ] = None,
    sweep_text: Annotated[
        str | None, Option("--sweep", help="Values of one setting to try, as in epsilon=.05,.1,.2.")
    ] = None,
    run_count: Annotated[int | None, Option("--runs", help="Runs of each policy.")] = None,
    horizon: Annotated[int | None, Option("--horizon", help="Rounds in a run.")] = None,
    delay: Annotated[int | None, Option("--delay", help="Rounds before an outcome is learned.")] = None,
    batch_size: Annotated[
        int | None, Option("--batch", help="Learn only after every so many rounds.")
    ] = None,
    seed: Annotated[int | None, Option("--seed", help="The same seed gives the same numbers.")] = None,
    worker_count: Annotated[int | None, Option("--workers", help="Cores to use; all by default.")] = None,
    cluster_address: Annotated[
        str | None,
        Option("--cluster", metavar="ADDRESS", help="Run on a Dask cluster instead, as in tcp://host:8786."),
    ] = None,
    output_directory: Annotated[
        Path | None, Option("--out", help="A directory for figures, tables and an HTML page.")
    ] = None,
    as_json: TableJsonOption = False,
    *,
    read_options: dict[str, Any],
) -> None:
    """Compare policies on a scenario before launch."""
    row_options = build_row_options(count_column, has_no_count, unit_column, has_no_unit, is_cumulative)
    columns = {name: value for name, value in (("arm", arm_column), ("reward", reward_column)) if value}
    scenario = _load_scenario(source, rates, label_column, columns | row_options, read_options)
    if output_directory:
        output.create_directory(output_directory)
    with show_progress("Simulating") as progress:
        options: dict[str, Any] = {
            "runs": run_count,
            "horizon": horizon,
            "delay": delay,
            "batch": batch_size,
            "seed": seed,
            "workers": worker_count,
            "cluster": cluster_address,
            "progress": progress,
        }
        if sweep_text is None:
            result = simulate(scenario, policies, **options)
        else:
            setting, separator, values = sweep_text.partition("=")
            if not policies or not separator:
                raise KujiError("write a sweep as in --policy epsilon-greedy --sweep epsilon=.05,.1,.2")
            result = sweep(scenario, policies, setting.strip(), _parse_numbers(values, "--sweep"), **options)
    if as_json:
        print_json(_build_result_json(scenario, result))
    else:
        console = create_console()
        console.print(output.format_title(result), end="\n\n")
        print_table(output.build_summary_table(result))
        console.print("", *output.format_verdicts(result), output.REGRET_NOTE, sep="\n")
        if scenario.reading:
            print_lines(scenario.reading)
    if output_directory:
        result.save(output_directory)
        create_console(stderr=True).print(f"Figures and tables: {output_directory / 'index.html'}")


def _load_scenario(
    source: str | None,
    rates: str | None,
    label_column: str | None,
    count_options: dict[str, Any],
    read_options: dict[str, Any],
) -> Scenario:
    if (source is None) == (rates is None):
        raise KujiError("give a scenario, such as ten-arms or ads, or else --rates .05,.07")
    if source is not None and is_table_file(source):
        table = read_table(source, **read_options)
        if label_column is None and not (
            count_options or any(infer_role(name) == "arm" for name in table.columns)
        ):
            label_column = table.find("label")
        if not label_column:
            return Scenario.from_counts(table, **count_options)
        if count_options:
            raise KujiError(f"give --label or {min(list_flags(count_options))}, not both")
        return Scenario.from_labels(table, label_column)
    if flags := list_flags({"label": label_column} if label_column else {}, count_options, read_options):
        raise KujiError(
            f"{', '.join(flags)}: these options are for the columns of a table, and there is none"
        )
    if source:
        return Scenario.load(source)
    return Scenario(_parse_numbers(rates or "", "--rates"), name="rates")


def _parse_numbers(text: str, option: str) -> list[Any]:
    """Parse a list of numbers, percentages and "none". An error names `option`."""
    numbers: list[float | None] = []
    for item in text.replace(",", " ").split():
        number = parse_setting(item.removesuffix("%"))
        if number is None:
            numbers.append(None)
        elif isinstance(number, int | float):
            numbers.append(number / 100 if item.endswith("%") else number)
        else:
            raise KujiError(f"{option}: {item!r} is not a number")
    return numbers


def _build_result_json(scenario: Scenario, result: Result) -> dict[str, Any]:
    job = result.job
    document = {
        "scenario": scenario.settings.name,
        "runs": job.run_count,
        "horizon": job.horizon,
        "seed": job.seed,
        "delay": job.delay,
        "batch": job.batch_size,
        "policies": result.summary.to_dicts(),
        "differences": result.differences.to_dicts(),
    }
    if scenario.reading:
        document["reading"] = scenario.reading
    if result.sweep is not None:
        document["sweep"] = result.sweep.to_dicts()
    return document
