"""One copy of every entry that some peer of a Host holds, in columns.

Each key gets a number when it is first heard of, so a peer's sets are masks, and a message's
entries are one numpy batch. Numbers depend on which peers share the Host, so no output may.
"""

from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from p2p_recon.gossip.codec import Codec
from p2p_recon.gossip.log.entries import KEY_TYPE, Entry
from p2p_recon.gossip.log.sums import Sums

Numbers: TypeAlias = NDArray[np.signedinteger[Any]]
Mask: TypeAlias = NDArray[np.bool_]
Column = TypeVar("Column", bound=NDArray[Any])


class Catalogue:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.capacity = 0
        """The length of the columns. It grows by a quarter at a time."""
        self.keys = np.zeros(0, KEY_TYPE)
        self.vector_bytes, self.id_bytes = np.zeros((2, 0), np.int64)
        self.largest = 0
        """The most bytes of any body."""
        self.bodies = np.zeros(0, object)
        """Empty until some peer has received it."""
        self.is_contested = np.zeros(0, np.bool_)
        """Whether another entry claims one of its examples."""
        self.has_contests = False
        self.entries: dict[int, Entry] = {}
        self.claimants: dict[int, dict[int, list[Entry]]] = {}
        """By class and id, the entries that claim an example."""
        self._sorted_keys, self._sorted_numbers = np.zeros(0, KEY_TYPE), np.zeros(0, np.intp)
        self._sums: Sums | None = None

    def numbers(self, packed_keys: bytes) -> Numbers:
        keys = np.frombuffer(packed_keys, KEY_TYPE)
        places = self._sorted_keys.searchsorted(keys)
        found = self._sorted_keys.take(places, mode="clip") if self.capacity else ~keys
        if found.tobytes() != packed_keys:
            self._number(np.unique(keys[found != keys]))
            places = self._sorted_keys.searchsorted(keys)
        return self._sorted_numbers[places]

    def fitted(self, column: Column) -> Column:
        """With zeros added up to the capacity."""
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
        merged = np.append(self._sorted_numbers, np.arange(start, end))
        self._sorted_numbers = merged[self.keys[merged].argsort(kind="stable")]
        self._sorted_keys = self.keys[self._sorted_numbers]

    def add(self, number: int, body: bytes) -> None:
        entry = self.entries[number] = Entry(number, int(self.keys[number]), body)
        self.bodies[number], self.largest = body, max(self.largest, len(body))
        self.vector_bytes[number] = sum(len(row.vector) for row in entry.rows)
        self.id_bytes[number] = sum(len(row.ids) for row in entry.rows)
        for label, example in entry.claims:
            claimants = self.claimants.setdefault(label, {}).setdefault(example, [])
            if claimants:
                self.is_contested[[number, claimants[0].number]] = self.has_contests = True
            claimants.append(entry)
        self._sums = None

    def copy_with(self, numbers: Numbers) -> Self:
        """The same numbering, and only these entries."""
        copy = type(self)(self.codec)
        copy._number(self.keys[: len(self._sorted_keys)])
        for number in numbers.tolist():
            copy.add(number, self.bodies[number])
        return copy

    def state(self) -> list[Any]:
        bodies = [(number, self.bodies[number]) for number in self.entries]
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
