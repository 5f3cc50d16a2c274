"""What a Host is given to run: plain data, cut from the plan."""

from dataclasses import dataclass, replace
from typing import Any

from p2p_recon.data.dataset import Dataset
from p2p_recon.gossip.peer import Peer, PeerSetup
from p2p_recon.network.link import LinkSpec
from p2p_recon.network.outages import Garbling, Slowdown, Stop
from p2p_recon.planning.plan import Plan
from p2p_recon.planning.sightings import Sighting, Sightings
from p2p_recon.scenario.learner import HEADS_OF_CONTRIBUTIONS


@dataclass(frozen=True, eq=False)
class PeerSpec:
    kind: type[Peer]
    setup: PeerSetup
    is_client: bool
    links: dict[int, LinkSpec]
    sightings: list[Sighting]
    stops: list[Stop]
    slowdowns: list[Slowdown]
    garblings: list[Garbling]
    is_judged: bool
    """Whether it counts in the clients' accuracy while it runs."""


@dataclass(frozen=True, eq=False)
class HostSpec:
    peers: list[PeerSpec]
    evaluations_us: list[int]
    samples: dict[int, set[int]] | None = None
    strangers: frozenset[int] = frozenset()
    """The clients that have another backbone."""

    screens: bool = False
    """Whether any peer of the run can send what isn't sound."""

    def with_outfit(self, outfit: object) -> "HostSpec":
        peers = [replace(peer, setup=replace(peer.setup, _outfit=outfit)) for peer in self.peers]
        return replace(self, peers=peers)


def host_specs(
    plan: Plan, hosts: list[list[int]], dataset: Dataset, dimension: int, sightings: Sightings
) -> list[HostSpec]:
    """`dimension` is a prototype's."""
    scenario, outages, gossip = plan.scenario, plan.outages, plan.scenario.gossip
    budget = gossip.budget and gossip.budget.with_floor(dataset.floor_bytes(dimension))

    def peer_spec(address: int, commons: dict[object, Any]) -> PeerSpec:
        is_client = address != plan.aggregator
        kind = plan.protocol if is_client else plan.protocol.aggregator
        assert kind is not None
        setup = PeerSetup(
            address,
            scenario.seed,
            dataset.field_classes,
            dimension * (2 if gossip.variance else 1),
            plan.every_us,
            codec_name=gossip.codec,
            budget=budget,
            growth=gossip.growth,
            exchange=gossip.exchange,
            fanout=gossip.fanout,
            _commons=commons,
            _course=plan.course,
            _learner=scenario.learner,
            _wants_contributions=scenario.head in HEADS_OF_CONTRIBUTIONS,
            _is_robust=gossip.merge == "robust",
            _sends_patches=not scenario.privacy.is_on,
            _paced_over_us=plan.paced_over_us,
        )
        return PeerSpec(
            kind,
            setup,
            is_client,
            plan.links[address],
            sightings.get(address, []),
            outages.stops.get(address, []),
            outages.slowdowns.get(address, []),
            outages.garblings.get(address, []),
            is_judged=address not in outages.unjudged,
        )

    def host_spec(addresses: list[int]) -> HostSpec:
        commons: dict[object, Any] = {}
        peers = [peer_spec(address, commons) for address in addresses]
        screens = bool(outages.faulty or outages.garblings)
        return HostSpec(
            peers, plan.evaluations_us, plan.samples, frozenset(outages.strangers), screens
        )

    return list(map(host_spec, hosts))
