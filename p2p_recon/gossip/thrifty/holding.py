"""What one peer holds of one class.

Invariants:
- The version is a plain mean of one example for each of its slots. It changes only by adding a
  block that shares no slot with it, or by giving way to one that outranks it. So its rank rises.
- The pool is a plain sum too, and shares no slot with the version.
- The parent held this very rank before we did, in the present contact. So following parents never
  leads in a circle.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from p2p_recon.arrays import Floats
from p2p_recon.gossip.codec import Codec
from p2p_recon.gossip.thrifty.slots import (
    MARKS,
    most_slot_bytes,
    pack_slots,
    rank_of,
    slot_of,
    slots_in,
    unpack_slots,
)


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


_NO_BLOCK = Block(b"", b"")


@dataclass(slots=True, eq=False)
class Holding:
    codec: Codec
    slots: int = 0
    rank: int = 0
    total: Floats | float = 0.0
    """The sum of the version's examples."""
    last: Block = _NO_BLOCK
    base_rank: int = 0
    """The last block made the version out of this rank."""
    parent: int | None = None
    own: dict[int, dict[int, Floats]] = field(default_factory=dict)
    """By slot and id. They are kept, since a rival version that wins may lack them."""
    own_slots: int = 0
    handed_on: int = 0
    """The own slots that went to the parent since the version last changed."""
    pool_slots: int = 0
    """Of what others have handed on to this peer."""
    pool_total: Floats | float = 0.0
    only_pooled: Block | None = None
    """If the pool is one block, which can then be relayed without being rounded again."""

    @property
    def count(self) -> int:
        return self.rank // MARKS

    @property
    def size(self) -> int:
        """The most bytes of a block of it."""
        return self.codec.size + most_slot_bytes(self.count)

    @property
    def unpublished(self) -> int:
        """The slots that this peer could add to the version."""
        return (self.own_slots | self.pool_slots) & ~self.slots

    def see(self, example: int, embedding: Floats) -> None:
        slot = slot_of(example)
        self.own.setdefault(slot, {}).setdefault(example, embedding)
        self.own_slots |= 1 << slot

    def take(self, block: Block) -> bool:
        """Let a block extend or replace the version, and say whether it could."""
        slots = block.slots
        if not slots & self.slots:
            self.base_rank, self.slots = self.rank, self.slots | slots
            self.total = self.total + block.total(self.codec)
        elif rank_of(slots) > self.rank:
            self.base_rank, self.slots, self.total = 0, slots, block.total(self.codec)
        else:
            return False
        self.rank, self.last, self.parent = rank_of(self.slots), block, None
        # Owners see what the new version lacks, and hand it on again.
        self._empty_pool()
        self.handed_on = 0
        return True

    def take_into_pool(self, block: Block) -> bool:
        if block.slots & (self.slots | self.pool_slots):
            return False
        self.only_pooled = None if self.pool_slots else block
        self.pool_total = self.pool_total + block.total(self.codec)
        self.pool_slots |= block.slots
        return True

    def publish(self) -> None:
        self.take(self._pool_with(self.unpublished & ~self.pool_slots))

    def hand_on(self) -> Block | None:
        """What the parent hasn't been sent yet."""
        own = self.unpublished & ~self.pool_slots & ~self.handed_on
        if not (own or self.pool_slots):
            return None
        block = self._pool_with(own)
        self.handed_on |= own
        self._empty_pool()
        return block

    def block_for(self, rank: int) -> Block:
        """The last block for a peer that is one behind or a rival, or else the whole version."""
        if not self.base_rank or rank == self.base_rank or rank // MARKS == self.count:
            return self.last
        return Block(pack_slots(self.slots), self.codec.encode(np.divide(self.total, self.count)))

    def _empty_pool(self) -> None:
        self.pool_slots, self.pool_total, self.only_pooled = 0, 0.0, None

    def _pool_with(self, own: int) -> Block:
        if self.only_pooled and not own:
            return self.only_pooled
        firsts = (next(iter(self.own[slot].values())) for slot in slots_in(own))
        slots, total = self.pool_slots | own, self._sum(self.pool_total, firsts)
        return Block(pack_slots(slots), self.codec.encode(total / slots.bit_count()))

    def _sum(self, total: Floats | float, embeddings: Iterable[Floats]) -> Floats:
        return sum(embeddings, total + np.zeros(self.codec.dimension))

    def row(self) -> tuple[Floats, int]:
        """The mean and the count to predict with: the version, and own examples that it lacks."""
        lacking = slots_in(self.own_slots & ~self.slots)
        own = [embedding for slot in lacking for embedding in self.own[slot].values()]
        return self._sum(self.total, own) / (self.count + len(own)), self.count + len(own)

    def state(self) -> list[Any]:
        seen = (each for in_slot in self.own.values() for each in in_slot.items())
        own = [[example, embedding.astype("<f4").tobytes()] for example, embedding in seen]
        sets = map(pack_slots, (self.slots, self.pool_slots, self.handed_on))
        totals = (np.asarray(each, "<f8").tobytes() for each in (self.total, self.pool_total))
        return [*sets, *totals, self.last, self.only_pooled, self.base_rank, self.parent, own]

    def restore(self, state: list[Any]) -> None:
        self.slots, self.pool_slots, self.handed_on = map(unpack_slots, state[:3])
        self.total, self.pool_total = (np.frombuffer(each, "<f8") for each in state[3:5])
        last, only_pooled, self.base_rank, self.parent, own = state[5:]
        self.rank = rank_of(self.slots) if self.slots else 0
        self.last, self.only_pooled = Block(*last), only_pooled and Block(*only_pooled)
        for example, embedding in own:
            self.see(example, np.frombuffer(embedding, "<f4"))


class Holdings(dict[int, Holding]):
    """By class. One that is looked up for the first time is empty."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    def __missing__(self, label: int) -> Holding:
        return self.setdefault(label, Holding(self.codec))
