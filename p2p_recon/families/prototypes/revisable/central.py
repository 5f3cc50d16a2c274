"""The client of `central` with retractions or `gossip.forget_after`.

Invariants:
- Its log has its own entries and every withdrawal that it has heard of. It uploads each until it
  has a receipt, and all of them again to an aggregator that has lost its memory.
- It can't tell which examples a published mean holds. So when it is told of a retraction it drops
  the table, and takes none until one follows the receipt of that withdrawal.
- Withdrawals go up before anything else, and nothing goes up in the instant that a link comes up,
  in which a client that has been down is still to be told of retractions.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from p2p_recon.core import messages as wire
from p2p_recon.core.peer import PeerSetup, Step
from p2p_recon.core.plugins import Traits
from p2p_recon.core.retraction import RETRACTIONS, Retraction
from p2p_recon.core.run_size import RunSize
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.central import MergedAck, room_for_uploads
from p2p_recon.families.prototypes.entries import KEY_TYPE
from p2p_recon.families.prototypes.pacing import Growth
from p2p_recon.families.prototypes.revisable.aggregator import (
    TO_AGGREGATOR,
    TO_CLIENT,
    Merged,
    Receipt,
    RevisableAggregator,
    Upload,
)
from p2p_recon.families.prototypes.revisable.client_log import ClientLog
from p2p_recon.families.prototypes.revisable.entries import Entry
from p2p_recon.families.prototypes.revisable.ledger import RevisableLedger
from p2p_recon.families.prototypes.revisable.outlook import NEVER, Outlook
from p2p_recon.families.prototypes.table import Prototypes
from p2p_recon.families.star import Parcel, Subscriber

_UPLOAD_OVERHEAD, _BODY_OVERHEAD = 16, 5


class RevisableClient(Subscriber):
    """This uploads its log's entries, and adopts what is published. Its timer has the tag 0."""

    Options = Growth
    traits = Traits(needs=("means",), gives=("batches", "scatter", RETRACTIONS))
    aggregator, ignores = RevisableAggregator, ("exchange", "fanout", "growth")
    messages, receives = TO_AGGREGATOR, TO_CLIENT
    news: ClassVar[tuple[type[Any], ...]] = (Merged,)
    sends_whole_vectors = True
    log: Saved[ClientLog]
    _outlook: Saved[Outlook]
    _unreceipted: Saved[set[int]]
    _listed: Saved[int]
    """The log's entries before this position have been put in `_unreceipted`."""
    _drops: Saved[int]
    _whole_from: Saved[int]
    """No earlier revision may be adopted. It is `NEVER` until the last drop has its receipt."""
    _linked_us: Saved[int]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.log, self._outlook = ClientLog(setup), Outlook(setup)
        self._unreceipted, self._linked_us = set(), -1
        self._listed = self._drops = self._whole_from = 0
        if setup.incarnation:  # This makes it speak until it is answered.
            self._drop_table()

    @classmethod
    def memory_needed(cls, size: RunSize) -> float:
        """Estimate the tables, and the entries, each of which has two holders."""
        tables = size.clients * size.classes * (8 * size.dimension + 350)
        return tables + RevisableLedger.memory_of_entries(size, holders=2)

    def expire(self, now_us: int) -> None:
        self.log.expire(now_us)
        self._outlook.expire(now_us)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._linked_us = step.now_us
        super().on_link_up(step, neighbour)

    def on_mission(self, step: Step, mission: Mission) -> None:
        self.expire(step.now_us)
        self.log.see(mission)
        self._keep_talking(step)

    def on_retraction(self, step: Step, retraction: Retraction) -> None:
        self.expire(step.now_us)
        self.log.withdraw(retraction)
        self._drop_table()
        self._keep_talking(step)

    def may_hold(self, retraction: Retraction) -> bool:
        if self._outlook.classes:  # A withdrawal comes with the first table that follows it.
            return not self.log.has_heard(retraction)
        return self.log.holds_any_of(retraction)

    def replace(self, step: Step, means: Prototypes) -> None:
        """Publish class means in place of all that this client has published."""
        self.expire(step.now_us)
        self.log.replace(step.now_us, means)
        self._keep_talking(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        self.expire(step.now_us)
        super().on_message(step, sender, payload)
        self._keep_talking(step)

    def _drop_table(self) -> None:
        self._outlook, self._revision = Outlook(self.setup), 0
        self._drops, self._whole_from = self._drops + 1, NEVER

    def _start_over(self, other: int) -> None:
        self._drop_table()
        self._listed = 0

    def _read(self, step: Step, sender: int, message: Receipt, size: int) -> None:
        self._delivery.answered()
        if message.drops == self._drops:
            self._whole_from = message.whole_from
        taken = np.frombuffer(message.keys, KEY_TYPE).tolist()
        self._unreceipted = {each.key for each in self._waiting()}.difference(taken)
        self.log.patch(
            [(label, each) for label, ids in message.shared for each in wire.unpack_ids(ids)]
        )

    def _follows_on(self, news: Any) -> bool:
        return news.revision >= self._whole_from and super()._follows_on(news)

    def _adopt(self, step: Step, news: Merged, size: int, *, follows_on: bool) -> None:
        if not follows_on:
            step.count_duplicate(size)
            if self._whole_from == NEVER:  # Answering these could keep the link busy on each beat.
                self._speak(step)
            return
        if not news.since:  # A whole table doesn't list the classes that have gone.
            self._outlook = Outlook(self.setup)
        withdrawals = list(map(self.log.read, news.withdrawals))
        for entry in withdrawals:
            self.log.add(entry)
        self._unreceipted = {it.key for it in self._waiting()} - {it.key for it in withdrawals}
        self._outlook.update(news.classes, news.scatter)
        self._outlook.expire(step.now_us)

    def _acknowledgement(self, question: int) -> MergedAck:
        return MergedAck(self.setup.incarnation, self._revision)

    def _waiting(self) -> list[Entry]:
        """List the entries with no receipt: withdrawals, then singles, and then batches."""
        log = self.log
        self._unreceipted.update(log.between(self._listed, log.size))
        self._unreceipted = {key for key in self._unreceipted if key in log.entries}
        self._listed = log.size
        keys = sorted(self._unreceipted, key=log.positions.__getitem__)
        waiting = map(log.entries.__getitem__, keys)
        return sorted(waiting, key=lambda each: (not each.is_withdrawal, bool(each.batched)))

    def _affordable(self, step: Step) -> list[Entry] | None:
        """List the entries of an upload that fits the budget, unless there is none to make."""
        room, size, entries = room_for_uploads(self.setup, step), _UPLOAD_OVERHEAD, []
        for entry in self._waiting():
            size += len(entry.body) + _BODY_OVERHEAD
            if size <= (step.room if entry.is_withdrawal else room):
                entries.append(entry)
            elif entry.is_withdrawal:  # A receipt of `drops` must stand for all of these.
                return None
            else:
                break
        can_greet = self._whole_from == NEVER and step.room >= _UPLOAD_OVERHEAD
        return entries if entries or can_greet else None

    def _speak(self, step: Step) -> None:
        self.expire(step.now_us)
        if step.now_us > self._linked_us and (entries := self._affordable(step)) is not None:
            for aggregator in step.links:
                self._deliver(step, aggregator, self._delivery, partial(self._upload, entries))
        self._keep_talking(step)

    def _upload(self, entries: list[Entry]) -> Parcel:
        upload = Upload(self.setup.incarnation, self._drops, tuple(each.body for each in entries))
        vectors, ids = sum(it.vector_bytes for it in entries), sum(it.id_bytes for it in entries)
        return Parcel(TO_AGGREGATOR.encode(upload), vectors, ids)

    def _keep_talking(self, step: Step) -> None:
        if step.links and (self._waiting() or self._whole_from == NEVER):
            budget = self.setup.budget
            if (budget and budget.is_refilled) or self._affordable(step) is not None:
                self._beat.request(step)

    def known_classes(self) -> Iterable[int]:
        return [*self._outlook.classes, *self.log.classes()]

    def prototypes(self) -> Prototypes:
        # A client can't tell which of its examples a merged mean holds, so it never adds the two.
        merged, own = self._outlook.prototypes(), self.log.prototypes()
        rows = merged.rows()
        for label, row in own.rows().items():
            if label not in rows or row[1] > rows[label][1]:
                rows[label] = row
        scatters = filter(None, (merged.scatter, own.scatter))
        scatter = max(scatters, key=lambda each: each.freedom, default=None)
        return replace(Prototypes.of_rows(rows, self.setup.dimension), scatter=scatter)
