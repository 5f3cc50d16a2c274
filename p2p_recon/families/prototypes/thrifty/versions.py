"""Blocks, and the versions of a class that they make.

An example has the same slot everywhere. A set of slots has that of every example in its mean, so
sets that share no slot share no example. An example whose slot is taken is left out, and is never
counted twice.
"""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from p2p_recon import Codec, PeerSetup
from p2p_recon.families.prototypes.thrifty.settings import settings_of
from p2p_recon.families.prototypes.thrifty.slots import (
    MARKS,
    bytes_of,
    most_bytes,
    pack,
    rank_of,
    slots_in,
    unpack_slots,
)

Floats: TypeAlias = NDArray[np.floating[Any]]
_MOST_REMEMBERED_BYTES = 100_000_000


class Block(NamedTuple):
    """This is the mean of some examples, as it travels."""

    packed: bytes
    """These are the examples' slots, or their short ids while they are being gathered."""
    mean: bytes

    @property
    def size(self) -> int:
        return len(self.packed) + len(self.mean)

    def total(self, codec: Codec, count: int) -> Floats:
        total: Floats = codec.decode(self.mean)[0].astype(np.float64) * count
        return total


class Version:
    """A version is a plain mean of as many examples as slots. It never changes, so peers share it.

    Invariant: it gives way only to itself plus a block that shares no slot with it, or to a block
    that outranks it. So ranks rise.
    """

    def __init__(
        self, versions: "Versions", slots: int, total: Floats | float, last: Block, base_rank: int
    ) -> None:
        """Make the version whose examples sum to `total`, by adding `last` to `base_rank`."""
        codec = versions.codec
        self.versions, self.codec, self.slots, self.total = versions, codec, slots, total
        self.last, self.base_rank = last, base_rank
        self.rank = rank_of(slots) if slots else 0
        self.count = self.rank // MARKS
        self.last_count = self.count - base_rank // MARKS
        self.size = codec.size + most_bytes(self.count, versions.capacity)
        """A block of this version takes at most this many bytes."""

    @cached_property
    def mean(self) -> Floats:
        mean: Floats = np.divide(self.total, self.count)
        return mean

    @cached_property
    def state(self) -> tuple[bytes, bytes, bytes, bytes, int]:
        total = np.asarray(self.total, "<f8").tobytes()
        return self._packed, total, *self.last, self.base_rank

    def lacking(self, short_ids: Iterable[int]) -> set[int]:
        """Return those of some examples whose slots are free."""
        bitmap, capacity = self._bitmap, self.versions.capacity
        return {
            each
            for each in short_ids
            if not bitmap[(slot := each % capacity) >> 3] >> (slot & 7) & 1
        }

    def slots_for(self, short_ids: set[int]) -> list[int]:
        """Return as many free slots as examples: their own, and spare ones where some share."""
        capacity = self.versions.capacity
        slots = {each % capacity for each in short_ids}
        for spare in range(capacity):
            if len(slots) == len(short_ids):
                break
            slots |= self.lacking([spare])
        return sorted(slots)

    def block_for(self, rank: int) -> Block:
        """Return the last block for a peer that is one behind or a rival, or else the whole."""
        if not self.base_rank or rank == self.base_rank or rank // MARKS == self.count:
            return self.last
        return self._whole

    @cached_property
    def _bitmap(self) -> bytes:
        return bytes_of(self.slots, self.versions.capacity)

    @cached_property
    def _packed(self) -> bytes:
        return pack(slots_in(self.slots), self.versions.capacity)

    @cached_property
    def _whole(self) -> Block:
        return Block(self._packed, self.codec.encode(self.mean))


class Versions:
    """This works out what a block makes of a version, once for all the peers that ask."""

    def __init__(self, setup: PeerSetup) -> None:
        self.codec, settings = setup.codec, settings_of(setup)
        self.capacity, self.short_ids = settings.capacity, settings.short_ids
        self.repairs = settings.repairs
        self.empty = Version(self, 0, 0.0, Block(b"", b""), 0)
        most = _MOST_REMEMBERED_BYTES // (2_000 + self.capacity // 4 + 24 * setup.dimension)
        self.after = lru_cache(most)(self._after)
        self.restored = lru_cache(most)(self._restored)
        self._slots_of = lru_cache(most // 4)(lambda packed: unpack_slots(packed, self.capacity))

    def _restored(
        self, slots: bytes, total: bytes, last_slots: bytes, mean: bytes, base_rank: int
    ) -> Version:
        last = Block(last_slots, mean)
        return Version(self, self._slots_of(slots), np.frombuffer(total, "<f8"), last, base_rank)

    def _after(self, old: Version, block: Block) -> Version | None:
        slots = self._slots_of(block.packed)
        if not slots & old.slots:
            total = old.total + block.total(self.codec, slots.bit_count())
            return Version(self, old.slots | slots, total, block, old.rank)
        return self.after(self.empty, block) if rank_of(slots) > old.rank else None
