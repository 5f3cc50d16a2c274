"""DOT, through pydot, which sees each name as a plain alias since it misreads many real ones."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from p2p_recon.network.readers.draft import Draft
from p2p_recon.network.readers.source import Source

MAX_TOKENS = 100_000
MAX_DEPTH = 8
_STRING = r'"(?:[^"\\]|\\.)*+"'
_TOKEN = re.compile(
    r"(?P<gap>\s+|//[^\n]*|#[^\n]*|/\*.*?\*/)"
    r"|(?P<keyword>(?i:strict|digraph|graph|subgraph|node|edge)\b)"
    rf"|(?P<string>{_STRING}(?:\s*\+\s*{_STRING})*)"
    r"|(?P<name>-?[\d.]+e-\d+|-?[\w.\x80-\U0010ffff]+|<(?:[^<>]|<[^<>]*>)*+>)"
    r"|->|--|.",
    re.DOTALL,
)
_DEFAULTS = ("node", "edge", "graph")


def read_dot(source: Source) -> Draft:
    from pydot.dot_parser import GraphParser
    from pyparsing import ParseBaseException

    aliases: dict[str, str] = {}
    text = re.sub(r"\s*:\s*n\d+", _line_ends, " ".join(_respell(source, aliases)))  # Ports.
    try:
        graphs = GraphParser.parser.parse_string(text, parse_all=True)
    except ParseBaseException as error:
        raise source.error("not valid DOT, or cut short", error.lineno) from None
    if len(graphs) > 1:
        raise source.error(f"holds {len(graphs)} graphs; expected one")
    names = {alias: name for name, alias in aliases.items()}
    walk = _Walk(Draft(source, "dot"), names, graphs[0].get_type() == "digraph")
    walk.add_graph(graphs[0].obj_dict, {})
    return walk.draft


def _line_ends(match: re.Match[str]) -> str:
    return "\n" * match[0].count("\n")


def _respell(source: Source, aliases: dict[str, str]) -> Iterator[str]:
    depth = count = 0
    is_in_list = False
    for match in _TOKEN.finditer(source.text):
        token = match[0]
        if match["string"]:
            token = "".join(part[1:-1] for part in re.findall(_STRING, token, re.DOTALL))
            token = token.replace("\\\n", "").replace('\\"', '"')
        if match["string"] or match["name"]:
            yield aliases.setdefault(token, f"n{len(aliases)}")
        elif not match["gap"]:
            depth += (token == "{") - (token == "}")
            is_in_list = token == "[" or (is_in_list and token != "]")
            yield "," if is_in_list and token == ";" else token.lower()
        yield _line_ends(match)
        count += not match["gap"]
        source.check_limit(count, MAX_TOKENS, "words and signs in a DOT file")
        source.check_limit(depth, MAX_DEPTH, "levels of braces in a DOT file")


class _Walk:
    def __init__(self, draft: Draft, names: dict[str, str], is_directed: bool) -> None:
        self.draft = draft
        self._names = names
        self._is_directed = is_directed

    def add_graph(self, graph: Mapping[str, Any], edge_defaults: dict[str, str]) -> list[str]:
        """Add a graph's statements in their order, and return the nodes that they name."""
        groups = (graph[kind].values() for kind in ("nodes", "edges", "subgraphs"))
        statements = [statement for group in groups for same in group for statement in same]
        members: list[str] = []
        for statement in sorted(statements, key=lambda statement: statement["sequence"]):
            given = {
                self._names.get(key, key): self._names.get(value, "")
                for key, value in statement["attributes"].items()
            }
            if "points" in statement:
                tails, heads = (self._add_end(end, edge_defaults) for end in statement["points"])
                self._add_edges(tails, heads, edge_defaults | given)
                members += tails + heads
            elif "nodes" in statement:
                members += self.add_graph(statement, edge_defaults)
            elif statement["name"] == "edge":
                edge_defaults = edge_defaults | given
            elif statement["name"] not in _DEFAULTS:
                members += self._add_end(statement["name"], edge_defaults)
                self.draft.add_node(members[-1], {k: v for k, v in given.items() if v != r"\N"})
        return list(dict.fromkeys(members))

    def _add_end(self, end: str | Mapping[str, Any], edge_defaults: dict[str, str]) -> list[str]:
        if not isinstance(end, str):
            return self.add_graph(end, edge_defaults)
        if end not in self._names:
            raise self.draft.source.error(f"not valid DOT: '{end}' is out of place")
        self.draft.add_node(self._names[end])
        return [self._names[end]]

    def _add_edges(self, tails: list[str], heads: list[str], given: dict[str, str]) -> None:
        is_one_way = self._is_directed and given.get("dir") not in ("both", "none")
        for tail in tails:
            for head in heads:
                self.draft.add_edge(tail, head, given, is_one_way=is_one_way)
