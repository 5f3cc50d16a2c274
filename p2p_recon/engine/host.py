"""The event loop of one or many peers. It knows neither the clock nor Ray.

Invariants:
- A peer's events run in the order (time, kind, source, source's counter), whichever Host it is on.
- Pending events are plain data.
- A peer learns of others through bytes alone, and a message arrives only within the contact in
  which it was sent.
"""

import heapq
import math
import struct
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from p2p_recon.arrays import Floats
from p2p_recon.engine.seat import Seat
from p2p_recon.engine.specs import HostSpec
from p2p_recon.engine.traffic import Traffic, total_traffic
from p2p_recon.gossip.peer import Mission, Outgoing, Step
from p2p_recon.network.link import frame_defect
from p2p_recon.network.spans import FOREVER
from p2p_recon.prototypes.exam import Exam, Score
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.scenario.units import SECOND_US

START, LINKS, STOP, MISSION, MESSAGE, TIMER, PAID = range(7)
"""In this order, a peer is running whenever it hears of a link."""
PLANNED = (START, LINKS, STOP, MISSION)

Event: TypeAlias = tuple[int, int, int, int, int, Any]
"""Time, kind, source, the source's counter, the peer that it is for, and its content."""

Embed: TypeAlias = Callable[[NDArray[Any]], Floats]

_TRACE_RECORD = struct.Struct("<4q")


class Tally(NamedTuple):
    """One Host's part of one evaluation, over its clients that are running."""

    time_us: int
    bytes_sent: int
    scores: dict[int, Score]
    holders: Floats
    """For each field class, the clients that have heard of it."""
    held: Floats
    """For each field class, the sum of their counts."""


class HostResult(NamedTuple):
    tallies: list[Tally]
    """Those not yet taken, and last the one at the end."""
    traffic: Traffic
    prototypes: dict[int, Prototypes]
    counters: Counter[str]
    traces: dict[int, int]
    """For each peer, a hash of the times, sources, lengths and example ids of its events."""


class Host:
    def __init__(self, spec: HostSpec, embed: Embed, exam: Exam) -> None:
        self._embed, self._exam = embed, exam
        self._classes = spec.peers[0].setup.classes
        self.seats = {peer.setup.address: Seat(peer) for peer in spec.peers}
        self.traffic = Traffic()
        self.outbox: list[Event] = []
        """Messages for peers on other Hosts."""
        self._tallies: deque[Tally] = deque()
        self.last_event_us = 0
        self._evaluations_us = deque(spec.evaluations_us)
        self.events: list[Event] = [
            (time_us, kind, address, number, address, content)
            for address, seat in self.seats.items()
            for number, (time_us, kind, content) in enumerate(_planned_events(seat))
        ]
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
        seat = self.seats[address]
        if kind == TIMER and number <= seat.born_at_output:
            return
        self._evaluate_before(time_us)
        now_us = self.last_event_us = max(time_us, clock_us)
        if kind == PAID:
            self._release(address, seat, now_us)
            return
        step = Step(now_us, seat.links)
        if seat.purse:
            if kind == LINKS:
                for message in seat.purse.cancel({to for to, end in content if end is None}):
                    self.traffic.count_withheld(len(message.payload))
                self._release(address, seat, now_us)
            step.budget_left = seat.purse.left(now_us)
        try:
            detail = self._dispatch(seat, step, kind, source, content)
        except Exception as error:
            error.add_note(f"in peer {address}, at {now_us / SECOND_US} s of simulated time")
            raise
        record = _TRACE_RECORD.pack(now_us, kind, source, detail)
        seat.trace = xxhash.xxh3_64_intdigest(record, seat.trace)
        if step.timers or step.messages:
            self._carry_out(address, seat, step)

    def _dispatch(self, seat: Seat, step: Step, kind: int, source: int, content: Any) -> int:
        """Hand an event to its peer, and return what the trace records of its content."""
        if kind == MESSAGE:
            payload = content[0]
            if defect := frame_defect(content, step.now_us):
                self.traffic.count_dropped(defect, len(payload))
                return -1
            self.traffic.count_delivered((source, seat.spec.setup.address), len(payload))
            seat.peer.on_message(step, source, payload)
            duplicate = len(payload) if content[3] else min(step.duplicate_bytes, len(payload))
            self.traffic.waste["duplicate_bytes"] += max(0, duplicate)
            return len(payload)
        if kind == MISSION:
            _, classes, ids, inputs = seat.spec.sightings[content]
            seat.peer.on_mission(step, Mission(classes, ids, self._embed(inputs)))
            return xxhash.xxh3_64_intdigest(classes.tobytes() + ids.tobytes()) >> 1
        if kind == TIMER and seat.is_running:
            seat.peer.on_timer(step, content)
        elif kind == TIMER:
            seat.overdue_tags.append(content)
        elif kind == LINKS:
            seat.change_links(step, content)
        elif kind == STOP:
            seat.stop(loses_memory=content)
        else:
            seat.is_running = True
            while seat.overdue_tags:
                step.set_timer(step.now_us, seat.overdue_tags.pop(0))
        return 0

    def _carry_out(self, address: int, seat: Seat, step: Step) -> None:
        now_us = step.now_us
        slowness = seat.slowness(now_us) if seat.spec.slowdowns else 1
        for at_us, tag in step.timers:
            if at_us <= now_us:
                seat.count_prompt_timer(now_us)
            seat.outputs += 1
            at_us = max(at_us, now_us) + round((slowness - 1) * seat.spec.setup.every_us)
            heapq.heappush(self.events, (at_us, TIMER, address, seat.outputs, address, tag))
        if seat.purse is None:
            self._transmit(address, seat, now_us, step.messages)
            return
        for message in step.messages:
            if (paid_us := seat.purse.admit(message)) is None:
                self.traffic.count_withheld(len(message.payload))
            elif paid_us > now_us:
                view = seat.links[message.neighbour]
                view.free_at_us = max(view.free_at_us, paid_us)
        self._release(address, seat, now_us)

    def _release(self, address: int, seat: Seat, now_us: int) -> None:
        """Send what the budget has paid for, and come back when it pays for more."""
        purse = seat.purse
        assert purse is not None
        self._transmit(address, seat, now_us, purse.take_paid(now_us))
        if purse.alarm_us <= now_us:
            purse.alarm_us = math.inf
        if purse.next_us < purse.alarm_us:
            purse.alarm_us = purse.next_us
            seat.outputs += 1
            alarm = int(purse.next_us), PAID, address, seat.outputs, address, None
            heapq.heappush(self.events, alarm)

    def _transmit(self, address: int, seat: Seat, now_us: int, messages: list[Outgoing]) -> None:
        slowness = seat.slowness(now_us) if seat.spec.slowdowns else 1
        for neighbour, payload, vectors, ids in messages:
            link = seat.wires[neighbour]
            if now_us >= link.down_at_us:
                continue  # On the wall clock, the news of a contact's end can be behind.
            self.traffic.count_sent((address, neighbour), len(payload), vectors, ids)
            fates = link.transmit(now_us, payload, slowness)
            view = seat.links[neighbour]
            view.free_at_us = max(view.free_at_us, link.free_at_us)
            for is_repeat, fate in enumerate(fates):
                if is_repeat:
                    self.traffic.count("repeated", len(payload))
                if isinstance(fate, str):
                    self.traffic.count_dropped(fate, len(payload))
                    continue
                seat.outputs += 1
                message = (fate[0], MESSAGE, address, seat.outputs, neighbour, fate[1])
                if neighbour in self.seats:
                    heapq.heappush(self.events, message)
                else:
                    self.outbox.append(message)

    def _evaluate_before(self, time_us: int) -> None:
        """Peers change only at events, so an evaluation can wait for the next one."""
        while self._evaluations_us and self._evaluations_us[0] < time_us:
            self._tallies.append(self._evaluate(self._evaluations_us.popleft()))

    def _evaluate(self, time_us: int) -> Tally:
        scores, (holders, held) = {}, np.zeros((2, self._classes))
        for address, seat in self.seats.items():
            if seat.spec.is_client and seat.is_running:
                prototypes = seat.prototypes()
                holders[prototypes.classes] += 1
                held[prototypes.classes] += prototypes.counts
                scores[address] = self._exam.score(seat.peer.predictor(prototypes), time_us)
        return Tally(time_us, self.traffic.bytes["sent"], scores, holders, held)

    def result(self, end_us: int) -> HostResult:
        self._evaluate_before(end_us)
        unfinished = Traffic()
        for _, kind, _, _, _, content in self.events:
            if kind == MESSAGE:
                unfinished.count("in_flight", len(content[0]))
        counters: Counter[str] = Counter()
        for seat in self.seats.values():
            counters.update(seat.counters())
            for message in seat.purse.waiting if seat.purse else ():
                unfinished.count_withheld(len(message.payload))
        return HostResult(
            [*self.take_tallies(), self._evaluate(end_us)],
            total_traffic([self.traffic, unfinished]),
            {at: seat.prototypes() for at, seat in self.seats.items() if seat.spec.is_client},
            counters,
            {address: seat.trace for address, seat in self.seats.items()},
        )


def _planned_events(seat: Seat) -> Iterator[tuple[int, int, Any]]:
    for time_us, changes in seat.planned_link_changes().items():
        yield time_us, LINKS, changes
    for start_us, end_us, loses_memory in seat.spec.stops:
        yield start_us, STOP, loses_memory
        if end_us < FOREVER:
            yield end_us, START, None
    for number, sighting in enumerate(seat.spec.sightings):
        yield sighting.time_us, MISSION, number
