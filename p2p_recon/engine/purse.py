"""A client's budget, as the engine enforces it. It outlasts a loss of memory.

Invariant: the bytes that have been sent by any time are at most the budget's bytes by that time.
"""

import math
from collections import deque

from p2p_recon.gossip.peer import Outgoing
from p2p_recon.scenario.budget import Budget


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
        return self._budget.time_for(self._sent + len(self.waiting[0].payload))

    def left(self, now_us: int) -> int:
        return max(0, self._budget.bytes_by(now_us) - self._promised)

    def admit(self, message: Outgoing) -> int | None:
        """Queue a message and return when it is paid for, unless that is never."""
        paid_us = self._budget.time_for(self._promised + len(message.payload))
        if paid_us == math.inf:
            return None
        self._promised += len(message.payload)
        self.waiting.append(message)
        return int(paid_us)

    def take_paid(self, now_us: int) -> list[Outgoing]:
        paid = []
        while self.next_us <= now_us:
            paid.append(self.waiting.popleft())
            self._sent += len(paid[-1].payload)
        return paid

    def cancel(self, neighbours: set[int]) -> list[Outgoing]:
        """Take back what waits for these links."""
        cancelled = [each for each in self.waiting if each.neighbour in neighbours]
        self.waiting = deque(each for each in self.waiting if each.neighbour not in neighbours)
        self._promised -= sum(len(each.payload) for each in cancelled)
        return cancelled
