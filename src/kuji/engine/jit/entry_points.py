"""`EntryPoint`: a description of one piece of machine code, which another process can compile."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kuji.engine.state import State


class StateSignature(NamedTuple):
    """A state's class together with those of its nested states, so that all calls are static."""

    cls: type[State]
    nested: tuple[tuple[str, StateSignature], ...]


class EntryPoint(NamedTuple):
    """A method that Python calls. Its parameters are a state, and then `int`, `float` or `bool` scalars."""

    function: Callable[..., Any]
    state: StateSignature

    def list_scalar_types(self) -> list[type]:
        parameters = list(inspect.signature(self.function).parameters.values())
        return [parameter.annotation for parameter in parameters[1:]]

    def list_classes(self) -> list[type[State]]:
        return list(_iter_classes([self.state]))


def get_entry_point(method: Callable[..., Any]) -> EntryPoint:
    """Return the entry point of a state's bound method."""
    assert inspect.ismethod(method)
    assert isinstance(method.__self__, State)
    return EntryPoint(method.__func__, _get_signature(method.__self__))


def _get_signature(state: State) -> StateSignature:
    nested = ((name, _get_signature(getattr(state, name))) for name in state.nested_names)
    return StateSignature(type(state), tuple(nested))


def _iter_classes(signatures: Iterable[StateSignature]) -> Iterator[type[State]]:
    for signature in signatures:
        yield signature.cls
        yield from _iter_classes(nested for _, nested in signature.nested)
