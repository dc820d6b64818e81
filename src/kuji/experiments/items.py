"""The stored forms of a shown candidate, of a request's candidates, and of a decision's placement."""

import hashlib
import struct
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

lazy from kuji.bandit.slots import Placement

_VECTOR_TYPE = np.dtype("<f4")
_NEIGHBOURS = struct.Struct("<hdhd")  # the last four fields of a `Placement`


def pack_attributes(attributes: Mapping[str, Any]) -> bytes:
    """Pack the result of `CandidateReader.get_attributes`."""
    return msgspec.msgpack.encode(
        {
            name: value.astype(_VECTOR_TYPE).tobytes() if isinstance(value, np.ndarray) else value
            for name, value in attributes.items()
        }
    )


def unpack_attributes(packed: bytes) -> dict[str, Any]:
    return {
        name: np.frombuffer(value, _VECTOR_TYPE) if isinstance(value, bytes) else value
        for name, value in msgspec.msgpack.decode(packed).items()
    }


def compute_item_digest(name: str, packed_attributes: bytes) -> str:
    return hashlib.blake2b(msgspec.msgpack.encode(name) + packed_attributes, digest_size=16).hexdigest()


def pack_neighbours(placement: Placement) -> bytes:
    return _NEIGHBOURS.pack(*placement[2:])


def unpack_placement(slot: int, weight: float, neighbours: bytes) -> Placement:
    return Placement(slot, weight, *_NEIGHBOURS.unpack(neighbours))
