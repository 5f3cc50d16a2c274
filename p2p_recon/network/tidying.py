"""From any graph that a user gives to a `Topology`, with a note of everything that was changed."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import networkx as nx

from p2p_recon.core.units import counted
from p2p_recon.network.edge_values import (
    ATTRIBUTES,
    differ,
    fibre_latency_us,
    merge_edges,
    parse_edge,
)
from p2p_recon.network.faults import union
from p2p_recon.network.readers.reading import Reading
from p2p_recon.network.topology import MAX_CONTACTS, MAX_LINKS, Graph, Topology
from p2p_recon.scenario.topology import TopologySettings


def tidy(reading: Reading, nodes: list[Hashable], settings: TopologySettings) -> Topology:
    """`nodes` gives the clients' order. Raises ValueError for what can't be mended."""
    if not nodes:
        raise ValueError("holds no nodes")
    is_directed = reading.is_directed if settings.directed is None else settings.directed
    uses_attributes = settings.attributes is not False
    graph: Graph = nx.DiGraph() if is_directed else nx.Graph()
    graph.add_nodes_from(range(len(nodes)))
    details = [reading.graph.nodes[node] for node in nodes]
    adding = list(_add_links(graph, reading.graph, nodes, uses_attributes))
    joining = list(_join_contacts(graph, settings.min_contact_us or 0))
    notes = [
        *reading.notes,
        *adding,
        *([] if reading.lacks_slot else joining),
        *_place_nodes(graph, details, uses_attributes),
    ]
    if reading.is_directed and not is_directed:
        notes.append("made every one-way edge a two-way link")
    doubt = reading.doubt if uses_attributes or reading.lacks_slot else None
    return Topology(graph, nodes, reading.format, notes, doubt, reading.lacks_slot)


def _add_links(
    graph: Graph, given: "nx.Graph[Any]", nodes: list[Hashable], uses_attributes: bool
) -> Iterator[str]:
    numbers = {node: number for number, node in enumerate(nodes)}
    edges_of: dict[tuple[int, int], list[dict[str, Any]]] = {}
    loops = repeats = 0
    attributes: set[Hashable] = set()
    for source, target, values in given.edges(data=True):
        one, other = numbers[source], numbers[target]
        if one == other:
            loops += 1
            continue
        attributes.update(values)
        try:
            edge = parse_edge(values, with_qualities=uses_attributes) if values else {}
        except ValueError as error:
            raise ValueError(f"the edge {source!r} to {target!r}: {error}") from None
        pair = (one, other) if graph.is_directed() or one < other else (other, one)
        repeats += pair in edges_of and "contacts" not in edge
        edges_of.setdefault(pair, []).append(edge)
    if len(edges_of) > MAX_LINKS:
        raise ValueError(f"over the limit of {MAX_LINKS:,} links")
    graph.add_edges_from((*pair, merge_edges(edges_of[pair])) for pair in sorted(edges_of))
    if ignored := sorted(map(str, attributes - ATTRIBUTES)):
        yield f"ignored the edge attributes {', '.join(ignored)[:200]}"
    if chosen := sum(len(edges) > 1 and differ(edges) for edges in edges_of.values()):
        yield f"kept the best latency, bandwidth or loss of several on {counted(chosen, 'link')}"
    if loops:
        yield f"dropped {counted(loops, 'self-loop')}"
    if repeats:
        either_way = "" if graph.is_directed() else ", either way round"
        yield f"merged {counted(repeats, 'edge')} that repeated another{either_way}"


def _join_contacts(graph: Graph, least_us: int) -> Iterator[str]:
    listed = short = joined = 0
    for _, _, values in graph.edges(data=True):
        if "contacts" in values:
            spans = values["contacts"]
            listed += len(spans)
            short += sum(end - start < max(1, least_us) for start, end in spans)
            spans = [(start, max(end, start + least_us)) for start, end in spans]
            values["contacts"] = union(spans)
            joined += sum(start < end for start, end in spans) - len(values["contacts"])
    if listed - joined > MAX_CONTACTS:
        raise ValueError(f"over the limit of {MAX_CONTACTS:,} contacts")
    if least_us and not listed:
        yield "`topology.min_contact` makes no difference, since there are no contacts"
    if short and least_us:
        yield f"lengthened {short:,} of {counted(listed, 'contact')} to topology.min_contact"
    elif short:
        yield (
            f"left out {short:,} of {counted(listed, 'contact')} for having no length; "
            "topology.min_contact gives them one"
        )
    if joined:
        yield f"joined {counted(joined, 'contact')} to one that overlaps or touches"


def _place_nodes(graph: Graph, details: list[Any], uses_attributes: bool) -> Iterator[str]:
    on_earth = {
        node: place
        for node, each in enumerate(details)
        if (place := _point((each.get("longitude"), each.get("latitude"))))
    }
    for node, each in enumerate(details):
        if place := on_earth.get(node) if on_earth else _point(each.get("pos")):
            graph.nodes[node]["pos"] = list(place)
    if not (on_earth and uses_attributes):
        return
    open_edges = [edge for edge in graph.edges if "latency_us" not in graph.edges[edge]]
    measured = [(one, other) for one, other in open_edges if one in on_earth and other in on_earth]
    for one, other in measured:
        graph[one][other]["latency_us"] = fibre_latency_us(on_earth[one], on_earth[other])
    if measured:
        yield f"took the latency of {counted(len(measured), 'link')} from coordinates"
    if left := len(open_edges) - len(measured):
        unplaced = counted(len(details) - len(on_earth), "node")
        yield f"no coordinates for {unplaced}, so network.latency holds on {counted(left, 'link')}"


def _point(given: Any) -> tuple[float, float] | None:
    try:
        x, y = (float(value) for value in given[:2])
    except (TypeError, ValueError, LookupError):
        return None
    return (x, y) if math.isfinite(x + y) else None
