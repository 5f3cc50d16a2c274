"""This module works out the facts that `p2p-recon topology` prints."""

import statistics
from typing import Any

import networkx as nx
import numpy as np

from p2p_recon.core.units import SECOND_US
from p2p_recon.network.link import last_change_us
from p2p_recon.network.topology import Graph, Topology
from p2p_recon.scenario.schema import MAX_CLIENTS

_MOST_EDGE_VISITS = 400_000_000


def describe(topology: Topology) -> dict[str, Any]:
    """Summarise a topology. Edges, components and the diameter ignore direction and time."""
    undirected: Graph = nx.empty_graph(len(topology.graph))
    undirected.add_edges_from(topology.graph.edges)
    components = sorted(nx.connected_components(undirected), key=len, reverse=True)
    diameter, is_exact = _diameter(undirected, sorted(components[0]))
    values = [each for _, _, each in topology.graph.edges(data=True)]
    contacts = [span for each in values for span in each.get("contacts", ())]
    has_contacts = any("contacts" in each for each in values) and not topology.lacks_slot
    notes = list(topology.notes)
    if not is_exact:
        notes.append("the graph is too large to search whole, so its diameter may be greater")
    if len(undirected) > MAX_CLIENTS:
        notes.append(f"a run can have at most {MAX_CLIENTS:,} clients")
    if topology.deferred_error:
        notes.append(f"a run will be refused: {topology.deferred_error}")
    return {
        "format": topology.source,
        "nodes": len(undirected),
        "edges": undirected.number_of_edges(),
        "directed": topology.graph.is_directed(),
        "one_way": len(topology.one_way_links()),
        "components": len(components),
        "largest_component": len(components[0]),
        "isolated": nx.number_of_isolates(undirected),
        "diameter": diameter,
        "contacts": len(contacts) if has_contacts else None,
        "duration": last_change_us(contacts) / SECOND_US if contacts and has_contacts else None,
        "latency": _range_of(values, "latency_us", SECOND_US),
        "bandwidth": _range_of(values, "bandwidth_bit_s", 1),
        "loss": _range_of(values, "loss", 1),
        "notes": notes,
    }


def _range_of(values: list[dict[str, Any]], key: str, scale: int) -> dict[str, float] | None:
    links = [edge for edge in values if key in edge]
    given = [
        value / scale
        for edge in links
        for value in {own[key] for _, own in edge.get("changes", ()) if key in own} or {edge[key]}
    ]
    if not given:
        return None
    middle = statistics.median_low(given)
    return {"links": len(links), "min": min(given), "median": middle, "max": max(given)}


def _diameter(graph: Graph, nodes: list[int]) -> tuple[int, bool]:
    """Return the diameter, by Takes and Kosters' bounds, and whether it is exact.

    networkx's search has no limit, and is slower.
    """
    from scipy.sparse.csgraph import shortest_path

    matrix = nx.to_scipy_sparse_array(graph, nodes, weight=None, dtype=float)  # type: ignore[call-overload]
    lower, upper = np.zeros(len(nodes)), np.full(len(nodes), np.inf)
    for search in range(_MOST_EDGE_VISITS // (matrix.nnz + 10 * len(nodes))):
        unsure = np.flatnonzero(upper > lower.max())
        if not len(unsure):
            return int(lower.max()), True
        start = unsure[lower[unsure].argmin() if search % 2 else upper[unsure].argmax()]
        hops = shortest_path(matrix, method="D", unweighted=True, indices=int(start))
        lower = np.maximum(lower, np.maximum(hops, hops.max() - hops))
        upper = np.minimum(upper, hops.max() + hops)
    return int(lower.max()), False
