"""What a Host is given to run: plain data, cut from the plan."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from p2p_recon.basics.arrays import Ids, Integers
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.domains.course import Task
from p2p_recon.gossip.peer import Peer, PeerSetup
from p2p_recon.network.link import LinkSpec
from p2p_recon.network.outages import Slowdown, Stop
from p2p_recon.planning.plan import Plan
from p2p_recon.scenario.learner import HEADS_OF_CONTRIBUTIONS


class Sighting(NamedTuple):
    """A mission before it is embedded."""

    time_us: int
    classes: Integers
    ids: Ids
    inputs: NDArray[Any]
    """Its images, or the numbers of its rows."""
    task: Task | None = None


@dataclass(frozen=True, eq=False)
class PeerSpec:
    kind: type[Peer]
    setup: PeerSetup
    is_client: bool
    links: dict[int, LinkSpec]
    sightings: list[Sighting]
    stops: list[Stop]
    slowdowns: list[Slowdown]


@dataclass(frozen=True, eq=False)
class HostSpec:
    peers: list[PeerSpec]
    evaluations_us: list[int]
    samples: dict[int, set[int]] | None = None

    def with_outfit(self, outfit: object) -> "HostSpec":
        peers = [replace(peer, setup=replace(peer.setup, _outfit=outfit)) for peer in self.peers]
        return replace(self, peers=peers)


def host_specs(
    plan: Plan, hosts: list[list[int]], dataset: Dataset, dimension: int, *, by_row: bool = False
) -> list[HostSpec]:
    """`dimension` is a prototype's. `by_row` is for Hosts that are given every row's vector."""
    scenario, outages, gossip = plan.scenario, plan.outages, plan.scenario.gossip
    budget = gossip.budget and gossip.budget.with_floor(dataset.floor_bytes(dimension))
    sightings: dict[int, list[Sighting]] = {address: [] for address in plan.links}
    for time_us, client, rows, task in plan.missions:
        seen = dataset.labels[rows], dataset.ids[rows], rows if by_row else dataset.inputs[rows]
        sightings[client].append(Sighting(time_us, *seen, task))

    def peer_spec(address: int, commons: dict[object, Any]) -> PeerSpec:
        is_client = address != plan.aggregator
        kind = plan.protocol if is_client else plan.protocol.aggregator
        assert kind is not None
        setup = PeerSetup(
            address,
            scenario.seed,
            dataset.field_classes,
            dimension * (2 if gossip.variance else 1),
            gossip.every_us,
            codec_name=gossip.codec,
            budget=budget,
            growth=gossip.growth,
            exchange=gossip.exchange,
            fanout=gossip.fanout,
            _commons=commons,
            _course=plan.course,
            _learner=scenario.learner,
            _wants_contributions=scenario.head in HEADS_OF_CONTRIBUTIONS,
        )
        faults = outages.stops.get(address, []), outages.slowdowns.get(address, [])
        return PeerSpec(kind, setup, is_client, plan.links[address], sightings[address], *faults)

    def host_spec(addresses: list[int]) -> HostSpec:
        commons: dict[object, Any] = {}
        peers = [peer_spec(address, commons) for address in addresses]
        return HostSpec(peers, plan.evaluations_us, plan.samples)

    return list(map(host_spec, hosts))
