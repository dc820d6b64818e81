"""The errors that kuji raises."""

import difflib
from collections.abc import Iterable

_MAX_LISTED_NAMES = 12


class KujiError(ValueError):
    """A `ValueError` for invalid input. Its one-line message names the cause, and nothing has changed."""


class NotFoundError(KujiError):
    """There is no such experiment, or it was deleted."""


class ConflictError(KujiError):
    """A well-formed request that conflicts with the current state. Nothing has changed.

    The experiment is paused, no arm is eligible and under its cap, or a name or a request key is in use.
    """


class PausedError(ConflictError):
    """The experiment is paused."""


class StorageError(KujiError):
    """The database failed, so nothing was acknowledged. The same call may succeed later.

    The causes include a full disk, a lost connection, and a timeout of two minutes on another writer's lock.
    Nothing was stored, or if only the reply to the commit was lost, everything was.
    """


class DamagedRecordError(KujiError):
    """An experiment's stored JSON is malformed, or lacks a field."""


def build_unknown_name_error(kind: str, name: object, known: Iterable[object]) -> KujiError:
    """Return the error for a `name` that is not in `known`, with the closest match or the alternatives."""
    names = [str(each) for each in known]
    if matches := difflib.get_close_matches(str(name).lower(), names, n=1):
        return KujiError(f"unknown {kind} {name!r}: did you mean {matches[0]!r}?")
    if not names:
        return KujiError(f"unknown {kind} {name!r}: there are none")
    ellipsis = ", ..." if len(names) > _MAX_LISTED_NAMES else ""
    return KujiError(f"unknown {kind} {name!r}: choose from {', '.join(names[:_MAX_LISTED_NAMES])}{ellipsis}")
