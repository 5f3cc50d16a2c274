"""XML without namespaces, which graph files get wrong, and without entities, which can explode."""

import re
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from p2p_recon.network.readers.source import MAX_NODES, Source

MAX_ELEMENTS, MAX_DEPTH = 3_000_000, 100
_LINE = " line"  # No attribute of a file can have this name.
_OWN_ENCODING = re.compile(rb"""(?i)\s*<\?xml[^>]*encoding\s*=\s*["'](?!utf|us-ascii)""")


def parse_graph(source: Source) -> tuple[Element, Element]:
    """The root element, and the one graph in it."""
    source.check_limit(source.text.count("<node "), MAX_NODES, "nodes")
    elements = source.text.count("<") - source.text.count("</")
    source.check_limit(elements, MAX_ELEMENTS, "XML elements")
    builder, parser, depth = TreeBuilder(), expat.ParserCreate(), 0
    text = source.text.lstrip()
    lines_above = source.text.count("\n", 0, len(source.text) - len(text))
    content: str | bytes = text
    if source.has_stray_bytes and _OWN_ENCODING.match(source.raw):
        content, source.has_stray_bytes = source.raw.lstrip(), False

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
        parser.Parse(content, True)
    except expat.ExpatError as error:
        cause = f"not valid XML: {expat.ErrorString(error.code)}"
        raise source.error(cause, error.lineno + lines_above) from None
    except (ValueError, LookupError) as error:  # expat decodes only a byte to a letter by itself.
        raise source.error(f"{error}; name its encoding in `topology.encoding`") from None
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
