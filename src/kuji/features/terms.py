"""Which features a regression has. A term is a product of context fields and arm attributes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kuji.errors import KujiError, build_unknown_name_error
from kuji.features.context import CATEGORY, NUMBER, FieldKind

ARM = "arm"  # the attribute that every arm has: its name
INTERCEPT = "1"


class Term(NamedTuple):
    context: tuple[str, ...]
    arm: tuple[str, ...]


def build_default_terms(fields: Iterable[str], attributes: Sequence[str]) -> list[Term]:
    """Return an intercept, each field, each attribute, and each interaction of a field and an attribute."""
    arm_factors = [(), *((name,) for name in attributes)]
    return [Term(context, arm) for context in [(), *((name,) for name in fields)] for arm in arm_factors]


def parse_terms(
    texts: Iterable[str], fields: Mapping[str, FieldKind], attributes: Sequence[str]
) -> list[Term]:
    """Read terms such as "campaign", "audience:design" and "1". Without attributes, each is per arm."""
    arm_fields = [*attributes, ARM]
    terms = []
    for text in texts:
        names = {name.strip() for name in text.split(":")} - {INTERCEPT}
        for name in names:
            if name not in fields and name not in arm_fields:
                raise build_unknown_name_error("field in terms", name, [*fields, *arm_fields])
            if name in fields and name in arm_fields:
                raise KujiError(f"terms: {name!r} is both a context field and an arm attribute")
        context = tuple(name for name in fields if name in names)
        if sum(fields[name] == NUMBER for name in context) > 1:
            raise KujiError(f"terms: {text!r} multiplies two context numbers; add their product as a field")
        terms.append(Term(context, tuple(name for name in arm_fields if attributes and name in names)))
    if attributes and not any(term.arm for term in terms):
        raise KujiError("terms: none of them has an arm attribute, so the arms could not be told apart")
    return list(dict.fromkeys(terms))


def filter_fields(kind: FieldKind, names: Iterable[str], fields: Mapping[str, FieldKind]) -> tuple[str, ...]:
    return tuple(name for name in names if fields.get(name, CATEGORY) == kind)
