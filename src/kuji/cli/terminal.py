"""Terminal output. Results go to standard output, and everything else to standard error."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text
lazy import polars as pl
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_REDIRECTED_WIDTH = 200
_COLUMN_SEPARATOR = "  "
# C0 and C1 controls, Unicode's line separators, and the controls that reorder text.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class _EscapingConsole(Console):
    """Escapes the control characters in every printed string, except for line feeds."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str("\n".join(map(escape_control_characters, text.split("\n"))), **options)


def escape_control_characters(text: str) -> str:
    r"""Replace each control character with its Python escape, such as \x1b or \n."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def create_console(*, stderr: bool = False) -> Console:
    """Return a console that prints users' text literally: no markup, emoji codes or control characters."""
    console = _EscapingConsole(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    return console


def print_lines(*lines: str) -> None:
    """Print each line that is not empty."""
    create_console().print(*map(escape_control_characters, filter(None, lines)), sep="\n")


def print_table(frame: pl.DataFrame) -> None:
    """Print a frame of text, as `print_records` does."""
    _print_rows([frame.columns, *frame.rows()])


def print_records(records: Sequence[Mapping[str, str]]) -> None:
    """Print a table. If the terminal is too narrow, each row's first cell gets its own line."""
    _print_rows([records[0], *(record.values() for record in records)])


def _print_rows(raw_rows: Iterable[Iterable[str]]) -> None:
    rows = [list(map(escape_control_characters, row)) for row in raw_rows]
    name_width, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    console = create_console()
    fits_one_line = name_width + sum(widths) + len(_COLUMN_SEPARATOR) * len(widths) <= console.width
    for row_index, (name, *cells) in enumerate(rows):
        values = "".join(
            _COLUMN_SEPARATOR + _get_padding(cell, width) + cell
            for cell, width in zip(cells, widths, strict=True)
        )
        line = name + _get_padding(name, name_width) + values if fits_one_line else f"{name}\n{values}"
        console.print(line, style="bold" if row_index == 0 else None)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar on a terminal, and yield a callback that takes the completed and total counts.

    It also prints kuji's first log message, which is the notice that a policy is being compiled.
    """
    console, logger = create_console(stderr=True), logging.getLogger("kuji")

    class FirstMessageHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            console.print(record.getMessage())
            logger.removeHandler(self)

    handler = FirstMessageHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        if not console.is_terminal:
            yield lambda completed, total: None
            return
        columns = TextColumn(label), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True) as progress:
            task = progress.add_task(label, total=None)
            yield lambda completed, total: progress.update(task, completed=completed, total=total)
    finally:
        logger.removeHandler(handler)


def _get_padding(text: str, width: int) -> str:
    return " " * (width - cell_len(text))
