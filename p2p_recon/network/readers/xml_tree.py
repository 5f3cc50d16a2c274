"""XML without namespaces, which graph files get wrong, and without entities, which can explode."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from p2p_recon.network.readers.source import Source

_LINE = " line"  # No attribute of a file can have this name.


def parse_graph(source: Source) -> tuple[Element, Element]:
    """The root element, and the one graph in it."""
    builder = TreeBuilder()
    parser = expat.ParserCreate()
    text = source.text.lstrip()
    lines_above = source.text.count("\n", 0, len(source.text) - len(text))

    def start(tag: str, attributes: dict[str, str]) -> None:
        line = str(parser.CurrentLineNumber + lines_above)
        builder.start(tag.rpartition(":")[2], attributes | {_LINE: line})

    def refuse_entity(*_: object) -> None:
        raise source.error("XML entities are not read", parser.CurrentLineNumber + lines_above)

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: builder.end(tag.rpartition(":")[2])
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


def line_of(element: Element) -> int:
    return int(element.attrib[_LINE])


def required(source: Source, element: Element, name: str) -> str:
    if name not in element.attrib:
        raise source.error(f"<{element.tag}> has no '{name}'", line_of(element))
    return element.attrib[name]
