"""Events, and the queue that puts them in order."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import chain
from math import inf
from typing import Any, Final, NamedTuple, TypeAlias

START, LINKS, STOP, MISSION, MESSAGE, TIMER, PAID, RETRACTION = range(8)
"""Events of one instant run in this order, so a peer is running whenever it hears of a link."""
PLANNED = (START, LINKS, STOP, MISSION, RETRACTION)
Event: TypeAlias = tuple[int, int, int, int, int, Any]
"""An event is (time, kind, source, the source's count of outputs, receiver, content).

It is a plain tuple, since a named one is slow to make and to pickle.
"""
TIME: Final = 0
KIND: Final = 1
RECEIVER: Final = 4
CONTENT: Final = 5


class EventQueue:
    """This holds a Host's pending events, handed out one at a time or a window at a time.

    Nothing that is sent in a window of the least latency arrives in it, so its peers can't affect
    each other. A window is therefore run peer by peer, which keeps each in the processor's cache,
    and most messages never enter the heap.
    """

    def __init__(self) -> None:
        self._heap: list[Event] = []
        self.messages: list[Event] = []
        """These messages are not yet in order, so callers may append to the list."""
        self._running: list[Event] = []
        """This is a heap of what is left of the window for the peer that is running."""
        self._window_end_us = 0

    def __iter__(self) -> Iterator[Event]:
        return chain(self._heap, self.messages)

    def reset(self, events: Iterable[Event]) -> None:
        """Fill the queue of a Host that has not yet run."""
        self._heap = list(events)
        heapify(self._heap)

    def first(self) -> Event | None:
        candidates = self._heap[:1] + ([min(self.messages)] if self.messages else [])
        return min(candidates, default=None)

    @property
    def next_us(self) -> float:
        return first[TIME] if (first := self.first()) else inf

    def add_own(self, event: Event) -> None:
        """Add an event that the running peer has set for itself. It may fall in the window."""
        heappush(self._running if event[TIME] < self._window_end_us else self._heap, event)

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
        while heap and heap[0][TIME] < end_us:
            event = heappop(heap)
            by_peer[event[RECEIVER]].append(event)
        for event in self.messages:
            if event[TIME] < end_us:
                by_peer[event[RECEIVER]].append(event)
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


class Windows(NamedTuple):
    """These are the stretches of time that Hosts can run without hearing from each other."""

    length_us: int
    until_us: int
    stops_us: Sequence[int] = ()
    """No window goes past one of these times, which are in order."""

    def end_us(self, start_us: float) -> int:
        index = bisect_left(self.stops_us, start_us)
        last_us = self.stops_us[index] if index < len(self.stops_us) else self.until_us
        return min(int(start_us) + self.length_us, last_us + 1, self.until_us + 1)
