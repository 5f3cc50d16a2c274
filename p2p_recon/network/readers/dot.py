"""This module reads DOT through pydot, in time that grows no faster than the file's length.

pydot misreads many names, so each becomes an alias such as n7. Its time multiplies with each level
of braces, so each block is parsed alone, and stands in its parent as an alias such as b3.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.source import Source

_GRAPH = re.compile(r"\s*(?:strict\s+)?(?P<kind>(?:di)?graph)\s+(?:n\d+\s+)?(?P<block>b\d+)[\s;]*")
_Statement = Mapping[str, Any]
MAX_TOKENS = 100_000
MAX_DEPTH = 40
_STRING = r'"(?:[^"\\]|\\.)*+"'
_TOKEN = re.compile(
    r"(?P<gap>(?:\s+|//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z))++)"
    r"|(?i:strict|digraph|graph|subgraph|node|edge)\b"
    rf"|(?P<string>{_STRING}(?:\s*\+\s*{_STRING})*)"
    r"|(?P<name>-?[\d.]++e-\d+|-?[\w.\x80-\U0010ffff]+|<(?:[^<>]|<[^<>]*+>)*+>)"
    r"|->|--|.",
    re.DOTALL,
)
_PORT_OR_SUBGRAPH_NAME = re.compile(r":\s*n\d+|subgraph\s*(?:n\d+\s*)?(?=b\d)")
_NODE_LIST = re.compile(r"(?P<arrow>-[->]\s*)?(?P<nodes>n\d+(?:\s*,\s*n\d+)+)(?P<list>\s*\[)?")


class _Block(NamedTuple):
    """A block is the text in one pair of braces, with aliases for its names and inner blocks."""

    line: int
    text: str
    name: str | None
    """A named subgraph can be opened again by this alias of its name."""


class _Blocks(NamedTuple):
    """These are a file's blocks and names, each by its alias."""

    outside: str
    """This text lies around the outermost braces."""
    inside: dict[str, _Block]
    names: dict[str, str]


def read_dot(source: Source) -> Builder:
    blocks = _split_blocks(source)
    if not (graph := _GRAPH.fullmatch(blocks.outside)):
        count = len(_GRAPH.findall(blocks.outside))
        cause = "not valid DOT: expected 'graph { ... }' and nothing else"
        raise source.error(f"holds {count} graphs; expected one" if count > 1 else cause)
    visitor = _DotVisitor(Builder(source, "dot"), blocks, is_directed=graph["kind"] == "digraph")
    visitor.add_nodes(graph["block"], _Subgraph())
    return visitor.builder


@dataclass
class _Subgraph:
    """A subgraph keeps its edge defaults and members, in case it is opened again by name."""

    inherited: dict[str, str] = field(default_factory=dict)
    own_defaults: dict[str, str] = field(default_factory=dict)
    members: dict[str, None] = field(default_factory=dict)
    children: "dict[str, _Subgraph]" = field(default_factory=dict)

    @property
    def edge_defaults(self) -> dict[str, str]:
        return self.inherited | self.own_defaults

    def child(self, name: str | None) -> "_Subgraph":
        child = _Subgraph() if name is None else self.children.setdefault(name, _Subgraph())
        child.inherited = self.edge_defaults
        return child


class _DotVisitor:
    """The visitor adds a file's statements to a builder, in order.

    Adding a node or a block returns the nodes that it names, for an edge to fan out to.
    """

    def __init__(self, builder: Builder, blocks: _Blocks, *, is_directed: bool) -> None:
        self.builder = builder
        self._blocks = blocks
        self._is_directed = is_directed
        self._members: dict[str, list[str]] = {}

    def add_nodes(self, end: str | _Statement, parent: _Subgraph) -> list[str]:
        """Add one node, or a block of statements."""
        if not isinstance(end, str):
            return self._add_statements(end, parent.child(None))
        if end in self._blocks.inside:
            if end not in self._members:  # The middle of a chain comes up twice.
                subgraph = parent.child(self._blocks.inside[end].name)
                self._members[end] = self._add_statements(self._parse(end), subgraph)
            return self._members[end]
        if end not in self._blocks.names:
            raise self.builder.source.error(f"not valid DOT: '{end}' is out of place")
        self.builder.add_node(self._blocks.names[end])
        return [self._blocks.names[end]]

    def _parse(self, alias: str) -> _Statement:
        from pydot.dot_parser import GraphParser
        from pyparsing import ParseBaseException

        line, text, _ = self._blocks.inside[alias]
        try:
            graphs = GraphParser.parser.parse_string(f"graph {{{text}}}", parse_all=True)
        except ParseBaseException as error:
            raise self.builder.source.error("not valid DOT", line + error.lineno - 1) from None
        graph: _Statement = graphs[0].obj_dict
        return graph

    def _add_statements(self, graph: _Statement, subgraph: _Subgraph) -> list[str]:
        groups = (graph[kind].values() for kind in ("nodes", "edges", "subgraphs"))
        statements = [statement for group in groups for same in group for statement in same]
        members: list[str] = []
        for statement in sorted(statements, key=lambda statement: statement["sequence"]):
            given = self._attributes(statement)
            if "points" in statement:
                tails, heads = (self.add_nodes(end, subgraph) for end in statement["points"])
                self._add_edges(tails, heads, subgraph.edge_defaults | given)
                members += tails + heads
            elif statement["name"] == "edge":
                subgraph.own_defaults |= given
            elif statement["name"] not in ("node", "graph"):
                named = self.add_nodes(statement["name"] or statement, subgraph)
                for name in named:
                    self.builder.add_node(name, given)
                members += named
        subgraph.members |= dict.fromkeys(members)
        return list(subgraph.members)

    def _attributes(self, statement: _Statement) -> dict[str, str]:
        name_of = self._blocks.names.get
        given = {name_of(k, k): name_of(v, "") for k, v in statement["attributes"].items()}
        # `\N` labels a node with its own name.
        return {key: value for key, value in given.items() if value != r"\N"}

    def _add_edges(self, tails: list[str], heads: list[str], given: dict[str, str]) -> None:
        is_one_way = self._is_directed and given.get("dir") not in ("both", "none")
        if is_one_way and given.get("dir") == "back":
            tails, heads = heads, tails
            self.builder.source.note("turned round an edge with dir=back")
        elif not self._is_directed and given.get("dir") in ("forward", "back"):
            self.builder.source.note("ignored the dir of an edge, since the graph is no digraph")
        for tail in tails:
            for head in heads:
                self.builder.add_edge(tail, head, given, is_one_way=is_one_way)


def _split_blocks(source: Source) -> _Blocks:
    aliases: dict[str, str] = {}
    blocks: dict[str, _Block] = {}
    opened: list[tuple[int, list[str]]] = [(1, [])]
    names: list[str | None] = []
    last_two = ["", ""]
    line, count, is_in_list = 1, 0, False
    for match in _TOKEN.finditer(source.text):
        token, words = match[0], opened[-1][1]
        if match["string"] or match["name"]:
            name = _unquote(token) if match["string"] else token.removeprefix("<").removesuffix(">")
            words.append(aliases.setdefault(name, f"n{len(aliases)}"))
        elif token == "{":
            opened.append((line, []))
            is_named = last_two[0] == "subgraph" and last_two[1] != "{"
            names.append(last_two[1] if is_named else None)
        elif token == "}" and len(opened) > 1:
            start, _ = opened.pop()
            alias = f"b{len(blocks)}"
            blocks[alias] = _Block(start, _simplify(" ".join(words)), names.pop())
            opened[-1][1].append(alias + "\n" * (line - start))
        elif not match["gap"]:
            is_in_list = token == "[" or (is_in_list and token != "]")
            words.append("" if is_in_list and token in ",;" else token.lower())
        if not match["gap"]:
            last_two = [last_two[1], token if token in "{}" else words[-1]]
        words.append(_line_ends(match))
        line += token.count("\n")
        count += not match["gap"]
        source.check_limit(count, MAX_TOKENS, "words and signs in a DOT file", line)
        source.check_limit(len(opened) - 1, MAX_DEPTH, "levels of braces in a DOT file", line)
    if len(opened) > 1:
        raise source.error("not valid DOT: a brace is never closed", opened[-1][0])
    return _Blocks(" ".join(opened[0][1]), blocks, {alias: name for name, alias in aliases.items()})


def _unquote(token: str) -> str:
    joined = "".join(part[1:-1] for part in re.findall(_STRING, token, re.DOTALL))
    return joined.replace("\\\n", "").replace('\\"', '"')


def _simplify(text: str) -> str:
    return _NODE_LIST.sub(_without_commas, _PORT_OR_SUBGRAPH_NAME.sub(_line_ends, text))


def _line_ends(match: re.Match[str]) -> str:
    return "\n" * match[0].count("\n")


def _without_commas(match: re.Match[str]) -> str:
    """pydot knows `{a b} -> c`, but not `a, b -> c`."""
    arrow, nodes, opening = match.groups("")
    nodes = nodes.replace(",", " ")
    return f"{arrow}{{{nodes}}}{opening}" if arrow or not opening else nodes + opening
