"""Evaluates a scenario's `[effects]`: log odds by category, attribute and arm, and curves in numbers."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import polars as pl
from msgspec import Meta
from numpy.typing import NDArray

from kuji.arrays import Floats
from kuji.errors import KujiError, build_unknown_name_error
from kuji.features.categories import to_category
from kuji.features.terms import ARM, INTERCEPT
from kuji.simulation.schema import Amount, ArmSettings
from kuji.validation import convert_value

LogOdds = Annotated[float, Meta(ge=-100, le=100)]


class EffectEvaluator:
    """Results broadcast to the shape (contexts, arms). Methods raise `KujiError` for an invalid effect."""

    def __init__(self, arms: Mapping[str, ArmSettings], contexts: Mapping[str, pl.Series]) -> None:
        arm_values: dict[str, list[Any]] = {ARM: list(arms)}
        for name in dict.fromkeys(name for arm in arms.values() for name in arm.attributes):
            arm_values[name] = [arm.attributes.get(name) for arm in arms.values()]
        self._names = [*arm_values, *contexts]
        self._ambiguous_names = arm_values.keys() & contexts.keys()
        self._categories: dict[str, NDArray[Any]] = {
            name: np.array([[to_category(value, name) for value in values]])
            for name, values in arm_values.items()
        }
        self._numbers: dict[str, Floats] = {}
        for name, column in contexts.items():
            if column.dtype == pl.String:
                canonical = {value: to_category(value, name) for value in column.unique()}
                self._categories[name] = column.replace_strict(canonical).to_numpy().astype(str)[:, None]
            else:
                self._numbers[name] = column.to_numpy()[:, None]

    def evaluate_term(self, term: str, effect: Any) -> Any:
        """Return the log odds of one entry, whose key is `term`."""
        names = [name.strip() for name in term.split(":") if name != INTERCEPT]
        for name in names:
            if name not in self._names:
                raise build_unknown_name_error("field in effects,", name, self._names)
            if name in self._ambiguous_names:
                raise KujiError(f"effects: {name!r} is both a context field and an arm attribute")
        if sum(name in self._numbers for name in names) > 1:
            raise KujiError(f"effect {term!r} has more than one context number")
        return self._evaluate_table(term, sorted(names, key=self._numbers.__contains__), effect)

    def _evaluate_table(self, term: str, names: list[str], effect: Any) -> Any:
        if not names:
            return convert_value(effect, LogOdds, f"effect {term!r}")
        if names[0] in self._numbers:
            return _evaluate_curve(term, self._numbers[names[0]], effect)
        column, total = self._categories[names[0]], 0.0
        for level, inner in convert_value(effect, dict[str, Any], f"effect {term!r}").items():
            is_level = column == to_category(level, names[0])
            if not is_level.any():
                raise build_unknown_name_error(
                    f"{names[0]} in effect {term!r},", level, dict.fromkeys(column.ravel().tolist())
                )
            total = total + is_level * self._evaluate_table(term, names[1:], inner)
        return total


def _evaluate_curve(term: str, numbers: Floats, effect: Any) -> Floats:
    """`effect` is a slope, or the points of a piecewise linear curve that is constant beyond its ends."""
    curve = convert_value(effect, LogOdds | list[tuple[Amount, LogOdds]], f"effect {term!r}")
    if not isinstance(curve, list):
        return np.asarray(curve * numbers)
    positions = [position for position, _ in curve]
    if len(curve) < 2 or positions != sorted(positions):
        raise KujiError(f"effect {term!r} needs two or more points [number, log odds], in ascending order")
    return np.asarray(np.interp(numbers, positions, [log_odds for _, log_odds in curve]))
