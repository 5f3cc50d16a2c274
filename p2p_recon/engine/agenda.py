"""A Host's pending events, handed out one at a time or a window at a time.

Nothing that is sent in a window of the least latency arrives in it, so its peers can't affect each
other. A window is therefore run peer by peer, which keeps each in the processor's cache, and most
messages never enter the heap.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import chain
from typing import Any, TypeAlias

START, LINKS, STOP, MISSION, MESSAGE, TIMER, PAID = range(7)
"""In this order, a peer is running whenever it hears of a link."""
PLANNED = (START, LINKS, STOP, MISSION)

Event: TypeAlias = tuple[int, int, int, int, int, Any]
"""Time, kind, source, the source's counter, the peer that it is for, and its content."""


class Agenda:
    def __init__(self, events: Iterable[Event]) -> None:
        self._heap = list(events)
        heapify(self._heap)
        self.messages: list[Event] = []
        """Not yet in order. Add to it at will."""
        self._running: list[Event] = []
        """A heap of what is left of the window for the peer that is running."""
        self._window_end_us = 0

    def __iter__(self) -> Iterator[Event]:
        return chain(self._heap, self.messages)

    def first(self) -> Event | None:
        candidates = self._heap[:1] + ([min(self.messages)] if self.messages else [])
        return min(candidates, default=None)

    @property
    def next_us(self) -> float:
        return first[0] if (first := self.first()) else math.inf

    def add_own(self, event: Event) -> None:
        """One that the peer which is running has set for itself. It may fall in the window."""
        heappush(self._running if event[0] < self._window_end_us else self._heap, event)

    def pop(self) -> Event:
        while self.messages:
            heappush(self._heap, self.messages.pop())
        self._window_end_us = 0
        return heappop(self._heap)

    def pop_window(self, end_us: int, pause_at: float = math.inf) -> Iterator[Event]:
        """The events before a time, and any that `add_own` adds to them while they are run.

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
            self._running = events = by_peer.pop(peer)
            heapify(events)
            while events:
                yield heappop(events)  # So each message is freed once it is read.
            if time.monotonic() >= pause_at:
                self._heap += chain.from_iterable(by_peer.values())
                heapify(self._heap)
                return
