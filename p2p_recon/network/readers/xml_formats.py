"""This module reads GraphML, and GEXF 1.1 to 1.3.

networkx refuses mixed directions, mistyped values and times of an undeclared type, and drops nested
graphs. Namespaces are ignored, since graph files get them wrong. Entities are refused, since they
can expand without bound.
"""

import math
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from p2p_recon.core.cells import to_number
from p2p_recon.network.raw_graph import BEST
from p2p_recon.network.readers.builder import Builder, edge_attributes, quantity_named
from p2p_recon.network.readers.source import (
    ALWAYS,
    MAX_NODES,
    MAX_ROWS,
    Contact,
    Source,
    bracketed_times,
    pieces,
    read_contact,
    shared_times,
)

MAX_ELEMENTS, MAX_DEPTH = 3_000_000, 100
_LINE = " line"  # No attribute of a file can have this name.


def read_graphml(source: Source) -> Builder:
    root, graph = _parse_graph(source)
    if (hyperedge := graph.find(".//hyperedge")) is not None:
        raise source.error("hyperedges are not read", _line_of(hyperedge))
    keys = root.findall("key")
    names = {key.get("id", ""): key.get("attr.name", key.get("id", "")) for key in keys}
    node_defaults, edge_defaults = (_defaults(keys, names, kind) for kind in ("node", "edge"))
    builder = Builder(source, "graphml")
    for node in graph.iter("node"):
        given = _yed_drawing(node) | node_defaults | _data(node, names)
        builder.add_node(_required(source, node, "id"), given)
    for edge, direction in _edges(graph, "undirected"):
        ends = _required(source, edge, "source"), _required(source, edge, "target")
        builder.check_declared(*ends, line=_line_of(edge))
        is_one_way = edge.get("directed", direction) in ("true", "1", "directed")
        given = edge_defaults | _data(edge, names)
        builder.add_edge(*ends, given, is_one_way=is_one_way, line=_line_of(edge))
    return builder


def _edges(element: Element, direction: str) -> Iterator[tuple[Element, str]]:
    """Yield each edge, with the `edgedefault` of the nearest enclosing graph that has one."""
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


def read_gexf(source: Source) -> Builder:
    source.check_limit(source.text.count(","), MAX_ROWS * 2, "commas in a GEXF file")
    _, graph = _parse_graph(source)
    builder = Builder(source, "gexf")
    node_columns, edge_columns = (_columns(graph, kind) for kind in ("node", "edge"))
    lives = {}
    for node in graph.iter("node"):
        name = _required(source, node, "id")
        position = node.find("position")
        given = _values(source, _attvalues(node, node_columns), node_columns)
        given |= {} if position is None else position.attrib
        builder.add_node(name, {"label": node.get("label")} | given)
        lives[name] = _spells(source, node)
    is_timed = False
    for edge in graph.iter("edge"):
        tail, head = _required(source, edge, "source"), _required(source, edge, "target")
        builder.check_declared(tail, head, line=_line_of(edge))
        # An edge is there only while both of its nodes are.
        spells = _spells(source, edge)
        for end in (tail, head):
            spells = shared_times(source, spells, lives[end])
        values = _timed_values(source, _attvalues(edge, edge_columns))
        parts: list[tuple[Contact | None, list[tuple[str, Element]]]]
        parts = [part for spell in spells for part in pieces(source, spell, values)]
        weight = {} if to_number(edge.get("weight", 1)) == 1 else {"weight": edge.get("weight")}
        for span, holding in parts or [(None, [value for _, value in values])]:
            is_timed |= span != ALWAYS
            builder.add_edge(
                tail,
                head,
                weight | _values(source, holding, edge_columns),
                is_one_way=edge.get("type", graph.get("defaultedgetype")) == "directed",
                contacts=None if span == ALWAYS else [span] if span else [],
                line=_line_of(edge),
            )
    if graph.get("mode") == "dynamic" and not is_timed:
        source.note("says that it is dynamic, but no edge has times")
    return builder


def _columns(graph: Element, kind: str) -> dict[str, Element]:
    found = graph.findall(f"attributes[@class='{kind}']/attribute")
    return {column.get("id", ""): column for column in found}


def _attvalues(element: Element, columns: dict[str, Element]) -> list[tuple[str, Element]]:
    """Return each of an element's values, with the title of its column."""
    found = element.findall("attvalues/attvalue")
    return [(_title(each.get("for", each.get("id", "")), columns), each) for each in found]


def _title(key: str, columns: dict[str, Element]) -> str:
    return columns[key].get("title", key) if key in columns else key


def _values(
    source: Source, attvalues: list[tuple[str, Element]], columns: dict[str, Element]
) -> dict[str, str]:
    defaults = {_title(key, columns): column.findtext("default") for key, column in columns.items()}
    given: dict[str, list[Element]] = {}
    for name, each in attvalues:
        given.setdefault(name, []).append(each)
    chosen = {
        name: _best(source, name, [each.get("value", "") for each in some], _line_of(some[0]))
        for name, some in given.items()
    }
    return {name: value for name, value in (defaults | chosen).items() if value}


def _timed_values(
    source: Source, attvalues: list[tuple[str, Element]]
) -> list[tuple[Contact, tuple[str, Element]]]:
    """Say when each value of an edge holds. One with a timestamp holds until the next."""
    spans = [
        (span, (name, each))
        for name, each in attvalues
        for span in (_spells(source, each) if quantity_named(name) else [ALWAYS])
    ]
    timed, next_start = [], dict[str, float]()
    for (start, end), (name, each) in sorted(spans, key=lambda pair: pair[0], reverse=True):
        last = end if start < end else next_start.get(name, math.inf)
        timed.append(((start, last), (name, each)))
        next_start[name] = start
    return timed


def _best(source: Source, name: str, values: list[str], line: int) -> str:
    """Return the best of several latencies, bandwidths or losses, or the last of other values."""
    parsed = [
        (number, quantity, value)
        for value in (values if len(values) > 1 else ())
        for quantity, number in edge_attributes(source, {name: value}, line).items()
    ]
    return BEST[parsed[0][1]](parsed)[2] if parsed else values[-1]


def _spells(source: Source, element: Element) -> list[Contact]:
    spans: list[tuple[str | None, str | None]] = []
    for spell in element.findall("spells/spell") or element.findall("slices/slice") or [element]:
        start, end = (spell.get(side, spell.get(f"{side}open")) for side in ("start", "end"))
        if start or end:
            spans.append((start, end))
        instants = spell.get("timestamps", spell.get("timestamp", ""))
        spans += [(time, time) for time in re.findall(r"[^<>\[\],;\s]+", instants)]
        spans += [(times[0], times[-1]) for times in bracketed_times(spell.get("intervals", ""))]
    return [read_contact(source, *span, _line_of(element)) for span in spans] or [ALWAYS]


def _parse_graph(source: Source) -> tuple[Element, Element]:
    """Return the root element, and the one graph in it."""
    source.check_limit(source.text.count("<node "), MAX_NODES, "nodes")
    elements = source.text.count("<") - source.text.count("</")
    source.check_limit(elements, MAX_ELEMENTS, "XML elements")
    builder, parser, depth = TreeBuilder(), expat.ParserCreate(), 0
    text = source.text.lstrip()
    lines_above = source.text.count("\n", 0, len(source.text) - len(text))

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        line = parser.CurrentLineNumber + lines_above
        source.check_limit(depth := depth + 1, MAX_DEPTH, "levels of XML", line)
        builder.start(tag.rpartition(":")[2], attributes | {_LINE: str(line)})

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.rpartition(":")[2])

    def refuse_entity(*_: object) -> None:
        raise source.error("XML entities are not read", parser.CurrentLineNumber + lines_above)

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        cause = f"not valid XML: {expat.ErrorString(error.code)}"
        raise source.error(cause, error.lineno + lines_above) from None
    root = builder.close()
    graphs = root.findall("graph")
    if len(graphs) != 1:
        raise source.error(f"holds {len(graphs)} graphs; expected one")
    return root, graphs[0]


def _line_of(element: Element) -> int:
    return int(element.attrib[_LINE])


def _required(source: Source, element: Element, name: str) -> str:
    if name not in element.attrib:
        raise source.error(f"<{element.tag}> has no '{name}'", _line_of(element))
    return element.attrib[name]
