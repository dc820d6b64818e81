"""The contexts of a scenario: all combinations of its categories or, if it has numbers, a fixed sample."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from kuji.arrays import Floats
from kuji.errors import KujiError, build_unknown_name_error
from kuji.features.context import CATEGORY, NUMBER, FieldKind
from kuji.simulation.schema import Amount, ScenarioSettings, Weight
from kuji.validation import convert_value

_DEFAULT_SAMPLE_COUNT = 100_000
_SAMPLE_SEED = 0  # a scenario is the same problem whatever the seed of the simulation
_DISTRIBUTIONS = ("uniform", "normal")


@dataclass(frozen=True)
class NumberDistribution:
    name: str
    parameters: tuple[float, float]  # the bounds, or the mean and the standard deviation

    def sample_values(self, rng: np.random.Generator, count: int) -> Floats:
        return (rng.uniform if self.name == "uniform" else rng.normal)(*self.parameters, count)


class ContextDistribution:
    """A scenario's `[context]`. Raises `KujiError` if it is invalid."""

    def __init__(self, settings: ScenarioSettings) -> None:
        self._distributions = {name: _read_field(name, entry) for name, entry in settings.context.items()}
        self._shares = {name: each for name, each in self._distributions.items() if isinstance(each, dict)}
        self.fields: dict[str, FieldKind] = {
            name: CATEGORY if name in self._shares else NUMBER for name in self._distributions
        }
        self._is_sampled = NUMBER in self.fields.values()
        if settings.sample_count and not self._is_sampled:
            raise KujiError("samples needs a number in [context]: categories alone are not sampled")
        combination_count = math.prod(map(len, self._shares.values()))
        self.count = (
            (settings.sample_count or _DEFAULT_SAMPLE_COUNT) if self._is_sampled else combination_count
        )

    def build_contexts(self) -> tuple[dict[str, pl.Series], Floats]:
        """Return a column for each field, and each row's weight."""
        if self._is_sampled:
            return self._sample_columns(), np.ones(self.count)
        rows = list(itertools.product(*self._shares.values()))
        columns = {
            name: pl.Series(name, [row[index] for row in rows], pl.String)
            for index, name in enumerate(self._shares)
        }
        shares = itertools.product(*(each.values() for each in self._shares.values()))
        return columns, np.array(list(map(math.prod, shares)), float)

    def build_labels(self, columns: dict[str, pl.Series]) -> list[str]:
        """Return each row's categories, joined as in the keys of an arm's rates."""
        categories = pl.DataFrame({name: columns[name] for name in self._shares})
        if not self._shares:
            return [""] * self.count
        return categories.select(pl.concat_str(pl.all(), separator="/")).to_series().to_list()

    def _sample_columns(self) -> dict[str, pl.Series]:
        rng, columns = np.random.default_rng(_SAMPLE_SEED), {}
        for name, distribution in self._distributions.items():
            if isinstance(distribution, NumberDistribution):
                columns[name] = pl.Series(name, distribution.sample_values(rng, self.count))
            else:
                shares = np.array(list(distribution.values()))
                indices = rng.choice(len(shares), self.count, p=shares / shares.sum())
                columns[name] = pl.Series(name, list(distribution), pl.String).gather(indices)
        return columns


def _read_field(name: str, entry: list[str] | dict[str, Any]) -> dict[str, float] | NumberDistribution:
    """Return a category's shares by value, or a number's distribution."""
    field = f"context field {name!r}"
    if not entry or len(set(entry)) < len(entry):
        raise KujiError(f"{field} needs one or more values, each listed once")
    if isinstance(entry, list):
        return dict.fromkeys(entry, 1.0)
    if not any(isinstance(value, list) for value in entry.values()):
        return {
            key: convert_value(share, Weight, f"the share of {key!r} in {field}")
            for key, share in entry.items()
        }
    (distribution, parameters), *others = entry.items()
    if others:
        raise KujiError(f"{field} needs one distribution, as in {{ uniform = [18, 75] }}")
    if distribution not in _DISTRIBUTIONS:
        raise build_unknown_name_error(f"distribution of {field},", distribution, _DISTRIBUTIONS)
    first, second = convert_value(parameters, tuple[Amount, Amount], f"{distribution} in {field}")
    if second <= (first if distribution == "uniform" else 0):
        expected = (
            "[minimum, maximum]" if distribution == "uniform" else "[mean, positive standard deviation]"
        )
        raise KujiError(f"{distribution} in {field} is {parameters}: expected {expected}")
    return NumberDistribution(distribution, (first, second))
