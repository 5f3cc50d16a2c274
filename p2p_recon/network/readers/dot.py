"""This module reads DOT through pydot, in time that grows no faster than the file's length.

pydot misreads many names, so each becomes an alias such as n7. Its time multiplies with each level
of braces, so each block is parsed alone, and stands in its parent as an alias such as b3.
"""

import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any

from p2p_recon.network.readers.graph_file import GraphFile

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
_PORT = re.compile(r":(\s*)n\d+")
_ATTRIBUTE_LIST = re.compile(r"\[[^\[\]]*+\]")
_NODE_LIST = re.compile(r"n\d+(?:\s*,\s*n\d+)+")
_BLOCK = re.compile(r"(?:subgraph\s*+(?P<name>n\d+)?\s*+)?\{(?P<body>[^{}]*+)\}")
_GRAPH = re.compile(r"\s*(?:strict\s+)?(?P<kind>(?:di)?graph)\s+(?:n\d+\s+)?(?P<block>b\d+)[\s;]*")


def read_dot(file: GraphFile) -> None:
    text, names = _with_aliases(file)
    blocks: dict[str, re.Match[str]] = {}

    def fold(block: re.Match[str]) -> str:
        blocks[alias := f"b{len(blocks)}"] = block
        return f" {alias} {_line_ends(block)}"

    for _ in range(MAX_DEPTH):
        text = _BLOCK.sub(fold, text)
    if (start := text.rfind("{")) >= 0:
        cause = "not valid DOT: a brace is never closed"
        if _BLOCK.search(text):
            cause = f"over the limit of {MAX_DEPTH} levels of braces in a DOT file"
        raise file.error(cause, text.count("\n", 0, start) + 1)
    if not (graph := _GRAPH.fullmatch(text)):
        count = len(_GRAPH.findall(text))
        cause = "not valid DOT: expected 'graph { ... }' and nothing else"
        raise file.error(f"holds {count} graphs; expected one" if count > 1 else cause)
    _Visitor(file, names, blocks, graph["kind"] == "digraph").add(graph["block"], _Subgraph())


def _with_aliases(file: GraphFile) -> tuple[str, dict[str, str]]:
    """Return the text as pydot can read it, on the same lines, and the name of each alias."""
    aliases: dict[str, str] = {}
    words = [""]
    for match in _TOKEN.finditer(file.text):
        token = match[0]
        if match["string"] or match["name"]:
            name = _unquote(token) if match["string"] else token.removeprefix("<").removesuffix(">")
            words.append(aliases.setdefault(name, f"n{len(aliases)}"))
        elif not match["gap"]:
            words.append(token.lower())
        words[-1] += _line_ends(match)
        file.check_limit(len(words) - 1, MAX_TOKENS, "words and signs in a DOT file")
    text = _PORT.sub(r"\1", " ".join(words))
    text = _ATTRIBUTE_LIST.sub(lambda found: re.sub("[,;]", " ", found[0]), text)
    # pydot knows `{a b} -> c`, but not `a, b -> c`.
    text = _NODE_LIST.sub(lambda found: "{" + found[0].replace(",", " ") + "}", text)
    return text, {alias: name for name, alias in aliases.items()}


def _unquote(token: str) -> str:
    joined = "".join(part[1:-1] for part in re.findall(_STRING, token, re.DOTALL))
    return joined.replace("\\\n", "").replace('\\"', '"')


def _line_ends(match: re.Match[str]) -> str:
    return "\n" * match[0].count("\n")


@dataclass
class _Subgraph:
    """A subgraph keeps its edge defaults and members, in case it is opened again by name."""

    edge_defaults: ChainMap[str, str] = field(default_factory=ChainMap)
    members: dict[str, None] = field(default_factory=dict)
    children: "dict[str, _Subgraph]" = field(default_factory=dict)


@dataclass
class _Visitor:
    file: GraphFile
    names: dict[str, str]
    blocks: dict[str, re.Match[str]]
    is_directed: bool
    visited: dict[str, list[str]] = field(default_factory=dict)

    def add(self, alias: str, parent: _Subgraph) -> list[str]:
        """Add a node or a block, and return the nodes that it names, for an edge to fan out to."""
        if alias in self.names:
            self.file.add_node(self.names[alias])
            return [self.names[alias]]
        if not (block := self.blocks.get(alias)):
            raise self.file.error(f"not valid DOT: '{alias}' is out of place")
        if alias not in self.visited:  # The middle of a chain comes up twice.
            fresh = _Subgraph(parent.edge_defaults.new_child())
            subgraph = parent.children.setdefault(block["name"] or alias, fresh)
            for statement in self._statements(block):
                subgraph.members |= dict.fromkeys(self._add_statement(statement, subgraph))
            self.visited[alias] = list(subgraph.members)
        return self.visited[alias]

    def _statements(self, block: re.Match[str]) -> list[dict[str, Any]]:
        from pydot.dot_parser import GraphParser
        from pyparsing import ParseBaseException

        try:
            (graph,) = GraphParser.parser.parse_string(f"graph {{{block['body']}}}", parse_all=True)
        except ParseBaseException as error:
            line = block.string.count("\n", 0, block.start("body")) + error.lineno
            raise self.file.error("not valid DOT", line) from None
        groups = [*graph.obj_dict["nodes"].values(), *graph.obj_dict["edges"].values()]
        return sorted((each for same in groups for each in same), key=lambda each: each["sequence"])

    def _add_statement(self, statement: dict[str, Any], subgraph: _Subgraph) -> list[str]:
        name_of = self.names.get
        given = {name_of(k, k): name_of(v, "") for k, v in statement["attributes"].items()}
        # `\N` labels a node with its own name.
        given = {key: value for key, value in given.items() if value != r"\N"}
        if "points" in statement:
            tails, heads = (self.add(end, subgraph) for end in statement["points"])
            self._add_edges(tails, heads, dict(subgraph.edge_defaults) | given)
            return tails + heads
        if statement["name"] == "edge":
            subgraph.edge_defaults.update(given)
        if statement["name"] in ("edge", "node", "graph"):
            return []
        for name in (named := self.add(statement["name"], subgraph)):
            self.file.add_node(name, given)
        return named

    def _add_edges(self, tails: list[str], heads: list[str], given: dict[str, str]) -> None:
        is_one_way = self.is_directed and given.get("dir") not in ("both", "none")
        if is_one_way and given.get("dir") == "back":
            tails, heads = heads, tails
            self.file.note("turned round an edge with dir=back")
        elif not self.is_directed and given.get("dir") in ("forward", "back"):
            self.file.note("ignored the dir of an edge, since the graph is no digraph")
        for tail in tails:
            for head in heads:
                self.file.add_edge(tail, head, given, is_one_way=is_one_way)
