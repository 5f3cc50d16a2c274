"""GraphML. networkx refuses mixed directions and mistyped values, and drops nested graphs."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.source import Source
from p2p_recon.network.readers.xml_tree import line_of, parse_graph, required


def read_graphml(source: Source) -> Builder:
    root, graph = parse_graph(source)
    if (hyperedge := graph.find(".//hyperedge")) is not None:
        raise source.error("hyperedges are not read", line_of(hyperedge))
    keys = root.findall("key")
    names = {key.get("id", ""): key.get("attr.name", key.get("id", "")) for key in keys}
    node_defaults, edge_defaults = (_defaults(keys, names, kind) for kind in ("node", "edge"))
    builder = Builder(source, "graphml")
    for node in graph.iter("node"):
        given = _yed_drawing(node) | node_defaults | _data(node, names)
        builder.add_node(required(source, node, "id"), given)
    for edge, direction in _edges(graph, "undirected"):
        ends = required(source, edge, "source"), required(source, edge, "target")
        builder.check_declared(*ends, line=line_of(edge))
        is_one_way = edge.get("directed", direction) in ("true", "1", "directed")
        given = edge_defaults | _data(edge, names)
        builder.add_edge(*ends, given, is_one_way=is_one_way, line=line_of(edge))
    return builder


def _edges(element: Element, direction: str) -> Iterator[tuple[Element, str]]:
    """Each edge, with the `edgedefault` of the nearest graph round it that has one."""
    direction = element.get("edgedefault", direction)
    for child in element:
        if child.tag == "edge":
            yield child, direction
        if len(child):
            yield from _edges(child, direction)


def _defaults(keys: list[Element], names: dict[str, str], kind: str) -> dict[str, str]:
    return {
        names[key.get("id", "")]: default.strip()
        for key in keys
        if key.get("for", "all") in (kind, "all") and (default := key.findtext("default"))
    }


def _data(element: Element, names: dict[str, str]) -> dict[str, str]:
    values = {data.get("key", ""): (data.text or "").strip() for data in element.findall("data")}
    return {names.get(key, key): value for key, value in values.items() if value}


def _yed_drawing(node: Element) -> dict[str, str]:
    geometry = node.find("data/*/Geometry")
    label = {"label": node.findtext("data/*/NodeLabel", "").strip()}
    return label if geometry is None else label | geometry.attrib
