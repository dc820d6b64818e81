"""The options that say what the rows of a table of outcomes are."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

from kuji.cli.options import split_commas
from kuji.errors import KujiError

RewardColumnOption = Annotated[
    str | None,
    Option(
        "--reward",
        metavar="COLUMN",
        help="The column of clicks, amounts or rates or, if the rows are events, the rewarded event.",
    ),
]
CountColumnOption = Annotated[
    str | None,
    Option(
        "--count",
        metavar="COLUMN",
        help="The column with each row's number of outcomes, such as impressions.",
    ),
]
NoCountOption = Annotated[
    bool, Option("--no-count", help="Each row is one outcome, even if a column looks like a count.")
]
UnitOption = Annotated[
    str | None,
    Option(
        "--unit",
        metavar="COLUMN",
        help="The column of user ids. The rows of each id are merged into one outcome.",
    ),
]
NoUnitOption = Annotated[bool, Option("--no-unit", help="Count every row, even if an id repeats.")]
CumulativeOption = Annotated[
    bool | None,
    Option(
        "--cumulative/--no-cumulative",
        help="Whether the figures are running totals. Required if they look so.",
    ),
]
ProbabilityColumnOption = Annotated[
    str | None,
    Option(
        "--probability",
        metavar="COLUMN",
        help="The column of propensities: the probability with which each row's arm was chosen.",
    ),
]
PeriodColumnOption = Annotated[
    str | None,
    Option(
        "--period",
        metavar="COLUMN",
        help="The column of days or waves, within each of which the split was constant.",
    ),
]
SlotOption = Annotated[
    str | None, Option("--slot", metavar="COLUMN", help="The column of each row's slot on the page.")
]
NoSlotOption = Annotated[bool, Option("--no-slot", help="A column called slot or position is not one.")]
AmountsOption = Annotated[
    bool,
    Option("--amounts", help="The rewards are amounts, such as revenue, not 0 or 1. By default inferred."),
]
FixedSplitOption = Annotated[
    bool,
    Option(
        "--fixed-split",
        help="In a table without probabilities, the uneven split was random and never changed.",
    ),
]
MinimizeOption = Annotated[
    bool, Option("--minimize", help="A lower reward is better, as for bounces or costs.")
]


def build_row_options(
    count_column: str | None,
    has_no_count: bool,
    unit_column: str | None,
    has_no_unit: bool,
    is_cumulative: bool | None,
) -> dict[str, Any]:
    """Return those of the keyword arguments `count`, `unit` and `cumulative` that were given."""
    options: dict[str, Any] = {"count": count_column, "unit": unit_column, "cumulative": is_cumulative}
    for name, is_negated in ("count", has_no_count), ("unit", has_no_unit):
        if is_negated:
            if options[name] is not None:
                raise KujiError(f"give --{name} or --no-{name}, not both")
            options[name] = False
    return {name: value for name, value in options.items() if value is not None}


def build_slot_option(slot_column: str | None, has_no_slot: bool) -> dict[str, Any]:
    """Return the keyword argument `slot`, if it was given."""
    if slot_column is not None and has_no_slot:
        raise KujiError("give --slot or --no-slot, not both")
    return {"slot": False} if has_no_slot else {} if slot_column is None else {"slot": slot_column}


def list_flags(*given_options: Mapping[str, Any]) -> dict[str, bool]:
    """Convert keyword arguments to the flags that gave them, in the form that `reject_file_options` takes."""
    return {
        f"--{'no-' if value is False else ''}{name.replace('_', '-')}": True
        for options in given_options
        for name, value in options.items()
    }


def parse_context_types(context_columns: list[str] | None) -> dict[str, Any]:
    """Map each column to `str` if it is written as NAME:category, or else to None, which infers its type."""
    return {
        column.removesuffix(":category"): str if column.endswith(":category") else None
        for column in split_commas(context_columns)
    }
