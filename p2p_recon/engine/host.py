"""The event loop of one or many peers. It knows neither the clock nor Ray.

Invariants:
- A peer's events run in the order (time, kind, source, source's counter), whichever Host it is on.
- Pending events are plain data.
- A peer learns of others through bytes alone, and a message arrives only within the contact in
  which it was sent.
"""

import math
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from p2p_recon.basics.arrays import Floats
from p2p_recon.engine.agenda import LINKS, MESSAGE, MISSION, PAID, START, STOP, TIMER, Agenda, Event
from p2p_recon.engine.examiner import Examiner, Tally
from p2p_recon.engine.purse import size_of
from p2p_recon.engine.seat import Seat
from p2p_recon.engine.specs import HostSpec
from p2p_recon.engine.traffic import Traffic, total_traffic
from p2p_recon.gossip.peer import Mission, Outgoing, Step
from p2p_recon.network.link import MALFORMED, OTHER_BACKBONE, Frame, frame_defect, least_delay_us
from p2p_recon.network.spans import FOREVER
from p2p_recon.prototypes.exam import Exam
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.scenario.units import SECOND_US

Embed: TypeAlias = Callable[[NDArray[Any]], Floats]

_trace_record = struct.Struct("<4q").pack


class HostResult(NamedTuple):
    tallies: list[Tally]
    """Those not yet taken, and last the one at the end."""
    traffic: Traffic
    prototypes: dict[int, Prototypes]
    counters: list[tuple[str, float]]
    traces: dict[int, int]
    """For each peer, a hash of the times, sources, lengths and example ids of its events."""


class Host:
    def __init__(self, spec: HostSpec, embed: Embed, exam: Exam) -> None:
        self._embed, self._strangers, self._screens = embed, spec.strangers, spec.screens
        self._commons = spec.peers[0].setup._commons
        self._commons.clear()  # An earlier Host may have had this spec.
        self.seats = {peer.setup.address: Seat(peer) for peer in spec.peers}
        self.examiner = Examiner(spec, self.seats, exam)
        self.traffic = Traffic()
        """What is rare. What every message adds to is kept on its link, its seat, or below."""
        self._bytes_sent = self._vector_bytes = self._id_bytes = self._delivered = 0
        self.outbox: list[Event] = []
        """Messages for peers on other Hosts."""
        self.last_event_us = 0
        self.agenda = Agenda(
            (time_us, kind, address, number, address, content)
            for address, seat in self.seats.items()
            for number, (time_us, kind, content) in enumerate(_planned_events(seat))
        )
        links = (link for peer in spec.peers for link in peer.links.values())
        self._window_us = min((least_delay_us(link.network) for link in links), default=FOREVER)

    def run_before(self, end_us: int, pause_at: float = math.inf) -> None:
        """Or until the real time `pause_at`, but at least one peer's part of one window."""
        while (first := self.agenda.first()) and first[0] < end_us:
            if self._is_void(first):
                self.agenda.pop()
                continue
            self.examiner.catch_up(first[0], self._bytes_sent)
            stop_us = min(end_us, first[0] + self._window_us, self.examiner.next_us + 1)
            for event in self.agenda.pop_window(int(stop_us), pause_at):
                self._run(event, event[0])
            if time.monotonic() >= pause_at:
                return

    def step(self, clock_us: int = 0) -> Event:
        """Run the next event alone, at its own time or at `clock_us` if that is later."""
        if not self._is_void(event := self.agenda.pop()):
            self.examiner.catch_up(event[0], self._bytes_sent)
            self._run(event, max(event[0], clock_us))
        return event

    def _is_void(self, event: Event) -> bool:
        """A timer of an incarnation that is gone."""
        return event[1] == TIMER and event[3] <= self.seats[event[4]].born_at_output

    def _run(self, event: Event, now_us: int) -> None:
        _, kind, source, number, address, content = event
        seat = self.seats[address]
        if kind == TIMER and number <= seat.born_at_output:
            return
        if now_us > self.last_event_us:
            self.last_event_us = now_us
        step = Step(now_us, seat.links, math.inf, [], [])
        if seat.purse:
            if kind == LINKS:
                for message in seat.purse.cancel({to for to, end in content if end is None}):
                    self.traffic.count_withheld(size_of(message))
            if kind in (LINKS, PAID):
                self._release(address, seat, now_us)
            if kind == PAID:
                return
            step.budget_left = seat.purse.left(now_us)
        try:
            if kind == MESSAGE:
                detail = self._deliver(seat, step, source, content)
            else:
                detail = self._dispatch(seat, step, kind, content)
        except Exception as error:
            error.add_note(f"in peer {address}, at {now_us / SECOND_US} s of simulated time")
            raise
        seat.trace = xxh3_64_intdigest(_trace_record(now_us, kind, source, detail), seat.trace)
        if self._screens and seat.spec.garblings:
            seat.garble(step)
        if step.timers:
            self._set_timers(address, seat, step)
        if seat.purse is None:
            if step.messages:
                self._transmit(address, seat, now_us, step.messages)
        elif step.timers or step.messages:
            self._pay_for(address, seat, step)

    def _deliver(self, seat: Seat, step: Step, source: int, frame: Frame) -> int:
        """Return what the trace records of the message."""
        payload, down_at_us, checksum, is_repeat = frame
        size = len(payload)
        may_be_unsound = checksum is not None or step.now_us >= down_at_us
        if may_be_unsound and (defect := frame_defect(frame, step.now_us)):
            self.traffic.count_dropped(defect, size)
            return -1
        if self._screens and (refusal := self._refusal(seat, source, payload)):
            self.traffic.count_dropped(refusal, size)
            return -1
        self._delivered += 1
        seat.bytes_from[source] += size
        seat.peer.on_message(step, source, payload)
        if is_repeat or step.duplicate_bytes > 0:
            duplicate = size if is_repeat else min(step.duplicate_bytes, size)
            self.traffic.waste["duplicate_bytes"] += duplicate
        return size

    def _refusal(self, seat: Seat, source: int, payload: bytes) -> str | None:
        if (source in self._strangers) != (seat.spec.setup.address in self._strangers):
            return OTHER_BACKBONE
        return None if seat.peer.is_sound(payload) else MALFORMED

    def _dispatch(self, seat: Seat, step: Step, kind: int, content: Any) -> int:
        """Hand any other event to its peer, and return what the trace records of its content."""
        if kind == TIMER and seat.is_running:
            seat.peer.on_timer(step, content)
        elif kind == TIMER:
            seat.overdue_tags.append(content)
        elif kind == MISSION:
            _, classes, ids, inputs, task = seat.spec.sightings[content]
            if not (len(ids) or seat.peer.takes_images):
                return 0
            images = inputs if seat.peer.takes_images else None
            embeddings = self._embed(inputs) if images is None else np.empty((len(ids), 0))
            seat.peer.on_mission(step, Mission(classes, ids, embeddings, images, task))
            return xxh3_64_intdigest(classes.tobytes() + ids.tobytes()) >> 1
        elif kind == LINKS:
            seat.change_links(step, content)
        elif kind == STOP:
            seat.stop(loses_memory=content)
        else:
            seat.is_running = True
            while seat.overdue_tags:
                step.set_timer(step.now_us, seat.overdue_tags.pop(0))
        return 0

    def _set_timers(self, address: int, seat: Seat, step: Step) -> None:
        now_us = step.now_us
        for at_us, tag in step.timers:
            if at_us <= now_us:
                seat.count_prompt_timer(now_us)
                at_us = now_us
            if seat.spec.slowdowns:
                at_us += round((seat.slowness(now_us) - 1) * seat.spec.setup.every_us)
            seat.outputs += 1
            self.agenda.add_own((at_us, TIMER, address, seat.outputs, address, tag))

    def _pay_for(self, address: int, seat: Seat, step: Step) -> None:
        assert seat.purse is not None
        for message in step.messages:
            if (paid_us := seat.purse.admit(message)) is None:
                self.traffic.count_withheld(size_of(message))
            elif paid_us > step.now_us:
                view = seat.links[message[0]]
                view.free_at_us = max(view.free_at_us, paid_us)
        self._release(address, seat, step.now_us)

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
            self.agenda.add_own((int(purse.next_us), PAID, address, seat.outputs, address, None))

    def _transmit(self, address: int, seat: Seat, now_us: int, messages: list[Outgoing]) -> None:
        slowness = seat.slowness(now_us) if seat.spec.slowdowns else 1
        for neighbour, payload, vectors, ids in messages:
            link = seat.wires[neighbour]
            if now_us >= link.down_at_us:
                continue  # On the wall clock, the news of a contact's end can be behind.
            self._bytes_sent += len(payload)
            if vectors or ids:
                self._vector_bytes += int(vectors)
                self._id_bytes += int(ids)
            fates = link.transmit(now_us, payload, slowness)
            if (view := seat.links[neighbour]).free_at_us < link.free_at_us:
                view.free_at_us = link.free_at_us
            if len(fates) > 1:
                self.traffic.count("repeated", len(payload))
            for fate in fates:
                if isinstance(fate, str):
                    self.traffic.count_dropped(fate, len(payload))
                    continue
                seat.outputs += 1
                message = (fate[0], MESSAGE, address, seat.outputs, neighbour, fate[1])
                if neighbour in self.seats:
                    self.agenda.messages.append(message)
                else:
                    self.outbox.append(message)

    def state(self) -> list[Any]:
        """All but its seats and its agenda."""
        sums = self._bytes_sent, self._vector_bytes, self._id_bytes, self._delivered
        rare = self.traffic.messages, self.traffic.bytes, self.traffic.drops, self.traffic.waste
        commons = [each.state() for each in self._commons.values()]
        return [sums, rare, commons, self.examiner.left, self.last_event_us]

    def restore(self, state: list[Any]) -> None:
        sums, rare, commons, evaluations_left, self.last_event_us = state
        self._bytes_sent, self._vector_bytes, self._id_bytes, self._delivered = sums
        self.traffic.messages, self.traffic.bytes, self.traffic.drops, self.traffic.waste = rare
        for each, own in zip(self._commons.values(), commons, strict=True):
            each.restore(own)
        self.examiner.skip_to(evaluations_left)

    def result(self, end_us: int) -> HostResult:
        prototypes = self.examiner.finish(end_us, self._bytes_sent)
        counters = [each for seat in self.seats.values() for each in seat.counters()]
        traces = {address: seat.trace for address, seat in self.seats.items()}
        tallies = self.examiner.take_tallies()
        return HostResult(tallies, self._all_traffic(), prototypes, counters, traces)

    def _all_traffic(self) -> Traffic:
        traffic = total_traffic([self.traffic])
        traffic.contents.update(vectors=self._vector_bytes, ids=self._id_bytes)
        traffic.messages["delivered"] = self._delivered
        for address, seat in self.seats.items():
            for target, link in seat.wires.items():
                traffic.count_link((address, target), link.messages_sent, link.bytes_sent)
            for source, size in seat.bytes_from.items():
                traffic.bytes_delivered_on[source, address] = size
                traffic.bytes["delivered"] += size
            for message in seat.purse.waiting if seat.purse else ():
                traffic.count_withheld(size_of(message))
        for _, kind, _, _, _, content in self.agenda:
            if kind == MESSAGE:
                traffic.count("in_flight", len(content[0]))
        return traffic


def _planned_events(seat: Seat) -> Iterator[tuple[int, int, Any]]:
    for time_us, changes in seat.planned_link_changes().items():
        yield time_us, LINKS, changes
    for start_us, end_us, loses_memory in seat.spec.stops:
        yield start_us, STOP, loses_memory
        if end_us < FOREVER:
            yield end_us, START, None
    for number, sighting in enumerate(seat.spec.sightings):
        yield sighting.time_us, MISSION, number
