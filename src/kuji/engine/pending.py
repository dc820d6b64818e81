"""The decisions that await an outcome."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats, Ints
from kuji.engine.algebra import copy_vector
from kuji.engine.models.model import MAX_TIME
from kuji.engine.state import State, Statistics, array, read_statistic, stored_as

NOT_FOUND = -1
_SETTLED = -1  # replaces the arm of a settled entry
_STORED_ARRAYS = {
    "pending.ids": "ids",
    "pending.times": "times",
    "pending.arms": "arms",
    "pending.contexts": "contexts",
}


class PendingDecisions(State):
    """Entries are sorted by id. Settled ones remain as tombstones until `ensure_capacity` compacts them."""

    ids: Ints = array("entries", dtype=np.int64)
    times: Ints = array("entries", dtype=np.int64)
    arms: Ints = array("entries", dtype=np.int64)
    contexts: Floats = array("entries", "columns")
    entry_count: int = 0
    pending_count: int = 0
    next_id: int = stored_as("pending.next_id")

    def is_full(self) -> bool:
        return self.entry_count == len(self.ids)

    def append_decision(self, time: int, arm: int, context: Floats) -> None:
        entry = self.entry_count
        self.ids[entry], self.times[entry], self.arms[entry] = self.next_id, time, arm
        copy_vector(self.contexts[entry], context)
        self.entry_count += 1
        self.pending_count += 1
        self.next_id += 1

    def find_entry(self, decision_id: int) -> int:
        """Return the index of a pending decision's entry, or `NOT_FOUND`."""
        entry = self.entry_count - (self.next_id - decision_id)  # correct unless a later entry was compacted
        if not (0 <= entry < self.entry_count and self.ids[entry] == decision_id):
            entry, end = 0, self.entry_count
            while entry < end:
                middle = (entry + end) >> 1
                if self.ids[middle] < decision_id:
                    entry = middle + 1
                else:
                    end = middle
        is_found = entry < self.entry_count and self.ids[entry] == decision_id
        return entry if is_found and self.arms[entry] != _SETTLED else NOT_FOUND

    def mark_settled(self, entry: int) -> None:
        self.arms[entry] = _SETTLED
        self.pending_count -= 1
        if self.pending_count == 0:
            self.entry_count = 0

    # The remaining methods allocate, so they run in Python.

    def list_pending_entries(self) -> Ints:
        return np.flatnonzero(self.arms[: self.entry_count] != _SETTLED)

    def ensure_capacity(self, new_count: int, max_capacity: int) -> None:
        """Compact and grow the arrays as needed to append `new_count` entries."""
        if self.entry_count + new_count <= len(self.ids):
            return
        entries = self.list_pending_entries()
        capacity = min(max(2 * len(entries), len(entries) + new_count, 256), max_capacity)
        for name in _STORED_ARRAYS.values():
            old = self.get_view(name)
            is_reusable = capacity <= len(old) <= 4 * capacity
            new = old if is_reusable else np.zeros((capacity, *old.shape[1:]), old.dtype)
            new[: len(entries)] = (
                old[: self.entry_count] if len(entries) == self.entry_count else old[entries]
            )
            setattr(self, name, new)
        self.entry_count = len(entries)

    def export_statistics(self, prefix: str = "") -> dict[str, NDArray[Any]]:
        entries = self.list_pending_entries()
        rows = {stored_name: self.get_view(name)[entries] for stored_name, name in _STORED_ARRAYS.items()}
        return super().export_statistics(prefix) | rows

    def import_statistics(self, statistics: Statistics, prefix: str = "") -> None:
        super().import_statistics(statistics, prefix)
        self.entry_count = self.pending_count = len(statistics["pending.ids"])
        for stored_name, name in _STORED_ARRAYS.items():
            empty = self.get_view(name)
            shape = (self.entry_count, *empty.shape[1:])
            setattr(self, name, read_statistic(statistics, stored_name, empty.dtype, shape).copy())
        if (np.diff(self.ids, append=self.next_id) <= 0).any():
            raise ValueError("pending.ids is not increasing")
        if (np.abs(self.times) > MAX_TIME).any():
            raise ValueError("pending.times is out of range")
