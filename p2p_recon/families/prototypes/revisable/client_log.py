"""A client's revisable log, into which it also writes what it sees.

Invariants:
- Every sighting is claimed by an entry of its own client, so none relies on another's claim.
- An own example that another batch holds too also has an own single, of the same time.
- An example's vector is kept only while an own batch holds it. If that batch is dropped, those of
  its sightings that aren't void are claimed again, under their first time.
"""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from p2p_recon.core import messages as wire
from p2p_recon.core.arrays import Floats
from p2p_recon.core.peer import PeerSetup
from p2p_recon.core.state import State
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.entries import Example, Key
from p2p_recon.families.prototypes.revisable.entries import BODIES, Entry, Means, Sightings
from p2p_recon.families.prototypes.revisable.log import RevisableLog
from p2p_recon.families.prototypes.scatter import ScatterMatrix
from p2p_recon.families.prototypes.table import Batch, Prototypes, Table

Vectors: TypeAlias = dict[Example, bytes]
"""These are some examples' embeddings, in float32."""


class ClientLog(RevisableLog):
    def __init__(self, setup: PeerSetup, is_robust: bool = False) -> None:
        super().__init__(setup, is_robust)
        self.counters = {"contributions": 0, "patches": 0}
        self._own: dict[Example, tuple[Key, bytes]] = {}
        """This holds the entry and the vector of each example in an own batch."""
        self._left_over: list[tuple[int, Vectors]] = []

    def see(self, mission: Mission) -> None:
        examples = zip(mission.classes.tolist(), mission.ids.tolist(), strict=True)
        vectors = (each.tobytes() for each in mission.embeddings.astype("<f4"))
        self._claim(mission.time_us, dict(zip(examples, vectors, strict=True)))

    def replace(self, now_us: int, means: Prototypes) -> None:
        """Supersede all of this client's entries by these means, which weigh as their counts."""
        origin = self._setup.address
        time_us = max(now_us, self._least_ranks.get(origin, -1) // 2 + 1)
        self.write(Means(origin, time_us, Table.of(means, self._setup.codec)))
        self.counters["contributions"] += len(means.classes)

    def add(self, entry: Entry) -> bool:
        if not super().add(entry):
            return False
        while self._left_over:
            self._claim(*self._left_over.pop(0))
        if not self._own.keys().isdisjoint(entry.batched):
            self.patch(entry.batched)
        return True

    def patch(self, examples: Iterable[Example]) -> None:
        """Write a single for each of these examples that is in an own batch."""
        for label, example in sorted(self._own.keys() & examples):
            key, vector = self._own[label, example]
            time_us, vectors = self.entries[key].time_us, {(label, example): vector}
            self.counters["patches"] += self._write(time_us, [(label, [example])], vectors)

    def _claim(self, time_us: int, vectors: Vectors) -> None:
        by_class: dict[int, list[int]] = {}
        for label, example in vectors:
            if time_us > self._withdrawn_us.get(example, -1):
                by_class.setdefault(label, []).append(example)
        batches: list[tuple[int, list[int]]] = []
        for label, ids in by_class.items():
            known = {example for _, example in self.batched(label, ids)}
            if new := [each for each in ids if each not in known]:
                batches += ((label, each) for each in self._setup.learner.batches(new))
            batches += ((label, [each]) for each in sorted(known))
        # A withdrawn id takes its whole entry with it, so batches share one only to share a root.
        groups = [[batch] for batch in batches]
        if self._setup.terms.wants_scatter:
            groups = [[batch] for batch in batches if len(batch[1]) == 1]
            groups.append([batch for batch in batches if len(batch[1]) > 1])
        for group in filter(None, groups):
            self.counters["contributions"] += len(group) * self._write(time_us, group, vectors)

    def _write(self, time_us: int, group: list[tuple[int, list[int]]], vectors: Vectors) -> bool:
        codec, batches, root = self._setup.codec, [], b""
        stacks = [_stacked([vectors[label, each] for each in ids]) for label, ids in group]
        for (label, ids), stack in zip(group, stacks, strict=True):
            mean = codec.encode(stack.mean(axis=0, dtype=np.float64))
            batches.append(Batch(label, wire.pack_ids(ids), mean))
        if self._setup.terms.wants_scatter:
            root = ScatterMatrix.of_classes(stacks, codec.dimension).pack(codec)
        entry = self.read(BODIES.encode(Sightings(self._setup.address, time_us, (*batches,), root)))
        if is_new := super().add(entry):
            self._own |= {each: (entry.key, vectors[each]) for each in sorted(entry.batched)}
        return is_new

    def _drop(self, entry: Entry) -> None:
        super()._drop(entry)
        if entry.origin != self._setup.address:
            return
        # An earlier incarnation's entry may hold the same examples as one of ours.
        own = [
            it for it in sorted(self._own.keys() & entry.batched) if self._own[it][0] == entry.key
        ]
        vectors = {each: self._own.pop(each)[1] for each in own}
        is_superseded = entry.rank < self._least_ranks.get(entry.origin, 0)
        if vectors and entry.time_us > self._forgotten_us and not is_superseded:
            self._left_over.append((entry.time_us, vectors))

    def state(self) -> State:
        own = [(*example, *kept) for example, kept in self._own.items()]
        return super().state() | {"own": own, "counters": self.counters}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._own = {(label, each): (key, vector) for label, each, key, vector in state["own"]}
        self.counters = dict(state["counters"])


def _stacked(vectors: list[bytes]) -> Floats:
    return np.frombuffer(b"".join(vectors), "<f4").reshape(len(vectors), -1)
