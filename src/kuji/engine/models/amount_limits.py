"""Limits the influence of an amount by how often its arm has had one of that size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats, Ints, group_indices
from kuji.engine.algebra import copy_vector, fill_vector
from kuji.engine.jit import math, noinline
from kuji.engine.models.model import MAX_TIME
from kuji.engine.state import State, Statistics, array, read_statistic

ENTRY_COUNT = 6  # an arm's limit depends on three; the others replace those that are removed
AMOUNT, WEIGHT, TIME, LEARNED_AMOUNT, _FIELD_COUNT = range(5)
_SECOND_RATIO, _THIRD_RATIO = 2.0, 12.0  # of the limit to the second and third largest amounts
_TOLERANCE = 1e-9


def find_largest_amounts(arms: Ints, amounts: Floats) -> Ints:
    """Return the indices of the amounts that could enter `AmountLimits`: no other is above its limit."""
    return np.concatenate(
        [
            rows[np.argpartition(-np.abs(amounts[rows]), min(ENTRY_COUNT, len(rows) - 1))[:ENTRY_COUNT]]
            for rows in group_indices(arms)
            if len(rows)
        ]
    )


class AmountLimits(State):
    """Each arm's largest amounts, in descending order of magnitude. An unused entry has the amount 0."""

    entries: Floats = array("arms", ENTRY_COUNT, _FIELD_COUNT, stored_as="limits.entries")
    contexts: Floats = array("arms", ENTRY_COUNT, "columns")

    def is_among_largest(self, arm: int, count: float, total: float, squares: float) -> bool:
        """Return whether these outcomes are equal amounts that must enter or leave the arm's entries."""
        if total == 0 or count == 0 or abs(total**2 - count * squares) > _TOLERANCE * total**2:
            return False
        margin = _TOLERANCE if count > 0 else -_TOLERANCE
        return bool(abs(total / count) > abs(self.entries[arm, ENTRY_COUNT - 1, AMOUNT]) * (1 + margin))

    @noinline
    def insert_entry(self, arm: int, amount: float, weight: float, time: int, context: Floats) -> int:
        """Return the new entry's index. The last entry is dropped: it is never above the limit."""
        entries, index = self.entries[arm], ENTRY_COUNT - 1
        while index > 0 and abs(entries[index - 1, AMOUNT]) < abs(amount):
            self._copy_entry(arm, index - 1, index)
            index -= 1
        entries[index, AMOUNT], entries[index, WEIGHT], entries[index, TIME] = amount, weight, time
        copy_vector(self.contexts[arm, index], context)
        entries[index, LEARNED_AMOUNT] = self.get_limited_amount(arm, index)
        return index

    @noinline
    def remove_weight(self, arm: int, amount: float, weight: float, context: Floats) -> float:
        """Remove outcomes from their entry, if they have one, and return the amount that the model holds."""
        entries = self.entries[arm]
        for index in range(ENTRY_COUNT):
            is_equal = abs(entries[index, AMOUNT] - amount) <= _TOLERANCE * abs(amount)
            for column in range(len(context)):
                stored = self.contexts[arm, index, column]
                is_equal &= stored == context[column] or (math.isnan(stored) and math.isnan(context[column]))
            if is_equal:
                learned_amount = float(entries[index, LEARNED_AMOUNT])
                entries[index, WEIGHT] -= weight
                if entries[index, WEIGHT] <= 1e-6 * weight:
                    for later in range(index + 1, ENTRY_COUNT):
                        self._copy_entry(arm, later, later - 1)
                    fill_vector(entries[ENTRY_COUNT - 1], 0.0)
                    fill_vector(self.contexts[arm, ENTRY_COUNT - 1], 0.0)
                return learned_amount
        return amount

    @noinline
    def get_limited_amount(self, arm: int, index: int) -> float:
        """An arm with fewer than three amounts has no limit, since its usual size is unknown."""
        entries, rank, second, limit = self.entries[arm], 0.0, 0.0, math.inf
        for other in range(ENTRY_COUNT):
            magnitude = abs(entries[other, AMOUNT])
            rank += max((entries[other, WEIGHT] + 0.5) // 1, 1.0) if magnitude else 0.0
            second = magnitude if rank >= 2 and second == 0 else second
            if rank >= 3:
                limit = min(_SECOND_RATIO * second, _THIRD_RATIO * magnitude)
                break
        return float(min(max(entries[index, AMOUNT], -limit), limit))

    def apply_decay(self, factor: float) -> None:
        for arm in range(len(self.entries)):
            for index in range(ENTRY_COUNT):
                self.entries[arm, index, WEIGHT] *= factor

    def export_statistics(self, prefix: str = "") -> dict[str, NDArray[Any]]:
        is_used = self.entries[:, :, AMOUNT] != 0
        return super().export_statistics(prefix) | {"limits.contexts": self.contexts[is_used]}

    def import_statistics(self, statistics: Statistics, prefix: str = "") -> None:
        super().import_statistics(statistics, prefix)
        is_used = self.entries[:, :, AMOUNT] != 0
        shape = int(is_used.sum()), self.contexts.shape[2]
        self.contexts[is_used] = read_statistic(statistics, "limits.contexts", np.float64, shape)
        if (np.abs(self.entries[:, :, TIME]) > MAX_TIME).any():
            raise ValueError("limits.entries has a time that is out of range")

    def _copy_entry(self, arm: int, source: int, target: int) -> None:
        copy_vector(self.entries[arm, target], self.entries[arm, source])
        copy_vector(self.contexts[arm, target], self.contexts[arm, source])
