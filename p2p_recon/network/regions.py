"""This module divides a graph into regions whose clients are near each other."""

import math
from collections import deque

import networkx as nx

from p2p_recon.network.topology import Graph


def regions_of(graph: Graph, count: int) -> list[int]:
    """Return each node's region.

    Regions start far apart, and take the nearest free node in turn.
    """
    graph = graph.to_undirected(as_view=True)
    hops, frontiers = dict.fromkeys(sorted(graph), math.inf), []
    for _ in range(count):
        farthest = max(hops, key=hops.__getitem__)
        frontiers.append(deque([farthest]))
        for node, distance in nx.single_source_shortest_path_length(graph, farthest).items():
            hops[node] = min(hops[node], distance)

    region_of: dict[int, int] = {}
    unreached = (node for node in hops if node not in region_of)
    sizes = [0] * count
    while len(region_of) < len(graph):
        if not any(frontiers):  # A component in which no region began joins the smallest.
            frontiers[sizes.index(min(sizes))].append(next(unreached))
        for region, frontier in enumerate(frontiers):
            while frontier and frontier[0] in region_of:
                frontier.popleft()
            if frontier:
                region_of[node := frontier.popleft()] = region
                sizes[region] += 1
                frontier += sorted(graph[node])
    return [region_of[node] for node in range(len(graph))]
