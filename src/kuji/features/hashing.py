"""Stable hashes of categories and ids, so that their number needs no limit and no table."""

import hashlib
from collections.abc import Callable
from typing import Any

_MAX_CACHE_ENTRIES = 2**15


def hash_text(text: str | None) -> float:
    """Return a 48-bit hash, which a float holds exactly. Saved models depend on its exact result."""
    if text is None:
        return 0.0
    return float(int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=6).digest()))


class HashCache(dict[Any, float]):
    """Maps a value to the hash of the text that `to_text` gives for it."""

    def __init__(self, to_text: Callable[[Any], str | None]) -> None:
        self._to_text = to_text

    def __missing__(self, value: Any) -> float:
        digest = hash_text(self._to_text(value))
        if len(self) >= _MAX_CACHE_ENTRIES:
            self.clear()
        if type(value) in (str, int):
            self[value] = digest
        return digest
