"""Bounds the amounts that the client key may report, since a web page makes it public."""

from collections.abc import Mapping

from kuji.errors import KujiError
from kuji.experiments.settings import read_name

DEFAULT_MAX_AMOUNT = 10_000.0
ALL_EXPERIMENTS = ""  # not a valid experiment name


def get_max_amount(max_amounts: Mapping[str, float], experiment_name: str) -> float:
    """Return the bound on one decision's total. `max_amounts` is the result of `parse_max_amounts`."""
    return max_amounts.get(experiment_name, max_amounts.get(ALL_EXPERIMENTS, DEFAULT_MAX_AMOUNT))


def parse_max_amounts(options: list[str]) -> dict[str, float]:
    """Parse the values of --max-amount, each AMOUNT or NAME=AMOUNT. Raises `KujiError` if one is invalid."""
    max_amounts: dict[str, float] = {}
    for option in options:
        name, _, text = (part.strip() for part in option.rpartition("="))
        try:
            name, amount = name and read_name(name), float(text)
        except ValueError:
            amount = -1
        if not amount >= 0:
            raise KujiError(f"--max-amount takes a number from 0 up, or NAME=NUMBER, not {option!r}")
        if name in max_amounts:
            raise KujiError(f"--max-amount is given twice for {repr(name) if name else 'all experiments'}")
        max_amounts[name] = amount
    return max_amounts
