"""This module reads GML through networkx, once the text is in the form that networkx insists on."""

import re
from collections.abc import Iterator

import networkx as nx

from p2p_recon.core.cell_text import to_whole
from p2p_recon.network.readers.graph_file import GraphFile
from p2p_recon.network.readers.text_file import MAX_NODES, MAX_ROWS

# Some writers leave quotes in a string unescaped. A closing one is told by the gap after it.
_INNER_QUOTES = r'"[^"]*+(?:"[^\s"\]][^"\n]*+"[^"\n]*+)++"'
_TOKEN = re.compile(rf'{_INNER_QUOTES}|"[^"]*+"|#.*|[\[\]\n]|[^\s\[\]]+')
_STRUCTURE = ("graph", "node", "edge", "id", "source", "target", "graphics")
_ID_KEYS = ("id", "source", "target")
# Every other key gets this prefix, so that none is special to networkx or to Python.
_PREFIX = "x_"
MAX_DEPTH = 40


def read_gml(file: GraphFile) -> None:
    file.check_limit(file.text.count("["), MAX_NODES + MAX_ROWS, "lists in a GML file")
    file.check_words()
    try:
        graph = nx.parse_gml("".join(_normalised_tokens(file)), label="id")
    except (nx.NetworkXError, AttributeError, TypeError, RecursionError) as error:
        cause = str(error) if isinstance(error, nx.NetworkXError) else "a list is out of place"
        place = re.search(r" at \((\d+), \d+\)$", cause)
        cause = cause.removesuffix(place[0] if place else "").replace(f"'{_PREFIX}", "'")
        raise file.error(f"not valid GML: {cause[:200]}", place and int(place[1])) from None
    for node, given in graph.nodes(data=True):
        file.add_node(str(node), _unprefixed(given.get("graphics")) | _unprefixed(given))
    is_one_way = graph.graph.get(f"{_PREFIX}directed") in ("1", "true")
    for tail, head, given in graph.edges(data=True):
        file.add_edge(str(tail), str(head), _unprefixed(given), is_one_way=is_one_way)


def _normalised_tokens(file: GraphFile) -> Iterator[str]:
    """Rewrite the file as a directed multigraph with plain keys and ASCII strings for values."""
    key = None
    depth = 0
    for match in _TOKEN.finditer(file.text):
        token = match[0]
        if token == "[":
            yield "[ directed 1 multigraph 1 " if key == "graph" and not depth else "[ "
            key, depth = None, depth + 1
            file.check_limit(depth, MAX_DEPTH, "levels of brackets in a GML file")
        elif token == "]":
            yield "] "
            key, depth = None, depth - 1
            if depth < 0:
                return  # networkx says where, and needn't be given the rest.
        elif token == "\n" or token.startswith("#"):
            yield "\n" * token.count("\n")
        elif key is None:
            key = token.lower()
            plain = _PREFIX + re.sub("(?a)[^A-Za-z0-9]", "_", token)
            yield f"{key if key in _STRUCTURE else plain} "
        else:
            value = " ".join(token.removeprefix('"').removesuffix('"').split())
            if key in _ID_KEYS and value == token and (number := to_whole(value)) is not None:
                value = str(number)
            escaped = value.replace('"', "&quot;").encode("ascii", "xmlcharrefreplace").decode()
            yield f'"{escaped}" ' + "\n" * token.count("\n")
            key = None


def _unprefixed(given: object) -> dict[str, object]:
    pairs = given.items() if isinstance(given, dict) else ()
    return {key.removeprefix(_PREFIX): value for key, value in pairs}
