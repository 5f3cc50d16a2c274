"""The entries of a revisable log, and their bytes.

An entry never changes, and its key is a hash of all that it says but its floats. So two peers that
record the same fact make the same entry, and no key depends on the processor.
"""

from typing import Annotated, NamedTuple, TypeAlias

import msgpack
import xxhash

from p2p_recon.core import messages as wire
from p2p_recon.core.messages import Messages, Number, PackedIds
from p2p_recon.core.peer import PeerSetup
from p2p_recon.families.prototypes.entries import Example, Key
from p2p_recon.families.prototypes.scatter import ScatterMatrix
from p2p_recon.families.prototypes.table import Batch, Table


class Sightings(NamedTuple):
    """A client saw these examples at this time. A batch of one example is called a single."""

    origin: Number
    time_us: Number
    batches: tuple[Batch, ...]
    root: bytes
    """This is the batches' scatter about their own means, if the head reads one."""

    def is_consistent(self, setup: PeerSetup) -> bool:
        seen = [(label, each) for label, ids, _ in self.batches for each in wire.unpack_ids(ids)]
        freedom = len(seen) - len(self.batches) if setup.terms.wants_scatter else 0
        is_sound = ScatterMatrix.is_sound(self.root, freedom, setup.codec)
        return is_sound and 0 < len(seen) == len(set(seen))


class Means(NamedTuple):
    """These means supersede all of a client's earlier entries. They name no examples."""

    origin: Number
    time_us: Number
    table: Table


class Withdrawal(NamedTuple):
    """This voids one client's entries, or else all that hold one of these ids, up to this time."""

    origin: Number | None
    time_us: Number
    ids: PackedIds

    def is_consistent(self, setup: PeerSetup) -> bool:
        return (self.origin is None) == bool(self.ids)


Record: TypeAlias = Sightings | Means | Withdrawal
BODIES = Messages({51: Sightings, 52: Means, 53: Withdrawal})
Body: TypeAlias = Annotated[bytes, BODIES.is_sound]
"""This field of a message is one entry."""


class Row(NamedTuple):
    """A row is one mean of an entry."""

    origin: int
    examples: int
    ids: bytes
    mean: bytes


class Entry:
    """An entry is a body as it reads. The peers of a Host share one, so nothing may change it."""

    __slots__ = (
        *("__weakref__", "batched", "body", "id_bytes", "ids", "key", "origin", "rank", "root"),
        *("rows", "supersedes", "time_us", "vector_bytes", "withdrawn"),
    )

    def __init__(self, body: bytes) -> None:
        record: Record = BODIES.decode(body)
        self.body, self.origin, self.time_us = body, record.origin, record.time_us
        self.rank = 2 * record.time_us + isinstance(record, Withdrawal)
        """This orders one origin's entries. A withdrawal follows the sightings of its instant."""
        self.supersedes = record.origin is not None and not isinstance(record, Sightings)
        """If true, the origin's entries of a lower rank are void."""
        self.rows: dict[int, list[Row]] = {}
        self.root, self.withdrawn = b"", frozenset[int]()
        match record:
            case Sightings(origin, _, batches, root):
                self.root = root
                for label, ids, mean in batches:
                    row = Row(origin, len(ids) // wire.ID_BYTES, ids, mean)
                    self.rows.setdefault(label, []).append(row)
                content: object = [(label, ids) for label, ids, _ in batches]
            case Means(origin, _, (classes, counts, means)):
                size = len(means) // max(1, len(classes))
                for index, (label, count) in enumerate(zip(classes, counts, strict=True)):
                    mean = means[index * size : (index + 1) * size]
                    self.rows[label] = [Row(origin, count, b"", mean)]
                content = classes, counts
            case Withdrawal(_, _, content):
                self.withdrawn = frozenset(wire.unpack_ids(content))
        digest = xxhash.xxh3_64_digest(msgpack.packb((self.origin, self.time_us, content)))
        self.key: Key = int.from_bytes(digest, signed=True)

        rows = [(label, row) for label, of_class in self.rows.items() for row in of_class]
        self.ids = frozenset(each for _, row in rows for each in wire.unpack_ids(row.ids))
        self.batched: frozenset[Example] = frozenset(
            (label, each)
            for label, row in rows
            if row.examples > 1
            for each in wire.unpack_ids(row.ids)
        )
        """These are the examples whose vectors can't be read from it, as only a mean has them."""
        self.vector_bytes = sum(len(row.mean) for _, row in rows) + len(self.root)
        self.id_bytes = sum(len(row.ids) for _, row in rows) + wire.ID_BYTES * len(self.withdrawn)

    @property
    def is_withdrawal(self) -> bool:
        return bool(self.rank % 2)
