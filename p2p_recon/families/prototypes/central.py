"""`central`: the star of Federated Reconnaissance, made exact under reshares, loss and crashes.

This file carries means. The same star carries a learner's models by the rules of `model_star.py`,
gossip SGD's by those of `sgd/fedavg.py`, and a scatter matrix by those of `central_scatter.py`.

Invariants:
- The aggregator merges an uploaded mean only if every example in it is new. Its receipt names the
  examples that it now has, and the client uploads the mean of the rest, if any are left. So a lost,
  repeated or overtaken message changes no count.
- Every message names its sender's incarnation. One that has lost its memory speaks until it is
  answered, and the other side then starts over with it.
- Clients are sent a class as it stood when it was last published, encoded once for all of them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any, ClassVar, NamedTuple

import numpy as np

from p2p_recon.core import messages as wire
from p2p_recon.core.arrays import Floats
from p2p_recon.core.messages import Label, Messages, Number, PackedIds
from p2p_recon.core.peer import PATIENCE, Beat, Peer, PeerSetup, Retry, Step, has_total
from p2p_recon.core.plugins import Traits
from p2p_recon.core.run_size import RunSize
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.pacing import Growth, growth_needed
from p2p_recon.families.prototypes.records import Batch, Table
from p2p_recon.families.prototypes.table import Prototypes, SeenExamples

_UNGREETED = -1
_THRIFT = 2.5
_KEPT_FOR_ACKS = 0.1
_ACKS_AHEAD = 32
"""A client keeps back this share of a total, or these bytes under a rate, to acknowledge with."""
_UPLOAD_OVERHEAD = 12


class Upload(NamedTuple):
    """This message holds batches of a client's examples that have no receipt yet."""

    incarnation: Number
    batches: tuple[Batch, ...]


class Counted(NamedTuple):
    """This lists the examples of one uploaded batch that the aggregator now has."""

    label: Label
    ids: PackedIds


class Receipt(NamedTuple):
    """A receipt tells a client which of its uploaded examples the aggregator has counted."""

    incarnation: Number
    batches: tuple[Counted, ...]


class Merged(NamedTuple):
    """This message holds the classes that were published after the revision `since`."""

    incarnation: Number
    since: Number
    revision: Number
    table: Table


class MergedAck(NamedTuple):
    incarnation: Number
    revision: Number


TO_AGGREGATOR = Messages({5: Upload, 8: MergedAck})
TO_CLIENT = Messages({6: Receipt, 7: Merged})


@dataclass(slots=True)
class _Subscriber:
    """This holds what the aggregator knows of one client."""

    revision: int
    """The client has every class as it stood at this revision, or newer."""
    incarnation: int = 0
    retry: Retry = field(default_factory=Retry)


class _Published(NamedTuple):
    """This is a class as it stood at one revision."""

    revision: int
    examples: int
    mean: bytes


class Aggregator(Peer):
    """This merges its clients' batches by the learner's rule, and publishes the means."""

    messages, sends_whole_vectors = TO_CLIENT, True
    receives: ClassVar[Messages] = TO_AGGREGATOR
    _means: Saved[dict[int, Floats]]
    _counted: Saved[dict[int, set[int]]]
    _published: Saved[dict[int, _Published]]
    _clients: Saved[dict[int, _Subscriber]]
    _revision: Saved[int]
    _bytes_sent: Saved[int]
    _beat: Saved[Beat]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._means, self._counted, self._published, self._clients = {}, {}, {}, {}
        self._revision = self._bytes_sent = 0
        self._grown: set[int] = set()
        """The last upload has added to these classes."""
        self._codec, self._beat = setup.codec, Beat(setup)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        new = _Subscriber(_UNGREETED if self.setup.incarnation else 0)
        self._clients.setdefault(neighbour, new).retry.answered()
        self._update(step, neighbour)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        for address in step.links:
            self._update(step, address)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        message = self.receives.decode(payload)
        if message.incarnation > self._clients[sender].incarnation:
            self._clients[sender] = _Subscriber(0, message.incarnation)
        client = self._clients[sender]
        if isinstance(message, MergedAck):
            client.revision = max(client.revision, message.revision)
            client.retry.answered()
        else:
            # A client that uploads has not spent its total, however long it has been silent.
            client.retry.unanswered = min(client.retry.unanswered, PATIENCE - 1)
            self._grown.clear()
            counted = self._merge_upload(step, message)
            for label in dict.fromkeys(each.label for each in counted):
                if label in self._grown:
                    self._publish_if_grown(step, label)
            payload = TO_CLIENT.encode(Receipt(self.setup.incarnation, counted))
            step.send(sender, payload, ids=sum(len(each.ids) for each in counted))
            self._bytes_sent += self.setup.packets.cost(len(payload))
        if client.revision != self._revision:
            self._beat.request(step)

    def is_sound(self, payload: bytes) -> bool:
        return self.receives.is_sound(payload, self.setup)

    def _merge_upload(self, step: Step, upload: Any) -> tuple[Counted, ...]:
        return tuple(self._merge(step, Batch(*batch)) for batch in upload.batches)

    def _merge(self, step: Step, batch: Batch) -> Counted:
        label, ids = batch.label, wire.unpack_ids(batch.ids)
        counted = self._counted.setdefault(label, set())
        if counted.isdisjoint(ids):
            old = self._means[label] if counted else np.zeros(self.setup.dimension)
            new = self._codec.decode(batch.mean)[0], len(ids)
            self._means[label] = self.setup.learner.merge_mean(label, old, len(counted), *new)
            counted.update(ids)
            self._grown.add(label)
        else:
            step.count_duplicate(batch.size)
        return self._counted_of(batch)

    def _counted_of(self, batch: Batch) -> Counted:
        counted, ids = self._counted.get(batch.label, ()), wire.unpack_ids(batch.ids)
        return Counted(batch.label, wire.pack_ids(each for each in ids if each in counted))

    def _publish_if_grown(self, step: Step, label: int) -> None:
        count = len(self._counted[label])
        if old := self._published.get(label):
            spent = self._bytes_sent / len(self._clients)
            growth = growth_needed(self.setup, step, _THRIFT, spent, len(self._published))
            if count < old.examples * (1 + growth):
                return
        self._revision += 1
        mean = self._codec.encode(self._means[label])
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
            table = Table(tuple(changed), tuple(at.examples for at in changed.values()), means)
            merged = Merged(self.setup.incarnation, since, self._revision, table)
            payload, vectors = self._packed(merged)
            step.send(address, payload, vectors=vectors)
            client.retry.expect_answer(step, address, len(payload))
            self._bytes_sent += self.setup.packets.cost(len(payload))

    def _packed(self, merged: Merged) -> tuple[bytes, int]:
        """Return a payload, and its bytes of vectors."""
        return TO_CLIENT.encode(merged), len(merged.table.means)

    def known_classes(self) -> Iterable[int]:
        return self._means

    def prototypes(self) -> Prototypes:
        rows = {label: (self._means[label], len(ids)) for label, ids in self._counted.items()}
        return Prototypes.of_rows(rows, self.setup.dimension)


class CentralClient(Peer):
    """This uploads its examples' means until it has a receipt, and adopts what is published."""

    messages, sends_whole_vectors = TO_AGGREGATOR, True

    Options = Growth

    traits = Traits(
        needs=("means",),
        gives=("batches", "merge rule"),
        variants=(f"{__name__}_scatter:ScatterClient",),
    )
    aggregator, ignores = Aggregator, ("exchange", "fanout")
    receives: ClassVar[Messages] = TO_CLIENT
    _seen: Saved[SeenExamples]
    _unreceipted: Saved[dict[int, set[int]]]
    _merged: Saved[dict[int, tuple[Floats, int]]]
    _is_known: Saved[bool]
    """If true, the aggregator knows of this incarnation."""
    _their_incarnation: Saved[int]
    _revision: Saved[int]
    _retry: Saved[Retry]
    _beat: Saved[Beat]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._seen, self._unreceipted, self._merged = SeenExamples(setup._embeddings), {}, {}
        self._is_known = setup.incarnation == 0
        self._revision = self._their_incarnation = 0
        self._codec, self._retry, self._beat = setup.codec, Retry(), Beat(setup)

    @classmethod
    def memory_needed(cls, size: RunSize) -> float:
        return size.clients * size.classes * (4 * size.dimension + 250)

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
        self._read(step, sender, self.receives.decode(payload))
        self._keep_talking(step)

    def _read(self, step: Step, sender: int, message: Any) -> None:
        if message.incarnation > self._their_incarnation:
            self._their_incarnation, self._revision = message.incarnation, 0
            self._merged, self._unreceipted = {}, self._seen.ids()
        match message:
            case Receipt(_, receipts):
                self._retry.answered()
                self._is_known = True
                for label, ids in receipts:
                    if left := self._unreceipted.pop(label, set()) - set(wire.unpack_ids(ids)):
                        self._unreceipted[label] = left
            case Merged(_, since, revision, table):
                for label, row in Table(*table).prototypes(self._codec).rows().items():
                    if not self._adopt_if_larger(self._merged, label, row):
                        step.count_duplicate(self._codec.size)
                if since <= self._revision:
                    self._revision = max(self._revision, revision)
                answer = TO_AGGREGATOR.encode(MergedAck(self.setup.incarnation, self._revision))
                step.send(sender, answer)

    def is_sound(self, payload: bytes) -> bool:
        return self.receives.is_sound(payload, self.setup)

    def _upload(self, step: Step) -> None:
        for aggregator in step.links:
            if self._has_news(step) and self._retry.take_turn(step, aggregator):
                batches = tuple(
                    Batch(
                        label, wire.pack_ids(ids), self._codec.encode(self._seen.mean(label, ids))
                    )
                    for label, ids in self._affordable(step)
                )
                (payload, vectors), ids = self._packed(batches), sum(len(at.ids) for at in batches)
                step.send(aggregator, payload, vectors=vectors, ids=ids)
                self._retry.expect_answer(step, aggregator, len(payload))
        self._keep_talking(step)

    def _packed(self, batches: tuple[Batch, ...]) -> tuple[bytes, int]:
        """Return an upload's payload, and its bytes of vectors."""
        payload = TO_AGGREGATOR.encode(Upload(self.setup.incarnation, batches))
        return payload, len(batches) * self._codec.size

    def _sizes(self, counts: list[int]) -> list[int]:
        """Return the most bytes that an upload takes, up to each batch of so many examples."""
        sizes = (self._codec.size + wire.ID_BYTES * at + _UPLOAD_OVERHEAD for at in counts)
        return list(accumulate(sizes))

    def known_classes(self) -> Iterable[int]:
        return [*self._merged, *self._seen.classes()]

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

    def _affordable(self, step: Step) -> list[tuple[int, list[int]]]:
        """List the uploads that fit the budget, saving some for the acks that stop resends."""
        batches, budget = self.setup.learner.batches, self.setup.budget
        classes = sorted(self._unreceipted.items())
        if budget is None:
            return [(label, batch) for label, ids in classes for batch in batches(sorted(ids))]
        room = step.room - (_ACKS_AHEAD if budget.is_rate else _KEPT_FOR_ACKS * budget.amount)
        # Examples pile up once the budget is spent, and must not be sorted again at each mission.
        if room < self._sizes([1])[0]:
            return []
        uploads, too_many = [], int(room) // wire.ID_BYTES + 1
        for label, ids in classes:
            if len(ids) > too_many and len(batches(list(islice(ids, too_many)))) == 1:
                break
            uploads += [(label, batch) for batch in batches(sorted(ids))]
        sizes = self._sizes([len(ids) for _, ids in uploads])
        return uploads[: sum(total <= room for total in sizes)]

    def _has_news(self, step: Step) -> bool:
        """Say whether it has anything to tell that it can pay for now."""
        return bool(self._affordable(step)) or (
            not self._is_known and step.room >= _UPLOAD_OVERHEAD
        )

    def _keep_talking(self, step: Step) -> None:
        budget = self.setup.budget
        is_saving = budget and budget.is_refilled and (self._unreceipted or not self._is_known)
        if step.links and (is_saving or self._has_news(step)):
            self._beat.request(step)
