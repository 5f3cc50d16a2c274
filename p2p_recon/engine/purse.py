"""A client's budget, as the engine enforces it. It outlasts a loss of memory.

Invariant: the bytes that have been sent by any time are at most the budget's bytes by that time.
"""

import math
from collections import deque
from typing import Any

from p2p_recon.gossip.peer import Outgoing
from p2p_recon.scenario.budget import Budget


def size_of(message: Outgoing) -> int:
    return len(message[1])


class Purse:
    """Messages wait here, in order, until a rate has paid for them. A total never waits."""

    __slots__ = ("_budget", "_promised", "_sent", "alarm_us", "waiting")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._sent = 0
        self._promised = 0
        """Sent, or waiting."""
        self.waiting: deque[Outgoing] = deque()
        self.alarm_us = math.inf
        """When the Host has arranged to look again."""

    @property
    def next_us(self) -> float:
        if not self.waiting:
            return math.inf
        return self._budget.time_for(self._sent + size_of(self.waiting[0]))

    def left(self, now_us: int) -> int:
        return max(0, self._budget.bytes_by(now_us) - self._promised)

    def admit(self, message: Outgoing) -> int | None:
        """Queue a message and return when it is paid for, unless that is never."""
        paid_us = self._budget.time_for(self._promised + size_of(message))
        if paid_us == math.inf:
            return None
        self._promised += size_of(message)
        self.waiting.append(message)
        return int(paid_us)

    def take_paid(self, now_us: int) -> list[Outgoing]:
        paid = []
        while self.next_us <= now_us:
            paid.append(self.waiting.popleft())
            self._sent += size_of(paid[-1])
        return paid

    def cancel(self, neighbours: set[int]) -> list[Outgoing]:
        """Take back what waits for these links."""
        cancelled = [each for each in self.waiting if each[0] in neighbours]
        self.waiting = deque(each for each in self.waiting if each[0] not in neighbours)
        self._promised -= sum(map(size_of, cancelled))
        return cancelled

    def state(self) -> list[Any]:
        return [self._sent, self._promised, self.alarm_us, list(self.waiting)]

    def restore(self, state: list[Any]) -> None:
        self._sent, self._promised, self.alarm_us, waiting = state
        self.waiting = deque(map(tuple, waiting))
