"""The arguments and options that several commands share, and parsers for option values."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy import msgspec

from kuji.errors import KujiError

NameArgument = Annotated[str, Argument(metavar="name", help="The experiment.")]
ArmArgument = Annotated[str, Argument(metavar="arm", help="The arm.")]
DbOption = Annotated[
    str | None, Option("--db", help="A SQLite file or a postgresql:// URL. By default KUJI_DB, or kuji.db.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
TableJsonOption = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
ArmColumnOption = Annotated[str | None, Option("--arm", metavar="COLUMN", help="The column of arms.")]
OutputTableOption = Annotated[
    Path, Option("--out", help="The file to write: .csv, .csv.gz, .tsv, .xlsx, .parquet or .jsonl.")
]


def split_commas(values: list[str] | None) -> list[str]:
    """Flatten a repeatable option whose values may be comma-separated lists."""
    return [item.strip() for value in values or [] for item in value.split(",")]


def parse_assignments(assignments: list[str], option: str) -> dict[str, Any]:
    """Parse NAME=VALUE items, each value as `parse_scalar` does. An error names `option`."""
    values_by_name = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.rpartition("="))
        if not name:
            raise KujiError(f"{option}: write {assignment!r} as NAME=VALUE")
        if name in values_by_name:
            raise KujiError(f"{option}: {name!r} is listed twice")
        values_by_name[name] = parse_scalar(value)
    return values_by_name


def parse_scalar(text: str) -> Any:
    """Return a JSON number, boolean or string as its value, and any other text unchanged."""
    try:
        return msgspec.json.decode(text, type=int | float | bool | str)
    except msgspec.DecodeError:
        return text
