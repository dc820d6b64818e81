"""Marks for the functions and methods that compiled code calls. They change nothing in the interpreter."""

from collections.abc import Callable
from typing import Any

# The functions that the compiler has yet to register, with their fast-math flags.
unregistered_functions: list[tuple[Callable[..., Any], set[str]]] = []


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Let compiled code call a plain function."""
    unregistered_functions.append((function, set()))
    return function


def reduction[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `compiled`, but sums may be reordered, so that they vectorise.

    The result then differs from the interpreter's by rounding. That is harmless in float64 only.
    """
    unregistered_functions.append((function, {"reassoc", "contract"}))
    return function


def noinline[Function: Callable[..., Any]](method: Function) -> Function:
    """Prevent inlining of a long or rarely called method. All other methods are inlined."""
    vars(method)["noinline"] = True
    return method
