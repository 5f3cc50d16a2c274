"""A log whose entries can become void: by a withdrawal, by newer means, or by their age.

Invariants:
- It holds no void entry, nor anything that was worked out from one.
- Whatever voids an entry stays until that entry is too old as well, or until something later voids
  as much. So a void entry never comes back, and the log depends on no order of arrival.
- Nothing is indexed by class or by client, which may be any numbers below 2⁵³.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from heapq import heappop, heappush

from p2p_recon.core import messages as wire
from p2p_recon.core.arrays import Floats
from p2p_recon.core.peer import PeerSetup
from p2p_recon.core.retraction import Retraction
from p2p_recon.core.state import State
from p2p_recon.families.prototypes.entries import Key
from p2p_recon.families.prototypes.revisable.entries import BODIES, Entry, Record, Withdrawal
from p2p_recon.families.prototypes.revisable.merging import ClassMean, Merger
from p2p_recon.families.prototypes.table import Prototypes


class RevisableLog:
    def __init__(self, setup: PeerSetup, is_robust: bool = False) -> None:
        self._setup, self._is_robust, self._merger = setup, is_robust, setup.shared(Merger)
        self.entries: dict[Key, Entry] = {}
        self.size = 0
        """This counts the entries that were ever added, so it is the next one's position."""
        self.positions: dict[Key, int] = {}
        self._order: list[Key] = []
        self._by_class: dict[int, set[Entry]] = {}
        self._by_origin: dict[int | None, set[Entry]] = {}
        self._with_batches: set[Entry] = set()
        """A long stream is mostly singles, which a search for batches must not go through."""

        self._forgotten_us = -1
        """Entries up to this time are void."""
        self._by_age: list[tuple[int, Key]] = []
        self._least_ranks: dict[int | None, int] = {}
        self._withdrawn_us: dict[int, int] = {}
        """This holds when each id was last withdrawn."""

        self._table: Prototypes | None = None
        self._class_means: dict[int, ClassMean] = {}
        self._moments: list[Floats] = []

    def read(self, body: bytes) -> Entry:
        return self._merger.entry(body)

    def add(self, entry: Entry) -> bool:
        """Add an entry and drop all that it voids. Return false if it is void, or held already."""
        if entry.key in self.entries or self._is_void(entry):
            return False
        self._insert(entry, self.size)
        self.size += 1
        if entry.supersedes or entry.withdrawn:
            suspects = self._by_origin[entry.origin] if entry.supersedes else self.entries.values()
            for void in sorted(filter(self._is_void, suspects), key=lambda each: each.key):
                self._drop(void)
        return True

    def write(self, record: Record) -> bool:
        return self.add(self.read(BODIES.encode(record)))

    def withdraw(self, retraction: Retraction) -> None:
        if retraction.client is not None:
            self.write(Withdrawal(retraction.client, retraction.time_us, b""))
        if ids := wire.pack_ids(sorted(set(retraction.ids))):
            self.write(Withdrawal(None, retraction.time_us, ids))

    def has_heard(self, retraction: Retraction) -> bool:
        """Say whether all that a retraction voids is void here."""
        time_us, client, ids = retraction
        return time_us <= self._forgotten_us or (
            (client is None or self._least_ranks.get(client, 0) > 2 * time_us)
            and all(self._withdrawn_us.get(each, -1) >= time_us for each in ids)
        )

    def holds_any_of(self, retraction: Retraction) -> bool:
        time_us, client, ids = retraction
        if self.has_heard(retraction):
            return False
        named = frozenset(ids)
        earlier = (each for each in self.entries.values() if each.rows and each.time_us <= time_us)
        return any(each.origin == client or not named.isdisjoint(each.ids) for each in earlier)

    def expire(self, now_us: int) -> None:
        if self._setup.forget_after_us is None:
            return
        self._forgotten_us = max(self._forgotten_us, now_us - self._setup.forget_after_us)
        while self._by_age and self._by_age[0][0] <= self._forgotten_us:
            if entry := self.entries.get(heappop(self._by_age)[1]):
                self._drop(entry)

    def _is_void(self, entry: Entry) -> bool:
        time_us, withdrawn_us = entry.time_us, self._withdrawn_us
        if time_us <= self._forgotten_us or entry.rank < self._least_ranks.get(entry.origin, 0):
            return True
        if entry.withdrawn:
            return all(withdrawn_us.get(each, -1) > time_us for each in entry.withdrawn)
        if not withdrawn_us or withdrawn_us.keys().isdisjoint(entry.ids):
            return False
        return any(withdrawn_us.get(each, -1) >= time_us for each in entry.ids)

    def _insert(self, entry: Entry, position: int) -> None:
        self.entries[entry.key], self.positions[entry.key] = entry, position
        self._order.append(entry.key)
        self._by_origin.setdefault(entry.origin, set()).add(entry)
        if entry.batched:
            self._with_batches.add(entry)
        for label in entry.rows:
            self._by_class.setdefault(label, set()).add(entry)
            self._class_means.pop(label, None)
            self._table = None
        if self._setup.forget_after_us is not None:
            heappush(self._by_age, (entry.time_us, entry.key))
        if entry.supersedes:
            self._least_ranks[entry.origin] = entry.rank
        for each in entry.withdrawn:
            self._withdrawn_us[each] = max(entry.time_us, self._withdrawn_us.get(each, -1))

    def _drop(self, entry: Entry) -> None:
        del self._order[self._index(self.positions[entry.key])]
        del self.entries[entry.key], self.positions[entry.key]
        self._with_batches.discard(entry)
        self._by_origin[entry.origin].remove(entry)
        if not self._by_origin[entry.origin]:
            del self._by_origin[entry.origin]
        for label in entry.rows:
            self._by_class[label].remove(entry)
            if not self._by_class[label]:
                del self._by_class[label]
            self._class_means.pop(label, None)
            self._table, self._moments = None, []
        # What the entry has voided is still its own doing only if it goes by age.
        if entry.supersedes and self._least_ranks.get(entry.origin) == entry.rank:
            del self._least_ranks[entry.origin]
        for each in entry.withdrawn:
            if self._withdrawn_us.get(each) == entry.time_us:
                del self._withdrawn_us[each]

    def _index(self, position: int) -> int:
        return bisect_left(self._order, position, key=self.positions.__getitem__)

    def between(self, start: int, end: int) -> list[Key]:
        """Return the keys that are left between two positions, in order."""
        return self._order[self._index(start) : self._index(end)]

    def end_after(self, start: int, most: int) -> int:
        """Return the last position that has at most so many entries between `start` and it."""
        beyond = self._index(start) + most
        return self.positions[self._order[beyond]] if beyond < len(self._order) else self.size

    def batched(self, label: int, ids: Collection[int]) -> Iterator[tuple[Entry, int]]:
        """Give, in no order, each entry that has one of these examples in a batch, with its id."""
        wanted = frozenset(ids)
        for entry in self._by_class.get(label, set()) & self._with_batches:
            if not wanted.isdisjoint(entry.ids):
                shared = wanted & entry.ids
                yield from ((entry, each) for each in shared if (label, each) in entry.batched)

    def classes(self) -> set[int]:
        return set(self._by_class)

    def prototypes(self) -> Prototypes:
        if self._table is None:
            for label in self._by_class.keys() - self._class_means.keys():
                self._class_means[label] = self._merger.class_mean(label, self._by_class[label])
            classes = [self._class_means[label] for label in sorted(self._by_class)]
            self._table = self._merger.table(classes, self._is_robust, self._keep_moments)
        return self._table

    def _keep_moments(self) -> list[Floats]:
        """Return the parts of the second moments, which the Host shares while a log keeps them."""
        self._moments = self._merger.moments(self.entries.values())
        return self._moments

    def state(self) -> State:
        entries = [(self.positions[key], entry.body) for key, entry in self.entries.items()]
        return {"entries": entries, "size": self.size, "forgotten_us": self._forgotten_us}

    def restore(self, state: State) -> None:
        self.size, self._forgotten_us = state["size"], state["forgotten_us"]
        for position, body in state["entries"]:
            self._insert(self.read(body), position)
