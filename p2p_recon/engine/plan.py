"""The clients that a table of observations names, and the graph that they are put on."""

import importlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Ids, Integers
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.peer import Peer
from p2p_recon.core.streams import Stream
from p2p_recon.core.units import SECOND_US, counted, format_duration, text_of
from p2p_recon.core.workload import Task, TaskSchedule
from p2p_recon.data.domain_workload import plan_schedule, plan_tasks
from p2p_recon.data.photos.table import logged_clients
from p2p_recon.data.workloads import PlannedMission, plan_missions, replay_missions
from p2p_recon.network.faults import FaultSchedule
from p2p_recon.network.link import ALWAYS, LinkSpec, last_change_us, least_delay_us, union
from p2p_recon.network.regions import regions_of
from p2p_recon.network.topology import Topology, build_topology, sorted_if_possible
from p2p_recon.protocols.log_peer import LogPeer
from p2p_recon.protocols.wire import MAX_MAGNITUDE
from p2p_recon.scenario.data import SOURCE_KEY
from p2p_recon.scenario.loading import replace_key
from p2p_recon.scenario.schema import MAX_CLIENTS, METHODS, Network, Scenario


def roster_of(scenario: Scenario) -> list[str]:
    names = logged_clients(Path(scenario.data.source)) if scenario.data.is_table else ()
    return list(map(str, sorted_if_possible(sorted(names))))


def with_roster_count(scenario: Scenario, roster: list[str]) -> Scenario:
    """A generated graph has a node for each client of the table, unless a count is given."""
    if roster and scenario.topology.generator and "count" not in scenario.clients.model_fields_set:
        return replace_key(scenario, "clients.count", len(roster))
    return scenario


def with_roster_names(topology: Topology, scenario: Scenario, roster: list[str]) -> Topology:
    """A generated graph takes the table's names, unless those are its own numbers already."""
    known, table = set(map(text_of, topology.names)), scenario.data.source
    if not (strangers := [name for name in roster if name not in known]):
        return topology
    if not scenario.topology.generator:
        hint = suggest(strangers[0], sorted(known))
        cause = f"has no node {strangers[0]!r}, which is a client in {table}"
        raise InputError(cause + f"; {hint}" * hint.endswith("?"), key="topology")
    if len(roster) != len(topology.names):
        cause = f"is {len(topology.names)}, but {table} names {len(roster)} clients"
        raise InputError(f"{cause}; leave the count out", key="clients.count")
    return replace(topology, names=list(roster))


_EVALUATED_SPANS = 5
_MOST_UNSAMPLED, _USUAL_SAMPLE = 200, 50


def draw_samples(
    scenario: Scenario, times_us: list[int], is_running: Callable[[int, int], bool]
) -> dict[int, set[int]] | None:
    """Running clients, drawn afresh for each time, so that the evaluations' errors cancel."""
    size, clients = scenario.evaluation.sample, scenario.clients.count
    if size == "auto":
        size = _USUAL_SAMPLE if clients > _MOST_UNSAMPLED else "all"
    if size == "all" or size >= clients:
        return None
    samples = {}
    for time_us in times_us:
        drawn = _shuffled(clients, Stream(scenario.seed, "sample", time_us))
        running = (client for client in drawn if is_running(client, time_us))
        samples[time_us] = set(itertools.islice(running, size))
    return samples


def _shuffled(count: int, rng: Stream) -> Iterator[int]:
    """Fisher and Yates's shuffle of a range, at no cost for the part that isn't read."""
    moved: dict[int, int] = {}
    for last in reversed(range(count)):
        place = rng.below(last + 1)
        yield moved.get(place, place)
        moved[place] = moved.get(last, last)


def paced_times(scenario: Scenario, missions: list[PlannedMission], last_us: int) -> list[int]:
    """One in each equal slice from the first mission to the last, and on at the same pace.

    Contacts or faults that go on for longer get twice as many evaluations again, and one at each
    doubling of the time until the first of those.
    """
    if not missions:
        return []
    first_us, span_us = missions[0].time_us, missions[-1].time_us - missions[0].time_us
    points, in_rounds = scenario.evaluation.points, scenario.missions.mode == "rounds"
    rounds = max(1, span_us // scenario.missions.every_us) if in_rounds else 1
    times_us = {first_us + after_us for after_us in _one_a_slice(span_us, points, rounds)}
    if (rest_us := last_us - (paced_us := max(times_us))) > 0:
        times_us |= {paced_us + rest_us * step // (2 * points) for step in range(2 * points)}
        doubled_us = (max(1, paced_us) << doublings for doublings in range(last_us.bit_length()))
        times_us |= {time_us for time_us in doubled_us if time_us < rest_us // (2 * points)}
    return sorted(times_us)


def _one_a_slice(span_us: int, points: int, rounds: int) -> Iterator[int]:
    """The slices' middles, each moved within its slice to a phase of a round that no other has.

    At the instant of a mission no other client can know of it, so the ends of the span would bias
    the regret. So would middles that keep step with the rounds.
    """
    in_step = math.gcd(rounds, points)
    for index in range(points * _EVALUATED_SPANS):
        tick = index * rounds + (rounds - in_step) // 2 + index * in_step // points % in_step
        yield span_us * (2 * tick + 1) // (2 * points * rounds)


def schedule_times(scenario: Scenario, schedule: TaskSchedule) -> list[int]:
    rounds = schedule.evaluated_rounds(scenario.evaluation.every_round)
    return [schedule.end_us(stage, each) for stage in range(schedule.stages) for each in rounds]


class PlannedEval(NamedTuple):
    round: int
    kind: int
    """The paper's Eval 0, 1 or 2."""
    time_us: int | None
    """None is the end of the run."""


def round_evals(scenario: Scenario, missions: list[PlannedMission]) -> list[PlannedEval]:
    """Eval 1 is after a round's missions and before any message; Eval 2, just before the next."""
    times_us = sorted({mission.time_us for mission in missions})
    if scenario.missions.mode != "rounds" or not times_us:
        return []
    evals = [PlannedEval(0, 0, times_us[0] - 1)]
    for time_us, next_us in itertools.zip_longest(times_us, times_us[1:]):
        number = time_us // scenario.missions.every_us
        if time_us in (times_us[0], times_us[-1]) or not number % scenario.evaluation.every_round:
            evals += [
                PlannedEval(number, 1, time_us),
                PlannedEval(number, 2, next_us and next_us - 1),
            ]
    return evals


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


def peer_class(scenario: Scenario, protocol: type[Peer]) -> type[Peer]:
    learner, name = scenario.learner.name, scenario.gossip.protocol_name
    if peers := METHODS[learner].peers:
        if name not in peers:
            cause = f"is {name}, but the learner {learner} needs {' or '.join(peers)}"
            raise InputError(cause, key="gossip.protocol")
        module, _, kind = peers[name].partition(":")  # By name, since some of them import torch.
        protocol = getattr(importlib.import_module(f"p2p_recon.{module}"), kind)
    for key, cause in _conflicts(scenario, protocol):
        raise InputError(cause, key=key)
    return protocol


def _conflicts(scenario: Scenario, peer: type[Peer]) -> Iterator[tuple[str, str]]:
    """Each key at fault, and why."""
    learner, gossip, backbone = scenario.learner.name, scenario.gossip, scenario.backbone
    meets, in_domains = METHODS[learner].meets, scenario.missions.mode == "domains"
    if meets == "domains" and not in_domains:
        yield "missions.mode", f"must be domains, or be left out, for {learner}"
    if meets == "classes" and in_domains:
        yield "learner.name", f"{learner} needs base classes, and domains have none; try fedavg"
    if in_domains and scenario.data.domains is None:
        yield "data.domains", "must name the domains, or be all, with missions.mode: domains"
    if scenario.data.domains is not None and not in_domains:
        yield "missions.mode", "must be domains, or be left out, when the data has domains"
    if meets == "classes" and backbone.is_frozen:
        yield "backbone.name", f"{learner} trains its backbone, and {backbone.name} stays frozen"
    if meets == "classes" and learner != "oml" and backbone.weights is not None:
        yield "backbone.weights", f"{learner} starts from a head, which only pretraining leaves"
    is_timed = in_domains and "training_time_us" in METHODS[learner].keys
    if is_timed and scenario.learner.training_time_us >= scenario.missions.every_us:
        yield "learner.training_time", "must be less than missions.every, the length of a round"
    if in_domains and gossip.projection is not None:
        yield "gossip.projection", "is fitted on base classes, and domains have none"
    if learner == "domain-prototypes" and gossip.variance:
        yield "gossip.variance", f"{learner} carries no variance"
    if scenario.head == "own-covariance" and meets != "domains":
        yield "head", "own-covariance needs the learner domain-prototypes"
    if scenario.head == "scatter" and not (learner == "prototypes" and peer.keeps_contributions):
        yield "head", "scatter needs the contributions, which prototypes over ledger or flood keep"
    if scenario.head == "class-variance" and not gossip.variance:
        yield "gossip.variance", "the head class-variance needs it to be true"
    if scenario.head == "class-variance" and not peer.keeps_means:
        yield "head", f"class-variance is for prototypes, and {learner} keeps none"
    for key in ("variance", "projection"):
        if getattr(gossip, key) and not peer.keeps_means:
            yield f"gossip.{key}", f"is for prototypes, and {learner} keeps none"
    if gossip.merge == "robust" and not (issubclass(peer, LogPeer)):
        yield "gossip.merge", "robust needs each client's means, which ledger and flood keep"
    if scenario.privacy.is_on and (in_domains or not peer.keeps_means):
        yield "privacy", "is for learners that keep prototypes, without domains"
    if scenario.privacy.is_on and gossip.variance:
        yield "gossip.variance", "can't be used with privacy, since it tells more than a mean does"
    for number, fault in enumerate(scenario.faults):
        if fault.kind in ("noisy_vectors", "other_backbone") and peer.takes_images:
            yield f"faults.{number}.kind", f"{fault.kind} needs embeddings, and {learner} has none"
        screens = (each.is_sound is not Peer.is_sound for each in (peer, peer.aggregator or peer))
        if fault.kind == "garbled_messages" and not all(screens):
            cause = f"{gossip.protocol_name} needs a method is_sound, to drop garbled_messages"
            yield f"faults.{number}.kind", cause
    if learner == "oml" and scenario.evaluation.base:
        yield "evaluation.base", "must be false, since oml has no outputs for base classes"
    if peer.takes_images and not in_domains:
        at, recipe = "backbone.pretraining", backbone.pretraining
        if recipe.loss != "classification":
            yield f"{at}.loss", f"{learner} starts from a head, which only classification leaves"
        if recipe.crop and backbone.name == "conv4" and not backbone.pooled:
            yield f"{at}.crop", f"leaves a head that {learner} can use only with backbone.pooled"
        if recipe.first_classes:
            yield f"{at}.first_classes", f"{learner} needs a head for every base class"


def check_data(scenario: Scenario, peer: type[Peer], dataset: Dataset) -> None:
    """The checks that need the data, but no backbone."""
    if peer.takes_images and not dataset.has_images and dataset.domains is None:
        cause = f"{scenario.learner.name} trains on images, and {dataset.title} holds embeddings"
        raise InputError(cause, key="learner.name")
    backbone = scenario.backbone
    is_trained = dataset.has_images and dataset.domains is None and backbone.is_pretrained_here
    if (
        is_trained
        and dataset.base_classes < 2
        and (backbone.pretraining.episodes or peer.takes_images)
    ):
        raise InputError(
            f"is {dataset.base_classes}, but {backbone.name} is pretrained on 2 base classes or "
            "more; or use a pretrained backbone.name, such as timm/resnet18.a1_in1k",
            key="data.base_classes",
        )
    first = backbone.pretraining.first_classes
    if dataset.has_images and dataset.domains is None and first and first > dataset.base_classes:
        cause = f"is {first}, but {dataset.title} has {dataset.base_classes} base classes"
        raise InputError(cause, key="backbone.pretraining.first_classes")


GRACE_US = 600 * SECOND_US
"""How long a run may go on after all that was planned, unless `runtime.until` says otherwise."""


@dataclass(frozen=True, eq=False)
class ResolvedScenario:
    """The part of a plan that needs no data, so that its errors come first."""

    scenario: Scenario
    """With the number of clients that the topology has set."""
    protocol: type[Peer]
    given: Topology
    topology: Topology
    """The one that is used: the given one, or a star round the protocol's aggregator."""


@dataclass(frozen=True, eq=False)
class Plan(ResolvedScenario):
    outages: FaultSchedule
    links: dict[int, dict[int, LinkSpec]]
    """By source and target. A link that is never up is left out."""
    schedule: TaskSchedule | None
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
        if samples and self.schedule:
            ends_us = map(self.schedule.end_us, range(self.schedule.stages))
            samples |= {end_us: set(range(self.clients)) for end_us in ends_us}
        return samples

    @property
    def clients(self) -> int:
        return self.scenario.clients.count

    @property
    def aggregator(self) -> int | None:
        return self.topology.aggregator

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


def resolve(scenario: Scenario, protocol: type[Peer]) -> ResolvedScenario:
    settings, protocol = scenario.topology, peer_class(scenario, protocol)
    scenario = with_roster_count(scenario, roster := roster_of(scenario))
    count, has_count = scenario.clients.count, "count" in scenario.clients.model_fields_set
    if protocol.aggregator:
        given = None if settings.generator else build_topology(scenario)
        if given is None or (has_count and count != len(given.names)):
            given = Topology.without_links(count)
    else:
        given = build_topology(scenario)
        _check_links(given, scenario, protocol)
    source = settings.file or "topology.links"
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
    return ResolvedScenario(
        scenario, protocol, given, given.with_aggregator() if protocol.aggregator else given
    )


def _check_links(topology: Topology, scenario: Scenario, protocol: type[Peer]) -> None:
    if topology.doubt:
        raise topology.doubt
    if protocol.needs_two_way_links and (one_way := topology.one_way_links()):
        source, target = (topology.names[end] for end in one_way[0])
        where = scenario.topology.file or "the topology"
        raise InputError(
            f"{scenario.gossip.protocol_name} needs two-way links, but {where} has "
            f"{counted(len(one_way), 'one-way link')}, such as {source!r} to {target!r}; "
            "topology.directed: false makes them two-way",
            key="gossip.protocol",
        )


def make_plan(resolved: ResolvedScenario, dataset: Dataset) -> Plan:
    scenario = resolved.scenario
    check_data(scenario, resolved.protocol, dataset)
    schedule, orders = (None, []) if dataset.domains is None else plan_schedule(scenario, dataset)
    if dataset.observation_log is not None:
        names = list(map(text_of, resolved.topology.names))
        drawn = replay_missions(scenario.missions, dataset, names, scenario.seed)
    elif schedule is None:
        clients, regions = scenario.clients.count, _regions(resolved, dataset)
        drawn = plan_missions(scenario.missions, dataset, clients, scenario.seed, regions)
    else:
        drawn = plan_tasks(schedule, orders, scenario.missions, dataset, scenario.seed)
    if not drawn:
        raise InputError(f"{dataset.title} has no field class to train on", key=SOURCE_KEY)
    end_us = schedule.end_us(schedule.stages - 1) if schedule else drawn[-1].time_us
    outages = FaultSchedule(scenario.faults, resolved.topology, scenario.seed, end_us)
    links = _link_specs(resolved.topology, scenario.network, outages)
    uptimes = (
        span for each in links.values() for link in each.values() for span in link.uptime[-1:]
    )
    last_us = max(end_us, outages.last_change_us, last_change_us(uptimes))
    until_us = scenario.runtime.until_us
    if until_us is None:
        learner = scenario.learner
        training_us = (learner.training_time_us + learner.wait_us) * resolved.protocol.takes_images
        until_us = last_us + training_us + GRACE_US
    in_time = [mission for mission in drawn if mission.time_us <= until_us]
    missions = [each for each in in_time if outages.is_running(each.client, each.time_us)]
    last_us = min(last_us, until_us)
    paced_us = (
        schedule_times(scenario, schedule) if schedule else paced_times(scenario, missions, last_us)
    )
    evals = round_evals(scenario, missions)
    rounds_us = {time_us for *_, time_us in evals if time_us is not None}
    return Plan(
        **vars(resolved),
        outages=outages,
        links=links,
        schedule=schedule,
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
            scenario, resolved.protocol, dataset, links, min(end_us, until_us), until_us
        ),
    )


def _regions(resolved: ResolvedScenario, dataset: Dataset) -> list[int]:
    """Of the topology, also under a star, so that every protocol has the same missions."""
    scenario, count = resolved.scenario, resolved.scenario.missions.regions
    if scenario.missions.skew != "region":
        return []
    if count > min(scenario.clients.count, dataset.field_classes):
        cause = f"is {count}, but each needs one of the {counted(scenario.clients.count, 'client')}"
        raise InputError(
            f"{cause} and of the {dataset.field_classes} field classes", key="missions.regions"
        )
    is_unbuilt = resolved.protocol.aggregator and scenario.topology.generator
    return regions_of((build_topology(scenario) if is_unbuilt else resolved.given).graph, count)


def _link_specs(
    topology: Topology, network: Network, outages: FaultSchedule
) -> dict[int, dict[int, LinkSpec]]:
    @cache
    def network_with(*values: tuple[str, object]) -> Network:
        return network.model_copy(update=dict(values))

    def network_of(source: int, target: int) -> Network:
        if not (values := topology.graph.get_edge_data(source, target)):
            return network
        return network_with(*(item for item in values.items() if item[0] != "contacts"))

    links: dict[int, dict[int, LinkSpec]] = {node: {} for node in sorted(topology.graph)}
    for source, neighbours in topology.graph.adjacency():
        for target in sorted(neighbours):
            if uptime := outages.uptime(source, target, neighbours[target].get("contacts", ALWAYS)):
                there, back = network_of(source, target), network_of(target, source)
                round_trip_us = least_delay_us(there) + least_delay_us(back) + 2 * network.jitter_us
                links[source][target] = LinkSpec(there, round_trip_us, uptime)
    return links


class MissionInput(NamedTuple):
    """A mission before it is embedded."""

    time_us: int
    classes: Integers
    ids: Ids
    inputs: NDArray[Any]
    """Its images, its vectors, or the numbers of its rows."""

    task: Task | None = None


MissionInputs: TypeAlias = dict[int, list[MissionInput]]
"""By client, in order of time."""


def mission_inputs_of(plan: Plan, dataset: Dataset, inputs: NDArray[Any]) -> MissionInputs:
    """`inputs` has what stands for each row."""
    inputs_of: MissionInputs = {}
    for time_us, client, rows, task in plan.missions:
        seen = MissionInput(time_us, dataset.labels[rows], dataset.ids[rows], inputs[rows], task)
        inputs_of.setdefault(client, []).append(seen)
    return inputs_of


def check_range(inputs_of: MissionInputs, codec: str) -> None:
    """Noise can take vectors beyond what the embeddings themselves were checked for."""
    seen = (each.inputs for own in inputs_of.values() for each in own)
    largest = max((float(np.abs(vectors).max(initial=0)) for vectors in seen), default=0)
    if not largest <= (float(np.finfo(np.float16).max) if codec == "float16" else MAX_MAGNITUDE):
        cause = f"{codec} can't carry vectors that reach {largest:.3g} with their noise"
        raise InputError(cause, key="gossip.codec")
