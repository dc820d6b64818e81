"""The macros and the docstring extension that the manual's site is built with."""

import re
from pathlib import Path
from typing import Any

import griffe
import typer
from typer.cli import get_docs_for_click

from kuji.cli import app

CHANGELOG_PATH = Path(__file__).parent.parent / "CHANGELOG.md"
DOCTEST_PARAGRAPH = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class DoctestFences(griffe.Extension):
    """Puts each doctest in a code fence. Markdown would read its `>>>` as nested block quotes."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = DOCTEST_PARAGRAPH.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


def render_command_reference() -> str:
    """Return Markdown with each command's usage, arguments and options, in the order of `kuji --help`."""
    commands = typer.main.get_group(app).commands.values()
    return "".join(
        get_docs_for_click(obj=command, ctx=typer.Context(command), indent=1, call_prefix="kuji")
        for command in commands
    )


def render_changelog() -> str:
    """Return CHANGELOG.md, with its links made relative to docs/."""
    return CHANGELOG_PATH.read_text("utf-8").replace("](docs/", "](")


def define_env(env: Any) -> None:
    """Register the macros. The macros plugin calls this function by its name."""
    env.macro(render_command_reference)
    env.macro(render_changelog)
