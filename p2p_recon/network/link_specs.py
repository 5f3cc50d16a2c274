"""The settings and the uptime of every link, from the topology, the scenario and the faults."""

from functools import cache
from typing import TypeAlias

from p2p_recon.core.units import SECOND_US
from p2p_recon.network.fault_schedule import FaultSchedule
from p2p_recon.network.link import ALWAYS, LinkSpec, least_delay_us
from p2p_recon.network.topology import Topology
from p2p_recon.scenario.schema import Network

Links: TypeAlias = dict[int, dict[int, LinkSpec]]
"""Links are keyed by source and then target. One that is never up is left out."""


def link_specs(topology: Topology, network: Network, fault_schedule: FaultSchedule) -> Links:
    @cache
    def network_with(*values: tuple[str, object]) -> Network:
        return network.model_copy(update=dict(values))

    def network_of(source: int, target: int) -> Network:
        if not (values := topology.graph.get_edge_data(source, target)):
            return network
        own = {key: value for key, value in values.items() if key not in ("contacts", "changes")}
        if changes := changes_of(source, target):
            own["latency_us"] = min(each.latency_us for _, each in changes)
        return network_with(*own.items())

    def changes_of(source: int, target: int) -> tuple[tuple[int, Network], ...]:
        if not (changes := (edge := topology.graph.get_edge_data(source, target)).get("changes")):
            return ()
        # A value that no contact gives, such as a latency from coordinates, holds for all.
        fixed = edge.keys() - {"contacts", "changes"} - {key for _, own in changes for key in own}
        usual = {key: edge[key] for key in sorted(fixed)}
        return tuple((start_us, network_with(*(usual | own).items())) for start_us, own in changes)

    links: Links = {node: {} for node in sorted(topology.graph)}
    for source, neighbours in topology.graph.adjacency():
        for target in sorted(neighbours):
            contacts = neighbours[target].get("contacts", ALWAYS)
            if uptime := fault_schedule.uptime(source, target, contacts):
                there, back = network_of(source, target), network_of(target, source)
                round_trip_us = least_delay_us(there) + least_delay_us(back) + 2 * network.jitter_us
                for way in (there, back) if network.header else ():
                    bits = 8 * network.header * (1 + network.retries)
                    round_trip_us += bits * SECOND_US // way.bandwidth_bit_s
                changes = changes_of(source, target)
                links[source][target] = LinkSpec(there, round_trip_us, uptime, changes)
    return links
