"""What `thrifty` keeps: sets of short example ids, blocks, and the versions that blocks make.

An example has the same slot everywhere, and a mean holds at most one example per slot. So sets that
share no slot share no example. Two examples with one slot cost one of them, never a double count.
A set of slots is a bitmap in an integer, and Rice-coded gaps on the wire.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated, NamedTuple

import numpy as np
import xxhash
from pydantic import PlainSerializer, PlainValidator

from p2p_recon.core.arrays import Floats
from p2p_recon.core.codec import Codec
from p2p_recon.core.peer import PeerSetup

SLOTS, MOST_SLOTS = 4096, 65_536
"""A class has this many slots by default, and at most. The code's width must fit in four bits."""
MARKS = 128


def slot_of(example: int, capacity: int = SLOTS) -> int:
    return example % capacity


def slots_in(slots: int) -> Iterator[int]:
    while slots:
        lowest = slots & -slots
        yield lowest.bit_length() - 1
        slots ^= lowest


def rank_of(slots: int) -> int:
    """Rank a set by its size, and among sets of one size by a mark that hashes it."""
    bitmap = slots.to_bytes(-(-max(SLOTS, slots.bit_length()) // 8), "little")
    mark = xxhash.xxh3_64_intdigest(bitmap) % MARKS
    return slots.bit_count() * MARKS + mark


@lru_cache(maxsize=65_536)  # A fleet stores each rank many times, and so holds one object for it.
def rank_from(count: int, mark: int) -> int:
    return count * MARKS + mark


def pack_slots(slots: int, capacity: int = SLOTS) -> bytes:
    """Rice-code a set: four bits of width, then each gap's high part in unary and its low bits."""
    width = min(15, max(0, (capacity // (slots.bit_count() + 1)).bit_length() - 1))
    bits, last = [f"{width:04b}"], -1
    for slot in slots_in(slots):
        high, low = divmod(slot - last - 1, 1 << width)
        bits.append("1" * high + f"{low:0{width + 1}b}")
        last = slot
    text = "".join(bits)
    size = -(-len(text) // 8)
    return int(text.ljust(8 * size, "1"), 2).to_bytes(size)


def most_slot_bytes(count: int, capacity: int = SLOTS) -> int:
    return min((2 if capacity <= SLOTS else 3) * count, capacity // 4) + 1


@lru_cache(maxsize=4096)  # Every peer of a Host reads the same bytes at about the same time.
def unpack_slots(packed: bytes) -> int:
    text = f"{int.from_bytes(packed):0{8 * len(packed)}b}"
    width, start = int(text[:4], 2), 4
    slots, slot = 0, -1
    while (zero := text.find("0", start)) >= 0:
        end = zero + 1 + width
        slot += 1 + ((zero - start) << width) + int(text[zero:end], 2)
        slots, start = slots | 1 << slot, end
    return slots


def capacity_of(setup: PeerSetup) -> int:
    return getattr(setup.options, "slots", SLOTS)


def are_slots(packed: bytes, setup: PeerSetup) -> bool:
    """Say whether these bytes from a message are a set that `unpack_slots` can read."""
    capacity = capacity_of(setup)
    if not 0 < len(packed) <= most_slot_bytes(capacity, capacity):
        return False
    if 1 << (packed[0] >> 4) > capacity:
        return False
    slots = unpack_slots.__wrapped__(packed)
    return 0 < slots < 1 << capacity and pack_slots(slots, capacity) == packed


_MOST_REMEMBERED_BYTES = 100_000_000


class Block(NamedTuple):
    """This is the mean of some examples, as it travels."""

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
    """A version is a plain mean of one example per slot. It never changes, so peers share it.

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
        self.last_count = last.slots.bit_count() if slots else 0
        self.size = codec.size + most_slot_bytes(self.count, versions.capacity)
        """A block of this version takes at most this many bytes."""

    @cached_property
    def mean(self) -> Floats:
        mean: Floats = np.divide(self.total, self.count)
        return mean

    @cached_property
    def state(self) -> tuple[bytes, bytes, bytes, bytes, int]:
        total = np.asarray(self.total, "<f8").tobytes()
        return pack_slots(self.slots, self.versions.capacity), total, *self.last, self.base_rank

    def block_for(self, rank: int) -> Block:
        """Return the last block for a peer that is one behind or a rival, or else the whole."""
        if not self.base_rank or rank == self.base_rank or rank // MARKS == self.count:
            return self.last
        return self._whole

    @cached_property
    def _whole(self) -> Block:
        return Block(pack_slots(self.slots, self.versions.capacity), self.codec.encode(self.mean))


class Versions:
    """This works out what a block makes of a version, once for all the peers that ask."""

    def __init__(self, codec: Codec) -> None:
        self.codec, self.capacity = codec, SLOTS
        self.empty = Version(self, 0, 0.0, Block(b"", b""), 0)
        most = _MOST_REMEMBERED_BYTES // (2_000 + 24 * codec.dimension)
        self.after = lru_cache(most)(self._after)
        self.restored = lru_cache(most)(self._restored)

    def _restored(
        self, slots: bytes, total: bytes, last_slots: bytes, mean: bytes, base_rank: int
    ) -> Version:
        last = Block(last_slots, mean)
        return Version(self, unpack_slots(slots), np.frombuffer(total, "<f8"), last, base_rank)

    def _after(self, old: Version, block: Block) -> Version | None:
        slots = block.slots
        if not slots & old.slots:
            total = old.total + block.total(self.codec)
            return Version(self, old.slots | slots, total, block, old.rank)
        return self.after(self.empty, block) if rank_of(slots) > old.rank else None


_SAVED_AS_BLOCKS = PlainSerializer(lambda version: version.state)
_SHARED_AGAIN = PlainValidator(
    lambda state, info: info.context.setup.shared(Versions).restored(*state)
)


@dataclass(slots=True, eq=False)
class Holding:
    """This holds what one peer holds of one class.

    Invariants:
    - The pool is a plain sum, and shares no slot with the version.
    - The parent held this very rank before we did, in the present contact. So following parents
      never leads in a circle.
    """

    version: Annotated[Version, _SAVED_AS_BLOCKS, _SHARED_AGAIN]
    best_offer: int = 0
    """No neighbour offers a higher rank."""
    parent: int | None = None
    own: dict[int, dict[int, Floats]] = field(default_factory=dict)
    """The client's own embeddings are kept by slot and id, since a winning rival may lack them."""
    own_slots: int = 0
    handed_on: int = 0
    """These slots of the client's own have gone to the parent since the version last changed."""
    pool_slots: int = 0
    """These are the slots of the examples that others have handed on to this peer."""
    pool_total: Floats | float = 0.0
    only_pooled: Block | None = None
    """This is set if the pool is one block, which can then be relayed without rounding it again."""

    @property
    def unpublished(self) -> int:
        """Return the slots that this peer could add to the version."""
        return (self.own_slots | self.pool_slots) & ~self.version.slots

    def see(self, example: int, embedding: Floats) -> None:
        slot = slot_of(example, self.version.versions.capacity)
        self.own.setdefault(slot, {}).setdefault(example, embedding)
        self.own_slots |= 1 << slot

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
        self.handed_on = 0
        return True

    def take_into_pool(self, block: Block) -> bool:
        if block.slots & (self.version.slots | self.pool_slots):
            return False
        self.only_pooled = None if self.pool_slots else block
        self.pool_total = self.pool_total + block.total(self.version.codec)
        self.pool_slots |= block.slots
        return True

    def publish(self) -> None:
        self.take(self._pool_with(self.unpublished & ~self.pool_slots))

    def hand_on(self) -> Block | None:
        """Return a block of the examples that the parent hasn't been sent yet, if there are any."""
        own = self.unpublished & ~self.pool_slots & ~self.handed_on
        if not (own or self.pool_slots):
            return None
        block = self._pool_with(own)
        self.handed_on |= own
        self._empty_pool()
        return block

    def _empty_pool(self) -> None:
        self.pool_slots, self.pool_total, self.only_pooled = 0, 0.0, None

    def _pool_with(self, own: int) -> Block:
        if self.only_pooled and not own:
            return self.only_pooled
        firsts = (next(iter(self.own[slot].values())) for slot in slots_in(own))
        slots, total = self.pool_slots | own, self._sum(self.pool_total, firsts)
        mean = self.version.codec.encode(total / slots.bit_count())
        return Block(pack_slots(slots, self.version.versions.capacity), mean)

    def _sum(self, total: Floats | float, embeddings: Iterable[Floats]) -> Floats:
        return sum(embeddings, total + np.zeros(self.version.codec.dimension))

    def row(self) -> tuple[Floats, int]:
        """Return the mean and count to predict with: the version plus own examples it lacks."""
        version = self.version
        if not (self.own_slots and (lacking := self.own_slots & ~version.slots)):
            return version.mean, version.count
        own = [embedding for slot in slots_in(lacking) for embedding in self.own[slot].values()]
        count = version.count + len(own)
        return self._sum(version.total, own) / count, count


class Holdings(dict[int, Holding]):
    """This maps each class to a peer's holding, which is empty when it is first looked up."""

    __slots__ = ("_versions",)

    def __init__(self, versions: Versions) -> None:
        self._versions = versions

    def __missing__(self, label: int) -> Holding:
        return self.setdefault(label, Holding(self._versions.empty))
