"""What a message costs on the air, beyond its own bytes."""

import math
from typing import NamedTuple

EVERYONE = -1
"""A message with this in place of a neighbour is a broadcast."""


class Packets(NamedTuple):
    """These are the scenario's `network.header`, `mtu`, `retries` and `broadcast`."""

    header: int = 0
    mtu: int | None = None
    retries: int = 0
    broadcast: bool = False

    def number(self, size: int) -> int:
        """Return how many packets a payload of this size is cut into."""
        return 1 if self.mtu is None else max(1, -(-size // (self.mtu - self.header)))

    def cost(self, size: int) -> int:
        """Return the bytes that a payload takes with its headers, if no packet is sent again."""
        return size + self.header * (1 if self.mtu is None else self.number(size))

    def sizes(self, size: int) -> list[int]:
        """Return the size of each packet of a payload."""
        full = [self.mtu or 0] * (self.number(size) - 1)
        return [*full, self.cost(size) - sum(full)]

    def room(self, cost: float) -> float:
        """Return the largest payload that these bytes pay for."""
        if self.mtu is None or cost == math.inf:
            return max(0, cost - self.header)
        whole, rest = divmod(cost, self.mtu)
        return whole * (self.mtu - self.header) + max(0, rest - self.header)


NO_PACKETS = Packets()
"""With these, a message costs only its payload, and is lost or delivered whole."""
