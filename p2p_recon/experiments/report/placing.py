"""Where to draw the nodes of a graph."""

import math

import networkx as nx
import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.network.topology import Graph

_MOST_FOR_SPRINGS = 350
_PIVOTS = 50


def place_nodes(graph: Graph) -> Floats:
    """[nodes, 2]. Positions that the graph has are kept, and others fall among their neighbours."""
    given = nx.get_node_attributes(graph, "pos")
    undirected = graph.to_undirected(as_view=True)
    if 2 * len({tuple(place) for place in given.values()}) > len(graph):
        return _completed(undirected, given)
    places = np.zeros((len(graph), 2))
    components = sorted(map(sorted, nx.connected_components(undirected)), key=len, reverse=True)
    sides = [math.sqrt(len(component)) for component in components]
    width = max(sides[0] + 0.01, 1.25 * math.sqrt(len(graph)))
    left = top = row_height = 0.0
    for component, side in zip(components, sides, strict=True):
        if left + side > width:
            left, top, row_height = 0, top + row_height, 0
        inside = _place_connected(nx.Graph(undirected.subgraph(component)), component)
        places[component] = 0.42 * side * inside + (left + side / 2, -top - side / 2)
        left, row_height = left + side, max(row_height, side)
    return places


def _place_connected(graph: Graph, nodes: list[int]) -> Floats:
    """Within ±1."""
    if len(nodes) < 4:
        return np.array(list(nx.circular_layout(nodes).values()))  # type: ignore[arg-type]
    hub = max(nodes, key=graph.degree)
    if graph.number_of_edges() == graph.degree(hub):
        ring = nx.circular_layout(graph.subgraph(set(nodes) - {hub}))
        return np.array([ring.get(node, (0, 0)) for node in nodes])
    places = _by_distances_from_pivots(graph, nodes)
    if len(nodes) <= _MOST_FOR_SPRINGS:
        relaxed = nx.kamada_kawai_layout(graph, pos=dict(zip(nodes, places, strict=True)))
        places = np.array([relaxed[node] for node in nodes])
    return places


def _by_distances_from_pivots(graph: Graph, nodes: list[int]) -> Floats:
    """Pivot MDS (Brandes and Pich), shaken a little so that twins come apart."""
    from scipy.sparse.csgraph import shortest_path

    rng = np.random.default_rng(0)
    pivots = rng.permutation(len(nodes))[:_PIVOTS]
    matrix = nx.to_scipy_sparse_array(graph, nodes, weight=None)
    squares = shortest_path(matrix, unweighted=True, indices=pivots).T ** 2
    squares -= squares.mean(axis=0)
    squares -= squares.mean(axis=1, keepdims=True)
    directions, lengths, _ = np.linalg.svd(squares, full_matrices=False)
    places = nx.rescale_layout(directions[:, :2] * np.sqrt(lengths[:2]))
    shaken: Floats = places + rng.normal(scale=0.01, size=places.shape)
    return shaken


def _completed(graph: Graph, given: dict[int, Floats]) -> Floats:
    places = {node: np.array(place, dtype=float) for node, place in given.items()}
    (left, bottom), (right, top) = np.quantile(list(places.values()), [0, 1], axis=0)
    for layer in nx.bfs_layers(graph, list(given)):
        for node in set(layer) - given.keys():
            places[node] = np.mean([places[each] for each in graph[node] if each in places], axis=0)
    apart = [node for node in graph if node not in places]
    for node, x in zip(apart, np.linspace(left, right, len(apart)), strict=True):
        places[node] = np.array([x, bottom - 0.1 * (top - bottom)])
    return np.array([places[node] for node in range(len(graph))])
