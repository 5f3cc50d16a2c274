"""Who is linked to whom, in the one form that the rest of the program uses."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import networkx as nx
import numpy as np

from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.machine import free_memory
from p2p_recon.core.units import FOREVER, SECOND_US, format_bytes, text_of
from p2p_recon.scenario.faults import AGGREGATOR

Graph: TypeAlias = "nx.Graph[int]"

MAX_LINKS = 1_000_000
MAX_CONTACTS = 2_000_000
_NODE_BYTES, _EDGE_BYTES, _CONTACT_BYTES = 1_500, 1_800, 400
"""The peak while a graph is built and tidied."""


@dataclass(frozen=True, eq=False)
class Topology:
    """A graph, directed or not, without loops. Clients are its nodes 0 to n − 1.

    A node may have a `pos` to be drawn at. An edge may have `latency_us`, `bandwidth_bit_s` and
    `loss` of its own, and `contacts`: the spans in which it exists, if not always.
    """

    graph: Graph
    names: list[Hashable]
    """What the user calls each client. An aggregator is node n, and has no name here."""
    source: str
    notes: list[str] = field(default_factory=list)
    doubt: InputError | None = None
    """What has to be settled before a run, though the graph can be described."""
    lacks_slot: bool = False
    """Whether that is how long its contacts last."""

    @classmethod
    def without_links(cls, clients: int) -> Self:
        return cls(nx.empty_graph(clients), list(range(clients)), "no links")

    @property
    def aggregator(self) -> int | None:
        return len(self.names) if len(self.graph) > len(self.names) else None

    def name_of(self, peer: int) -> Hashable:
        return AGGREGATOR if peer == self.aggregator else self.names[peer]

    def one_way_links(self) -> list[tuple[int, int]]:
        """Those that lack a link back, at any time or at some."""
        graph = self.graph
        if not graph.is_directed():
            return []
        return [
            (source, target)
            for source, target, values in graph.edges(data=True)
            if not graph.has_edge(target, source)
            or graph[target][source].get("contacts") != values.get("contacts")
        ]

    def with_aggregator(self) -> "Topology":
        """The same clients, linked only to an aggregator."""
        hub = len(self.names)
        star: Graph = nx.empty_graph(hub + 1)
        star.add_edges_from((client, hub) for client in range(hub))
        return Topology(star, self.names, "a star round the aggregator")

    def numbered_graph(self) -> Graph:
        """A copy with a `name` on each node, and edges in seconds and in bits a second."""
        graph = type(self.graph)()
        for node in range(len(self.graph)):
            graph.add_node(node, name=self.name_of(node), **self.graph.nodes[node])
        for source, target, values in sorted(self.graph.edges(data=True)):
            graph.add_edge(source, target, **_in_users_units(values))
        return graph


def check_graph_fits(nodes: int, edges: int, contacts: int) -> None:
    """Raises ValueError before a graph is built that this process has no memory for."""
    size = nodes * _NODE_BYTES + edges * _EDGE_BYTES + contacts * _CONTACT_BYTES
    if size > (free := free_memory()):
        raise ValueError(
            f"{nodes:,} nodes, {edges:,} edges and {contacts:,} contacts would need about "
            f"{format_bytes(size)} of memory, and {format_bytes(free)} is free"
        )


def even_blocks(clients: int, count: int) -> list[list[int]]:
    """Consecutive clients in `count` blocks, or in one each if there are too few."""
    return [block.tolist() for block in np.array_split(np.arange(clients), min(count, clients))]


def names_in(numbered: Graph) -> list[Hashable]:
    return [numbered.nodes[node]["name"] for node in range(len(numbered))]


def by_name(numbered: Graph) -> "nx.Graph[Any]":
    """The graph as a user knows it: nodes are names, in the order of their numbers."""
    names = names_in(numbered)
    if len(set(names)) < len(names):  # A client is called aggregator too, or two print alike.
        names = [(name, number) for number, name in enumerate(names)]
    graph = nx.relabel_nodes(numbered, dict(enumerate(names)))
    for _, values in graph.nodes(data=True):
        del values["name"]
    return graph


def _in_users_units(values: dict[str, Any]) -> dict[str, Any]:
    converted = {"bandwidth": values.get("bandwidth_bit_s"), "loss": values.get("loss")}
    if "latency_us" in values:
        converted["latency"] = values["latency_us"] / SECOND_US
    if "contacts" in values:
        converted["contacts"] = [
            [start_us / SECOND_US, None if end_us == FOREVER else end_us / SECOND_US]
            for start_us, end_us in values["contacts"]
        ]
    return {name: value for name, value in converted.items() if value is not None}


def sorted_if_possible(names: Iterable[Any]) -> list[Hashable]:
    nodes = list(names)
    if all(isinstance(node, str) and node.isdecimal() for node in nodes):
        return sorted(nodes, key=int)  # YAML's scalars come as text.
    try:
        return sorted(nodes)
    except TypeError:
        return nodes


def no_such_client(name: str, names: list[Hashable], key: str) -> InputError:
    hint = suggest(name, map(text_of, names))
    if name.isdecimal() or not hint.endswith("?"):
        hint = f"the names go from {names[0]!r} to {names[-1]!r}"
    return InputError(f"no client is called '{name}'; {hint}", key=key)
