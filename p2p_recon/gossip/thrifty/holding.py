"""What one peer holds of one class.

Invariants:
- The pool is a plain sum, and shares no slot with the version.
- The parent held this very rank before we did, in the present contact. So following parents never
  leads in a circle.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.gossip.thrifty.slots import pack_slots, slot_of, slots_in, unpack_slots
from p2p_recon.gossip.thrifty.version import Block, Version, Versions


@dataclass(slots=True, eq=False)
class Holding:
    versions: Versions
    version: Version
    best_offer: int = 0
    """No neighbour offers a higher rank."""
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
    def unpublished(self) -> int:
        """The slots that this peer could add to the version."""
        return (self.own_slots | self.pool_slots) & ~self.version.slots

    def see(self, example: int, embedding: Floats) -> None:
        slot = slot_of(example)
        self.own.setdefault(slot, {}).setdefault(example, embedding)
        self.own_slots |= 1 << slot

    def take(self, block: Block) -> bool:
        """Let a block extend or replace the version, and say whether it could."""
        version = self.versions.after(self.version, block)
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
        self.pool_total = self.pool_total + block.total(self.versions.codec)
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

    def _empty_pool(self) -> None:
        self.pool_slots, self.pool_total, self.only_pooled = 0, 0.0, None

    def _pool_with(self, own: int) -> Block:
        if self.only_pooled and not own:
            return self.only_pooled
        firsts = (next(iter(self.own[slot].values())) for slot in slots_in(own))
        slots, total = self.pool_slots | own, self._sum(self.pool_total, firsts)
        return Block(pack_slots(slots), self.versions.codec.encode(total / slots.bit_count()))

    def _sum(self, total: Floats | float, embeddings: Iterable[Floats]) -> Floats:
        return sum(embeddings, total + np.zeros(self.versions.codec.dimension))

    def row(self) -> tuple[Floats, int]:
        """The mean and the count to predict with: the version, and own examples that it lacks."""
        version = self.version
        if not (self.own_slots and (lacking := self.own_slots & ~version.slots)):
            return version.mean, version.count
        own = [embedding for slot in slots_in(lacking) for embedding in self.own[slot].values()]
        count = version.count + len(own)
        return self._sum(version.total, own) / count, count

    def state(self) -> list[Any]:
        seen = (each for in_slot in self.own.values() for each in in_slot.items())
        own = [[example, embedding.astype("<f4").tobytes()] for example, embedding in seen]
        pool = self.pool_slots and (
            pack_slots(self.pool_slots),
            np.asarray(self.pool_total, "<f8").tobytes(),
            self.only_pooled,
        )
        handed_on = self.handed_on and pack_slots(self.handed_on)
        return [self.version.state, self.best_offer, self.parent, own, handed_on, pool]

    def restore(self, state: list[Any]) -> None:
        version, self.best_offer, self.parent, own, handed_on, pool = state
        self.version = self.versions.restored(*version)
        self.handed_on = handed_on and unpack_slots(handed_on)
        if pool:
            self.pool_slots, self.pool_total = unpack_slots(pool[0]), np.frombuffer(pool[1], "<f8")
            self.only_pooled = pool[2] and Block(*pool[2])
        for example, embedding in own:
            self.see(example, np.frombuffer(embedding, "<f4"))


class Holdings(dict[int, Holding]):
    """By class. One that is looked up for the first time is empty."""

    __slots__ = ("_versions",)

    def __init__(self, versions: Versions) -> None:
        self._versions = versions

    def __missing__(self, label: int) -> Holding:
        return self.setdefault(label, Holding(self._versions, self._versions.empty))
