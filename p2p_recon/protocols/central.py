"""`central`: the star of Federated Reconnaissance, made exact under reshares, loss and crashes.

Invariants:
- The aggregator merges an uploaded mean only if every example in it is new. Its receipt names the
  examples that it now has, and the client uploads the mean of the rest, if any are left. So a lost,
  repeated or overtaken message changes no count.
- Every message names its sender's incarnation. One that has lost its memory speaks until it is
  answered, and the other side then starts over with it.
- Clients are sent a class as it stood when it was last published, encoded once for all of them.
"""

from dataclasses import astuple, dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from p2p_recon.core.arrays import Floats
from p2p_recon.core.codec import Codec
from p2p_recon.core.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.core.prototypes import Prototypes, RunningMeans
from p2p_recon.protocols import wire
from p2p_recon.protocols.isolated import SeenExamples
from p2p_recon.protocols.pacing import Beat, Retry, growth_needed, has_total
from p2p_recon.protocols.wire import Kind, array_of, distinct_ids, number

_UNGREETED = -1
_THRIFT = 2.5
_KEPT_FOR_ACKS = 0.1
_ACKS_AHEAD = 32
"""What a client keeps back: a share of a total, or bytes under a rate."""
_UPLOAD_OVERHEAD = 12


@dataclass(slots=True)
class _Subscriber:
    revision: int
    """The client has every class as it stood at this revision, or newer."""
    incarnation: int = 0
    retry: Retry = field(default_factory=Retry)


class _Published(NamedTuple):
    revision: int
    examples: int
    mean: bytes


class Aggregator(Peer):
    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.table = RunningMeans(setup.classes, setup.dimension)
        self._counted: dict[int, set[int]] = {}
        self._revision = self._bytes_sent = 0
        self._published: dict[int, _Published] = {}
        self._codec = setup.codec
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
                before = {label: len(self._counted.get(label, ())) for label, _, _ in batches}
                receipts = [self._merge(step, *batch) for batch in batches]
                for label, count in before.items():
                    if len(self._counted[label]) > count:
                        self._publish_if_grown(step, label)
                payload = wire.encode(Kind.RECEIPT, self.setup.incarnation, receipts)
                step.send(sender, payload, ids=sum(len(ids) for _, ids in receipts))
                self._bytes_sent += len(payload)
            case (Kind.MERGED_ACK, revision):
                client.revision = max(client.revision, revision)
                client.retry.answered()
            case _:
                raise wire.WireError("not a message for the aggregator")
        if client.revision != self._revision:
            self._beat.request(step)

    def is_sound(self, payload: bytes) -> bool:
        label, mean = wire.label(self.setup.classes), wire.vectors(self._codec)
        kinds = {
            Kind.UPLOAD: wire.fields(number, array_of(wire.fields(label, distinct_ids(1), mean))),
            Kind.MERGED_ACK: wire.fields(number, number),
        }
        return wire.is_message(payload, kinds)

    def _merge(self, step: Step, label: int, packed_ids: bytes, mean: bytes) -> tuple[int, bytes]:
        ids = wire.unpack_ids(packed_ids)
        counted = self._counted.setdefault(label, set())
        if counted.isdisjoint(ids):
            counted.update(ids)
            self.absorb(label, self._codec.decode(mean)[0], len(ids))
        else:
            step.count_duplicate(len(packed_ids) + len(mean))
        return label, wire.pack_ids(example for example in ids if example in counted)

    def absorb(self, label: int, mean: Floats, count: int) -> None:
        self.table.absorb(Prototypes.of_rows({label: (mean, count)}, self.setup.dimension))

    def mean_of(self, label: int) -> Floats:
        mean: Floats = self.table.means[label]
        return mean

    def _publish_if_grown(self, step: Step, label: int) -> None:
        count = len(self._counted[label])
        if old := self._published.get(label):
            spent = self._bytes_sent / len(self._clients)
            growth = growth_needed(self.setup, step, _THRIFT, spent, len(self._published))
            if count < old.examples * (1 + growth):
                return
        self._revision += 1
        mean = self._codec.encode(self.mean_of(label))
        self._published[label] = _Published(self._revision, count, mean)

    def _update(self, step: Step, address: int) -> None:
        client = self._clients[address]
        is_spent = has_total(self.setup) and client.retry.is_hopeless
        if client.revision == self._revision or is_spent:
            return
        self._beat.request(step)
        if client.retry.take_turn(step, address):
            since = max(0, client.revision)
            changed = {
                label: each
                for label, each in sorted(self._published.items())
                if each.revision > since
            }
            means = b"".join(each.mean for each in changed.values())
            table = list(changed), [each.examples for each in changed.values()], means
            payload = wire.encode(Kind.MERGED, self.setup.incarnation, since, self._revision, table)
            step.send(address, payload, vectors=len(means))
            client.retry.expect_answer(step, address, len(payload))
            self._bytes_sent += len(payload)

    def prototypes(self) -> Prototypes:
        rows = {label: (self.mean_of(label), len(ids)) for label, ids in self._counted.items()}
        return Prototypes.of_rows(rows, self.setup.dimension)

    def state(self) -> State:
        clients: list[Any] = [[at, *astuple(client)] for at, client in self._clients.items()]
        return {
            "table": self.table.state(),
            "counted": [[label, sorted(ids)] for label, ids in self._counted.items()],
            "published": [[label, *edition] for label, edition in self._published.items()],
            "bytes_sent": self._bytes_sent,
            "clients": clients,
            "beat": self._beat.is_set,
        }

    def restore(self, state: State) -> None:
        self.table.restore(state["table"])
        self._counted = {label: set(ids) for label, ids in state["counted"]}
        self._published = {label: _Published(*edition) for label, *edition in state["published"]}
        self._revision = max((each.revision for each in self._published.values()), default=0)
        self._bytes_sent = state["bytes_sent"]
        for address, revision, incarnation, retry in state["clients"]:
            self._clients[address] = _Subscriber(revision, incarnation, Retry(*retry))
        self._beat.is_set = state["beat"]


class CentralClient(Peer):
    aggregator = Aggregator
    ignores = ("exchange", "fanout")
    sends_each_example = False

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._seen, self._codec = SeenExamples(), setup.codec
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
                for label, row in wire.unpack_table(table, self._codec).rows().items():
                    if not self._adopt_if_larger(self._merged, label, row):
                        step.count_duplicate(self._codec.size)
                if since <= self._revision:
                    self._revision = max(self._revision, revision)
                answer = wire.encode(Kind.MERGED_ACK, self.setup.incarnation, self._revision)
                step.send(sender, answer)
            case _:
                raise wire.WireError("not a message for a client of the central protocol")
        self._keep_talking(step)

    def is_sound(self, payload: bytes) -> bool:
        receipt = wire.fields(wire.label(self.setup.classes), distinct_ids())
        table = wire.table(self.setup.classes, self._codec)
        kinds = {
            Kind.RECEIPT: wire.fields(number, array_of(receipt)),
            Kind.MERGED: wire.fields(number, number, number, table),
        }
        return wire.is_message(payload, kinds)

    def _upload(self, step: Step) -> None:
        for aggregator in step.links:
            if self._has_news(step) and self._retry.take_turn(step, aggregator):
                batches = [
                    (label, wire.pack_ids(ids), self._codec.encode(self._seen.mean(label, ids)))
                    for label, ids in self._affordable(step)
                ]
                payload = wire.encode(Kind.UPLOAD, self.setup.incarnation, batches)
                vectors = len(batches) * self._codec.size
                step.send(
                    aggregator, payload, vectors=vectors, ids=sum(len(row[1]) for row in batches)
                )
                self._retry.expect_answer(step, aggregator, len(payload))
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
    ) -> bool:
        if is_larger := label not in rows or row[1] > rows[label][1]:
            rows[label] = row
        return is_larger

    def _to_upload(self) -> list[tuple[int, list[int]]]:
        return sorted((label, sorted(ids)) for label, ids in self._unreceipted.items())

    def _affordable(self, step: Step) -> list[tuple[int, list[int]]]:
        """Some is kept back, since a client that can't acknowledge is sent the same again."""
        uploads, budget = self._to_upload(), self.setup.budget
        if self.sends_each_example:
            uploads = [(label, [example]) for label, ids in uploads for example in ids]
        if budget is None:
            return uploads
        sizes = (
            self._codec.size + wire.ID_BYTES * len(ids) + _UPLOAD_OVERHEAD for _, ids in uploads
        )
        room = step.budget_left - (
            _ACKS_AHEAD if budget.is_rate else _KEPT_FOR_ACKS * budget.amount
        )
        return uploads[: sum(total <= room for total in accumulate(sizes))]

    def _has_news(self, step: Step) -> bool:
        """That can be sent now."""
        return bool(self._affordable(step)) or (
            not self._is_known and step.budget_left >= _UPLOAD_OVERHEAD
        )

    def _keep_talking(self, step: Step) -> None:
        budget = self.setup.budget
        is_saving = budget and budget.is_refilled and (self._unreceipted or not self._is_known)
        if step.links and (is_saving or self._has_news(step)):
            self._beat.request(step)

    @property
    def _lossless(self) -> Codec:
        return Codec("float32", self.setup.dimension)

    def state(self) -> State:
        return {
            "seen": self._seen.state(),
            "unreceipted": self._to_upload(),
            "merged": wire.pack_table(
                Prototypes.of_rows(self._merged, self.setup.dimension), self._lossless
            ),
            "aggregator": [self._is_known, self._their_incarnation, self._revision],
            "retry": astuple(self._retry),
            "beat": self._beat.is_set,
        }

    def restore(self, state: State) -> None:
        self._seen.restore(state["seen"])
        self._unreceipted = {label: set(ids) for label, ids in state["unreceipted"]}
        self._merged = wire.unpack_table(state["merged"], self._lossless).rows()
        self._is_known, self._their_incarnation, self._revision = state["aggregator"]
        self._retry = Retry(*state["retry"])
        self._beat.is_set = state["beat"]
