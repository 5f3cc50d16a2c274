"""What one `thrifty` peer holds of a class: a version made of blocks, and examples that it lacks.

An example has the same slot everywhere. A set of slots has that of every example in its mean, so
sets that share no slot share no example. An example whose slot is taken is left out, and is never
counted twice.

Examples that the version lacks go by short ids. These are longer than slots, so that blocks from
different clients hardly ever overlap by chance.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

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


_SAVED_AS_BLOCKS = PlainSerializer(lambda version: version.state)
_SHARED_AGAIN = PlainValidator(
    lambda state, info: info.context.setup.shared(Versions).restored(*state)
)


@dataclass(slots=True, eq=False)
class Holding:
    """This is one peer's version of one class, and what it could add to that.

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
    lacking: set[int] = field(default_factory=set)
    """These examples of the client's own have free slots in the version."""
    handed_on: set[int] = field(default_factory=set)
    """The parent has been sent these examples, or a claim to them, since the version changed."""
    pool_slots: set[int] = field(default_factory=set)
    """These are the short ids of the examples that others have handed on to this peer."""
    pool_total: Floats | float = 0.0
    only_pooled: Block | None = None
    """This is set if the pool is one block, which can then be relayed without rounding it again."""
    sources: dict[int, int] = field(default_factory=dict)
    """This has the child that first brought or claimed each example since the version changed."""
    unsent: set[int] = field(default_factory=set)
    """These examples are lacking, and haven't been handed on."""
    own_in_pool: int = 0
    """The pool has so many of the examples that are lacking."""

    def __post_init__(self) -> None:
        self.lacking = self.version.lacking(self.own)
        self.unsent = self.lacking - self.handed_on
        self.own_in_pool = len(self.lacking & self.pool_slots)

    @property
    def unpublished(self) -> int:
        """Count the examples that this peer could add to the version."""
        return min(len(self.lacking) + len(self.pool_slots) - self.own_in_pool, self._free_slots)

    @property
    def _free_slots(self) -> int:
        return self.version.versions.capacity - self.version.count

    def see(self, example: int, embedding: Floats) -> None:
        short_id = example % self.version.versions.short_ids
        self.own.setdefault(short_id, {}).setdefault(example, embedding)
        if short_id not in self.lacking and self.version.lacking([short_id]):
            self.lacking.add(short_id)
            self.own_in_pool += short_id in self.pool_slots
            if short_id not in self.handed_on:
                self.unsent.add(short_id)

    def rank_after(self, block: Block) -> int:
        """Return the rank that taking a block would give, or 0 if it would be ignored."""
        version = self.version.versions.after(self.version, block)
        return version.rank if version else 0

    def take(self, block: Block) -> bool:
        """Let a block extend or replace the version, and say whether it could."""
        version = self.version.versions.after(self.version, block)
        if version:
            self._move_to(version)
        return version is not None

    def adopt(self, block: Block, rank: int) -> bool:
        """Take a block only if it makes the sender's own version, and that is the better one."""
        versions = self.version.versions
        for base in (self.version, versions.empty) if rank > self.version.rank else ():
            if (version := versions.after(base, block)) and version.rank == rank:
                self._move_to(version)
                return True
        return False

    def _move_to(self, version: Version) -> None:
        self.version, self.parent = version, None
        # Owners see what the new version lacks, and hand it on again.
        self._empty_pool()
        if self.own or self.sources:
            self.lacking, self.handed_on, self.sources = version.lacking(self.own), set(), {}
            self.unsent = set(self.lacking)

    def wanted_from(self, child: int, ids: list[int]) -> set[int]:
        """Return those of a child's examples that nobody else has brought, and await them.

        If the version has some of them, none is wanted: the child hands on again once it has that.
        """
        if len(wanted := self.version.lacking(ids)) < len(ids):
            return set()
        wanted -= self.pool_slots
        if self.version.versions.repairs:
            wanted -= self.handed_on
            wanted = {each for each in wanted if self.sources.setdefault(each, child) == child}
        return wanted

    def take_into_pool(self, block: Block, ids: set[int]) -> None:
        if len(self.pool_slots) + len(ids) > self._free_slots:
            return
        self.only_pooled = None if self.pool_slots else block
        self.pool_total = self.pool_total + block.total(self.version.codec, len(ids))
        self.pool_slots |= ids
        self.own_in_pool += len(ids & self.lacking)

    def note_handed_on(self, ids: set[int]) -> None:
        self.handed_on |= ids
        self.unsent -= ids

    def take_back(self, ids: list[int]) -> dict[int, list[int]]:
        """Note that the parent wants these examples again, and return those of each child."""
        by_child: dict[int, list[int]] = {}
        for each in ids:
            if each in self.handed_on and each in self.sources:
                by_child.setdefault(self.sources[each], []).append(each)
        self.handed_on.difference_update(ids)
        self.unsent |= self.lacking.intersection(ids)
        return by_child

    def publish(self) -> None:
        own = sorted(self.lacking - self.pool_slots)[: self._free_slots - len(self.pool_slots)]
        slots = self.version.slots_for(self.pool_slots.union(own))
        self.take(Block(pack(slots, self.version.versions.capacity), self._mean_with(own)))

    def hand_on(self) -> Block | None:
        """Return a block of the examples that the parent hasn't been sent yet, if there are any."""
        own = sorted((self.unsent - self.pool_slots).difference(self.sources))
        if not (own or self.pool_slots):
            return None
        if own or (block := self.only_pooled) is None:
            ids = pack(sorted(self.pool_slots.union(own)), self.version.versions.short_ids)
            block = Block(ids, self._mean_with(own))
        repairs = self.version.versions.repairs
        self.note_handed_on(self.pool_slots.union(own) if repairs else set(own))
        self._empty_pool()
        return block

    def _empty_pool(self) -> None:
        if self.pool_slots:
            self.pool_slots, self.pool_total, self.only_pooled = set(), 0.0, None
            self.own_in_pool = 0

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
