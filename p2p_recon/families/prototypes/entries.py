"""The entries of the log that `ledger` and `flood` keep.

An entry is a key and a body, and never changes. A body is batches, each of one class. Under a
positive key they are contributions from one mission. Under a negative one, the only batch is a
patch: the embedding of an example that is claimed more than once, for readers to subtract.

If the head reads a scatter matrix, a mission is one entry, and its body ends with the root of its
batches' scatter. So whoever holds a mean also holds the scatter about it.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import msgpack
import numpy as np
import xxhash
from numpy.typing import NDArray

from p2p_recon.core import messages as wire
from p2p_recon.core.arrays import Integers
from p2p_recon.core.peer import PeerSetup
from p2p_recon.families.prototypes.scatter import ScatterMatrix
from p2p_recon.families.prototypes.table import Batch

Key: TypeAlias = int
Example: TypeAlias = tuple[int, int]
"""An example is identified by its class and its id."""
Numbers: TypeAlias = NDArray[np.signedinteger[Any]]
"""These stand for some entries, within one Host."""
KEY_TYPE = np.dtype("<i8")
MOST_BUNDLED_BYTES = 2_000
"""A mission's contributions share entries up to this size, since most work is done by the entry."""
_CLIENT_BITS, _SEQUENCE_BITS = 20, 24


def contribution_key(client: int, incarnation: int, sequence: int) -> Key:
    """The limits on clients and observations prevent overflow.

    A node's address is too long for a key, so its hash says where the node's sequence begins.
    """
    if client >> _CLIENT_BITS:
        first = xxhash.xxh3_64_intdigest(wire.pack_ids([client, incarnation]))
        return ((first + sequence) << _CLIENT_BITS | client % (1 << _CLIENT_BITS)) % 2**63
    return (incarnation << _SEQUENCE_BITS | sequence) << _CLIENT_BITS | client


def client_of(keys: Integers) -> Integers:
    return keys & (1 << _CLIENT_BITS) - 1


def patch_key(label: int, example: int) -> Key:
    """Build a patch's key from its example alone, so that a reader fetches only one holder's."""
    return ~(xxhash.xxh3_64_intdigest(wire.pack_ids([label, example])) >> 1)


def pack_keys(keys: Iterable[Key]) -> bytes:
    return np.fromiter(keys, KEY_TYPE).tobytes()


def pack_body(rows: Iterable[Batch], *root: bytes) -> bytes:
    body: bytes = msgpack.packb([*(field for row in rows for field in row), *root])
    return body


def split_bodies(joined: bytes) -> Iterator[bytes]:
    reader = msgpack.Unpacker(max_buffer_size=max(1, len(joined)))
    reader.feed(joined)
    while (start := reader.tell()) < len(joined):
        reader.skip()
        yield joined[start : reader.tell()]


def are_entries(keys: bytes, bodies: bytes, setup: PeerSetup) -> bool:
    try:
        read = [msgpack.unpackb(body, use_list=False) for body in split_bodies(bodies)]
    except (ValueError, TypeError, msgpack.UnpackException):
        return False
    if len(read) * KEY_TYPE.itemsize != len(keys):
        return False
    for key, fields in zip(np.frombuffer(keys, KEY_TYPE).tolist(), read, strict=True):
        root = None
        if setup.terms.wants_scatter and key >= 0 and type(fields) is tuple and fields:
            fields, root = fields[:-1], fields[-1]
            if type(root) is not bytes:
                return False
        if not wire.are_rows(Batch, fields, setup):
            return False
        rows = zip(fields[::3], fields[1::3], strict=True)
        examples = [(label, each) for label, ids in rows for each in wire.unpack_ids(ids)]
        is_own_patch = len(examples) == 1 and key == patch_key(*examples[0])
        if len(set(examples)) < len(examples) or (key < 0 and not is_own_patch):
            return False
        freedom = len(examples) - len(fields[::3])
        if root is not None and not ScatterMatrix.is_sound(root, freedom, setup.codec):
            return False
    return True


class Entry:
    """An entry holds a log entry's decoded body, so that it is decoded only once."""

    __slots__ = ("claims", "key", "labels", "number", "root", "rows")

    def __init__(self, number: int, key: Key, body: bytes) -> None:
        self.number, self.key = number, key
        read = msgpack.unpackb(body)
        self.root: bytes = read.pop() if len(read) % len(Batch._fields) else b""
        fields = iter(read)
        self.rows = [Batch(*row) for row in zip(fields, fields, fields, strict=True)]
        self.labels = frozenset(row.label for row in self.rows if key >= 0)
        claims = ((row.label, each) for row in self.rows for each in wire.unpack_ids(row.ids))
        self.claims: frozenset[Example] = frozenset(claims if key >= 0 else ())
