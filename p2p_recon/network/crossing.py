"""The chance that a message crosses a link, worked out from the link model of `link.py`."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise

from p2p_recon.core.units import SECOND_US
from p2p_recon.network.link import LinkSpec, least_delay_us
from p2p_recon.scenario.schema import Network


def sending_us(network: Network, size: int) -> float:
    """Return the time that a payload takes to leave, if no packet is sent again."""
    return 8 * network.packets.cost(size) * SECOND_US / network.bandwidth_bit_s


def arrival_chance(network: Network, size: int, retries: int) -> float:
    """Return the chance that every packet of a payload comes, with so many retries of each."""
    loss, packets = network.loss, network.packets.number(size)
    memory = 0.0
    if network.burst_us and loss < 1:
        memory = math.exp(-sending_us(network, size) / packets / (network.burst_us * (1 - loss)))
    # The first packet meets a burst by its share of the time. Each other follows one that came.
    retries_fail = (loss + (1 - loss) * memory) ** retries
    first, later = (1 - lost * retries_fail for lost in (loss, loss * (1 - memory)))
    return first * later ** (packets - 1)


def openings(link: LinkSpec, size: int, until_us: int) -> Iterator[tuple[Network, float]]:
    """Yield the settings under which a payload can leave and still arrive within its contact.

    Each comes with the length of time in which the sending may begin.
    """
    starts_us = [start_us for start_us, _ in link.changes]
    for up_us, down_us in link.uptime:
        cuts_us = starts_us[bisect_right(starts_us, up_us) : bisect_left(starts_us, down_us)]
        for start_us, end_us in pairwise([up_us, *cuts_us, down_us]):
            network = link.at(start_us)
            last_us = down_us - sending_us(network, size) - least_delay_us(network)
            if (length_us := min(last_us, end_us, until_us + 1) - start_us) > 0:
                yield network, length_us
