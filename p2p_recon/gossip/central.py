"""`central`: the star of Federated Reconnaissance, made exact under reshares, loss and crashes.

Invariants:
- The aggregator merges an uploaded mean only if every example in it is new. Its receipt names the
  examples that it now has, and the client uploads the mean of the rest, if any are left. So a lost,
  repeated or overtaken message changes no count.
- Every message names its sender's incarnation. One that has lost its memory speaks until it is
  answered, and the other side then starts over with it.
"""

from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from p2p_recon.arrays import Floats
from p2p_recon.gossip import wire
from p2p_recon.gossip.pacing import Beat, Retry
from p2p_recon.gossip.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.gossip.seen import SeenExamples
from p2p_recon.gossip.wire import Kind
from p2p_recon.prototypes.means import Prototypes, RunningMeans

_UNGREETED = -1


@dataclass(slots=True)
class _Subscriber:
    revision: int
    """The client has every class as it stood at this revision, or newer."""
    incarnation: int = 0
    retry: Retry = field(default_factory=Retry)


class Aggregator(Peer):
    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._table = RunningMeans(setup.classes, setup.dimension)
        self._counted: dict[int, set[int]] = {}
        self._revision = 0
        self._changed_at = np.zeros(setup.classes, dtype=np.int64)
        self._clients: dict[int, _Subscriber] = {}
        self._beat = Beat(setup)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        new = _Subscriber(_UNGREETED if self.setup.incarnation else 0)
        self._clients.setdefault(neighbour, new).retry.answered()
        self._update(step, neighbour)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        for address in step.links:
            self._update(step, address)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        kind, incarnation, *fields = wire.decode(payload)
        if incarnation > self._clients[sender].incarnation:
            self._clients[sender] = _Subscriber(0, incarnation)
        client = self._clients[sender]
        match kind, *fields:
            case (Kind.UPLOAD, batches):
                receipts = [self._merge(*batch) for batch in batches]
                step.send(sender, wire.encode(Kind.RECEIPT, self.setup.incarnation, receipts))
            case (Kind.MERGED_ACK, revision):
                client.revision = max(client.revision, revision)
                client.retry.answered()
            case _:
                raise wire.WireError("not a message for the aggregator")
        if client.revision != self._revision:
            self._beat.request(step)

    def _merge(self, label: int, packed_ids: bytes, mean: bytes) -> tuple[int, bytes]:
        ids = wire.unpack_ids(packed_ids)
        counted = self._counted.setdefault(label, set())
        if counted.isdisjoint(ids):
            counted.update(ids)
            row = wire.unpack_vector(mean), len(ids)
            self._table.absorb(Prototypes.of_rows({label: row}, self.setup.dimension))
            self._revision += 1
            self._changed_at[label] = self._revision
        return label, wire.pack_ids(example for example in ids if example in counted)

    def _update(self, step: Step, address: int) -> None:
        client = self._clients[address]
        if client.revision == self._revision:
            return
        self._beat.request(step)
        if client.retry.take_turn(step, address):
            since = max(0, client.revision)
            changed = self._table.prototypes(np.flatnonzero(self._changed_at > since))
            fields = self.setup.incarnation, since, self._revision, wire.pack_table(changed)
            step.send(address, wire.encode(Kind.MERGED, *fields))

    def prototypes(self) -> Prototypes:
        return self._table.prototypes()

    def state(self) -> State:
        clients: list[Any] = [[at, *astuple(client)] for at, client in self._clients.items()]
        return {
            "table": self._table.state(),
            "counted": [[label, sorted(ids)] for label, ids in self._counted.items()],
            "changed_at": self._changed_at.tolist(),
            "clients": clients,
            "beat": self._beat.is_set,
        }

    def restore(self, state: State) -> None:
        self._table.restore(state["table"])
        self._counted = {label: set(ids) for label, ids in state["counted"]}
        self._changed_at[:] = state["changed_at"]
        self._revision = max(state["changed_at"])
        for address, revision, incarnation, retry in state["clients"]:
            self._clients[address] = _Subscriber(revision, incarnation, Retry(*retry))
        self._beat.is_set = state["beat"]


class CentralClient(Peer):
    aggregator = Aggregator

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._seen = SeenExamples()
        self._unreceipted: dict[int, set[int]] = {}
        self._is_known = setup.incarnation == 0
        self._merged: dict[int, tuple[Floats, int]] = {}
        self._revision = self._their_incarnation = 0
        self._retry = Retry()
        self._beat = Beat(setup)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._retry.answered()
        self._upload(step)

    def on_mission(self, step: Step, mission: Mission) -> None:
        for label, ids in self._seen.add(mission).items():
            self._unreceipted.setdefault(label, set()).update(ids)
        self._keep_talking(step)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        self._upload(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        kind, incarnation, *fields = wire.decode(payload)
        if incarnation > self._their_incarnation:
            self._their_incarnation, self._revision = incarnation, 0
            self._merged, self._unreceipted = {}, self._seen.ids()
        match kind, *fields:
            case (Kind.RECEIPT, receipts):
                self._retry.answered()
                self._is_known = True
                for label, ids in receipts:
                    if left := self._unreceipted.pop(label, set()) - set(wire.unpack_ids(ids)):
                        self._unreceipted[label] = left
            case (Kind.MERGED, since, revision, table):
                for label, row in wire.unpack_table(table, self.setup.dimension).rows().items():
                    self._adopt_if_larger(self._merged, label, row)
                if since <= self._revision:
                    self._revision = max(self._revision, revision)
                answer = wire.encode(Kind.MERGED_ACK, self.setup.incarnation, self._revision)
                step.send(sender, answer)
            case _:
                raise wire.WireError("not a message for a client of the central protocol")
        self._keep_talking(step)

    def _upload(self, step: Step) -> None:
        for aggregator in step.links:
            if self._has_news() and self._retry.take_turn(step, aggregator):
                batches = [
                    (label, wire.pack_ids(ids), wire.pack_vectors(self._seen.mean(label, ids)))
                    for label, ids in self._to_upload()
                ]
                step.send(aggregator, wire.encode(Kind.UPLOAD, self.setup.incarnation, batches))
        self._keep_talking(step)

    def prototypes(self) -> Prototypes:
        # A client can't tell which of its examples a merged mean holds, so it never adds the two.
        rows = dict(self._merged)
        for label, row in self._seen.rows().items():
            self._adopt_if_larger(rows, label, row)
        return Prototypes.of_rows(rows, self.setup.dimension)

    @staticmethod
    def _adopt_if_larger(
        rows: dict[int, tuple[Floats, int]], label: int, row: tuple[Floats, int]
    ) -> None:
        if label not in rows or row[1] > rows[label][1]:
            rows[label] = row

    def _to_upload(self) -> list[tuple[int, list[int]]]:
        return sorted((label, sorted(ids)) for label, ids in self._unreceipted.items())

    def _has_news(self) -> bool:
        return bool(self._unreceipted) or not self._is_known

    def _keep_talking(self, step: Step) -> None:
        if step.links and self._has_news():
            self._beat.request(step)

    def state(self) -> State:
        return {
            "seen": self._seen.state(),
            "unreceipted": self._to_upload(),
            "merged": wire.pack_table(Prototypes.of_rows(self._merged, self.setup.dimension)),
            "aggregator": [self._is_known, self._their_incarnation, self._revision],
            "retry": astuple(self._retry),
            "beat": self._beat.is_set,
        }

    def restore(self, state: State) -> None:
        self._seen.restore(state["seen"])
        self._unreceipted = {label: set(ids) for label, ids in state["unreceipted"]}
        self._merged = wire.unpack_table(state["merged"], self.setup.dimension).rows()
        self._is_known, self._their_incarnation, self._revision = state["aggregator"]
        self._retry = Retry(*state["retry"])
        self._beat.is_set = state["beat"]
