"""The stored form of a decision's eligible arms, a bit mask, and of their distribution, 64-bit floats."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from kuji.arrays import Flags, Floats

MAX_DISTRIBUTION_SIZE = 300  # eligible arms; none is stored for more, which is also the limit of a report
_FLOAT_TYPE = np.dtype("<f8")
_MIN_SHARED_SIZE = 8  # arms; a reference to a smaller distribution would save little
_MAX_CACHED_VALUES = 2**18


class StoredDistributions(NamedTuple):
    """For each decision, its packed distribution, or the key of an earlier decision that has it."""

    packed: Iterable[bytes | None]
    reference_keys: Iterable[int | None]


class DistributionPacker:
    """Remembers recent distributions, so that each is stored once. Discard it if a write is rolled back."""

    def __init__(self) -> None:
        self._keys_by_distribution: dict[bytes, int] = {}

    def pack_distributions(self, keys: range, distributions: Floats | None) -> StoredDistributions:
        """Pack a matrix with a row for each of `keys` and a column for each eligible arm."""
        if distributions is None:
            return StoredDistributions(repeat(None), repeat(None))
        arm_count = distributions.shape[1]
        row_type = f"V{_FLOAT_TYPE.itemsize * arm_count}"
        rows = np.ascontiguousarray(distributions, _FLOAT_TYPE).view(row_type).ravel().tolist()
        if arm_count < _MIN_SHARED_SIZE:
            return StoredDistributions(rows, repeat(None))
        first_keys = list(map(self._keys_by_distribution.setdefault, rows, keys, strict=True))
        if len(self._keys_by_distribution) * arm_count > _MAX_CACHED_VALUES:
            self._keys_by_distribution.clear()
        return StoredDistributions(
            [row if first == key else None for row, first, key in zip(rows, first_keys, keys, strict=True)],
            [None if first == key else first for first, key in zip(first_keys, keys, strict=True)],
        )

    def pack_distribution(self, key: int, distribution: Floats | None) -> StoredDistributions:
        """Do what `pack_distributions` does, for one decision."""
        if distribution is None:
            return StoredDistributions((None,), (None,))
        packed = pack_distribution(distribution)
        if len(distribution) >= _MIN_SHARED_SIZE:
            if (first_key := self._keys_by_distribution.setdefault(packed, key)) != key:
                return StoredDistributions((None,), (first_key,))
            if len(self._keys_by_distribution) * len(distribution) > _MAX_CACHED_VALUES:
                self._keys_by_distribution.clear()
        return StoredDistributions((packed,), (None,))


def pack_eligible(is_eligible: Flags) -> bytes:
    return np.packbits(is_eligible).tobytes()


def unpack_eligible(mask: bytes) -> list[int]:
    """Return the indices of the eligible arms."""
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8))).tolist()


def count_eligible(mask: bytes) -> int:
    return int.from_bytes(mask).bit_count()


def pack_distribution(probabilities: Floats) -> bytes:
    return probabilities.astype(_FLOAT_TYPE, copy=False).tobytes()


def unpack_distribution(packed: bytes) -> Floats:
    return np.frombuffer(packed, _FLOAT_TYPE)


def unpack_distributions(masks: Sequence[bytes], distributions: Sequence[bytes], arm_count: int) -> Floats:
    """Return a row for each decision and a column for each arm, with 0 for an arm that was not eligible."""
    rows_by_mask = defaultdict(list)
    for row, mask in enumerate(masks):
        rows_by_mask[mask].append(row)
    matrix = np.zeros((len(masks), arm_count))
    for mask, rows in rows_by_mask.items():
        values = unpack_distribution(b"".join(map(distributions.__getitem__, rows)))
        matrix[np.ix_(rows, unpack_eligible(mask))] = values.reshape(len(rows), -1)
    return matrix
