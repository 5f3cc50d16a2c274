"""Blocks, and the versions that they make. Neither changes, so the peers of a Host share them.

Invariant: a version is a plain mean of one example for each of its slots. It gives way only to
itself plus a block that shares no slot with it, or to a block that outranks it. So ranks rise.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.gossip.codec import Codec
from p2p_recon.gossip.thrifty.slots import MARKS, most_slot_bytes, pack_slots, rank_of, unpack_slots

_MOST_REMEMBERED_BYTES = 100_000_000


class Block(NamedTuple):
    """The mean of some examples, as it travels."""

    packed_slots: bytes
    mean: bytes

    @property
    def slots(self) -> int:
        return unpack_slots(self.packed_slots)

    @property
    def size(self) -> int:
        return len(self.packed_slots) + len(self.mean)

    def total(self, codec: Codec) -> Floats:
        total: Floats = codec.decode(self.mean)[0].astype(np.float64) * self.slots.bit_count()
        return total


class Version:
    def __init__(
        self, codec: Codec, slots: int, total: Floats | float, last: Block, base_rank: int
    ) -> None:
        """`total` is the sum of its examples. The `last` block made it out of `base_rank`."""
        self.codec, self.slots, self.total = codec, slots, total
        self.last, self.base_rank = last, base_rank
        self.rank = rank_of(slots) if slots else 0
        self.count = self.rank // MARKS
        self.last_count = last.slots.bit_count() if slots else 0
        self.size = codec.size + most_slot_bytes(self.count)
        """The most bytes of a block of it."""

    @cached_property
    def mean(self) -> Floats:
        mean: Floats = np.divide(self.total, self.count)
        return mean

    @cached_property
    def state(self) -> tuple[bytes, bytes, bytes, bytes, int]:
        total = np.asarray(self.total, "<f8").tobytes()
        return pack_slots(self.slots), total, *self.last, self.base_rank

    def block_for(self, rank: int) -> Block:
        """The last block for a peer that is one behind or a rival, or else the whole version."""
        if not self.base_rank or rank == self.base_rank or rank // MARKS == self.count:
            return self.last
        return self._whole

    @cached_property
    def _whole(self) -> Block:
        return Block(pack_slots(self.slots), self.codec.encode(self.mean))


class Versions:
    """Works out what a block makes of a version, once for all the peers that ask."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.empty = Version(codec, 0, 0.0, Block(b"", b""), 0)
        most = _MOST_REMEMBERED_BYTES // (2_000 + 24 * codec.dimension)
        self.after = lru_cache(most)(self._after)
        self.restored = lru_cache(most)(self._restored)

    def state(self) -> None:
        """It only remembers what can be worked out again."""

    def restore(self, state: None) -> None:
        return

    def _restored(
        self, slots: bytes, total: bytes, last_slots: bytes, mean: bytes, base_rank: int
    ) -> Version:
        last = Block(last_slots, mean)
        return Version(
            self.codec, unpack_slots(slots), np.frombuffer(total, "<f8"), last, base_rank
        )

    def _after(self, old: Version, block: Block) -> Version | None:
        slots = block.slots
        if not slots & old.slots:
            total = old.total + block.total(self.codec)
            return Version(self.codec, old.slots | slots, total, block, old.rank)
        return self.after(self.empty, block) if rank_of(slots) > old.rank else None
