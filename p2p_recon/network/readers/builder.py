"""Gathers the nodes and edges that a reader finds, and makes a `Reading` of them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import networkx as nx

from p2p_recon.network.readers.attributes import edge_attributes, is_read, node_attributes
from p2p_recon.network.readers.numbers import to_whole
from p2p_recon.network.readers.reading import Reading
from p2p_recon.network.readers.source import MAX_NODES, MAX_ROWS, Source, quote
from p2p_recon.network.readers.times import Contact, find_origin, from_origin
from p2p_recon.network.topology import check_graph_fits


class _Edge(NamedTuple):
    tail: str
    head: str
    is_one_way: bool
    attributes: tuple[tuple[str, Any], ...]


class Builder:
    def __init__(self, source: Source, file_format: str) -> None:
        self.source = source
        self.format = file_format
        self.declared: dict[str, dict[str, Any]] = {}
        self._edges: list[_Edge] = []
        self._contacts: dict[_Edge, list[Contact]] = {}
        self._attribute_names: set[str] = set()

    def add_node(self, name: str, given: Mapping[str, Any] | None = None) -> None:
        found = node_attributes(self.source, given) if given else {}
        self.declared.setdefault(name, {}).update(found)

    def add_numbered_nodes(self, first: int, count: int, line: int | None = None) -> None:
        self.source.check_limit(count, MAX_NODES, "nodes", line)
        for number in range(first, first + count):
            self.add_node(str(number))

    def add_edge(
        self,
        tail: str,
        head: str,
        given: Mapping[str, Any] | None = None,
        *,
        is_one_way: bool = False,
        contacts: Iterable[Contact] | None = None,
        line: int | None = None,
    ) -> None:
        found = edge_attributes(self.source, given, line) if given else {}
        self._attribute_names.update(given or ())
        edge = _Edge(tail, head, is_one_way, tuple(found.items()))
        if contacts is None:
            self._edges.append(edge)
            self.source.check_limit(len(self._edges), MAX_ROWS, "edges", line)
        else:
            self._contacts.setdefault(edge, []).extend(contacts)

    def check_declared(self, *names: str, line: int | None = None) -> None:
        for name in names:
            if name not in self.declared:
                raise self.source.error(f"an edge names {quote(name)}, which is no node", line)

    def finish(self) -> Reading:
        keys = self._node_keys()
        listed = [contact for some in self._contacts.values() for contact in some]
        try:
            check_graph_fits(len(keys), len(self._edges) + len(self._contacts), len(listed))
        except ValueError as error:
            raise self.source.error(str(error)) from None
        if ignored := sorted(name for name in self._attribute_names if not is_read(name)):
            self.source.note(f"ignored the edge attributes {', '.join(ignored)[:200]}")
        graph: nx.MultiDiGraph[Any] = nx.MultiDiGraph()
        graph.add_nodes_from((key, self.declared.get(name, {})) for name, key in keys.items())
        edges = [(edge, dict(edge.attributes)) for edge in self._edges]
        origin = find_origin(self.source, listed)
        for edge, contacts in self._contacts.items():
            shifted = [from_origin(contact, origin) for contact in contacts]
            edges.append((edge, dict(edge.attributes, contacts=shifted)))
        is_directed = any(edge.is_one_way for edge, _ in edges)
        for edge, attributes in edges:
            graph.add_edge(keys[edge.tail], keys[edge.head], **attributes)
            if is_directed and not edge.is_one_way and edge.tail != edge.head:
                graph.add_edge(keys[edge.head], keys[edge.tail], **attributes)
                self.source.note("added a two-way edge among one-way ones in both directions")
        source = self.source
        return Reading(
            self.format, graph, is_directed, source.notes, source.doubt, source.lacks_slot
        )

    def _node_keys(self) -> Mapping[str, int | str | None]:
        """Whole numbers if every name is one, unless that would merge nodes such as 1 and 01."""
        ends = (name for edge in (*self._edges, *self._contacts) for name in edge[:2])
        names = dict.fromkeys([*self.declared, *ends])
        if not names:
            raise self.source.error("holds no links")
        self.source.check_limit(len(names), MAX_NODES, "nodes")
        numbers = {name: to_whole(name) for name in names}
        are_distinct = len({numbers[name] for name in self.declared}) == len(self.declared)
        if are_distinct and None not in numbers.values():
            return numbers
        return {name: name for name in names}
