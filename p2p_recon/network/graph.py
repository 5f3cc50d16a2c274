"""The graph of a scenario. Clients are nodes 0 to n − 1, and an aggregator is node n."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import networkx as nx

from p2p_recon.errors import InputError
from p2p_recon.network.edge_list import read_edge_list
from p2p_recon.scenario.schema import Scenario
from p2p_recon.scenario.topology import Topology
from p2p_recon.streams import derive_seed

Graph: TypeAlias = "nx.Graph[int]"

MAX_LINKS = 1_000_000

_FIXED_SHAPES: dict[str, Callable[[range], Graph]] = {
    "ring": nx.cycle_graph,
    "path": nx.path_graph,
    "star": nx.star_graph,
    "wheel": nx.wheel_graph,
    "complete": nx.complete_graph,
}


def client_graph(scenario: Scenario) -> Graph:
    topology, count = scenario.topology, scenario.clients.count
    if topology.file is None:
        return _generate(topology, count, derive_seed(scenario.seed, "topology"))
    graph = read_edge_list(Path(topology.file))
    if "count" in scenario.clients.model_fields_set and count != len(graph):
        raise InputError(
            f"is {count}, but {topology.file} has {len(graph)}; leave the count out",
            key="clients.count",
        )
    return graph


def aggregator_star(clients: int) -> Graph:
    return nx.Graph((client, clients) for client in range(clients))


def _generate(topology: Topology, count: int, seed: int) -> Graph:
    settings = topology.model_dump()
    name = settings.pop("generator")
    if _expected_links(name, settings, count) > MAX_LINKS:
        cause = f"{name} on {count:,} clients is over the limit of {MAX_LINKS:,} links"
        raise InputError(cause, key="topology")
    # A fleet too small for the degree asked of it gets every link that it can have.
    if count == 1 or any(settings.get(degree, 0) >= count for degree in "kdm"):
        return _FIXED_SHAPES["complete"](range(count))
    if name in _FIXED_SHAPES:
        return _FIXED_SHAPES[name](range(count))
    if 2 * settings.get("d", 0) > count and settings["d"] * count % 2 == 0:
        # networkx searches for a dense regular graph almost for ever.
        return nx.complement(nx.random_regular_graph(count - 1 - settings["d"], count, seed))
    try:
        graph: Graph = getattr(nx, f"{name}_graph")(n=count, seed=seed, **settings)
    except nx.NetworkXError as error:
        cause = f"{name} can't be built on n = {count} clients with {settings}: {error}"
        raise InputError(cause, key="topology") from None
    return graph


def _expected_links(name: str, settings: dict[str, float], count: int) -> float:
    pairs = count * (count - 1) / 2
    match name:
        case "complete":
            return pairs
        case "erdos_renyi":
            return pairs * settings["p"]
        case "random_geometric":
            return pairs * min(1, 3.14 * min(1, settings["radius"]) ** 2)
    degree = settings.get("k", 0) + settings.get("d", 0) + 2 * settings.get("m", 0)
    return count * min(degree, count) / 2
