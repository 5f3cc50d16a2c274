"""The entries that the peers of a Host hold, stored once, and each peer's log of them."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core import messages as wire
from p2p_recon.core.codec import Codec
from p2p_recon.core.peer import PeerSetup
from p2p_recon.families.prototypes.entries import KEY_TYPE, Entry, Numbers, split_bodies
from p2p_recon.families.prototypes.sums import SecondMoments, Sums
from p2p_recon.families.prototypes.table import Prototypes

Mask: TypeAlias = NDArray[np.bool_]
Column = TypeVar("Column", bound=NDArray[Any])


class EntryStore:
    """This holds one copy of every entry that some peer of a Host holds, in columns.

    Each key gets a number when it is first heard of, so a peer's sets are masks, and a message's
    entries are one numpy batch. Numbers depend on which peers share the Host, so no output may.
    """

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.capacity = 0
        """This is the length of the columns. It grows by a quarter at a time."""
        self.keys = np.zeros(0, KEY_TYPE)
        self.vector_bytes, self.id_bytes = np.zeros((2, 0), np.int64)
        self.largest = 0
        """This is the size of the largest body, in bytes."""
        self.bodies = np.zeros(0, object)
        """An entry's body is empty until some peer has received it."""
        self.is_contested = np.zeros(0, np.bool_)
        """This marks each entry that has an example which another entry claims too."""
        self.has_contests = False
        self.entries: dict[int, Entry] = {}
        self.claimants: dict[int, dict[int, list[Entry]]] = {}
        """This lists the entries that claim each example, by class and id."""
        self._sorted_keys, self._sorted_numbers = np.zeros(0, KEY_TYPE), np.zeros(0, np.intp)
        self._sums: Sums | None = None

    @classmethod
    def of(cls, setup: PeerSetup) -> Self:
        return cls(setup.codec)

    def numbers(self, packed_keys: bytes) -> Numbers:
        keys = np.frombuffer(packed_keys, KEY_TYPE)
        places = self._sorted_keys.searchsorted(keys)
        found = self._sorted_keys.take(places, mode="clip") if self.capacity else ~keys
        if found.tobytes() != packed_keys:
            self._number(np.unique(keys[found != keys]))
            places = self._sorted_keys.searchsorted(keys)
        return self._sorted_numbers[places]

    def fitted(self, column: Column) -> Column:
        """Return the column, padded with zeros up to the capacity."""
        added = np.zeros(self.capacity - len(column), column.dtype)
        return np.concatenate([column, added])  # type: ignore[return-value]

    def _number(self, new_keys: NDArray[np.int64]) -> None:
        start = len(self._sorted_keys)
        if (end := start + len(new_keys)) > self.capacity:
            self.capacity = end + 16 + end // 4
            self.keys, self.is_contested = self.fitted(self.keys), self.fitted(self.is_contested)
            self.vector_bytes, self.id_bytes = map(self.fitted, (self.vector_bytes, self.id_bytes))
            self.bodies = self.fitted(self.bodies)
            self.bodies[start:] = b""
        self.keys[start:end] = new_keys
        order = new_keys.argsort()
        places = self._sorted_keys.searchsorted(new_keys[order])
        self._sorted_numbers = np.insert(self._sorted_numbers, places, start + order)
        self._sorted_keys = np.insert(self._sorted_keys, places, new_keys[order])

    def add(self, number: int, body: bytes) -> None:
        entry = self.entries[number] = Entry(number, int(self.keys[number]), body)
        self.bodies[number], self.largest = body, max(self.largest, len(body))
        self.vector_bytes[number] = sum(len(row.mean) for row in entry.rows) + len(entry.root)
        self.id_bytes[number] = sum(len(row.ids) for row in entry.rows)
        for label, example in entry.claims:
            claimants = self.claimants.setdefault(label, {}).setdefault(example, [])
            if claimants:
                self.is_contested[[number, claimants[0].number]] = self.has_contests = True
            claimants.append(entry)
        self._sums = None

    def state(self, only: Iterable[int] | None = None) -> list[Any]:
        """Return the whole numbering, and the bodies of all entries or of `only` these."""
        bodies = [(each, self.bodies[each]) for each in (self.entries if only is None else only)]
        return [self.keys[: len(self._sorted_keys)].tobytes(), bodies]

    def restore(self, state: list[Any]) -> None:
        self._number(np.frombuffer(state[0], KEY_TYPE))
        for number, body in state[1]:
            self.add(number, body)

    @property
    def sums(self) -> Sums:
        if self._sums is None:
            self._sums = Sums(list(self.entries.values()), self.claimants, self.codec)
        return self._sums

    @cached_property
    def moments(self) -> SecondMoments:
        return SecondMoments(self.entries, self.codec)


class Log:
    """A log records which of the store's entries one peer holds, and in what order they came.

    It only grows, and holds each key once. It holds an entry only once it has been given that
    entry's very bytes.
    """

    def __init__(self, store: EntryStore) -> None:
        self.store = self._shared = store
        self.size = self._counted_up_to = self._listed_up_to = 0
        self._classes: set[int] = set()
        self._counts: dict[int, int] = {}
        """These count each class's examples in the log, as far as `count` has read it."""
        self._is_counted = np.zeros(0, np.bool_)
        self._order, self._held = np.zeros(0, np.int32), np.zeros(0, np.bool_)

    def held(self) -> Mask:
        if len(self._held) < self.store.capacity:
            self._held = self.store.fitted(self._held)
            self._order = self.store.fitted(self._order)
        return self._held

    def between(self, start: int, end: int) -> Numbers:
        return self._order[start:end].astype(np.intp)

    def end_after(self, start: int, most: int) -> int:
        return min(self.size, start + most)

    def keys(self, numbers: Numbers) -> bytes:
        return self.store.keys[numbers].tobytes()

    def bodies(self, numbers: Numbers) -> bytes:
        return b"".join(self.store.bodies[numbers].tolist())

    def batches(self, numbers: Numbers, most_bytes: int) -> Iterable[Numbers]:
        """Split entries into batches whose vectors and ids fit in `most_bytes`."""
        if 0 < len(numbers) * self.store.largest <= most_bytes:
            return [numbers]
        sizes = (self.store.vector_bytes[numbers] + self.store.id_bytes[numbers]).tolist()
        places = wire.in_batches(range(len(sizes)), sizes.__getitem__, most_bytes)
        return (numbers[each[0] : each[-1] + 1] for each in places)

    def extend(self, keys: bytes, bodies: bytes) -> tuple[Numbers, int]:
        """Append entries, and return the new ones' numbers and the duplicates' size in bytes."""
        return self.append(self.numbers_of_entries(keys, bodies))

    def numbers_of_entries(self, keys: bytes, bodies: bytes) -> Numbers:
        """Return the numbers of entries that have arrived, once the store has their bodies."""
        numbers = self.store.numbers(keys)
        if self.bodies(numbers) != bodies:
            self._enter(numbers, bodies)
        return numbers

    def append(self, numbers: Numbers) -> tuple[Numbers, int]:
        """Extend the log by entries whose bodies are in the store."""
        new, held, duplicate_bytes = numbers, self.held(), 0
        if 1 in (is_old := held[numbers]).tobytes():  # This is quicker than `any`.
            old, new = numbers[is_old], numbers[~is_old]
            sizes = self.store.vector_bytes[old] + self.store.id_bytes[old]
            duplicate_bytes = sum(sizes.tolist())
        held[new] = True
        start, self.size = self.size, self.size + len(new)
        self._order[start : self.size] = new
        return new, duplicate_bytes

    def _enter(self, numbers: Numbers, bodies: bytes) -> None:
        held, given = self.held(), zip(numbers.tolist(), split_bodies(bodies), strict=True)
        new = [(number, body) for number, body in given if not held[number]]
        if any(self.store.bodies[number] not in (b"", body) for number, body in new):
            # Two holders' patches can differ in their last bits. This peer keeps the one it got.
            self._use_own_store(self.store.state(self.between(0, self.size).tolist()))
        for number, body in new:
            if number not in self.store.entries:
                self.store.add(number, body)

    def _use_own_store(self, state: list[Any]) -> None:
        self.store = EntryStore(self.store.codec)
        self.store.restore(state)

    def claims(self, label: int, example: int) -> int:
        held, of_class = self.held(), self.store.claimants.get(label, {})
        return sum(1 for entry in of_class.get(example, ()) if held[entry.number])

    def count(self, label: int) -> int:
        store, counts = self.store, self._counts
        if len(self._is_counted) < store.capacity:
            self._is_counted = store.fitted(self._is_counted)
        for number in self.between(self._counted_up_to, self.size).tolist():
            is_contested = store.is_contested[number]
            for claimed, example in store.entries[number].claims:
                rivals = store.claimants[claimed][example] if is_contested else ()
                if not (rivals and any(self._is_counted[entry.number] for entry in rivals)):
                    counts[claimed] = counts.get(claimed, 0) + 1
            self._is_counted[number] = True
        self._counted_up_to = self.size
        return counts.get(label, 0)

    def classes(self) -> set[int]:
        entries = self.store.entries
        for number in self.between(self._listed_up_to, self.size).tolist():
            self._classes |= entries[number].labels
        self._listed_up_to = self.size
        return self._classes

    def prototypes(self, is_robust: bool = False, with_scatter: bool = False) -> Prototypes:
        moments = self.store.moments if with_scatter else None
        return self.store.sums.prototypes(self.held().tobytes(), is_robust, moments)

    def contributions(self) -> Prototypes:
        return self.store.sums.contributions(self.held())

    def state(self) -> list[Any]:
        """Return the log's order, and its store only if that is a private copy of the Host's."""
        own = None if self.store is self._shared else self.store.state()
        return [self._order[: self.size].astype("<i4").tobytes(), own]

    def restore(self, state: list[Any]) -> None:
        order = np.frombuffer(state[0], "<i4")
        if state[1] is not None:
            self._use_own_store(state[1])
        self.held()[order] = True
        self._order[: len(order)], self.size = order, len(order)
