"""GEXF 1.1 to 1.3. networkx refuses mixed directions, and times of an undeclared type."""

import re
from xml.etree.ElementTree import Element

from p2p_recon.network.edge_values import BEST
from p2p_recon.network.readers.attributes import edge_attributes
from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.source import MAX_ROWS, Source, quote
from p2p_recon.network.readers.times import ALWAYS, Contact, bracketed_times, read_contact
from p2p_recon.network.readers.xml_tree import line_of, parse_graph, required

_TIMES = {"start", "end", "startopen", "endopen", "timestamp", "timestamps", "intervals"}


def read_gexf(source: Source) -> Builder:
    source.check_limit(source.text.count(","), MAX_ROWS * 2, "commas in a GEXF file")
    _, graph = parse_graph(source)
    builder = Builder(source, "gexf")
    node_columns, edge_columns = (_columns(graph, kind) for kind in ("node", "edge"))
    lives = {}
    for node in graph.iter("node"):
        name = required(source, node, "id")
        position = node.find("position")
        given = _values(source, node, node_columns) | ({} if position is None else position.attrib)
        builder.add_node(name, {"label": node.get("label")} | given)
        lives[name] = _spells(source, node)
    is_timed = False
    for edge in graph.iter("edge"):
        tail, head = required(source, edge, "source"), required(source, edge, "target")
        builder.check_declared(tail, head, line=line_of(edge))
        # An edge is there only while both of its nodes are.
        spells = _shared(source, _shared(source, _spells(source, edge), lives[tail]), lives[head])
        is_timed |= spells != [ALWAYS]
        builder.add_edge(
            tail,
            head,
            _values(source, edge, edge_columns),
            is_one_way=edge.get("type", graph.get("defaultedgetype")) == "directed",
            contacts=None if spells == [ALWAYS] else spells,
            line=line_of(edge),
        )
    if graph.get("mode") == "dynamic" and not is_timed:
        source.note("says that it is dynamic, but no edge has times")
    return builder


def _columns(graph: Element, kind: str) -> dict[str, Element]:
    found = graph.findall(f"attributes[@class='{kind}']/attribute")
    return {column.get("id", ""): column for column in found}


def _values(source: Source, element: Element, columns: dict[str, Element]) -> dict[str, str]:
    def title(key: str) -> str:
        return columns[key].get("title", key) if key in columns else key

    defaults = {title(key): column.findtext("default") for key, column in columns.items()}
    given: dict[str, list[str]] = {}
    for each in element.findall("attvalues/attvalue"):
        name = title(each.get("for", each.get("id", "")))
        given.setdefault(name, []).append(each.get("value", ""))
        if not _TIMES.isdisjoint(each.attrib):
            source.note(
                f"ignored the times of the values of {quote(name)}: a link keeps its best "
                "latency, bandwidth and loss, and is up whatever they say"
            )
    chosen = {name: _best(source, name, values, line_of(element)) for name, values in given.items()}
    return {name: value for name, value in (defaults | chosen).items() if value}


def _best(source: Source, name: str, values: list[str], line: int) -> str:
    """Of a latency, a bandwidth or a loss; and of anything else, the last."""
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
    return [read_contact(source, *span, line_of(element)) for span in spans] or [ALWAYS]


def _shared(source: Source, some: list[Contact], others: list[Contact]) -> list[Contact]:
    source.check_limit(len(some) * len(others), MAX_ROWS, "pairs of spells on an edge and its node")
    spans = ((max(a[0], b[0]), min(a[1], b[1])) for a in some for b in others)
    return [(start, end) for start, end in spans if start <= end]
