"""The option `--out` of the commands that can write an HTML page."""

from pathlib import Path
from typing import Annotated

from typer import Option

lazy from kuji.cli.terminal import create_console
lazy from kuji.files import write_text_file

PageOption = Annotated[
    Path | None, Option("--out", help="An HTML file to write, or a directory for index.html.")
]


def resolve_page_path(path: Path) -> Path:
    """Return `path` if it names an HTML file, or else index.html in that directory."""
    return path if path.suffix.lower() in (".html", ".htm") else path / "index.html"


def print_page_path(path: Path) -> None:
    create_console(stderr=True).print(f"Page with figures: {path}")


def write_page(path: Path, html: str) -> None:
    """Write `html` to `path`, or to index.html in it. Missing parent directories are created."""
    path = resolve_page_path(path)
    write_text_file(path, html)
    print_page_path(path)
