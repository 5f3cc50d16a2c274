"""The envelope of every message, and the packed columns inside. docs/wire-format.md has the bytes.

No length depends on the value of a float, so traffic is the same on every processor.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import msgpack
import numpy as np

from p2p_recon.arrays import Floats
from p2p_recon.prototypes.means import Prototypes

VERSION = 1


class Kind(IntEnum):
    OFFER = 1
    WANT = 2
    DATA = 3
    ACK = 4
    UPLOAD = 5
    RECEIPT = 6
    MERGED = 7
    MERGED_ACK = 8
    TABLE = 9


class WireError(ValueError):
    """The bytes are not a message of this version."""


def encode(kind: Kind, *fields: object) -> bytes:
    payload: bytes = msgpack.packb((VERSION, int(kind), *fields))
    return payload


def decode(payload: bytes) -> tuple[Any, ...]:
    """The kind, then the fields. Arrays come back as tuples."""
    try:
        message = msgpack.unpackb(payload, use_list=False)
    except ValueError as error:
        raise WireError(f"not msgpack: {error}") from None
    if not isinstance(message, tuple) or len(message) < 2:
        raise WireError("not an array of version, kind and fields")
    if message[0] != VERSION:
        raise WireError(f"version {message[0]!r}, where {VERSION} was expected")
    return message[1:]


def pack_vectors(vectors: Floats) -> bytes:
    return vectors.astype("<f4", copy=False).tobytes()


def unpack_vector(packed: bytes) -> Floats:
    return np.frombuffer(packed, dtype="<f4")


def pack_ids(ids: Iterable[int]) -> bytes:
    return np.fromiter(ids, dtype="<u8").tobytes()


def unpack_ids(packed: bytes) -> list[int]:
    ids: list[int] = np.frombuffer(packed, dtype="<u8").tolist()
    return ids


def pack_table(table: Prototypes) -> tuple[list[int], list[int], bytes]:
    return table.classes.tolist(), table.counts.tolist(), pack_vectors(table.means)


def unpack_table(table: tuple[Any, ...], dimension: int) -> Prototypes:
    classes, counts, means = table
    return Prototypes(
        np.array(classes, dtype=np.int64),
        unpack_vector(means).reshape(len(classes), dimension),
        np.array(counts, dtype=np.int64),
    )
