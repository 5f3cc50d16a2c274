"""`ledger`: every contribution reaches every client, and no example is counted twice.

Neighbours reconcile their logs by offer, want, data and acknowledgement. Invariants:
- A neighbour holds every entry of our log that lies before its cursor, or we can never pay for it.
- What we believe of a neighbour belongs to one incarnation of it, and one of us.
- Only offers are retried, and an acknowledgement is never answered. So peers that agree are silent.
- Under a total, a neighbour that stays silent is taken to have spent it. So a run still settles.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from p2p_recon.core.messages import Messages, Number, PackedIds
from p2p_recon.core.peer import PATIENCE, PeerSetup, Retry, Step
from p2p_recon.core.state import Saved
from p2p_recon.core.units import SECOND_US
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.entries import KEY_TYPE, are_entries
from p2p_recon.families.prototypes.entry_store import EntryStore, Mask, Numbers
from p2p_recon.families.prototypes.log import LogPeer

MAX_OFFER = 1024
"""One exchange covers at most this many log entries, which bounds the size of a message."""
DATA_US, LEAST_DATA_BYTES, MOST_DATA_BYTES = 64_000, 8_000, 1_000_000
"""Entries travel in messages that take about this long, so a short contact still carries some."""
_HEADING_BYTES = 16
"""A message takes about this much beside its keys and bodies."""


class Offer(NamedTuple):
    """An offer lists the keys in the next stretch of our log, less those the receiver offered."""

    sender_incarnation: Number
    receiver_incarnation: Number
    number: Number
    end: Number
    """The stretch ends here. The receiver acknowledges this once it has the whole stretch."""
    keys: PackedIds


class Want(NamedTuple):
    """This message holds the keys of one offer that its receiver lacks."""

    sender_incarnation: Number
    receiver_incarnation: Number
    offer: Number
    keys: PackedIds


class Entries(NamedTuple):
    sender_incarnation: Number
    receiver_incarnation: Number
    keys: PackedIds
    bodies: bytes

    def is_consistent(self, setup: PeerSetup) -> bool:
        return are_entries(self.keys, self.bodies, setup)


class Ack(NamedTuple):
    """The sender holds everything in the receiver's log before `end`."""

    sender_incarnation: Number
    receiver_incarnation: Number
    end: Number


MESSAGES = Messages({1: Offer, 2: Want, 3: Entries, 4: Ack}, names={3: "data"})
_record = tuple.__new__
"""This makes a message in a third of the time that its class takes."""


class _Payload(bytes):
    """These bytes remember how they read, which saves a peer with the same store from unpacking.

    Whatever changes them, or takes them to another Host, leaves plain bytes.
    """

    reading: tuple[EntryStore, Any, Numbers]
    """This holds the sender's store, the message without any bodies, and its keys' numbers."""

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


@dataclass(slots=True)
class _Neighbour:
    incarnation: int = 0
    is_up: bool = True
    knows_us: bool = True
    """This is false from our restart until the neighbour answers. It resends only if told."""

    # These fields track our log on its way to the neighbour.
    cursor: int = 0
    offer_end: int = 0
    offers_sent: int = 0
    offers_served: int = 0
    """Wants that answer these offers crossed our last data on the way, and are out of date."""
    # These fields track the neighbour's log on its way to us.
    awaited_end: int = 0
    awaited: Numbers | None = None
    """We lacked these entries of its last offer, and acknowledge once all of them have come."""
    holds: Mask = field(default_factory=lambda: np.zeros(0, np.bool_))
    """This marks the entries that the neighbour has offered us, which need not be offered back."""
    retry: Retry = field(default_factory=Retry)


class LedgerPeer(LogPeer):
    """This is the protocol `ledger`, which reconciles its log with each neighbour's.

    Another protocol can run one inside itself, and tell its timer apart by `beat_tag`.
    """

    messages = MESSAGES
    ignores = ("growth", "exchange", "fanout")
    _neighbours: Saved[dict[int, _Neighbour]]
    _has_total: bool

    def __init__(self, setup: PeerSetup, beat_tag: int = 0) -> None:
        super().__init__(setup, beat_tag)
        self._neighbours = {}
        self._has_total = setup.budget is not None and not setup.budget.is_refilled

    def on_link_up(self, step: Step, neighbour: int) -> None:
        new = _Neighbour(knows_us=self.setup.incarnation == 0)
        met = self._neighbours.setdefault(neighbour, new)
        met.is_up = True
        met.retry.answered()
        if self._owes(step, met):
            self._offer(step, neighbour, met)  # The contact may not last until the next beat.
        self._keep_talking(step)

    def on_link_down(self, step: Step, neighbour: int) -> None:
        self._neighbours[neighbour].is_up = False
        self._neighbours[neighbour].awaited = None

    def on_mission(self, step: Step, mission: Mission) -> None:
        self.contribute(mission)
        for neighbour in self._neighbours.values():
            self._try_once_more(neighbour)
        self._acknowledge_completed(step)
        self._keep_talking(step)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        for address, neighbour in self._neighbours.items():
            if self._owes(step, neighbour):
                self._offer(step, address, neighbour)
        self._keep_talking(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        numbers: Any = None
        if type(payload) is _Payload and payload.reading[0] is self.log.store:
            _, message, numbers = payload.reading
        else:
            message = MESSAGES.decode(payload)
        kind, incarnation = type(message), message.sender_incarnation
        neighbour = self._neighbours[sender]
        if incarnation < neighbour.incarnation:
            return
        if incarnation > neighbour.incarnation:
            neighbour = self._neighbours[sender] = _Neighbour(incarnation, knows_us=False)
        if message.receiver_incarnation == self.setup.incarnation:
            neighbour.knows_us = True
            if numbers is None and kind is Entries:
                numbers = self.log.numbers_of_entries(message.keys, message.bodies)
            elif numbers is None and kind is not Ack:
                numbers = self.log.store.numbers(message.keys)
            if kind is Offer:
                self._on_offer(step, sender, neighbour, message, numbers)
            elif kind is Ack:
                neighbour.retry.answered()
                neighbour.cursor = max(neighbour.cursor, min(message.end, self.log.size))
            elif kind is Want:
                self._on_want(step, sender, neighbour, message, numbers)
            else:
                self.receive_entries(step, numbers)
                self._acknowledge_completed(step)
        elif kind is Offer:
            self._acknowledge(step, sender, neighbour, 0)  # This only tells who we are now.
        if not self._beat.is_set:
            self._keep_talking(step)

    def _offer(self, step: Step, address: int, neighbour: _Neighbour) -> None:
        # A retry repeats its range. One that grew each time might never be completed.
        if neighbour.offer_end <= neighbour.cursor:
            neighbour.offer_end = min(self.log.size, neighbour.cursor + MAX_OFFER)
        in_range = self.log.between(neighbour.cursor, neighbour.offer_end)
        offered = in_range[~self._holds(neighbour)[in_range]]
        if self._has_total:
            # An entry is offered only if it could be sent once the offer has been paid for.
            keys = KEY_TYPE.itemsize * np.arange(1, len(offered) + 1)
            offer_bytes = self.setup.packets.cost(_HEADING_BYTES) + keys
            offered = offered[offer_bytes + self._sizes(offered) + _HEADING_BYTES <= step.room]
        if not len(offered) and neighbour.knows_us:
            neighbour.cursor = neighbour.offer_end
        elif neighbour.retry.take_turn(step, address):
            neighbour.offers_sent += 1
            fields = neighbour.offers_sent, neighbour.offer_end, self.log.keys(offered)
            offer = _record(Offer, (self.setup.incarnation, neighbour.incarnation, *fields))
            step.send(address, self._pack(offer, offer, offered))

    def _on_offer(
        self, step: Step, sender: int, neighbour: _Neighbour, offer: Offer, offered: Numbers
    ) -> None:
        self._holds(neighbour)[offered] = True
        self._try_once_more(neighbour)
        is_lacking = ~self.log.held()
        wanted = missing = offered[is_lacking[offered]]
        if not len(missing):
            neighbour.awaited = None
            self._acknowledge(step, sender, neighbour, offer.end)
            return
        if neighbour.awaited is None:
            # Don't fetch what another neighbour is sending, unless this one has to ask again.
            for other in self._neighbours.values():
                if other.awaited is not None:
                    is_lacking[other.awaited] = False
                    wanted = wanted[is_lacking[wanted]]
        neighbour.awaited, neighbour.awaited_end = missing, offer.end
        if len(wanted):
            fields = offer.number, self.log.keys(wanted)
            want = _record(Want, (self.setup.incarnation, neighbour.incarnation, *fields))
            step.send(sender, self._pack(want, want, wanted))

    def _on_want(
        self, step: Step, sender: int, neighbour: _Neighbour, want: Want, wanted: Numbers
    ) -> None:
        neighbour.retry.answered()
        neighbour.retry.expect_answer(step, sender)
        if want.offer > neighbour.offers_served:
            neighbour.offers_served, log = neighbour.offers_sent, self.log
            incarnations = self.setup.incarnation, neighbour.incarnation
            size = step.links[sender].bandwidth_bit_s * DATA_US // (8 * SECOND_US)
            size = max(LEAST_DATA_BYTES, min(size, MOST_DATA_BYTES))
            heading = _record(Entries, (*incarnations, b"", b""))
            for numbers in log.batches(wanted[log.held()[wanted]], size):
                if self._has_total:
                    numbers = numbers[self._sizes(numbers).cumsum() + _HEADING_BYTES <= step.room]
                    if not len(numbers):
                        continue
                data = _record(Entries, (*incarnations, log.keys(numbers), log.bodies(numbers)))
                self.send_entries(step, (sender,), self._pack(data, heading, numbers), numbers)

    def _acknowledge_completed(self, step: Step) -> None:
        held = self.log.held()
        for address, neighbour in self._neighbours.items():
            if neighbour.awaited is not None and 0 not in held[neighbour.awaited].tobytes():
                neighbour.awaited = None
                self._acknowledge(step, address, neighbour, neighbour.awaited_end)

    def _acknowledge(self, step: Step, address: int, neighbour: _Neighbour, end: int) -> None:
        ack = _record(Ack, (self.setup.incarnation, neighbour.incarnation, end))
        step.send(address, MESSAGES.encode(ack))

    def _pack(self, message: Any, read_as: Any, numbers: Numbers) -> bytes:
        payload = _Payload(MESSAGES.encode(message))
        payload.reading = self.log.store, read_as, numbers
        return payload

    def _holds(self, neighbour: _Neighbour) -> Mask:
        if len(neighbour.holds) < self.log.store.capacity:
            neighbour.holds = self.log.store.fitted(neighbour.holds)
        return neighbour.holds

    def _sizes(self, numbers: Numbers) -> Numbers:
        """Return the bytes that each entry adds to a message."""
        bodies = self.log.store.bodies[numbers]
        return np.array([KEY_TYPE.itemsize + len(body) for body in bodies], np.intp)

    def _try_once_more(self, neighbour: _Neighbour) -> None:
        """Allow one more offer to a neighbour that was given up, since its link may only be bad."""
        if self._has_total:
            neighbour.retry.unanswered = min(neighbour.retry.unanswered, PATIENCE - 1)

    def _owes(self, step: Step, neighbour: _Neighbour) -> bool:
        if self._has_total and (neighbour.retry.is_hopeless or step.room < _HEADING_BYTES):
            return False
        is_behind = neighbour.cursor < self.log.size
        return neighbour.is_up and (is_behind or not neighbour.knows_us)

    def _keep_talking(self, step: Step) -> None:
        for neighbour in self._neighbours.values():
            if self._owes(step, neighbour):
                self._beat.request(step)
                return
