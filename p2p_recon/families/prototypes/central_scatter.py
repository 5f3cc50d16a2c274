"""`central` for a head that reads a scatter matrix: what it adds to the star of `central.py`.

Invariants:
- An uploaded root covers one group of batches, which is merged whole or not at all. So the
  aggregator's matrix is always of just the examples in its means.
- A client whose group has been turned down makes a group of each batch, until all are counted.
- A matrix is dear, so it is published when its degrees of freedom have doubled. Unless classes wait
  for growth too, it is also published once uploads pause, and so the star ends exact.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from p2p_recon.core import messages as wire
from p2p_recon.core.messages import Messages, Number
from p2p_recon.core.peer import PeerSetup, Step
from p2p_recon.core.plugins import Traits
from p2p_recon.core.state import Saved
from p2p_recon.families.prototypes import central
from p2p_recon.families.prototypes.scatter import ScatterMatrix, ScatterSum
from p2p_recon.families.prototypes.table import Batch, Prototypes, Table
from p2p_recon.families.star import Parcel

_PAUSE, _PAUSE_BEATS = 1, 5
"""The timer with this tag fires when there has been no upload for so many beats."""
_BUDGET_IN_MATRICES = 3


def _freedom(batches: Any) -> int:
    return sum(len(ids) // wire.ID_BYTES - 1 for _, ids, _ in batches)


class Group(NamedTuple):
    """A group is some batches, and the root of their scatter about their own means."""

    batches: tuple[Batch, ...]
    root: bytes

    def is_consistent(self, setup: PeerSetup) -> bool:
        return ScatterMatrix.is_sound(self.root, _freedom(self.batches), setup.codec)


class GroupUpload(NamedTuple):
    incarnation: Number
    groups: tuple[Group, ...]


class MergedWithScatter(NamedTuple):
    """This is `Merged`, with a matrix that was published after the revision `since`."""

    incarnation: Number
    since: Number
    revision: Number
    table: Table
    freedom: Number
    root: bytes

    def is_consistent(self, setup: PeerSetup) -> bool:
        return ScatterMatrix.is_sound(self.root, self.freedom, setup.codec)


class ScatterAggregator(central.Aggregator):
    """This aggregator also sums its clients' scatter, and publishes that."""

    messages = central.TO_CLIENT | Messages({36: MergedWithScatter}, names={36: "merged"})
    receives = Messages({35: GroupUpload, 8: central.MergedAck}, names={35: "upload"})
    _scatter: Saved[ScatterSum]
    _matrix: Saved[tuple[int, int, bytes]]
    """This is the revision at which the matrix was last published, its freedom and its root."""
    _pause_at_us: Saved[int]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._scatter, self._matrix, self._pause_at_us = ScatterSum(setup.dimension), (0, 0, b""), 0

    def _merge_upload(self, step: Step, upload: Any) -> tuple[central.Counted, ...]:
        receipts: list[central.Counted] = []
        for rows, root in upload.groups:
            batches = [Batch(*row) for row in rows]
            counted = list(map(self._counted_of, batches))
            if any(each.ids for each in counted):
                step.count_duplicate(len(root) + sum(batch.size for batch in batches))
                receipts += counted
                continue
            scatter = ScatterMatrix.unpack(root, _freedom(rows), self._codec)
            self._scatter.add(scatter.values, scatter.freedom)
            for batch in batches:
                if count := len(self._counted.get(batch.label, ())):
                    mean, added = self._codec.decode(batch.mean)[0], 1 + _freedom([batch])
                    self._scatter.join(self._means[batch.label], count, mean, added)
                receipts.append(self._merge(step, batch))
        if self._scatter.freedom > self._matrix[1]:
            due_us = step.now_us + _PAUSE_BEATS * self.setup.every_us
            if not self._pause_at_us:
                step.set_timer(due_us, _PAUSE)
            self._pause_at_us = due_us
        return tuple(receipts)

    def on_timer(self, step: Step, tag: int) -> None:
        has_paused = tag == _PAUSE and step.now_us >= self._pause_at_us
        if has_paused:
            self._pause_at_us = 0
        elif tag == _PAUSE:
            step.set_timer(self._pause_at_us, _PAUSE)
        if self._is_due(step, has_paused):
            self._revision += 1
            scatter = self._scatter.total()
            self._matrix = self._revision, scatter.freedom, scatter.pack(self._codec)
            self._beat.request(step)
        if tag != _PAUSE:
            super().on_timer(step, tag)

    def _is_due(self, step: Step, has_paused: bool) -> bool:
        freedom, published = self._scatter.freedom, self._matrix[1]
        if budget := self.setup.budget:
            left = budget.bytes_by(step.now_us) - self._bytes_sent / max(1, len(self._clients))
            if left < _BUDGET_IN_MATRICES * ScatterMatrix.packed_size(freedom, self._codec):
                return False
        growth = self.setup.options.growth
        ends_exact = growth == 0 or (growth == "auto" and not budget)
        return freedom > published and (freedom >= 2 * published or (has_paused and ends_exact))

    def _packed(self, merged: central.Merged) -> Parcel:
        revision, freedom, root = self._matrix
        if revision <= merged.since:
            return super()._packed(merged)
        payload = self.messages.encode(MergedWithScatter(*merged, freedom, root))
        return Parcel(payload, len(merged.table.means) + len(root))

    def prototypes(self) -> Prototypes:
        return replace(super().prototypes(), scatter=self._scatter.total())


class ScatterClient(central.CentralClient):
    """This client uploads its batches' scatter with them, and adopts the published matrix."""

    traits = Traits(needs=("means",), gives=("batches", "merge rule", "scatter"))
    aggregator, news = ScatterAggregator, (central.Merged, MergedWithScatter)
    messages, receives = ScatterAggregator.receives, ScatterAggregator.messages
    _matrix: Saved[tuple[int, int, bytes]]
    """This is the aggregator's incarnation, and the freedom and the root that it sent."""
    _was_turned_down: Saved[bool]
    _unpacked: Callable[[int, bytes], ScatterMatrix]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._matrix, self._was_turned_down = (0, 0, b""), False
        self._unpacked = setup.shared(ScatterMatrix.reader)

    def _start_over(self, other: int) -> None:
        super()._start_over(other)
        self._matrix = self._their_incarnation, 0, b""

    def _read(self, step: Step, sender: int, message: central.Receipt, size: int) -> None:
        super()._read(step, sender, message, size)
        self._was_turned_down = any(label in self._unreceipted for label, _ in message.batches)

    def _adopt(self, step: Step, news: Any, size: int, *, follows_on: bool) -> None:
        super()._adopt(step, news, size, follows_on=follows_on)
        if isinstance(news, MergedWithScatter):
            self._matrix = max(self._matrix, (news.incarnation, news.freedom, news.root))

    def _packed(self, batches: tuple[Batch, ...]) -> Parcel:
        groups = []
        for each in [(batch,) for batch in batches] if self._was_turned_down else [batches]:
            examples = ((label, wire.unpack_ids(ids)) for label, ids, _ in each)
            scatter = self._seen.scatter(examples, self.setup.dimension)
            groups.append(Group(each, scatter.pack(self._codec)))
        payload = self.messages.encode(GroupUpload(self.setup.incarnation, (*groups,)))
        roots = sum(len(group.root) for group in groups)
        return Parcel(payload, len(batches) * self._codec.size + roots)

    def _sizes(self, counts: list[int]) -> list[int]:
        def size_of(freedom: int) -> int:
            return ScatterMatrix.packed_size(freedom, self._codec) + 8

        freedoms = [count - 1 for count in counts]
        roots: Iterable[int] = map(size_of, accumulate(freedoms))
        if self._was_turned_down:
            roots = accumulate(map(size_of, freedoms))
        return [size + root for size, root in zip(super()._sizes(counts), roots, strict=True)]

    def prototypes(self) -> Prototypes:
        scatter = self._unpacked(*self._matrix[1:])
        if sum(count - 1 for _, count in self._seen.rows().values()) > scatter.freedom:
            scatter = self._seen.whole_scatter(self.setup.dimension)
        return replace(super().prototypes(), scatter=scatter)
