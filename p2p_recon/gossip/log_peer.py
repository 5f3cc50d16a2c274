"""What `ledger` and `flood` share: a client that writes what it sees into a log, and reads it.

Invariants:
- A client that holds an example which is claimed twice also holds a patch for it.
- A vector is encoded once, by its origin. Everyone, the origin too, keeps and relays those bytes.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from p2p_recon.gossip import wire
from p2p_recon.gossip.ledger_log import Contribution, Entry, Log, Patch, entry_from
from p2p_recon.gossip.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.gossip.seen import SeenExamples
from p2p_recon.prototypes.means import Prototypes


class LogPeer(Peer):
    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.log = Log()
        self._codec = setup.codec
        self._seen = SeenExamples()
        self._held_back: set[int] = set()
        """The classes that may have examples which only this client uses."""
        self._sequence = self._patches = 0

    def contribute(self, mission: Mission, growth: float = 0) -> None:
        """Publish the unclaimed examples of each class that they would grow by this share."""
        origin = self.setup.address, self.setup.incarnation
        for label, new in self._seen.add(mission).items():
            unclaimed, count = self._unclaimed(label), self.log.count(label)
            if unclaimed and (not count or len(unclaimed) >= growth * count):
                mean = self._codec.encode(self._seen.mean(label, unclaimed))
                ids = wire.pack_ids(unclaimed)
                self._record(Contribution(*origin, self._sequence, label, ids, mean))
                self._sequence += 1
            elif unclaimed:
                self._held_back.add(label)
            for example in new:
                self._patch_if_needed(label, example)

    def _unclaimed(self, label: int) -> list[int]:
        return [each for each in self._seen.of(label) if not self.log.claims(label, each)]

    def size_of(self, entry: Entry) -> int:
        """Of its vector and its ids."""
        return self._codec.size + entry.id_bytes

    def send_entries(self, step: Step, to: int, payload: bytes, entries: Sequence[Entry]) -> None:
        ids = sum(entry.id_bytes for entry in entries)
        step.send(to, payload, vectors=len(entries) * self._codec.size, ids=ids)

    def receive_entries(self, step: Step, entries: Iterable[Sequence[Any]]) -> None:
        for entry in map(entry_from, entries):
            if entry.key in self.log.positions:
                step.count_duplicate(self.size_of(entry))
            else:
                self._record(entry)

    def _record(self, entry: Entry) -> None:
        for example in self.log.append(entry):
            self._patch_if_needed(entry.label, example)

    def _patch_if_needed(self, label: int, example: int) -> None:
        embedding = self._seen.embedding(label, example)
        if embedding is None or self.log.claims(label, example) < 2:
            return
        patch = Patch(label, example, self._codec.encode(embedding))
        if patch.key not in self.log.positions:
            self.log.append(patch)
            self._patches += 1

    def prototypes(self) -> Prototypes:
        rows = self.log.rows(self._codec)
        for label in self._held_back:
            if own := self._unclaimed(label):
                mean, count = rows[label]
                total = count * mean + len(own) * self._seen.mean(label, own)
                rows[label] = total / (count + len(own)), count + len(own)
        return Prototypes.of_rows(rows, self.setup.dimension)

    def counters(self) -> dict[str, int]:
        return {"contributions": self._sequence, "patches": self._patches}

    def state(self) -> State:
        return {
            "log": [list(entry) for entry in self.log.entries],
            "seen": self._seen.state(),
            "held_back": sorted(self._held_back),
            "sequence": self._sequence,
            "patches": self._patches,
        }

    def restore(self, state: State) -> None:
        for fields in state["log"]:
            self.log.append(entry_from(fields))
        self._seen.restore(state["seen"])
        self._held_back = set(state["held_back"])
        self._sequence, self._patches = state["sequence"], state["patches"]
