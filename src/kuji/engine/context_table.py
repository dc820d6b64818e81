"""A fixed-capacity hash table that numbers the distinct pairs of a context and a tag."""

from typing import Self

import numpy as np

from kuji.arrays import Floats, Indices, Ints, hash_uint64
from kuji.engine.algebra import copy_vector
from kuji.engine.jit import noinline
from kuji.engine.state import State, array

TABLE_FULL = -1


class ContextHashTable(State):
    """Open addressing with linear probing. Rows are numbered in insertion order."""

    contexts: Floats = array("capacity", "width")
    tags: Ints = array("capacity", dtype=np.int64)
    buckets: Indices = array("buckets", dtype=np.uint32)  # a row's index plus one, or zero if empty
    row_count: int = 0

    @classmethod
    def create_empty(cls, capacity: int, width: int) -> Self:
        return cls().resize(width=width).set_capacity(capacity)

    def set_capacity(self, capacity: int) -> Self:
        """Resize the table, in Python. Call `rebuild_buckets` before the next lookup."""
        return self.resize(capacity=capacity, buckets=2 << (capacity - 1).bit_length())

    @noinline
    def find_or_insert(self, context: Floats, tag: int) -> int:
        """Return the row's index, or `TABLE_FULL` if the row is new and does not fit."""
        words = context.view(np.uint64)  # compared bitwise, NaN equals itself
        digest = hash_uint64(np.uint64(tag))
        for column in range(len(words)):
            digest += hash_uint64(words[column] + np.uint64(column + 1))
        mask = len(self.buckets) - 1
        bucket = int(np.int64(digest)) & mask
        while self.buckets[bucket]:
            row = int(self.buckets[bucket] - 1)
            stored_words = self.contexts[row].view(np.uint64)
            is_equal = self.tags[row] == tag
            for column in range(len(words)):
                is_equal &= stored_words[column] == words[column]
            if is_equal:
                return row
            bucket = (bucket + 1) & mask
        row = self.row_count
        if row == len(self.tags):
            return TABLE_FULL
        self.row_count += 1
        self.buckets[bucket] = row + 1
        self.tags[row] = tag
        copy_vector(self.contexts[row], context)
        return row

    @noinline
    def rebuild_buckets(self) -> None:
        row_count = self.row_count
        self.clear_rows()
        for row in range(row_count):
            self.find_or_insert(self.contexts[row], self.tags[row])

    def clear_rows(self) -> None:
        self.row_count = 0
        for bucket in range(len(self.buckets)):
            self.buckets[bucket] = 0
