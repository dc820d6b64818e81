"""Decision ids: version 7 UUIDs made of the decision's key, which is its timestamp, and a salted hash."""

import re
from typing import Any

import numpy as np

from kuji.arrays import Ints, hash_uint64

INVALID_KEY = -1
_ID_PATTERN = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7([0-9a-f]{3})-[0-9a-f]{4}-[0-9a-f]{12}")
_ID_LENGTH = 36
_HEX_DIGIT_INDICES = np.delete(np.arange(_ID_LENGTH), [8, 13, 18, 23])
_VERSION_BITS, _VARIANT_BITS = 0x7000, 1 << 63
_UINT64_MASK = 2**64 - 1
_MIN_VECTORIZED_COUNT = 16


def encode_id(key: int, salt: int) -> str:
    milliseconds, microseconds = divmod(key, 1_000)
    check_bits = _hash_integer((_hash_integer(key ^ salt) + salt) & _UINT64_MASK) >> 2 | _VARIANT_BITS
    digits = f"{milliseconds << 80 | (_VERSION_BITS | microseconds) << 64 | check_bits:032x}"
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def _hash_integer(value: int) -> int:
    """Return what `hash_uint64` does. NumPy is much slower for one number."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _UINT64_MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _UINT64_MASK
    return value ^ value >> 31


def encode_ids(keys: Ints, salt: int) -> list[str]:
    timestamps: Any = keys.astype(np.uint64)
    milliseconds, microseconds = timestamps // 1_000, timestamps % 1_000
    halves = np.empty((len(keys), 2), ">u8")
    halves[:, 0] = milliseconds << 16 | _VERSION_BITS | microseconds
    halves[:, 1] = hash_uint64(hash_uint64(timestamps ^ salt) + salt) >> 2 | _VARIANT_BITS
    # Format all ids as one space-separated string, which is much faster than one at a time.
    hex_digits = np.frombuffer(halves.tobytes().hex().encode(), np.uint8).reshape(-1, 32)
    characters = np.full((len(keys), _ID_LENGTH + 1), ord("-"), np.uint8)
    characters[:, _HEX_DIGIT_INDICES] = hex_digits
    characters[:, -1] = ord(" ")
    return characters.tobytes().decode().split()


def decode_ids(ids: list[str], salt: int) -> list[int]:
    """Return each id's key, or `INVALID_KEY` for an id that was not made with `salt`."""
    ids = [decision_id.strip().lower() for decision_id in ids]
    matches = map(_ID_PATTERN.fullmatch, ids)
    keys = [int(match[1] + match[2], 16) * 1_000 + int(match[3], 16) if match else 0 for match in matches]
    expected_ids = (
        encode_ids(np.array(keys, np.int64), salt)
        if len(keys) >= _MIN_VECTORIZED_COUNT
        else [encode_id(key, salt) for key in keys]
    )
    return [
        key if actual == expected else INVALID_KEY
        for key, actual, expected in zip(keys, ids, expected_ids, strict=True)
    ]
