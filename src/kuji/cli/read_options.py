"""The options of every command that reads a table."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

_ANNOTATIONS = {
    "where": Annotated[
        list[str] | None,
        Option("--where", metavar="COLUMN=VALUE", help="Use only the rows with this value. Repeatable."),
    ],
    "encoding": Annotated[
        str | None, Option("--encoding", help="The file's encoding, as in shift_jis. By default detected.")
    ],
    "timezone": Annotated[
        str | None, Option("--timezone", help="The zone of times that have none, as in UTC or Asia/Tokyo.")
    ],
    "hidden_rows": Annotated[
        bool | None, Option("--hidden-rows/--no-hidden-rows", help="Whether a workbook's hidden rows count.")
    ],
    "percent": Annotated[
        bool | None, Option("--percent/--no-percent", help="Whether a rate of 0.2 is 0.2%, or else 20%.")
    ],
}


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's parameter `read_options` with an option for each key of `ReadOptions`.

    The command gets only the options that were given.
    """

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        given = {name: value for name in _ANNOTATIONS if (value := arguments.pop(name)) is not None}
        command(**arguments, read_options=given)

    signature = inspect.signature(command)
    parameters = [
        parameter for parameter in signature.parameters.values() if parameter.name != "read_options"
    ]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _ANNOTATIONS.items()
    ]
    run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
