"""One direction of a link: a queue, a delay, and the luck of each message."""

from p2p_recon.scenario.schema import Network
from p2p_recon.scenario.units import SECOND_US
from p2p_recon.streams import Stream


def least_delay_us(network: Network) -> int:
    """No message arrives sooner after it was sent. The virtual clock's windows rely on this."""
    return max(1, network.latency_us)


class Link:
    __slots__ = ("_luck", "_network", "free_at_us")

    def __init__(self, network: Network, seed: int, source: int, target: int) -> None:
        self._network = network
        self._luck = Stream(seed, "link", source, target)
        self.free_at_us = 0

    @property
    def round_trip_us(self) -> int:
        return 2 * (least_delay_us(self._network) + self._network.jitter_us)

    def transmit(self, now_us: int, size: int) -> list[int | None]:
        """When the message arrives, and its repeat if it gets one. None is a copy that is lost."""
        network, luck = self._network, self._luck
        transfer_us = -(-size * 8 * SECOND_US // network.bandwidth_bit_s)
        self.free_at_us = max(now_us, self.free_at_us) + transfer_us
        arrival_us = self.free_at_us + least_delay_us(network)
        copies = 2 if luck.chance(network.repeat) else 1
        return [
            None if luck.chance(network.loss) else arrival_us + luck.below(network.jitter_us + 1)
            for _ in range(copies)
        ]
