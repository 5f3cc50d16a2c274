"""What `ledger` and `flood` share: a client that writes what it sees into a log, and reads it.

Invariants:
- A client that holds an example which is claimed twice also holds a patch for it.
- A vector is encoded once, by its origin. Everyone, the origin too, keeps and relays those bytes.
"""

from collections.abc import Iterable
from dataclasses import replace

from p2p_recon.core.peer import Mission, Peer, PeerSetup, State, Step, shared_on_host
from p2p_recon.core.prototypes import Prototypes
from p2p_recon.protocols import wire
from p2p_recon.protocols.isolated import SeenExamples
from p2p_recon.protocols.log import (
    MOST_BUNDLED_BYTES,
    EntryStore,
    Example,
    Log,
    Numbers,
    Row,
    are_entries,
    contribution_key,
    pack_body,
    pack_keys,
    patch_key,
)


class LogPeer(Peer):
    keeps_contributions = True
    sends_each_example = False

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.log = Log(shared_on_host(setup, EntryStore))
        self._codec = setup.codec
        self._seen = SeenExamples()
        self._watched: set[Example] = set()
        """The examples that this client has seen, and has not yet found claimed twice."""
        self._held_back: set[int] = set()
        """The classes that may have examples which only this client uses."""
        self._sequence = self._contributions = self._patches = 0

    def contribute(self, mission: Mission, growth: float = 0) -> None:
        """Publish the unclaimed examples of each class that they would grow by this share."""
        new, rows = self._seen.add(mission), []
        for label in new:
            unclaimed = self._unclaimed(label)
            count = self.log.count(label) if growth else 0
            if unclaimed and (not count or len(unclaimed) >= growth * count):
                for ids in (
                    [[each] for each in unclaimed] if self.sends_each_example else [unclaimed]
                ):
                    mean = self._codec.encode(self._seen.mean(label, ids))
                    rows.append(Row(label, wire.pack_ids(ids), mean))
            elif unclaimed:
                self._held_back.add(label)
        for bundle in wire.in_batches(rows, lambda row: row.size, MOST_BUNDLED_BYTES):
            key = contribution_key(self.setup.address, self.setup.incarnation, self._sequence)
            self.log.extend(pack_keys([key]), pack_body(bundle))
            self._sequence += 1
        self._contributions += len(rows)
        examples = [(label, example) for label, ids in new.items() for example in ids]
        if self.setup._sends_patches:
            self._watched.update(examples)
            self._patch_where_needed(examples)

    def _unclaimed(self, label: int) -> list[int]:
        return [each for each in self._seen.of(label) if not self.log.claims(label, each)]

    def send_entries(
        self, step: Step, to: Iterable[int], header: tuple[int, ...], numbers: Numbers
    ) -> None:
        store = self.log.store
        payload = wire.encode(*header, self.log.keys(numbers), self.log.bodies(numbers))
        vectors = sum(store.vector_bytes[numbers].tolist())
        ids = sum(store.id_bytes[numbers].tolist())
        for neighbour in to:
            step.send(neighbour, payload, vectors=vectors, ids=ids)

    def has_entries(self, *header: wire.Check) -> wire.Check:
        """The check of a message that has these fields, and then entries."""
        label, mean = wire.label(self.setup.classes), wire.vectors(self._codec)
        contributions = wire.rows_of(label, wire.distinct_ids(1), mean)
        shape = wire.fields(*header, wire.distinct_ids(), lambda at: type(at) is bytes)
        return lambda given: shape(given) and are_entries(given[-2], given[-1], contributions)

    def receive_entries(self, step: Step, keys: bytes, bodies: bytes) -> None:
        new, duplicate_bytes = self.log.extend(keys, bodies)
        step.count_duplicate(duplicate_bytes)
        store = self.log.store
        if self._watched and store.has_contests:
            for number in new[store.is_contested[new]].tolist():
                if not self._watched.isdisjoint(claims := store.entries[number].claims):
                    self._patch_where_needed(sorted(self._watched & claims))

    def _patch_where_needed(self, examples: Iterable[Example]) -> None:
        for label, example in examples:
            if self.log.claims(label, example) < 2:
                continue
            self._watched.remove((label, example))
            embedding = self._codec.encode(self._seen.embedding(label, example))
            patch = pack_body([Row(label, wire.pack_ids([example]), embedding)])
            new, _ = self.log.extend(pack_keys([patch_key(label, example)]), patch)
            self._patches += len(new)

    def prototypes(self) -> Prototypes:
        if self.setup._wants_contributions:
            return replace(self._merged(), contributions=self.log.contributions())
        return self._merged()

    def _merged(self) -> Prototypes:
        if not self._held_back:
            return self.log.prototypes(self.setup._is_robust)
        rows = self.log.prototypes(self.setup._is_robust).rows()
        for label in self._held_back:
            if own := self._unclaimed(label):
                mean, count = rows[label]
                total = count * mean + len(own) * self._seen.mean(label, own)
                rows[label] = total / (count + len(own)), count + len(own)
        return Prototypes.of_rows(rows, self.setup.dimension)

    def counters(self) -> dict[str, int]:
        return {"contributions": self._contributions, "patches": self._patches}

    def state(self) -> State:
        return {
            "log": self.log.state(),
            "seen": self._seen.state(),
            "watched": sorted(self._watched),
            "held_back": sorted(self._held_back),
            "published": [self._sequence, self._contributions, self._patches],
        }

    def restore(self, state: State) -> None:
        self.log.restore(state["log"])
        self._seen.restore(state["seen"])
        self._watched = {(label, example) for label, example in state["watched"]}
        self._held_back = set(state["held_back"])
        self._sequence, self._contributions, self._patches = state["published"]
