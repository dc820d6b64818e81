"""`kuji assign`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kuji.cli.formatting import build_pending_json, format_count, format_pending, format_reading, format_stops
from kuji.cli.lookup import open_experiment
from kuji.cli.options import DbOption, JsonOption, NameArgument, OutputTableOption, split_commas
from kuji.cli.read_options import add_read_options
lazy from kuji.cli.terminal import print_json, print_lines
lazy from kuji.experiments.api import AssignmentResult, assign_to_file
lazy from kuji.tables import ReadOptions

_MAX_LISTED_ARMS = 20


@add_read_options
def assign_recipients(
    name: NameArgument,
    source: Annotated[
        Path, Argument(metavar="file", help="The recipients, with a column for each context field.")
    ],
    output_path: OutputTableOption,
    unit_column: Annotated[
        str | None, Option("--unit", help="The column that identifies each one, such as email.")
    ] = None,
    wave_size: Annotated[
        int | None, Option("--size", help="Draw a wave of this many who have had no decision.")
    ] = None,
    takes_rest: Annotated[bool, Option("--rest", help="Take all who have had no decision.")] = False,
    eligible: Annotated[
        list[str] | None, Option("--eligible", help="Choose among these arms only, as in a,b.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="For a mailer: no apostrophe before text like =1+1.")] = False,
    db: DbOption = None,
    as_json: JsonOption = False,
    *,
    read_options: ReadOptions,
) -> None:
    """Give each recipient in a file an arm.

    The same command gives the same file again. For the next wave, give another --out.
    """
    output_path = output_path.expanduser()
    with open_experiment(name, db, "Assigning") as experiment:
        result = assign_to_file(
            experiment,
            source,
            output_path,
            unit_column=unit_column,
            wave_size=wave_size,
            takes_rest=takes_rest,
            eligible=split_commas(eligible) or None,
            raw=raw,
            **read_options,
        )
        status = experiment.status()
    unordered_counts = dict(result.frame["arm"].value_counts().rows())
    row_counts = {arm.name: unordered_counts[arm.name] for arm in status.arms if arm.name in unordered_counts}
    is_wave = takes_rest or wave_size is not None
    reading = format_reading(result.reading, "as a recipient each")
    if as_json:
        output = {"out": str(output_path), "rows": len(result.frame), "arms": row_counts, "reading": reading}
        print_json(output | _build_result_json(result, is_wave) | build_pending_json(status))
        return
    breakdown = ""
    if 0 < len(row_counts) <= _MAX_LISTED_ARMS:
        breakdown = ": " + ", ".join(f"{arm} {count:,}" for arm, count in row_counts.items())
    print_lines(
        reading,
        f"Wrote {format_count(len(result.frame), 'row')} to {output_path}{breakdown}.",
        *_format_result(result, is_wave),
        "Waves leave out units whose decision was cancelled." if is_wave and status.cancelled else "",
        *format_stops(status),
        format_pending(status),
    )


def _build_result_json(result: AssignmentResult, is_wave: bool) -> dict[str, Any]:
    return {
        "made": result.new_count,
        "kept": None if result.is_repeated else result.reused_count,
        "copies": result.duplicate_count,
        "left": result.remaining_count if is_wave and not result.is_repeated else None,
        "repeated": result.is_repeated,
        "erased": result.erased_count,
        "renamed": result.renamed_columns,
    }


def _format_result(result: AssignmentResult, is_wave: bool) -> list[str]:
    if result.is_repeated:
        summary = (
            "This command ran before, so these are the same decisions. For new ones, give another --out."
        )
    else:
        summary = f"Made {format_count(result.new_count, 'new decision')}."
        if is_wave:
            remaining = format_count(result.remaining_count, "unit in the list has", "units in the list have")
            summary += f" {remaining} none yet."
    lines = [summary]
    if result.reused_count:
        lines.append(
            f"{format_count(result.reused_count, 'unit')} already had a decision and kept it. "
            "--rest leaves them out, so that nobody is mailed twice."
        )
    if result.duplicate_count:
        lines.append(
            f"{format_count(result.duplicate_count, 'row repeats', 'rows repeat')} a unit from further up, "
            "with the same decision. --rest writes each unit once."
        )
    if result.erased_count:
        lines.append(
            f"{format_count(result.erased_count, 'row is', 'rows are')} left out: the unit was erased."
        )
    lines += [f"The list's own column {old!r} is now {new!r}." for old, new in result.renamed_columns.items()]
    return lines
