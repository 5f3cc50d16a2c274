"""The event loop of one or many peers. It knows neither the clock nor Ray.

Invariants:
- A peer's events run in the order (time, kind, source, source's counter), whichever Host it is on.
- Pending events are plain data.
- A peer learns of others through bytes alone, and only over its links.
"""

import heapq
import math
import struct
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import xxhash
from numpy.typing import NDArray

from p2p_recon.arrays import Floats, Ids, Integers
from p2p_recon.engine.traffic import Traffic, total_traffic
from p2p_recon.gossip.peer import Mission, Peer, PeerSetup, Step
from p2p_recon.network.link import Link
from p2p_recon.prototypes.exam import Exam, Score
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.scenario.schema import Network

LINK_UP, MISSION, MESSAGE, TIMER = range(4)

Event: TypeAlias = tuple[int, int, int, int, int, Any]
"""Time, kind, source, the source's counter, the peer that it is for, and its content."""

Embed: TypeAlias = Callable[[NDArray[Any]], Floats]

_TRACE_RECORD = struct.Struct("<4q")


class Sighting(NamedTuple):
    """A mission before it is embedded."""

    time_us: int
    classes: Integers
    ids: Ids
    inputs: NDArray[Any]


@dataclass(frozen=True, eq=False)
class PeerSpec:
    kind: type[Peer]
    setup: PeerSetup
    is_client: bool
    neighbours: list[int]
    sightings: list[Sighting]


@dataclass(frozen=True, eq=False)
class HostSpec:
    peers: list[PeerSpec]
    network: Network
    evaluations_us: list[int]


class Tally(NamedTuple):
    """One Host's part of one evaluation."""

    time_us: int
    bytes_sent: int
    scores: dict[int, Score]


class HostResult(NamedTuple):
    tallies: list[Tally]
    """Those not yet taken, and last the one at the end."""
    traffic: Traffic
    prototypes: dict[int, Prototypes]
    counters: Counter[str]
    traces: dict[int, int]
    """For each peer, a hash of the times, sources, lengths and example ids of its events."""


class _Seat:
    """A peer, and what the Host keeps for it."""

    __slots__ = ("links", "outputs", "peer", "spec", "trace")

    def __init__(self, spec: PeerSpec, network: Network) -> None:
        setup = spec.setup
        self.spec = spec
        self.peer = spec.kind(setup)
        self.links = {to: Link(network, setup.seed, setup.address, to) for to in spec.neighbours}
        self.outputs = 0
        self.trace = 0


class Host:
    def __init__(self, spec: HostSpec, embed: Embed, exam: Exam) -> None:
        self._embed, self._exam = embed, exam
        self.seats = {peer.setup.address: _Seat(peer, spec.network) for peer in spec.peers}
        self.traffic = Traffic()
        self.outbox: list[Event] = []
        """Messages for peers on other Hosts."""
        self._tallies: deque[Tally] = deque()
        self.last_event_us = 0
        self._evaluations_us = deque(spec.evaluations_us)
        self.events: list[Event] = []
        for address, seat in self.seats.items():
            self.events += [(0, LINK_UP, other, 0, address, None) for other in seat.links]
            for number, sighting in enumerate(seat.spec.sightings):
                self.events.append((sighting.time_us, MISSION, address, number, address, None))
        heapq.heapify(self.events)

    @property
    def next_us(self) -> float:
        return self.events[0][0] if self.events else math.inf

    def accept(self, messages: Iterable[Event]) -> None:
        for message in messages:
            heapq.heappush(self.events, message)

    def take_tallies(self) -> list[Tally]:
        """Safe to call while another thread is in `step`."""
        return [self._tallies.popleft() for _ in range(len(self._tallies))]

    def step(self, clock_us: int = 0) -> None:
        """Run the next event, at its own time or at `clock_us` if that is later."""
        time_us, kind, source, number, address, content = heapq.heappop(self.events)
        self._evaluate_before(time_us)
        seat = self.seats[address]
        now_us = self.last_event_us = max(time_us, clock_us)
        step = Step(now_us, seat.links)
        detail = 0
        if kind == MESSAGE:
            detail = len(content)
            self.traffic.count("delivered", content)
            seat.peer.on_message(step, source, content)
        elif kind == TIMER:
            seat.peer.on_timer(step, content)
        elif kind == MISSION:
            _, classes, ids, inputs = seat.spec.sightings[number]
            detail = xxhash.xxh3_64_intdigest(classes.tobytes() + ids.tobytes()) >> 1
            seat.peer.on_mission(step, Mission(classes, ids, self._embed(inputs)))
        else:
            seat.peer.on_link_up(step, source)
        record = _TRACE_RECORD.pack(now_us, kind, source, detail)
        seat.trace = xxhash.xxh3_64_intdigest(record, seat.trace)
        self._carry_out(address, seat, step)

    def _carry_out(self, address: int, seat: _Seat, step: Step) -> None:
        for at_us, tag in step.timers:
            seat.outputs += 1
            timer = (max(at_us, step.now_us), TIMER, address, seat.outputs, address, tag)
            heapq.heappush(self.events, timer)
        for neighbour, payload in step.messages:
            arrivals_us = seat.links[neighbour].transmit(step.now_us, len(payload))
            for copy, arrival_us in enumerate(arrivals_us):
                self.traffic.count("repeated" if copy else "sent", payload)
                if arrival_us is None:
                    self.traffic.count("dropped", payload)
                    continue
                seat.outputs += 1
                message = (arrival_us, MESSAGE, address, seat.outputs, neighbour, payload)
                if neighbour in self.seats:
                    heapq.heappush(self.events, message)
                else:
                    self.outbox.append(message)

    def _evaluate_before(self, time_us: int) -> None:
        """Peers change only at events, so an evaluation can wait for the next one."""
        while self._evaluations_us and self._evaluations_us[0] < time_us:
            self._tallies.append(self._evaluate(self._evaluations_us.popleft()))

    def _evaluate(self, time_us: int) -> Tally:
        scores = {
            address: self._exam.score(peer.predictor(), time_us)
            for address, peer in self._clients()
        }
        return Tally(time_us, self.traffic.bytes["sent"], scores)

    def _clients(self) -> list[tuple[int, Peer]]:
        return [(address, seat.peer) for address, seat in self.seats.items() if seat.spec.is_client]

    def result(self, end_us: int) -> HostResult:
        self._evaluate_before(end_us)
        in_flight = Traffic()
        for _, kind, _, _, _, content in self.events:
            if kind == MESSAGE:
                in_flight.count("in_flight", content)
        counters: Counter[str] = Counter()
        for seat in self.seats.values():
            counters.update(seat.peer.counters())
        return HostResult(
            [*self.take_tallies(), self._evaluate(end_us)],
            total_traffic([self.traffic, in_flight]),
            {address: peer.prototypes() for address, peer in self._clients()},
            counters,
            {address: seat.trace for address, seat in self.seats.items()},
        )
