"""A Host's pending events, handed out one at a time or a window at a time.

Nothing that is sent in a window of the least latency arrives in it, so its peers can't affect each
other. A window is therefore run peer by peer, which keeps each in the processor's cache, and most
messages never enter the heap.
"""

import math
from bisect import insort
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import chain
from operator import itemgetter
from typing import Any, TypeAlias

START, LINKS, STOP, MISSION, MESSAGE, TIMER, PAID = range(7)
"""In this order, a peer is running whenever it hears of a link."""
PLANNED = (START, LINKS, STOP, MISSION)

Event: TypeAlias = tuple[int, int, int, int, int, Any]
"""Time, kind, source, the source's counter, the peer that it is for, and its content."""

_PEER = itemgetter(4)


class Agenda:
    def __init__(self, events: Iterable[Event]) -> None:
        self._heap = list(events)
        heapify(self._heap)
        self.messages: list[Event] = []
        """Not yet in order. Add to it at will."""
        self._window: list[Event] = []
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
        if event[0] < self._window_end_us:
            insort(self._window, event, key=_last_first)
        else:
            heappush(self._heap, event)

    def pop(self) -> Event:
        while self.messages:
            heappush(self._heap, self.messages.pop())
        self._window_end_us = 0
        return heappop(self._heap)

    def pop_window(self, end_us: int) -> list[Event]:
        """The events before a time, to be popped, so that each message is freed once it is read.

        `add_own` can add to the list while it is run.
        """
        heap, window = self._heap, []
        while heap and heap[0][0] < end_us:
            window.append(heappop(heap))
        for message in self.messages:
            if message[0] < end_us:
                window.append(message)
            else:
                heappush(heap, message)
        self.messages.clear()
        window.sort()
        window.sort(key=_PEER)
        window.reverse()
        self._window, self._window_end_us = window, end_us
        return window


def _last_first(event: Event) -> tuple[int, ...]:
    return tuple(-part for part in (event[4], *event[:4]))
