"""Validates one reward, and converts costs to the rewards that the engine maximizes."""

import math
from typing import Any

import numpy as np

from kuji.arrays import Floats
from kuji.errors import KujiError
from kuji.features.reading import read_number

MAX_AMOUNT = 1e50  # so that sums of squares stay finite
_FLOAT_LIKE_TYPES = frozenset([float, np.float64, np.int64, np.bool_])


def read_reward(value: Any, is_binary: bool, metric: str | None = None) -> float:
    """Return `value` as a float. Raises `KujiError` unless it is a valid binary reward, or amount."""
    reward = float(value) if type(value) in _FLOAT_LIKE_TYPES else math.nan
    if not -MAX_AMOUNT < reward < MAX_AMOUNT:
        reward = read_number(value, "reward", MAX_AMOUNT)
    if is_binary and reward not in (0, 1):
        if metric is not None:
            raise KujiError(f"metric {metric!r} is binary, so its value must be 0 or 1, not {value!r}")
        raise KujiError(
            f"reward must be 0 or 1, not {value!r}: for revenue, make the bandit with reward='amount'"
        )
    return reward


def invert_rewards(rewards: Any, is_binary: bool) -> Any:
    """Reverse the order of rewards or their means: 1 - x if binary, otherwise -x. It is its own inverse."""
    return is_binary - rewards


def invert_sums(counts: Floats, totals: Floats, squares: Floats, is_binary: bool) -> tuple[Floats, Floats]:
    """Return the totals and squares of the outcomes after `invert_rewards`."""
    return (counts - totals, counts - totals) if is_binary else (-totals, squares)
