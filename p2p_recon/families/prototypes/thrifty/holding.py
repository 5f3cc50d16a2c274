"""What one `thrifty` peer holds of a class: a version, and examples that the version lacks.

Those examples go by short ids. These are longer than slots, so that blocks from different clients
hardly ever overlap by chance.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from p2p_recon.families.prototypes.thrifty.slots import pack
from p2p_recon.families.prototypes.thrifty.versions import Block, Floats, Version, Versions

_SAVED_AS_BLOCKS = PlainSerializer(lambda version: version.state)
_SHARED_AGAIN = PlainValidator(
    lambda state, info: info.context.setup.shared(Versions).restored(*state)
)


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
        self.note_handed_on(
            self.pool_slots.union(own) if self.version.versions.repairs else set(own)
        )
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


def known_in(holdings: dict[int, Holding]) -> list[int]:
    return [label for label, holding in holdings.items() if holding.version.count or holding.own]


def unpublished_in(holdings: dict[int, Holding]) -> list[int]:
    return [label for label, holding in holdings.items() if holding.unpublished]
