"""Which peers share a Host, and what each Host is given."""

from dataclasses import dataclass

import numpy as np

from p2p_recon.data.dataset import Dataset
from p2p_recon.engine.host import HostSpec, PeerSpec, Sighting
from p2p_recon.gossip.peer import PeerSetup
from p2p_recon.gossip.protocols import PROTOCOLS
from p2p_recon.plan import Plan

MAX_AUTO_ACTORS = 16
"""An actor with torch takes about 300 MB, so larger fleets share actors unless told otherwise."""


@dataclass(frozen=True)
class Layout:
    hosts: list[list[int]]
    """The peers of each Host. The clients' Hosts come first."""
    client_hosts: int

    def host_of(self) -> dict[int, int]:
        return {address: host for host, peers in enumerate(self.hosts) for address in peers}


def lay_out(plan: Plan, cpus: int) -> Layout:
    runtime = plan.scenario.runtime
    if runtime.actors != "auto":
        count = runtime.actors
    elif runtime.engine == "local":
        return Layout([sorted(plan.graph)], client_hosts=1)
    else:
        count = plan.clients if plan.clients <= MAX_AUTO_ACTORS else max(1, cpus)
    blocks = np.array_split(np.arange(plan.clients), min(count, plan.clients))
    aggregator_host = [] if plan.aggregator is None else [[plan.aggregator]]
    return Layout([block.tolist() for block in blocks] + aggregator_host, len(blocks))


def host_specs(plan: Plan, layout: Layout, dataset: Dataset, dimension: int) -> list[HostSpec]:
    scenario = plan.scenario
    roles = PROTOCOLS[scenario.gossip.protocol]
    sightings: dict[int, list[Sighting]] = {address: [] for address in plan.graph}
    for time_us, client, rows in plan.missions:
        seen = dataset.labels[rows], dataset.ids[rows], dataset.inputs[rows]
        sightings[client].append(Sighting(time_us, *seen))

    def peer_spec(address: int) -> PeerSpec:
        is_client = address != plan.aggregator
        kind = roles.client if is_client else roles.aggregator
        assert kind is not None
        every_us = scenario.gossip.every_us
        setup = PeerSetup(address, scenario.seed, dataset.field_classes, dimension, every_us)
        return PeerSpec(kind, setup, is_client, sorted(plan.graph[address]), sightings[address])

    return [
        HostSpec([peer_spec(address) for address in peers], scenario.network, plan.evaluations_us)
        for peers in layout.hosts
    ]
