"""One peer's log: which of a catalogue's entries it holds, and in what order they came.

Invariants:
- The log only grows, and holds each key once.
- It holds an entry only once it has been given that entry's very bytes.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from p2p_recon.gossip import wire
from p2p_recon.gossip.log.catalogue import Catalogue, Mask, Numbers
from p2p_recon.gossip.log.entries import split_bodies
from p2p_recon.prototypes.means import Prototypes


class Log:
    __slots__ = ("_held", "_order", "_shared", "catalogue", "size")

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = self._shared = catalogue
        self.size = 0
        self._order, self._held = np.zeros(0, np.int32), np.zeros(0, np.bool_)

    def held(self) -> Mask:
        if len(self._held) < self.catalogue.capacity:
            self._held = self.catalogue.fitted(self._held)
            self._order = self.catalogue.fitted(self._order)
        return self._held

    def between(self, start: int, end: int) -> Numbers:
        return self._order[start:end].astype(np.intp)

    def keys(self, numbers: Numbers) -> bytes:
        return self.catalogue.keys[numbers].tobytes()

    def bodies(self, numbers: Numbers) -> bytes:
        return b"".join(self.catalogue.bodies[numbers].tolist())

    def batches(self, numbers: Numbers, most_bytes: int) -> Iterable[Numbers]:
        """Cut wherever their vectors and ids would pass a size."""
        if 0 < len(numbers) * self.catalogue.largest <= most_bytes:
            return [numbers]
        sizes = (self.catalogue.vector_bytes[numbers] + self.catalogue.id_bytes[numbers]).tolist()
        places = wire.in_batches(range(len(sizes)), sizes.__getitem__, most_bytes)
        return (numbers[each[0] : each[-1] + 1] for each in places)

    def extend(self, keys: bytes, bodies: bytes) -> tuple[Numbers, int]:
        """Return the entries that were new, and the size of the others."""
        new = numbers = self.catalogue.numbers(keys)
        if self.bodies(numbers) != bodies:
            self._enter(numbers, bodies)
        held, duplicate_bytes = self.held(), 0
        if 1 in (is_old := held[numbers]).tobytes():  # Quicker than `any`.
            old, new = numbers[is_old], numbers[~is_old]
            sizes = self.catalogue.vector_bytes[old] + self.catalogue.id_bytes[old]
            duplicate_bytes = sum(sizes.tolist())
        held[new] = True
        start, self.size = self.size, self.size + len(new)
        self._order[start : self.size] = new
        return new, duplicate_bytes

    def _enter(self, numbers: Numbers, bodies: bytes) -> None:
        """Put into the catalogue what it lacks of these."""
        held, given = self.held(), zip(numbers.tolist(), split_bodies(bodies), strict=True)
        new = [(number, body) for number, body in given if not held[number]]
        if any(self.catalogue.bodies[number] not in (b"", body) for number, body in new):
            # Two holders' patches can differ in their last bits. This peer keeps the one it got.
            self.catalogue = self.catalogue.copy_with(self.between(0, self.size))
        for number, body in new:
            if number not in self.catalogue.entries:
                self.catalogue.add(number, body)

    def claims(self, label: int, example: int) -> int:
        held, of_class = self.held(), self.catalogue.claimants.get(label, {})
        return sum(1 for entry in of_class.get(example, ()) if held[entry.number])

    def count(self, label: int) -> int:
        return sum(self._are_claimed(label))

    def classes_known(self) -> int:
        return sum(any(self._are_claimed(label)) for label in self.catalogue.claimants)

    def _are_claimed(self, label: int) -> Iterable[bool]:
        held, of_class = self.held(), self.catalogue.claimants.get(label, {})
        return (any(held[entry.number] for entry in each) for each in of_class.values())

    def prototypes(self, is_robust: bool = False) -> Prototypes:
        return self.catalogue.sums.prototypes(self.held().tobytes(), is_robust)

    def contributions(self) -> Prototypes:
        return self.catalogue.sums.contributions(self.held())

    def state(self) -> list[Any]:
        """It refers to the Host's catalogue, unless this log has had to copy that."""
        own = None if self.catalogue is self._shared else self.catalogue.state()
        return [self._order[: self.size].astype("<i4").tobytes(), own]

    def restore(self, state: list[Any]) -> None:
        order = np.frombuffer(state[0], "<i4")
        if state[1] is not None:
            self.catalogue = Catalogue(self.catalogue.codec)
            self.catalogue.restore(state[1])
        self.held()[order] = True
        self._order[: len(order)], self.size = order, len(order)
