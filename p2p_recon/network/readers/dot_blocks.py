"""Respells DOT so that pydot reads it rightly, and in time that grows no faster than its length.

pydot misreads many names, so each becomes an alias such as n7. Its time multiplies with each level
of braces, so each block is parsed alone, and stands in its parent as an alias such as b3.
"""

import re
from typing import NamedTuple

from p2p_recon.network.readers.source import Source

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


class Block(NamedTuple):
    line: int
    text: str
    name: str | None
    """The alias of a subgraph's name, by which it can be opened again."""


class Blocks(NamedTuple):
    outside: str
    """The text around the outermost braces."""
    inside: dict[str, Block]
    names: dict[str, str]


def split_blocks(source: Source) -> Blocks:
    aliases: dict[str, str] = {}
    blocks: dict[str, Block] = {}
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
            blocks[alias] = Block(start, _simplify(" ".join(words)), names.pop())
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
    return Blocks(" ".join(opened[0][1]), blocks, {alias: name for name, alias in aliases.items()})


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
