"""One direction of a link: a queue, a delay, and the luck of each message."""

import math
import zlib
from typing import NamedTuple, TypeAlias

from p2p_recon.network.spans import Span
from p2p_recon.scenario.schema import Network
from p2p_recon.scenario.units import SECOND_US
from p2p_recon.streams import Stream

LOST, CUT_OFF, CORRUPTED = DROP_CAUSES = ("lost", "cut_off", "corrupted")

Frame: TypeAlias = tuple[bytes, int, int | None, bool]
"""A message on its way: its bytes, when its link goes down, its CRC-32 if links corrupt, and
whether a sound copy of it arrives earlier."""


class LinkSpec(NamedTuple):
    network: Network
    """The scenario's, with the edge's own values in place."""
    round_trip_us: int
    uptime: tuple[Span, ...]


def least_delay_us(network: Network) -> int:
    """No message arrives sooner after it was sent. The virtual clock's windows rely on this."""
    return max(1, network.latency_us)


def frame_defect(frame: Frame, now_us: int) -> str | None:
    """Why the receiver must drop a frame. It can be too late only on the wall clock."""
    payload, down_at_us, checksum, _ = frame
    if now_us >= down_at_us:
        return CUT_OFF
    return CORRUPTED if checksum is not None and checksum != zlib.crc32(payload) else None


class Link:
    __slots__ = (
        "_burst_seen_us",
        "_is_in_burst",
        "_luck",
        "_network",
        "down_at_us",
        "free_at_us",
    )

    def __init__(self, network: Network, seed: int, source: int, target: int) -> None:
        self._network = network
        self._luck = Stream(seed, "link", source, target)
        self._is_in_burst, self._burst_seen_us = False, -math.inf
        self.free_at_us = self.down_at_us = 0

    def open(self, down_at_us: int) -> None:
        """Begin a contact. What was queued in the last one went with it."""
        self.free_at_us, self.down_at_us = 0, down_at_us

    def transmit(
        self, now_us: int, payload: bytes, slowness: float = 1
    ) -> list[tuple[int, Frame] | str]:
        """For the message, and its repeat if it gets one: its arrival, or why it has none."""
        network = self._network
        transfer_us = -(-len(payload) * 8 * SECOND_US // network.bandwidth_bit_s)
        self.free_at_us = max(now_us, self.free_at_us) + round(transfer_us * slowness)
        if not self._luck.chance(network.repeat):
            return [self._carry(payload)]
        one, other = self._carry(payload), self._carry(payload)
        if isinstance(one, str) or isinstance(other, str) or one[1] != other[1]:
            return [one, other]
        is_first = one[0] <= other[0]
        return [(one[0], (*one[1][:3], not is_first)), (other[0], (*other[1][:3], is_first))]

    def _carry(self, payload: bytes) -> tuple[int, Frame] | str:
        network, luck = self._network, self._luck
        arrival_us = self.free_at_us + least_delay_us(network)
        if arrival_us >= self.down_at_us:
            return CUT_OFF
        if self._is_lost():
            return LOST
        arrival_us += luck.below(network.jitter_us + 1)
        if network.reorder and luck.chance(network.reorder):
            arrival_us += luck.below(network.reorder_delay_us + 1)
        if arrival_us >= self.down_at_us:
            return CUT_OFF
        checksum = zlib.crc32(payload) if network.corrupt else None
        if network.corrupt and luck.chance(network.corrupt):
            payload = self._corrupted(payload)
        return arrival_us, (payload, self.down_at_us, checksum, False)

    def _is_lost(self) -> bool:
        """Bursts are Gilbert's two states in continuous time, looked at as a message leaves."""
        loss, burst_us = self._network.loss, self._network.burst_us
        if burst_us and loss < 1:
            memory = math.exp((self._burst_seen_us - self.free_at_us) / (burst_us * (1 - loss)))
            self._is_in_burst = self._luck.chance(loss + (self._is_in_burst - loss) * memory)
            self._burst_seen_us = self.free_at_us
            return self._is_in_burst
        return self._luck.chance(loss)

    def _corrupted(self, payload: bytes) -> bytes:
        """Up to four bytes in a row are changed, which a CRC-32 never misses."""
        changed, start = bytearray(payload), self._luck.below(len(payload))
        for index in range(start, min(len(payload), start + 1 + self._luck.below(4))):
            changed[index] ^= 1 + self._luck.below(255)
        return bytes(changed)
