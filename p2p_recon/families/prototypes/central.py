"""`central`: the star of Federated Reconnaissance, made exact under reshares, loss and crashes.

Means come down as the revisions of `families/star.py`. Uploads have no number, since two clients
may see one example: the ids tell what is new, and a receipt is the acknowledgement.

Invariants:
- The aggregator merges an uploaded mean only if every example in it is new. Its receipt names the
  examples that it now has, and the client uploads the mean of the rest, if any are left. So a lost,
  repeated or overtaken message changes no count.
- A side that has lost its memory speaks until it is answered.
- Clients are sent a class as it stood when it was last published, encoded once for all of them.
"""

from collections.abc import Iterable
from functools import partial
from itertools import accumulate, islice
from typing import Any, ClassVar, NamedTuple

import numpy as np

from p2p_recon.core import messages as wire
from p2p_recon.core.arrays import Floats
from p2p_recon.core.codec import Codec
from p2p_recon.core.messages import Label, Messages, Number, PackedIds
from p2p_recon.core.peer import PATIENCE, PeerSetup, Step
from p2p_recon.core.plugins import Traits
from p2p_recon.core.run_size import RunSize
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.pacing import Growth, growth_needed
from p2p_recon.families.prototypes.table import Batch, Prototypes, SeenExamples, Table
from p2p_recon.families.star import UNASKED, Parcel, Publisher, Subscriber, Subscription

UNGREETED = -1
_THRIFT = 2.5
_KEPT_FOR_ACKS = 0.1
_ACKS_AHEAD = 32
"""A client keeps back this share of a total, or these bytes under a rate, to acknowledge with."""
_UPLOAD_OVERHEAD = 12


class Upload(NamedTuple):
    incarnation: Number
    batches: tuple[Batch, ...]


class Counted(NamedTuple):
    """This lists the examples of one uploaded batch that the aggregator now has."""

    label: Label
    ids: PackedIds


class Receipt(NamedTuple):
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

    @property
    def question(self) -> int:
        return UNASKED


TO_AGGREGATOR = Messages({5: Upload, 8: MergedAck})
TO_CLIENT = Messages({6: Receipt, 7: Merged})


class _Published(NamedTuple):
    revision: int
    examples: int
    mean: bytes


class Aggregator(Publisher):
    """This merges its clients' batches by the learner's rule, and publishes the means."""

    messages, receives, acknowledgement = TO_CLIENT, TO_AGGREGATOR, MergedAck
    sends_whole_vectors, sends_long_messages = True, False
    _means: Saved[dict[int, Floats]]
    _counted: Saved[dict[int, set[int]]]
    _published: Saved[dict[int, _Published]]
    _bytes_sent: Saved[int]
    _codec: Codec
    _grown: set[int]
    """The last upload has added to these classes."""

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._means, self._counted, self._published = {}, {}, {}
        self._codec, self._bytes_sent = setup.codec, 0
        self._grown = set()

    def on_link_up(self, step: Step, neighbour: int) -> None:
        if self.setup.incarnation:  # The client must learn to upload everything again.
            self._clients.setdefault(neighbour, Subscription(UNGREETED))
        super().on_link_up(step, neighbour)

    def _read(self, step: Step, sender: int, message: Any, size: int) -> None:
        # A client that uploads has not spent its total, however long it has been silent.
        retry = self._clients[sender].delivery.retry
        retry.unanswered = min(retry.unanswered, PATIENCE - 1)
        self._grown.clear()
        counted = self._merge_upload(step, message)
        for label in dict.fromkeys(each.label for each in counted):
            if label in self._grown:
                self._publish_if_grown(step, label)
        payload = TO_CLIENT.encode(Receipt(self.setup.incarnation, counted))
        step.send(sender, payload, ids=sum(len(each.ids) for each in counted))
        self._bytes_sent += self.setup.packets.cost(len(payload))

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

    def _news_since(self, since: int) -> Parcel:
        published = sorted(self._published.items())
        changed = {label: each for label, each in published if each.revision > since}
        means = b"".join(each.mean for each in changed.values())
        table = Table(tuple(changed), tuple(each.examples for each in changed.values()), means)
        parcel = self._packed(Merged(self.setup.incarnation, since, self._revision, table))
        self._bytes_sent += self.setup.packets.cost(len(parcel.payload))
        return parcel

    def _packed(self, merged: Merged) -> Parcel:
        return Parcel(TO_CLIENT.encode(merged), len(merged.table.means))

    def known_classes(self) -> Iterable[int]:
        return self._means

    def prototypes(self) -> Prototypes:
        rows = {label: (self._means[label], len(ids)) for label, ids in self._counted.items()}
        return Prototypes.of_rows(rows, self.setup.dimension)


def room_for_uploads(setup: PeerSetup, step: Step) -> float:
    if (budget := setup.budget) is None:
        return step.room
    return step.room - (_ACKS_AHEAD if budget.is_rate else _KEPT_FOR_ACKS * budget.amount)


class CentralClient(Subscriber):
    """This uploads its examples' means until it has a receipt, and adopts what is published."""

    Options = Growth
    traits = Traits(
        needs=("means",),
        gives=("batches", "merge rule"),
        variants=(
            f"{__name__}_scatter:ScatterClient",
            f"{__package__}.revisable.central:RevisableClient",
        ),
    )
    aggregator, ignores = Aggregator, ("exchange", "fanout")
    messages, receives = TO_AGGREGATOR, TO_CLIENT
    news: ClassVar[tuple[type[Any], ...]] = (Merged,)
    sends_whole_vectors = True
    _seen: Saved[SeenExamples]
    _unreceipted: Saved[dict[int, set[int]]]
    _merged: Saved[dict[int, tuple[Floats, int]]]
    _is_known: Saved[bool]
    """If true, the aggregator knows of this incarnation."""
    _codec: Codec

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._seen, self._unreceipted, self._merged = SeenExamples(setup._embeddings), {}, {}
        self._codec, self._is_known = setup.codec, setup.incarnation == 0

    @classmethod
    def memory_needed(cls, size: RunSize) -> float:
        return size.clients * size.classes * (4 * size.dimension + 250)

    def on_mission(self, step: Step, mission: Mission) -> None:
        for label, ids in self._seen.add(mission).items():
            self._unreceipted.setdefault(label, set()).update(ids)
        self._keep_talking(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        super().on_message(step, sender, payload)
        self._keep_talking(step)

    def _start_over(self, other: int) -> None:
        self._merged, self._unreceipted = {}, self._seen.ids()

    def _read(self, step: Step, sender: int, message: Receipt, size: int) -> None:
        self._delivery.answered()
        self._is_known = True
        for label, ids in message.batches:
            if left := self._unreceipted.pop(label, set()) - set(wire.unpack_ids(ids)):
                self._unreceipted[label] = left

    def _adopt(self, step: Step, news: Any, size: int, *, follows_on: bool) -> None:
        for label, row in Table(*news.table).prototypes(self._codec).rows().items():
            if label not in self._merged or row[1] > self._merged[label][1]:
                self._merged[label] = row
            else:
                step.count_duplicate(self._codec.size)

    def _acknowledgement(self, question: int) -> MergedAck:
        return MergedAck(self.setup.incarnation, self._revision)

    def _speak(self, step: Step) -> None:
        for aggregator in step.links:
            if self._has_news(step):
                self._deliver(step, aggregator, self._delivery, partial(self._upload, step))
        self._keep_talking(step)

    def _upload(self, step: Step) -> Parcel:
        batches = tuple(
            Batch(label, wire.pack_ids(ids), self._codec.encode(self._seen.mean(label, ids)))
            for label, ids in self._affordable(step)
        )
        return self._packed(batches)._replace(ids=sum(len(batch.ids) for batch in batches))

    def _packed(self, batches: tuple[Batch, ...]) -> Parcel:
        payload = TO_AGGREGATOR.encode(Upload(self.setup.incarnation, batches))
        return Parcel(payload, len(batches) * self._codec.size)

    def _sizes(self, counts: list[int]) -> list[int]:
        """Return the most bytes that an upload takes, up to each batch of so many examples."""
        sizes = (self._codec.size + wire.ID_BYTES * count + _UPLOAD_OVERHEAD for count in counts)
        return list(accumulate(sizes))

    def known_classes(self) -> Iterable[int]:
        return [*self._merged, *self._seen.classes()]

    def prototypes(self) -> Prototypes:
        # A client can't tell which of its examples a merged mean holds, so it never adds the two.
        rows = dict(self._merged)
        for label, row in self._seen.rows().items():
            if label not in rows or row[1] > rows[label][1]:
                rows[label] = row
        return Prototypes.of_rows(rows, self.setup.dimension)

    def _affordable(self, step: Step) -> list[tuple[int, list[int]]]:
        """List the uploads that fit the budget, saving some for the acks that stop resends."""
        batches, budget = self.setup.learner.batches, self.setup.budget
        classes = sorted(self._unreceipted.items())
        if budget is None:
            return [(label, batch) for label, ids in classes for batch in batches(sorted(ids))]
        room = room_for_uploads(self.setup, step)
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
        can_greet = not self._is_known and step.room >= _UPLOAD_OVERHEAD
        return can_greet or bool(self._affordable(step))

    def _keep_talking(self, step: Step) -> None:
        budget = self.setup.budget
        is_saving = budget and budget.is_refilled and (self._unreceipted or not self._is_known)
        if step.links and (is_saving or self._has_news(step)):
            self._beat.request(step)
