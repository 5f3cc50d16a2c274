"""Everything that is decided before a run starts: a pure function of the scenario and the data."""

from dataclasses import dataclass
from functools import cache, cached_property

import networkx as nx

from p2p_recon.basics.errors import InputError
from p2p_recon.basics.wording import counted, text_of
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.diary_missions import replay_missions
from p2p_recon.data.domains.course import Course
from p2p_recon.data.domains.tasks import plan_course, plan_tasks
from p2p_recon.data.missions import PlannedMission, plan_missions
from p2p_recon.gossip.peer import Peer
from p2p_recon.network.link import LinkSpec, least_delay_us
from p2p_recon.network.outages import Outages
from p2p_recon.network.regions import regions_of
from p2p_recon.network.sources import build_wiring
from p2p_recon.network.spans import ALWAYS, last_change_us
from p2p_recon.network.wiring import Wiring
from p2p_recon.planning.beats import planned_beat_us
from p2p_recon.planning.evaluations import (
    PlannedEval,
    course_times,
    draw_samples,
    paced_times,
    round_evals,
)
from p2p_recon.planning.learners import check_data, peer_class
from p2p_recon.planning.roster import roster_of, with_roster_count, with_roster_names
from p2p_recon.scenario.data import SOURCE_KEY
from p2p_recon.scenario.loading import replace_key
from p2p_recon.scenario.schema import MAX_CLIENTS, Network, Scenario
from p2p_recon.scenario.units import SECOND_US

GRACE_US = 600 * SECOND_US
"""How long a run may go on after all that was planned, unless `runtime.until` says otherwise."""


@dataclass(frozen=True, eq=False)
class Cast:
    """The part of a plan that needs no data, so that its errors come first."""

    scenario: Scenario
    """With the number of clients that the topology has set."""
    protocol: type[Peer]
    given: Wiring
    wiring: Wiring
    """The one that is used: the given one, or a star round the protocol's aggregator."""


@dataclass(frozen=True, eq=False)
class Plan(Cast):
    outages: Outages
    links: dict[int, dict[int, LinkSpec]]
    """By source and target. A link that is never up is left out."""
    course: Course | None
    """With domains."""
    orders: list[list[int]]
    """With domains: each client's sequence of them."""
    missions: list[PlannedMission]
    missions_missed: int
    """Those that fall while their client isn't running."""
    missions_cut: int
    """Those that `runtime.until` leaves no time for."""
    evaluations_us: list[int]
    """Those that fall after the end of the run are not made."""
    evals: list[PlannedEval]
    """Empty without rounds."""
    regret_times_us: list[int]
    """Empty if all missions are at one instant."""
    last_planned_us: int
    """The last mission, or change of a link or a fault, within the run."""
    until_us: int
    every_us: int
    """The beat: `gossip.every`, or what `auto` comes to."""

    @property
    def paced_over_us(self) -> int | None:
        """With `gossip.every: auto`: the time that a total is spread over."""
        is_auto = self.scenario.gossip.every_us == "auto"
        return max(1, self.missions[-1].time_us) if is_auto and self.missions else None

    @cached_property
    def samples(self) -> dict[int, set[int]] | None:
        """The clients of each evaluation, or None where it takes them all."""
        samples = draw_samples(self.scenario, self.evaluations_us, self.outages.is_judged)
        if samples and self.course:
            ends_us = map(self.course.end_us, range(self.course.stages))
            samples |= {end_us: set(range(self.clients)) for end_us in ends_us}
        return samples

    @property
    def clients(self) -> int:
        return self.scenario.clients.count

    @property
    def aggregator(self) -> int | None:
        return self.wiring.aggregator

    @property
    def changes_vectors(self) -> bool:
        """Whether peers are given anything but their examples' own embeddings."""
        kinds = {incident.fault.kind for incident in self.outages.incidents}
        return self.scenario.privacy.is_on or bool(kinds & {"noisy_vectors", "other_backbone"})

    @cached_property
    def components(self) -> list[set[int]]:
        """Of the links that are ever up, in either direction. The largest is first."""
        linked = nx.from_dict_of_lists({peer: list(links) for peer, links in self.links.items()})
        return sorted(nx.connected_components(linked), key=lambda each: (-len(each), min(each)))


def make_cast(scenario: Scenario, protocol: type[Peer]) -> Cast:
    topology, protocol = scenario.topology, peer_class(scenario, protocol)
    scenario = with_roster_count(scenario, roster := roster_of(scenario))
    count, has_count = scenario.clients.count, "count" in scenario.clients.model_fields_set
    if protocol.aggregator:
        given = None if topology.generator else build_wiring(scenario)
        if given is None or (has_count and count != len(given.names)):
            given = Wiring.without_links(count)
    else:
        given = build_wiring(scenario)
        _check_links(given, scenario, protocol)
    source = topology.file or "topology.links"
    if len(given.names) > MAX_CLIENTS:
        cause = (
            f"{source} has {len(given.names):,} nodes, over the limit of {MAX_CLIENTS:,} clients"
        )
        raise InputError(cause, key="topology")
    if has_count and count != len(given.names):
        cause = f"is {count}, but {source} has {len(given.names)} nodes; leave the count out"
        raise InputError(cause, key="clients.count")
    scenario = replace_key(scenario, "clients.count", len(given.names))
    given = with_roster_names(given, scenario, roster)
    return Cast(
        scenario, protocol, given, given.with_aggregator() if protocol.aggregator else given
    )


def _check_links(wiring: Wiring, scenario: Scenario, protocol: type[Peer]) -> None:
    if wiring.doubt:
        raise wiring.doubt
    if protocol.needs_two_way_links and (one_way := wiring.one_way_links()):
        source, target = (wiring.names[end] for end in one_way[0])
        where = scenario.topology.file or "the topology"
        raise InputError(
            f"{scenario.gossip.protocol_name} needs two-way links, but {where} has "
            f"{counted(len(one_way), 'one-way link')}, such as {source!r} to {target!r}; "
            "topology.directed: false makes them two-way",
            key="gossip.protocol",
        )


def make_plan(cast: Cast, dataset: Dataset) -> Plan:
    scenario = cast.scenario
    check_data(scenario, cast.protocol, dataset)
    course, orders = (None, []) if dataset.domains is None else plan_course(scenario, dataset)
    if dataset.diary is not None:
        names = list(map(text_of, cast.wiring.names))
        drawn = replay_missions(scenario.missions, dataset, names, scenario.seed)
    elif course is None:
        clients, regions = scenario.clients.count, _regions(cast, dataset)
        drawn = plan_missions(scenario.missions, dataset, clients, scenario.seed, regions)
    else:
        drawn = plan_tasks(course, orders, scenario.missions, dataset, scenario.seed)
    if not drawn:
        raise InputError(f"{dataset.title} has no field class to train on", key=SOURCE_KEY)
    end_us = course.end_us(course.stages - 1) if course else drawn[-1].time_us
    outages = Outages(scenario.faults, cast.wiring, scenario.seed, end_us)
    links = _link_specs(cast.wiring, scenario.network, outages)
    uptimes = (
        span for each in links.values() for link in each.values() for span in link.uptime[-1:]
    )
    last_us = max(end_us, outages.last_change_us, last_change_us(uptimes))
    until_us = scenario.runtime.until_us
    if until_us is None:
        learner = scenario.learner
        training_us = (learner.training_time_us + learner.wait_us) * cast.protocol.takes_images
        until_us = last_us + training_us + GRACE_US
    in_time = [mission for mission in drawn if mission.time_us <= until_us]
    missions = [each for each in in_time if outages.is_running(each.client, each.time_us)]
    last_us = min(last_us, until_us)
    paced_us = (
        course_times(scenario, course) if course else paced_times(scenario, missions, last_us)
    )
    evals = round_evals(scenario, missions)
    rounds_us = {time_us for *_, time_us in evals if time_us is not None}
    return Plan(
        **vars(cast),
        outages=outages,
        links=links,
        course=course,
        orders=orders,
        missions=missions,
        missions_missed=len(in_time) - len(missions),
        missions_cut=len(drawn) - len(in_time),
        evaluations_us=sorted(rounds_us.union(paced_us)),
        evals=evals,
        regret_times_us=[
            time_us for time_us in paced_us if missions and time_us < missions[-1].time_us
        ],
        last_planned_us=last_us,
        until_us=until_us,
        every_us=planned_beat_us(
            scenario, cast.protocol, dataset, links, min(end_us, until_us), until_us
        ),
    )


def _regions(cast: Cast, dataset: Dataset) -> list[int]:
    """Of the topology, also under a star, so that every protocol has the same missions."""
    scenario, count = cast.scenario, cast.scenario.missions.regions
    if scenario.missions.skew != "region":
        return []
    if count > min(scenario.clients.count, dataset.field_classes):
        cause = f"is {count}, but each needs one of the {counted(scenario.clients.count, 'client')}"
        raise InputError(
            f"{cause} and of the {dataset.field_classes} field classes", key="missions.regions"
        )
    is_unbuilt = cast.protocol.aggregator and scenario.topology.generator
    return regions_of((build_wiring(scenario) if is_unbuilt else cast.given).graph, count)


def _link_specs(
    wiring: Wiring, network: Network, outages: Outages
) -> dict[int, dict[int, LinkSpec]]:
    @cache
    def network_with(*values: tuple[str, object]) -> Network:
        return network.model_copy(update=dict(values))

    def network_of(source: int, target: int) -> Network:
        if not (values := wiring.graph.get_edge_data(source, target)):
            return network
        return network_with(*(item for item in values.items() if item[0] != "contacts"))

    links: dict[int, dict[int, LinkSpec]] = {node: {} for node in sorted(wiring.graph)}
    for source, neighbours in wiring.graph.adjacency():
        for target in sorted(neighbours):
            if uptime := outages.uptime(source, target, neighbours[target].get("contacts", ALWAYS)):
                there, back = network_of(source, target), network_of(target, source)
                round_trip_us = least_delay_us(there) + least_delay_us(back) + 2 * network.jitter_us
                links[source][target] = LinkSpec(there, round_trip_us, uptime)
    return links
