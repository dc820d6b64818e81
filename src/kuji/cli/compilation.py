"""`kuji compile`."""

from typing import Annotated

from typer import Argument

lazy from kuji import compile_policies
lazy from kuji.cli.terminal import print_lines, show_progress


def compile_engine(
    policies: Annotated[
        list[str] | None, Argument(metavar="[POLICY]...", help="The policies to compile. By default auto.")
    ] = None,
) -> None:
    """Compile ahead, as in a container image, for full speed from the start."""
    with show_progress("Compiling"):
        compile_policies(*policies or ())
    print_lines(f"Compiled {', '.join(policies or ['auto'])} for this machine.")
