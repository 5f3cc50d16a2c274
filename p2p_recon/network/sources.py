"""From the `topology` section to a wiring, whether it names a generator, a file or links."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import networkx as nx

from p2p_recon.core.errors import InputError
from p2p_recon.core.streams import derive_seed
from p2p_recon.core.units import SECOND_US
from p2p_recon.network.generators import generate
from p2p_recon.network.motion import random_waypoint, sample_function, sample_times
from p2p_recon.network.readers.reading import Reading
from p2p_recon.network.tidying import tidy
from p2p_recon.network.topology import Topology, sorted_if_possible
from p2p_recon.scenario.loading import RawScenario
from p2p_recon.scenario.schema import Scenario
from p2p_recon.scenario.topology import TopologySettings

DEFAULT_MOTION_US = 600 * SECOND_US


def build_topology(scenario: Scenario) -> Topology:
    settings = scenario.topology
    if settings.file is not None:
        return read_wiring(Path(settings.file), settings)
    try:
        return _generated(scenario) if settings.links is None else _from_links(scenario)
    except ValueError as error:
        key = "topology" if settings.links is None else "topology.links"
        raise InputError(str(error), key=key) from error


def topology_of(raw: RawScenario) -> Topology:
    """For a look at the topology alone, which needs none of the scenario's other files."""
    scenario = raw.with_files_found(only="topology.file")
    with raw.locating():
        return build_topology(scenario)


def read_wiring(path: Path, settings: TopologySettings) -> Topology:
    from p2p_recon.network.readers.detection import read_file

    reading = read_file(path, settings)
    try:
        topology = tidy(reading, sorted_if_possible(reading.graph), settings)
    except ValueError as error:
        raise InputError(f"{path}: {error}", key="topology.file") from None
    labels = [reading.graph.nodes[node].get("label") for node in topology.names]
    if None not in labels and len(set(labels)) == len(labels):
        return replace(topology, names=labels)
    if any(labels):
        topology.notes.append("labels are missing or repeated, so clients are named by their ids")
    return topology


def motion_end_us(scenario: Scenario) -> int | None:
    """When generated motion or a function of time stops changing. None for any other topology."""
    settings, until_us = scenario.topology, scenario.runtime.until_us
    if settings.every_us is None or settings.file is not None:
        return None
    ends_us = (settings.duration_us, until_us, DEFAULT_MOTION_US)
    return next(end_us for end_us in ends_us if end_us is not None)


def _motion_times(scenario: Scenario) -> list[float]:
    return sample_times(scenario.topology.every_us or 1, motion_end_us(scenario) or 0)


def _generated(scenario: Scenario) -> Topology:
    settings, count = scenario.topology, scenario.clients.count
    seed, names = derive_seed(scenario.seed, "topology"), list[Hashable](range(count))
    name = str(settings.generator)
    if name != "random_waypoint":
        return Topology(generate(settings, count, seed), names, name)
    contacts = random_waypoint(settings, count, seed, _motion_times(scenario))
    return tidy(Reading(name, contacts), names, settings)


def _from_links(scenario: Scenario) -> Topology:
    settings, links = scenario.topology, scenario.topology.links
    if isinstance(links, nx.Graph):
        graph: nx.MultiDiGraph[Any] = nx.MultiDiGraph()
        graph.add_nodes_from(links.nodes(data=True))
        graph.add_edges_from(links.edges(data=True))
        reading = Reading("a networkx graph", graph, links.is_directed())
    elif callable(links):
        reading = Reading("a function of time", *sample_function(links, _motion_times(scenario)))
    else:
        reading = Reading("a list of links", _listed_graph(links))
    nodes = list(reading.graph)
    if isinstance(links, list | tuple) or all(isinstance(node, Integral) for node in nodes):
        nodes = sorted_if_possible(nodes)
    return tidy(reading, nodes, settings)


def _listed_graph(links: Iterable[Any]) -> "nx.MultiDiGraph[Any]":
    graph: nx.MultiDiGraph[Any] = nx.MultiDiGraph()
    for link in links:
        is_sound = isinstance(link, list | tuple) and len(link) in (2, 4)
        if not is_sound or not all(
            isinstance(end, Hashable) and end is not None for end in link[:2]
        ):
            raise ValueError(f"expected [a, b] or [a, b, start, end] (got {repr(link)[:60]})")
        graph.add_edge(link[0], link[1], contacts=[link[2:]] if link[2:] else None)
    return graph
