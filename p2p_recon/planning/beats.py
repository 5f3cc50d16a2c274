"""The time between a peer's beats: what `gossip.every: auto` comes to, and what is too short."""

import statistics
from typing import TypeAlias

from p2p_recon.basics.errors import InputError
from p2p_recon.data.dataset import Dataset
from p2p_recon.gossip.peer import Peer
from p2p_recon.network.link import LinkSpec
from p2p_recon.network.spans import union
from p2p_recon.scenario.schema import Scenario
from p2p_recon.scenario.units import SECOND_US, format_duration

Links: TypeAlias = dict[int, dict[int, LinkSpec]]

MOST_BEATS_AN_EXCHANGE, MOST_BEATS_A_CLIENT = 1_000, 10_000_000
_EXCHANGE_BITS = 8_000
_AUTO_BEATS, _BYTES_A_BEAT, _FEWEST_AUTO_BEATS = 500, 100, 20
"""benchmarks/pacing.py compares `auto` with fixed beats."""


def planned_beat_us(
    scenario: Scenario, peer: type[Peer], dataset: Dataset, links: Links, end_us: int, until_us: int
) -> int:
    """`end_us` is when the missions end."""
    every_us, use = scenario.gossip.every_us, peer._beat_use(scenario.gossip)
    if use == "none" or not any(links.values()):
        return SECOND_US if every_us == "auto" else every_us
    if every_us != "auto" and every_us >= SECOND_US:
        return every_us
    # A peer wakes on every beat while it waits for an answer, and some also while they are linked.
    exchange_us = min(
        link.round_trip_us + _EXCHANGE_BITS * SECOND_US // link.network.bandwidth_bit_s
        for own in links.values()
        for link in own.values()
    )
    least_us = min(exchange_us, until_us) // MOST_BEATS_AN_EXCHANGE
    if use == "always":
        least_us = max(least_us, _linked_us(links, until_us) // MOST_BEATS_A_CLIENT)
    least_us = min(least_us, SECOND_US)
    if every_us == "auto":
        paced_us = _linked_us(links, end_us) // _affordable_beats(scenario, dataset, end_us)
        if use == "news" and scenario.gossip.budget is None:
            paced_us = min(paced_us, SECOND_US)  # Waiting would save nothing that is scarce.
        return _rounded(max(paced_us, min(exchange_us, SECOND_US), 2 * least_us, 1))
    if every_us < least_us:
        raise InputError(
            f"is {format_duration(every_us)}, so peers would wake far more often than they can "
            f"speak, and the run would crawl. The least for these links and this length of run is "
            f"{format_duration(least_us)}; auto chooses one",
            key="gossip.every",
        )
    return every_us


def _linked_us(links: Links, end_us: int) -> int:
    """For how long, up to a time, the average peer has a link."""
    spans = (union(span for link in own.values() for span in link.uptime) for own in links.values())
    totals = [sum(max(0, min(end, end_us) - start) for start, end in own) for own in spans if own]
    return round(statistics.fmean(totals))


def _affordable_beats(scenario: Scenario, dataset: Dataset, end_us: int) -> int:
    """A pull costs bytes even when there is no news, so a small budget pays for fewer."""
    if (budget := scenario.gossip.budget) is None:
        return _AUTO_BEATS
    dimension = scenario.gossip.projection or dataset.dimension(scenario.backbone)
    allowed = budget.with_floor(dataset.floor_bytes(dimension)).bytes_by(end_us)
    return max(_FEWEST_AUTO_BEATS, min(_AUTO_BEATS, allowed // _BYTES_A_BEAT))


def _rounded(duration_us: int) -> int:
    """To two digits, which a user can type."""
    return round(duration_us, 2 - len(str(duration_us)))
