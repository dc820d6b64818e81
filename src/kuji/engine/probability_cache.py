"""The distribution over the eligible arms that is in force for each context."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats, Ints
from kuji.engine.context_table import TABLE_FULL, ContextHashTable
from kuji.engine.random import Random
from kuji.engine.state import State, Statistics, array, read_statistic

_MAX_ENTRIES = 2**14
_MAX_ELEMENTS = 2**20
_INVALID_VERSION = -1
_STORED_ARRAYS = {
    "distributions.probabilities": "probabilities",
    "distributions.outcome_limits": "outcome_limits",
    "distributions.use_counts": "use_counts",
    "distributions.use_limits": "use_limits",
}


class ProbabilityCache(State):
    """An entry for each context. It expires when the eligible arms change, or at either of its limits."""

    table: ContextHashTable
    is_enabled: bool = True
    probabilities: Floats = array("cache_entries", "arms")  # by eligible index
    cumulative: Floats = array("cache_entries", "arms")
    arms_versions: Ints = array("cache_entries", dtype=np.int64)
    outcome_limits: Floats = array("cache_entries")  # the largest total outcome count at which it is valid
    use_counts: Floats = array("cache_entries")  # decisions since new outcomes or other arms last expired it
    use_limits: Floats = array("cache_entries")

    @classmethod
    def create_empty(cls, context_count: float, width: int, arm_count: int) -> Self:
        capacity = int(max(1, min(context_count, _MAX_ENTRIES, _MAX_ELEMENTS // (width + max(arm_count, 1)))))
        return cls(table=ContextHashTable.create_empty(capacity, width)).resize(cache_entries=capacity)

    def find_entry(self, context: Floats) -> int:
        """Return the context's cache index. A new entry is expired, and a full cache is cleared."""
        if not self.is_enabled:
            self.arms_versions[0] = _INVALID_VERSION
            return 0
        while True:
            previous_count = self.table.row_count
            cache_index = self.table.find_or_insert(context, 0)
            if cache_index == previous_count:
                self.arms_versions[cache_index] = _INVALID_VERSION
            if cache_index != TABLE_FULL:
                return cache_index
            self.table.clear_rows()

    def update_cumulative(self, cache_index: int, eligible_count: int) -> None:
        total = 0.0
        for index in range(eligible_count):
            total += self.probabilities[cache_index, index]
            self.cumulative[cache_index, index] = total

    def sample_eligible_index(self, cache_index: int, eligible_count: int, rng: Random) -> int:
        return rng.sample_categorical(self.cumulative[cache_index, :eligible_count])

    def export_distributions(self, arms_version: int, outcome_count: float) -> dict[str, NDArray[Any]]:
        """Return the contexts seen, and the distributions that are still in force.

        Those were computed from an earlier state of the model, or by sampling, so they cannot be derived
        again, and a loaded bandit would otherwise make other decisions than the saved one.
        """
        row_count = self.table.row_count
        is_valid = (self.arms_versions == arms_version) & (self.outcome_limits >= outcome_count)
        rows = np.flatnonzero(is_valid[:row_count])
        return {"contexts": self.table.contexts[:row_count], "distributions.context_indices": rows} | {
            stored_name: self.get_view(name)[rows] for stored_name, name in _STORED_ARRAYS.items()
        }

    def import_distributions(self, statistics: Statistics, arms_version: int) -> None:
        """Invert `export_distributions`. Call `table.rebuild_buckets` before the next lookup."""
        contexts = read_statistic(statistics, "contexts", np.float64, (None, self.table.contexts.shape[1]))
        rows = read_statistic(statistics, "distributions.context_indices", np.int64, (None,))
        if ((rows < 0) | (rows >= len(contexts))).any():
            raise ValueError("distributions.context_indices is out of range")
        self.table.contexts[: len(contexts)] = contexts
        self.table.row_count = len(contexts)
        self.arms_versions.fill(_INVALID_VERSION)
        self.arms_versions[rows] = arms_version
        for stored_name, name in _STORED_ARRAYS.items():
            target = self.get_view(name)
            target[rows] = read_statistic(statistics, stored_name, np.float64, (len(rows), *target.shape[1:]))
        self.cumulative[rows] = self.probabilities[rows].cumsum(axis=1)
