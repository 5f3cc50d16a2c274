"""The event loop. A `Host` runs one or many peers, and knows neither the clock nor Ray.

Read `Host.run_before` first: it takes each peer's events from the `EventQueue` and gives them to
`Host._run`, which calls the peer and then acts on what the peer put in its `Step`. A call costs
much of a short message's time, so `_run` handles messages and timers itself.

Invariants:
- A peer's events run in the order (time, kind, source, source's counter), whichever Host it is on.
- Pending events are plain data.
- A peer learns of others through bytes alone, and a message arrives only within the contact in
  which it was sent.
"""

import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from heapq import heapify, heappop, heappush
from itertools import chain
from math import inf
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.core.classifier import PackedClassifier, within_cap
from p2p_recon.core.learner import Knowledge
from p2p_recon.core.packets import EVERYONE, NO_PACKETS
from p2p_recon.core.peer import Outgoing, Step
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.core.units import FOREVER, SECOND_US
from p2p_recon.core.workload import Mission
from p2p_recon.engine.evaluator import Evaluator, PartialMetrics
from p2p_recon.engine.scorer import Scorer
from p2p_recon.engine.slot import HostSpec, PeerSlot, Traffic, total_traffic
from p2p_recon.engine.trace import COPY, ORIGINAL, RECEIVED, SAW, Tracer
from p2p_recon.network.link import (
    MALFORMED,
    OTHER_BACKBONE,
    Fate,
    Frame,
    frame_defect,
    least_delay_us,
)

START, LINKS, STOP, MISSION, MESSAGE, TIMER, PAID = range(7)
"""Events of one instant run in this order, so a peer is running whenever it hears of a link."""
PLANNED = (START, LINKS, STOP, MISSION)
_GAINS = {MISSION: SAW, MESSAGE: RECEIVED, TIMER: RECEIVED}
"""A peer can learn of a class in these events."""

Event: TypeAlias = tuple[int, int, int, int, int, Any]
"""An event is a time, a kind, a source, the source's counter, a receiving peer and content."""


class EventQueue:
    """This holds a Host's pending events, handed out one at a time or a window at a time.

    Nothing that is sent in a window of the least latency arrives in it, so its peers can't affect
    each other. A window is therefore run peer by peer, which keeps each in the processor's cache,
    and most messages never enter the heap.
    """

    def __init__(self, events: Iterable[Event]) -> None:
        self._heap = list(events)
        heapify(self._heap)
        self.messages: list[Event] = []
        """These messages are not yet in order, so callers may append to the list."""
        self._running: list[Event] = []
        """This is a heap of what is left of the window for the peer that is running."""
        self._window_end_us = 0

    def __iter__(self) -> Iterator[Event]:
        return chain(self._heap, self.messages)

    def first(self) -> Event | None:
        candidates = self._heap[:1] + ([min(self.messages)] if self.messages else [])
        return min(candidates, default=None)

    @property
    def next_us(self) -> float:
        return first[0] if (first := self.first()) else inf

    def add_own(self, event: Event) -> None:
        """Add an event that the running peer has set for itself. It may fall in the window."""
        heappush(self._running if event[0] < self._window_end_us else self._heap, event)

    def pop(self) -> Event:
        while self.messages:
            heappush(self._heap, self.messages.pop())
        self._window_end_us = 0
        return heappop(self._heap)

    def pop_window(self, end_us: int, pause_at: float = inf) -> Iterator[list[Event]]:
        """Yield a heap of each peer's events before a time, which `add_own` may add to.

        Once the real time `pause_at` has come, the peers that are left keep theirs for later.
        """
        heap = self._heap
        by_peer: defaultdict[int, list[Event]] = defaultdict(list)
        while heap and heap[0][0] < end_us:
            event = heappop(heap)
            by_peer[event[4]].append(event)
        for event in self.messages:
            if event[0] < end_us:
                by_peer[event[4]].append(event)
            else:
                heappush(heap, event)
        self.messages.clear()
        self._window_end_us = end_us
        for peer in sorted(by_peer):
            self._running = events = by_peer[peer]
            heapify(events)
            yield events
            if time.monotonic() >= pause_at:
                self._heap += chain.from_iterable(by_peer.values())
                heapify(self._heap)
                return


Embed: TypeAlias = Callable[[NDArray[Any]], Floats] | None
"""This turns a mission's inputs into embeddings. With None, the learner gets them as images."""

_trace_record = struct.Struct("<4q").pack


Report: TypeAlias = PartialMetrics | bytes
"""A Host reports its part of each evaluation, and the records of any trace."""


class HostResult(NamedTuple):
    """This holds what a Host has to tell at the end of a run."""

    reports: list[Report]
    """These were not yet taken, and include the final evaluation."""
    traffic: Traffic
    knowledge: dict[int, Knowledge]
    classifiers: dict[int, PackedClassifier | None]
    counters: list[tuple[str, float]]
    traces: dict[int, int]
    """Each peer has a hash of the times, sources, lengths and example ids of its events."""


class Host(Stateful):
    """A Host runs the events of some peers, in order of time."""

    last_event_us: Saved[int]
    evaluator: Saved[Evaluator]
    traffic: Saved[Traffic]
    """This counts rare events. What every message adds to is on its link, its slot or the Host."""
    _bytes_sent: Saved[int]
    _vector_bytes: Saved[int]
    _id_bytes: Saved[int]
    _delivered: Saved[int]

    def __init__(self, spec: HostSpec, embed: Embed, scorer: Scorer) -> None:
        self._embed, self._other_backbones, self._screens = (
            embed,
            spec.other_backbones,
            spec.screens,
        )
        self._packets = None if (packets := spec.peer_setup.packets) == NO_PACKETS else packets
        self._has_slowdowns = any(peer.slowdowns for peer in spec.peers)
        self.cache: dict[object, Any] = {}
        spec = replace(
            spec,
            peer_setup=replace(spec.peer_setup, host_cache=self.cache),
            learner_setup=spec.learner_setup._replace(host_cache=self.cache),
        )
        self.slots = {peer.address: PeerSlot(peer, spec) for peer in spec.peers}
        self.evaluator, self.traffic = Evaluator(spec, self.slots, scorer), Traffic()
        self.tracer = spec.trace and Tracer(spec.trace, self.slots)
        self._bytes_sent = self._vector_bytes = self._id_bytes = self._delivered = 0
        self.outbox: list[Event] = []
        """These are messages for peers on other Hosts."""
        self.last_event_us = 0
        self.queue = EventQueue(
            (time_us, kind, address, number, address, content)
            for address, slot in self.slots.items()
            for number, (time_us, kind, content) in enumerate(_planned_events(slot))
        )
        links = (link for peer in spec.peers for link in peer.links.values())
        self._window_us = min((least_delay_us(link.network) for link in links), default=FOREVER)

    def run_before(self, end_us: int, pause_at: float = inf) -> None:
        """Run the events before `end_us`, or until the real time `pause_at`.

        It always runs at least one peer's part of one window.
        """
        while (first := self.queue.first()) and first[0] < end_us:
            if self._is_void(first):
                self.queue.pop()
                continue
            self.evaluator.catch_up(first[0], self._bytes_sent)
            stop_us = min(end_us, first[0] + self._window_us, self.evaluator.next_us + 1)
            for events in self.queue.pop_window(int(stop_us), pause_at):
                self._run(events)
            if time.monotonic() >= pause_at:
                return

    def step(self, clock_us: int = 0) -> Event:
        """Run the next event alone, at its own time or at `clock_us` if that is later."""
        if not self._is_void(event := self.queue.pop()):
            self.evaluator.catch_up(event[0], self._bytes_sent)
            self._run([(max(event[0], clock_us), *event[1:])])
        return event

    def _is_void(self, event: Event) -> bool:
        """Say whether an event is a timer of an incarnation that is gone."""
        return event[1] == TIMER and event[3] <= self.slots[event[4]].born_at_output

    def _run(self, events: list[Event]) -> None:
        """Run and empty a heap of one peer's events. Popping frees each message once it is read."""
        slot, packets, tracer = self.slots[events[0][4]], self._packets, self.tracer
        while events:
            now_us, kind, source, number, address, content = heappop(events)
            if kind == TIMER and number <= slot.born_at_output:
                continue
            if now_us > self.last_event_us:
                self.last_event_us = now_us
            step = Step(now_us, slot.links, inf, [], [], 0, packets)
            if budget := slot.byte_budget:
                self._settle_budget(slot, step, kind, content)
                if kind == PAID:
                    continue
            try:
                if kind == MESSAGE:
                    payload, down_at_us, checksum, is_repeat = content
                    detail = packets.cost(len(payload)) if packets else len(payload)
                    may_be_unsound = checksum is not None or now_us >= down_at_us or self._screens
                    if may_be_unsound and (cause := self._defect(slot, now_us, source, content)):
                        self.traffic.count_dropped(cause, detail)
                        detail = -1
                        if tracer:
                            tracer.revise(source, number, cause)
                    else:
                        self._delivered += 1
                        slot.bytes_from[source] += detail
                        slot.peer.on_message(step, source, payload)
                        if is_repeat or step.duplicate_bytes > 0:
                            duplicate = detail if is_repeat else min(step.duplicate_bytes, detail)
                            self.traffic.waste["duplicate_bytes"] += duplicate
                elif kind == TIMER and slot.is_running:
                    slot.peer.on_timer(step, content)
                    detail = 0
                else:
                    detail = self._dispatch(slot, step, kind, content)
                if tracer and (kind < MESSAGE or detail >= tracer.least_bytes):
                    tracer.note_classes(slot, now_us, source, _GAINS.get(kind))
            except Exception as error:
                error.add_note(f"in peer {address}, at {now_us / SECOND_US} s of simulated time")
                raise
            slot.trace = xxh3_64_intdigest(_trace_record(now_us, kind, source, detail), slot.trace)
            if self._screens and slot.spec.garblings:
                slot.garble(step)
            for at_us, tag in step.timers:
                if at_us <= now_us or self._has_slowdowns:
                    at_us = slot.timer_due_us(now_us, at_us)
                slot.outputs += 1
                self.queue.add_own((at_us, TIMER, address, slot.outputs, address, tag))
            if budget is None:
                if step.messages:
                    self._transmit(address, slot, now_us, step.messages)
            elif step.timers or step.messages:
                self._pay_for(address, slot, step)

    def _settle_budget(self, slot: PeerSlot, step: Step, kind: int, content: Any) -> None:
        """Bring the waiting messages up to date before an event, and tell the step what is left."""
        budget = slot.byte_budget
        assert budget is not None
        if kind == LINKS:
            for message in budget.cancel({to for to, end in content if end is None}):
                self._withhold(slot, step.now_us, message)
        if kind in (LINKS, PAID):
            self._release(slot.spec.address, slot, step.now_us)
        step.budget_left = budget.left(step.now_us)

    def _defect(self, slot: PeerSlot, now_us: int, source: int, frame: Frame) -> str | None:
        """Say why a message that has arrived must be dropped, if it must."""
        if (defect := frame_defect(frame, now_us)) or not self._screens:
            return defect
        if (source in self._other_backbones) != (slot.spec.address in self._other_backbones):
            return OTHER_BACKBONE
        return None if slot.peer.is_sound(frame[0]) else MALFORMED

    def _dispatch(self, slot: PeerSlot, step: Step, kind: int, content: Any) -> int:
        """Hand any other event to its peer, and return what the trace records of its content."""
        if kind == TIMER:
            slot.overdue_tags.append(content)
        elif kind == MISSION:
            _, classes, ids, inputs, task = slot.spec.missions[content]
            embed = self._embed if len(ids) else None
            embeddings = embed(inputs) if embed else np.empty((len(ids), 0))
            mission = Mission(
                classes,
                ids,
                embeddings,
                None if self._embed else inputs,
                task,
                inputs if slot.keeps_rows else None,
            )
            if slot.observe(step, mission):
                return xxh3_64_intdigest(classes.tobytes() + ids.tobytes()) >> 1
        elif kind == LINKS:
            slot.change_links(step, content)
        elif kind == STOP:
            slot.stop(loses_memory=content)
        else:
            slot.is_running = True
            while slot.overdue_tags:
                step.set_timer(step.now_us, slot.overdue_tags.pop(0))
        return 0

    def _pay_for(self, address: int, slot: PeerSlot, step: Step) -> None:
        assert slot.byte_budget is not None
        for message in step.messages:
            if (paid_us := slot.byte_budget.admit(message)) is None:
                self._withhold(slot, step.now_us, message)
            elif paid_us > step.now_us:
                is_shared = self._packets and self._packets.broadcast
                for view in slot.links.values() if is_shared else [slot.links[message[0]]]:
                    view.free_at_us = max(view.free_at_us, paid_us)
        self._release(address, slot, step.now_us)

    def _withhold(self, slot: PeerSlot, now_us: int, message: Outgoing) -> None:
        self.traffic.count_withheld(size := slot.setup.packets.cost(len(message[1])))
        if self.tracer:
            self.tracer.note_withheld(slot, now_us, *message[:2], size)

    def _release(self, address: int, slot: PeerSlot, now_us: int) -> None:
        """Send what the budget has paid for, and come back when it pays for more."""
        byte_budget = slot.byte_budget
        assert byte_budget is not None
        self._transmit(address, slot, now_us, byte_budget.take_paid(now_us))
        if byte_budget.alarm_us <= now_us:
            byte_budget.alarm_us = inf
        if byte_budget.next_us < byte_budget.alarm_us:
            byte_budget.alarm_us = byte_budget.next_us
            slot.outputs += 1
            self.queue.add_own(
                (int(byte_budget.next_us), PAID, address, slot.outputs, address, None)
            )

    def _transmit(
        self, address: int, slot: PeerSlot, now_us: int, messages: list[Outgoing]
    ) -> None:
        slowness = slot.slowness(now_us) if self._has_slowdowns else 1
        header, mtu, retries, broadcast = self._packets or NO_PACKETS
        for neighbour, payload, vectors, ids in messages:
            if mtu or retries or broadcast:
                self._transmit_packets(slot, now_us, (neighbour, payload, vectors, ids), slowness)
                continue
            link = slot.outgoing[neighbour]
            if now_us >= link.down_at_us:
                continue  # On the wall clock, the news of a contact's end can be behind.
            self._bytes_sent += (size := len(payload) + header)
            if header:
                self.traffic.waste["packets"] += 1
                self.traffic.waste["header_bytes"] += header
            if vectors or ids:
                self._vector_bytes += int(vectors)
                self._id_bytes += int(ids)
            fates = link.transmit(now_us, payload, slowness)
            if (view := slot.links[neighbour]).free_at_us < link.free_at_us:
                view.free_at_us = link.free_at_us
            if self.tracer:
                self.tracer.note_sent(slot, now_us, neighbour, payload, size, fates)
            self._post(address, slot, neighbour, fates, size)

    def _transmit_packets(
        self, slot: PeerSlot, now_us: int, message: Outgoing, slowness: float
    ) -> None:
        """Send a message as packets: to one neighbour with retries, or once to all of them."""
        packets, (to, payload, vectors, ids) = slot.setup.packets, message
        sizes, budget, traffic = packets.sizes(len(payload)), slot.byte_budget, self.traffic
        neighbours = slot.links if to == EVERYONE else [to]
        links = {
            at: slot.outgoing[at] for at in neighbours if now_us < slot.outgoing[at].down_at_us
        }
        if not links:
            self._withhold(slot, now_us, message)
            return
        # A client's one radio is every link's queue. All hear a broadcast at the slowest's rate.
        busy = slot.links if packets.broadcast else links
        start_us = max(now_us, *(slot.outgoing[at].free_at_us for at in busy))
        bit_us = slowness * SECOND_US / min(link.bandwidth_at(now_us) for link in links.values())
        retries = 0 if to == EVERYONE else packets.retries
        spare = budget.left(now_us) if budget else inf
        for place, (neighbour, link) in enumerate(links.items()):
            fates, again = link.transmit_packets(start_us, payload, sizes, retries, spare, bit_us)
            link.bytes_sent += (sum(sizes) + place) // len(links) + sum(again)
            if self.tracer:
                sent = payload, sum(sizes), fates, sum(again), COPY if place else ORIGINAL
                self.tracer.note_sent(slot, now_us, neighbour, *sent)
            self._post(slot.spec.address, slot, neighbour, fates, sum(sizes))
        for neighbour in busy:
            view, slot.outgoing[neighbour].free_at_us = slot.links[neighbour], link.free_at_us
            view.free_at_us = max(view.free_at_us, link.free_at_us)
        if budget:
            budget.spend(sum(again))
        self._bytes_sent += sum(sizes) + sum(again)
        self._vector_bytes += int(vectors)
        self._id_bytes += int(ids)
        traffic.count_packets(sizes, again, packets.header, len(links))

    def _post(
        self, address: int, slot: PeerSlot, neighbour: int, fates: list[Fate], size: int
    ) -> None:
        if len(fates) > 1:
            self.traffic.count("repeated", size)
        for fate in fates:
            if isinstance(fate, str):
                self.traffic.count_dropped(fate, size)
                continue
            slot.outputs += 1
            message = (fate[0], MESSAGE, address, slot.outputs, neighbour, fate[1])
            if neighbour in self.slots:
                self.queue.messages.append(message)
            else:
                self.outbox.append(message)

    def take_reports(self) -> list[Report]:
        """Hand over what is new. This is safe while another thread runs the Host."""
        records = self.tracer and self.tracer.take()
        return [*self.evaluator.take_metrics(), *([records] if records else [])]

    def result(self, end_us: int) -> HostResult:
        knowledge = self.evaluator.finish(end_us, self._bytes_sent)
        counters = [each for slot in self.slots.values() for each in slot.counters()]
        traces = {address: slot.trace for address, slot in self.slots.items()}
        for slot in self.slots.values():
            for message in slot.byte_budget.waiting if slot.byte_budget else ():
                self._withhold(slot, end_us, message)
        traffic = total_traffic([self.traffic])
        traffic.contents.update(vectors=self._vector_bytes, ids=self._id_bytes)
        traffic.messages["delivered"] = self._delivered
        for slot in self.slots.values():
            traffic.count_slot(slot)
        for _, kind, source, number, _, content in self.queue:
            if kind == MESSAGE:
                traffic.count("in_flight", (self._packets or NO_PACKETS).cost(len(content[0])))
                if self.tracer:
                    self.tracer.revise(source, number, None)
        parts: dict[str, Arrays] = {}
        classifiers = {
            client: PackedClassifier.of(found, parts)
            for client, known in knowledge.items()
            if (found := self.slots[client].final_classifier(known))
        }
        reports = self.take_reports()
        return HostResult(reports, traffic, knowledge, within_cap(classifiers), counters, traces)


def _planned_events(slot: PeerSlot) -> Iterator[tuple[int, int, Any]]:
    for time_us, changes in slot.planned_link_changes().items():
        yield time_us, LINKS, changes
    for start_us, end_us, loses_memory in slot.spec.stops:
        yield start_us, STOP, loses_memory
        if end_us < FOREVER:
            yield end_us, START, None
    for number, mission in enumerate(slot.spec.missions):
        yield mission.time_us, MISSION, number


class Windows(NamedTuple):
    """These are the stretches of time that Hosts can run without hearing from each other."""

    length_us: int
    until_us: int

    def end_us(self, start_us: float) -> int:
        return min(int(start_us) + self.length_us, self.until_us + 1)
