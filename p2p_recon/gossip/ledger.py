"""`ledger`: every contribution reaches every client, and no example is counted twice.

Neighbours reconcile their logs by offer, want, data and acknowledgement. Invariants:
- A neighbour holds every entry of our log that lies before its cursor.
- What we believe of a neighbour belongs to one incarnation of it, and one of us.
- Only offers are retried, and an acknowledgement is never answered. So peers that agree are silent.
"""

from dataclasses import astuple, dataclass, field
from typing import Any, Self

from p2p_recon.gossip import wire
from p2p_recon.gossip.ledger_log import Key
from p2p_recon.gossip.log_peer import LogPeer
from p2p_recon.gossip.pacing import Beat, Retry
from p2p_recon.gossip.peer import Mission, PeerSetup, State, Step
from p2p_recon.gossip.wire import Kind

MAX_OFFER = 1024
"""Log entries that one exchange covers, which bounds the size of a message."""
MAX_DATA_BYTES = 8_000
"""Entries travel in messages of about this size, so that a short contact still carries some."""


@dataclass(slots=True)
class _Neighbour:
    incarnation: int = 0
    is_up: bool = True
    knows_us: bool = True
    """False after our restart until it answers. It won't send its log again unless told."""

    # Our log, on its way to the neighbour.
    cursor: int = 0
    offer_end: int = 0
    offers_sent: int = 0
    offers_served: int = 0
    """Wants that answer these offers crossed our last data on the way, and are out of date."""
    # Its log, on its way to us.
    awaited_end: int = 0
    awaited: set[Key] = field(default_factory=set)
    """What we still lack of its last offer. We acknowledge once this is empty."""
    holds: set[Key] = field(default_factory=set)
    """Keys past the cursor that it has offered us, and so need not be offered back."""
    retry: Retry = field(default_factory=Retry)

    def state(self) -> list[Any]:
        return [sorted(value) if isinstance(value, set) else value for value in astuple(self)]

    @classmethod
    def restored(cls, state: list[Any]) -> Self:
        neighbour = cls(*state)
        neighbour.awaited = set(map(tuple, neighbour.awaited))
        neighbour.holds = set(map(tuple, neighbour.holds))
        neighbour.retry = Retry(*state[-1])
        return neighbour


class LedgerPeer(LogPeer):
    ignores = ("growth", "exchange", "fanout")

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._neighbours: dict[int, _Neighbour] = {}
        self._beat = Beat(setup)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        new = _Neighbour(knows_us=self.setup.incarnation == 0)
        met = self._neighbours.setdefault(neighbour, new)
        met.is_up = True
        met.retry.answered()
        if self._owes(met):
            self._offer(step, neighbour, met)  # The contact may not last until the next beat.
        self._keep_talking(step)

    def on_link_down(self, step: Step, neighbour: int) -> None:
        self._neighbours[neighbour].is_up = False
        self._neighbours[neighbour].awaited.clear()

    def on_mission(self, step: Step, mission: Mission) -> None:
        self.contribute(mission)
        self._acknowledge_completed(step)
        self._keep_talking(step)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        for address, neighbour in self._neighbours.items():
            if self._owes(neighbour):
                self._offer(step, address, neighbour)
        self._keep_talking(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        kind, their_incarnation, our_incarnation, *fields = wire.decode(payload)
        if their_incarnation > self._neighbours[sender].incarnation:
            self._neighbours[sender] = _Neighbour(their_incarnation, knows_us=False)
        neighbour = self._neighbours[sender]
        if their_incarnation < neighbour.incarnation:
            return
        if our_incarnation == self.setup.incarnation:
            neighbour.knows_us = True
            self._handle(step, sender, neighbour, (kind, *fields))
        elif kind == Kind.OFFER:
            self._send(step, sender, Kind.ACK, 0)  # Promises nothing, but tells who we are now.
        self._keep_talking(step)

    def _handle(
        self, step: Step, sender: int, neighbour: _Neighbour, message: tuple[Any, ...]
    ) -> None:
        match message:
            case (Kind.OFFER, number, end, keys):
                self._answer_offer(step, sender, number, end, keys)
            case (Kind.WANT, number, keys):
                neighbour.retry.answered()
                neighbour.retry.expect_answer(step, sender)
                if number > neighbour.offers_served:
                    neighbour.offers_served = neighbour.offers_sent
                    wanted = (self.log.entries[self.log.positions[key]] for key in keys)
                    incarnations = self.setup.incarnation, neighbour.incarnation
                    for entries in wire.in_batches(wanted, self.size_of, MAX_DATA_BYTES):
                        self.send_entries(
                            step, sender, wire.encode(Kind.DATA, *incarnations, entries), entries
                        )
            case (Kind.DATA, entries):
                self.receive_entries(step, entries)
                self._acknowledge_completed(step)
            case (Kind.ACK, end):
                neighbour.retry.answered()
                self._move_cursor(neighbour, end)
            case _:
                raise wire.WireError("not a message of the ledger protocol")

    def _offer(self, step: Step, address: int, neighbour: _Neighbour) -> None:
        # A retry repeats its range. One that grew each time might never be completed.
        if neighbour.offer_end <= neighbour.cursor:
            neighbour.offer_end = min(len(self.log.entries), neighbour.cursor + MAX_OFFER)
        entries = self.log.entries[neighbour.cursor : neighbour.offer_end]
        keys = [entry.key for entry in entries if entry.key not in neighbour.holds]
        if not keys and neighbour.knows_us:
            self._move_cursor(neighbour, neighbour.offer_end)
        elif neighbour.retry.take_turn(step, address):
            neighbour.offers_sent += 1
            self._send(step, address, Kind.OFFER, neighbour.offers_sent, neighbour.offer_end, keys)

    def _answer_offer(
        self, step: Step, sender: int, number: int, end: int, keys: tuple[Key, ...]
    ) -> None:
        neighbour, positions = self._neighbours[sender], self.log.positions
        neighbour.holds.update(
            key for key in keys if key not in positions or positions[key] >= neighbour.cursor
        )
        wanted = missing = [key for key in keys if key not in positions]
        if not neighbour.awaited:
            # Don't fetch what another neighbour is sending, unless this one has to ask again.
            on_the_way = set().union(*(other.awaited for other in self._neighbours.values()))
            wanted = [key for key in missing if key not in on_the_way]
        neighbour.awaited, neighbour.awaited_end = set(missing), end
        if wanted:
            self._send(step, sender, Kind.WANT, number, wanted)
        elif not missing:
            self._send(step, sender, Kind.ACK, end)

    def _acknowledge_completed(self, step: Step) -> None:
        for address, neighbour in self._neighbours.items():
            if neighbour.awaited:
                neighbour.awaited = neighbour.awaited.difference(self.log.positions)
                if not neighbour.awaited:
                    self._send(step, address, Kind.ACK, neighbour.awaited_end)

    def _move_cursor(self, neighbour: _Neighbour, end: int) -> None:
        passed = self.log.entries[neighbour.cursor : end]
        neighbour.holds.difference_update(entry.key for entry in passed)
        neighbour.cursor = max(neighbour.cursor, end)

    def _owes(self, neighbour: _Neighbour) -> bool:
        is_behind = neighbour.cursor < len(self.log.entries)
        return neighbour.is_up and (is_behind or not neighbour.knows_us)

    def _keep_talking(self, step: Step) -> None:
        if not self._beat.is_set and any(map(self._owes, self._neighbours.values())):
            self._beat.request(step)

    def _send(self, step: Step, address: int, kind: Kind, *fields: object) -> None:
        incarnations = self.setup.incarnation, self._neighbours[address].incarnation
        step.send(address, wire.encode(kind, *incarnations, *fields))

    def state(self) -> State:
        neighbours = [[at, other.state()] for at, other in self._neighbours.items()]
        return super().state() | {"neighbours": neighbours, "beat": self._beat.is_set}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._neighbours = {at: _Neighbour.restored(other) for at, other in state["neighbours"]}
        self._beat.is_set = state["beat"]
