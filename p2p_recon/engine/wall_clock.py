"""A thread that runs one Host's events as real time reaches them."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from p2p_recon.core.units import SECOND_US
from p2p_recon.engine.events import PLANNED, Event
from p2p_recon.engine.host import Host

_LONGEST_SLEEP_S = 1.0


class WallStatus(NamedTuple):
    """This is the Host between two events."""

    handled: int
    posted: int
    """This counts the batches sent to other Hosts."""
    received: int
    next_us: float
    planned_left: int
    """This counts the missions, and changes of links and faults, that are still to come."""
    worst_lag_us: int


class WallLoop:
    def __init__(
        self, host: Host, speed: float, until_us: float, flush_outbox: Callable[[], int]
    ) -> None:
        self._host, self._until_us, self._flush_outbox = host, until_us, flush_outbox
        self._us_per_second = speed * SECOND_US
        self._inbox: SimpleQueue[list[Event] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="wall clock", daemon=True)
        self._failure: BaseException | None = None
        self._is_stopping = self._has_stopped = False
        self._handled = self._posted = self._received = self._worst_lag_us = 0
        self._evaluate_before_us = 0
        self._started = math.inf
        self._planned_left = sum(
            kind in PLANNED and due_us <= until_us for due_us, kind, *_ in host.queue
        )
        self._publish()

    def start(self, at: float | None = None) -> None:
        """Count time from now, or from the reading `at` of this machine's monotonic clock."""
        self._started = time.monotonic() if at is None else at
        self._thread.start()

    @property
    def clock_us(self) -> int:
        return int(max(0, time.monotonic() - self._started) * self._us_per_second)

    def receive(self, messages: list[Event]) -> None:
        self._inbox.put(messages)

    def evaluate_before(self, time_us: int) -> None:
        """Have the thread make the evaluations before a time, even if it has no event to run."""
        self._evaluate_before_us = time_us
        self._inbox.put(None)

    def status(self) -> WallStatus:
        if self._failure:
            raise self._failure
        if self._has_stopped:
            self._take_inbox(wait_s=0)  # What arrives now stays in flight, and is counted so.
            self._publish()
        return self._status

    def stop(self) -> None:
        self._is_stopping = True
        self._inbox.put(None)
        if self._thread.is_alive():
            self._thread.join()
        self._has_stopped = True

    def _run(self) -> None:
        queue = self._host.queue
        try:
            while not self._is_stopping:
                clock_us, wait_s = self.clock_us, _LONGEST_SLEEP_S
                if queue.next_us <= min(clock_us, self._until_us):
                    self._step(clock_us)
                    wait_s = 0
                elif queue.next_us <= self._until_us:
                    wait_s = min(wait_s, (queue.next_us - clock_us) / self._us_per_second)
                self._host.evaluate_before(int(min(self._evaluate_before_us, queue.next_us)))
                self._publish()
                self._take_inbox(wait_s)
        except Exception as error:
            self._failure = error

    def _step(self, clock_us: int) -> None:
        due_us, kind, *_ = self._host.step(clock_us)
        self._worst_lag_us = max(self._worst_lag_us, clock_us - due_us)
        self._planned_left -= kind in PLANNED
        self._handled += 1
        self._posted += self._flush_outbox()

    def _take_inbox(self, wait_s: float) -> None:
        with suppress(Empty):
            while (messages := self._inbox.get(timeout=wait_s)) is not None:
                self._host.queue.messages += messages
                self._received += 1
                wait_s = 0

    def _publish(self) -> None:
        # This is one assignment, so that a poll from another thread never sees half an event.
        counters = self._handled, self._posted, self._received
        self._status = WallStatus(
            *counters, self._host.queue.next_us, self._planned_left, self._worst_lag_us
        )
