"""What `thrifty` keeps: blocks, the versions that they make, and the examples that those lack.

An example has the same short id and the same slot everywhere. A set of slots has that of every
example in its mean, so sets that share no slot share no example. An example whose slot is taken is
left out, and never counted twice. Short ids are longer than slots, so that the blocks which are
gathered from different clients hardly ever overlap by chance.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BeforeValidator, PlainSerializer, PlainValidator

from p2p_recon.core.arrays import Floats
from p2p_recon.core.codec import Codec
from p2p_recon.core.peer import PeerSetup
from p2p_recon.protocols.thrifty.settings import Settings, settings_of
from p2p_recon.protocols.thrifty.slots import (
    MARKS,
    bytes_of,
    most_bytes,
    pack,
    rank_of,
    slot_of,
    slots_in,
    unpack_slots,
)

__all__ = ["Block", "Holding", "Holdings", "Version", "Versions", "slot_of", "unpack_slots"]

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
        return {at for at in short_ids if not bitmap[at % capacity >> 3] >> (at % capacity & 7) & 1}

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

    def __init__(self, codec: Codec, settings: Settings) -> None:
        self.codec, self.capacity, self.short_ids = codec, settings.capacity, settings.short_ids
        self.repairs, capacity = not settings.is_earlier, settings.capacity
        self.empty = Version(self, 0, 0.0, Block(b"", b""), 0)
        most = _MOST_REMEMBERED_BYTES // (2_000 + capacity // 4 + 24 * codec.dimension)
        self.after = lru_cache(most)(self._after)
        self.restored = lru_cache(most)(self._restored)
        self._slots_of = lru_cache(most // 4)(lambda packed: unpack_slots(packed, capacity))

    @classmethod
    def of(cls, setup: PeerSetup) -> "Versions":
        """Return the one that all the peers of a Host share."""
        if cls not in setup.host_cache:
            setup.host_cache[cls] = cls(setup.codec, settings_of(setup))
        versions: Versions = setup.host_cache[cls]
        return versions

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


_SAVED_AS_BLOCKS = PlainSerializer(lambda version: version.state)
_SHARED_AGAIN = PlainValidator(lambda state, info: Versions.of(info.context.setup).restored(*state))
_ShortIds = Annotated[
    set[int], BeforeValidator(lambda ids: slots_in(ids) if isinstance(ids, int) else ids)
]
"""Checkpoints until version 0.2 have these as bitmaps."""


@dataclass(slots=True, eq=False)
class Holding:
    """This holds what one peer holds of one class.

    Invariants:
    - The pool is a plain sum of examples whose slots are free in the version.
    - The parent held this very rank before we did, in the present contact. So following parents
      never leads in a circle.
    """

    version: Annotated[Version, _SAVED_AS_BLOCKS, _SHARED_AGAIN]
    best_offer: int = 0
    """No neighbour offers a higher rank."""
    parent: int | None = None
    own: dict[int, dict[int, Floats]] = field(default_factory=dict)
    """The client's own embeddings are kept by short id and id, as a winning rival may lack them."""
    lacking: _ShortIds = field(default_factory=set)
    """These examples of the client's own have free slots in the version."""
    handed_on: _ShortIds = field(default_factory=set)
    """The parent has been sent these examples, or a claim to them, since the version changed."""
    pool_slots: _ShortIds = field(default_factory=set)
    """These are the short ids of the examples that others have handed on to this peer."""
    pool_total: Floats | float = 0.0
    only_pooled: Block | None = None
    """This is set if the pool is one block, which can then be relayed without rounding it again."""
    sources: dict[int, int] = field(default_factory=dict)
    """This has the child that first brought or claimed each example since the version changed."""

    def __post_init__(self) -> None:
        self.lacking = self.version.lacking(self.own)

    @property
    def unpublished(self) -> int:
        """Count the examples that this peer could add to the version."""
        lacking, pool = self.lacking, self.pool_slots
        return min(len(lacking) + len(pool) - len(lacking & pool), self._free_slots)

    @property
    def _free_slots(self) -> int:
        return self.version.versions.capacity - self.version.count

    def see(self, example: int, embedding: Floats) -> None:
        short_id = example % self.version.versions.short_ids
        self.own.setdefault(short_id, {}).setdefault(example, embedding)
        self.lacking |= self.version.lacking([short_id])

    def rank_after(self, block: Block) -> int:
        """Return the rank that taking a block would give, or 0 if it would be ignored."""
        version = self.version.versions.after(self.version, block)
        return version.rank if version else 0

    def take(self, block: Block) -> bool:
        """Let a block extend or replace the version, and say whether it could."""
        version = self.version.versions.after(self.version, block)
        if version is None:
            return False
        self.version, self.parent = version, None
        # Owners see what the new version lacks, and hand it on again.
        self._empty_pool()
        if self.own or self.sources:
            self.lacking, self.handed_on, self.sources = version.lacking(self.own), set(), {}
        return True

    def wanted_from(self, child: int, ids: list[int]) -> set[int]:
        """Return those of a child's examples that nobody else has brought, and await them.

        If the version has some of them, none is wanted: the child hands on again once it has that.
        """
        if len(wanted := self.version.lacking(ids)) < len(ids):
            return set()
        wanted -= self.pool_slots
        if self.version.versions.repairs:
            sources = self.sources
            wanted = {
                at for at in wanted - self.handed_on if sources.setdefault(at, child) == child
            }
        return wanted

    def take_into_pool(self, block: Block, ids: set[int]) -> None:
        if len(self.pool_slots) + len(ids) > self._free_slots:
            return
        self.only_pooled = None if self.pool_slots else block
        self.pool_total = self.pool_total + block.total(self.version.codec, len(ids))
        self.pool_slots |= ids

    def take_back(self, ids: list[int]) -> dict[int, list[int]]:
        """Note that the parent wants these examples again, and return those of each child."""
        by_child: dict[int, list[int]] = {}
        for each in ids:
            if each in self.handed_on and each in self.sources:
                by_child.setdefault(self.sources[each], []).append(each)
        self.handed_on.difference_update(ids)
        return by_child

    def publish(self) -> None:
        own = sorted(self.lacking - self.pool_slots)[: self._free_slots - len(self.pool_slots)]
        slots = self.version.slots_for(self.pool_slots.union(own))
        self.take(Block(pack(slots, self.version.versions.capacity), self._mean_with(own)))

    def hand_on(self) -> Block | None:
        """Return a block of the examples that the parent hasn't been sent yet, if there are any."""
        own = sorted((self.lacking - self.handed_on - self.pool_slots).difference(self.sources))
        if not (own or self.pool_slots):
            return None
        if own or (block := self.only_pooled) is None:
            ids = pack(sorted(self.pool_slots.union(own)), self.version.versions.short_ids)
            block = Block(ids, self._mean_with(own))
        self.handed_on.update(own, self.pool_slots if self.version.versions.repairs else ())
        self._empty_pool()
        return block

    def _empty_pool(self) -> None:
        if self.pool_slots:
            self.pool_slots, self.pool_total, self.only_pooled = set(), 0.0, None

    def _mean_with(self, own: list[int]) -> bytes:
        if self.only_pooled and not own:
            return self.only_pooled.mean
        total = self._sum(self.pool_total, (next(iter(self.own[each].values())) for each in own))
        return self.version.codec.encode(total / (len(self.pool_slots) + len(own)))

    def _sum(self, total: Floats | float, embeddings: Iterable[Floats]) -> Floats:
        return sum(embeddings, total + np.zeros(self.version.codec.dimension))

    def row(self) -> tuple[Floats, int]:
        """Return the mean and count to predict with: the version plus own examples it lacks."""
        version = self.version
        if not self.lacking:
            return version.mean, version.count
        own = [embedding for each in sorted(self.lacking) for embedding in self.own[each].values()]
        count = version.count + len(own)
        return self._sum(version.total, own) / count, count


class Holdings(dict[int, Holding]):
    """This maps each class to a peer's holding, which is empty when it is first looked up."""

    __slots__ = ("_versions",)

    def __init__(self, versions: Versions) -> None:
        self._versions = versions

    def __missing__(self, label: int) -> Holding:
        return self.setdefault(label, Holding(self._versions.empty))
