"""What a log is made of. An entry is a key and a body, and never changes.

A body is rows of one class, some example ids and their mean. Under a positive key they are
contributions from one mission. Under a negative one, the only row is a patch: the embedding of an
example that is claimed more than once, for readers to subtract.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import msgpack
import numpy as np
import xxhash

from p2p_recon.basics.arrays import Integers
from p2p_recon.gossip import wire
from p2p_recon.gossip.screening import Check

Key: TypeAlias = int
Example: TypeAlias = tuple[int, int]
"""A class and an id."""

KEY_TYPE = np.dtype("<i8")
MOST_BUNDLED_BYTES = 2_000
"""A mission's contributions share entries up to this size, since most work is done by the entry."""
_CLIENT_BITS, _SEQUENCE_BITS = 20, 24


class Row(NamedTuple):
    label: int
    ids: bytes
    vector: bytes

    @property
    def size(self) -> int:
        return len(self.ids) + len(self.vector)


def contribution_key(client: int, incarnation: int, sequence: int) -> Key:
    """The limits on clients and on observations keep each part within its bits."""
    return (incarnation << _SEQUENCE_BITS | sequence) << _CLIENT_BITS | client


def client_of(keys: Integers) -> Integers:
    return keys & (1 << _CLIENT_BITS) - 1


def patch_key(label: int, example: int) -> Key:
    """It names the example and not the publisher, so a reader fetches one holder's patch only."""
    return ~(xxhash.xxh3_64_intdigest(wire.pack_ids([label, example])) >> 1)


def pack_keys(keys: Iterable[Key]) -> bytes:
    return np.fromiter(keys, KEY_TYPE).tobytes()


def pack_body(rows: Iterable[Row]) -> bytes:
    body: bytes = msgpack.packb([field for row in rows for field in row])
    return body


def split_bodies(joined: bytes) -> Iterator[bytes]:
    reader = msgpack.Unpacker(max_buffer_size=max(1, len(joined)))
    reader.feed(joined)
    while (start := reader.tell()) < len(joined):
        reader.skip()
        yield joined[start : reader.tell()]


def are_entries(keys: bytes, bodies: bytes, are_rows: Check) -> bool:
    try:
        read = [msgpack.unpackb(body, use_list=False) for body in split_bodies(bodies)]
    except (ValueError, TypeError, msgpack.UnpackException):
        return False
    if len(read) * KEY_TYPE.itemsize != len(keys) or not all(map(are_rows, read)):
        return False
    for key, fields in zip(np.frombuffer(keys, KEY_TYPE).tolist(), read, strict=True):
        rows = zip(fields[::3], fields[1::3], strict=True)
        examples = [(label, each) for label, ids in rows for each in wire.unpack_ids(ids)]
        is_own_patch = len(examples) == 1 and key == patch_key(*examples[0])
        if len(set(examples)) < len(examples) or (key < 0 and not is_own_patch):
            return False
    return True


class Entry:
    """A body, read once."""

    __slots__ = ("claims", "key", "number", "rows")

    def __init__(self, number: int, key: Key, body: bytes) -> None:
        self.number, self.key = number, key
        fields = iter(msgpack.unpackb(body))
        self.rows = [Row(*row) for row in zip(fields, fields, fields, strict=True)]
        self.claims: frozenset[Example] = frozenset(
            (row.label, example)
            for row in self.rows
            for example in wire.unpack_ids(row.ids)
            if key >= 0
        )
