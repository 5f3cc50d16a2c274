"""Graphs that stay as they are, made from a name, a number of clients and a seed."""

import itertools
import math
from collections.abc import Callable

import networkx as nx

from p2p_recon.core.streams import Stream, derive_seed
from p2p_recon.network.topology import MAX_LINKS, Graph, even_blocks
from p2p_recon.scenario.topology import TopologySettings

_FIXED_SHAPES: dict[str, Callable[[range], Graph]] = {
    "ring": nx.cycle_graph,
    "path": nx.path_graph,
    "star": nx.star_graph,
    "wheel": nx.wheel_graph,
    "complete": nx.complete_graph,
}
_MOST_DRAWN_PAIR_BY_PAIR = 10_000


def generate(topology: TopologySettings, count: int, seed: int) -> Graph:
    """Raises ValueError for a graph that can't be built."""
    settings = topology.model_dump()
    name = settings.pop("generator")
    if expected_links(topology, count) > MAX_LINKS:
        raise ValueError(f"{name} on {count:,} clients is over the limit of {MAX_LINKS:,} links")
    # A fleet too small for the degree asked of it gets every link that it can have.
    if count == 1 or any(settings.get(degree, 0) >= count for degree in "kdm"):
        return _FIXED_SHAPES["complete"](range(count))
    match name:
        case _ if name in _FIXED_SHAPES:
            return _FIXED_SHAPES[name](range(count))
        case "grid":
            return _grid(count, settings.get("width", math.ceil(math.sqrt(count))))
        case "tree":
            return nx.full_rary_tree(min(count, settings["children"]), count)
        case "clustered":
            return _clustered(count, seed, **settings)
        case "erdos_renyi":
            return _each_pair_by_chance(count, settings["p"], seed)
        case "random_regular" if 2 * settings["d"] > count and settings["d"] * count % 2 == 0:
            # networkx searches for a dense regular graph almost for ever.
            return nx.complement(nx.random_regular_graph(count - 1 - settings["d"], count, seed))
    try:
        graph: Graph = getattr(nx, f"{name}_graph")(n=count, seed=seed, **settings)
    except nx.NetworkXError as error:
        cause = f"{name} can't be built on n = {count} clients with {settings}: {error}"
        raise ValueError(cause) from None
    return graph


def _each_pair_by_chance(count: int, p: float, seed: int) -> Graph:
    """The quick way draws another graph for a seed than `erdos_renyi_graph`, which users know."""
    draw = nx.gnp_random_graph if count <= _MOST_DRAWN_PAIR_BY_PAIR else nx.fast_gnp_random_graph
    graph: Graph = draw(count, p, seed)
    return graph


def _grid(count: int, width: int) -> Graph:
    """Filled row by row, so that any number of clients fits."""
    graph: Graph = nx.Graph()
    graph.add_nodes_from((node, {"pos": [node % width, -(node // width)]}) for node in range(count))
    graph.add_edges_from((node - 1, node) for node in range(count) if node % width)
    graph.add_edges_from((node - width, node) for node in range(width, count))
    return graph


def _clustered(count: int, seed: int, clusters: int, p: float, bridges: int) -> Graph:
    """Blocks of consecutive clients in a ring. Each is a path plus random links, so connected."""
    blocks = even_blocks(count, clusters)
    graph: Graph = nx.empty_graph(count)
    for block in blocks:
        inside = _each_pair_by_chance(len(block), p, derive_seed(seed, block[0]))
        nx.add_path(graph, block)
        graph.add_edges_from((block[one], block[other]) for one, other in inside.edges)
    rng = Stream(seed, "bridges")
    for block, following in itertools.pairwise(blocks + blocks[:1] * (len(blocks) > 2)):
        pairs: set[tuple[int, int]] = set()
        while len(pairs) < min(bridges, len(block) * len(following)):
            pairs.add((block[rng.below(len(block))], following[rng.below(len(following))]))
        graph.add_edges_from(sorted(pairs))
    return graph


def expected_links(topology: TopologySettings, count: int) -> float:
    settings = topology.model_dump()
    pairs = count * (count - 1) / 2
    match topology.generator:
        case "complete":
            return pairs
        case "erdos_renyi":
            return float(pairs * settings["p"])
        case "clustered":
            clusters = min(settings["clusters"], count)
            bridges = min(pairs, clusters * settings["bridges"])
            return float(pairs * settings["p"] / clusters + bridges)
        case "ring" | "path" | "star" | "tree":
            return count - 1
        case "grid" | "wheel":
            return 2 * (count - 1)
        case "random_geometric":
            return float(pairs * min(1, 3.14 * min(1, settings["radius"]) ** 2))
    degree = settings.get("k", 0) + settings.get("d", 0) + 2 * settings.get("m", 0)
    return float(count * min(degree, count) / 2)
