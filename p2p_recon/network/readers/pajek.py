"""This module reads Pajek files.

networkx reads only one section of links, and takes an empty *Arcs to mean a directed graph.
"""

import math
import re
from dataclasses import dataclass, field

from p2p_recon.core.cells import are_numbers, to_number, to_whole
from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.source import (
    ALWAYS,
    Contact,
    Source,
    quote,
    read_contact,
    shared_times,
)

_WORD = re.compile(r'"([^"]*)"|([^\s,;]+)')
_LINK_SECTIONS = ("edges", "arcs", "edgeslist", "arcslist")
_NODE_DATA_SECTIONS = ("partition", "vector", "permutation", "cluster")
_OTHER_SECTIONS = ("network", *_NODE_DATA_SECTIONS)
TIME_INTERVALS = re.compile(r"(?m)\s\[([\d*, -]+)\][ \t]*$")
_Line = tuple[int, list[str]]


@dataclass
class _Section:
    """A section is a line such as `*Vertices 10`, and the rows below it."""

    name: str
    line: int
    arguments: list[str]
    rows: list[_Line] = field(default_factory=list)
    times: dict[int, list[Contact]] = field(default_factory=dict)
    """The rows on these lines hold only at these times."""


def read_pajek(source: Source) -> Builder:
    source.check_words()
    builder = Builder(source, "pajek")
    first_mode, lives = 0, dict[str, list[Contact]]()
    for section in _sections(source):
        if section.name == "vertices" and builder.declared:
            raise source.error("holds a second network; expected one", section.line)
        if section.name == "vertices":
            first_mode = _add_vertices(builder, section)
            lives = {
                _vertex(builder, words[0], line): section.times[line]
                for line, words in section.rows
                if line in section.times
            }
        elif section.name == "matrix":
            _add_matrix(builder, section, first_mode, lives)
        elif section.name in _LINK_SECTIONS:
            _add_links(builder, section, lives)
        elif section.name not in _OTHER_SECTIONS:
            raise source.error(f"unknown section {quote('*' + section.name)}", section.line)
    return builder


def _sections(source: Source) -> list[_Section]:
    sections: list[_Section] = []
    for line, text in source.lines():
        if (intervals := TIME_INTERVALS.search(text)) and sections and text.strip()[0] not in "%#":
            sections[-1].times[line] = _read_intervals(source, intervals[1], line)
            text = text[: intervals.start()]
        words = [quoted or bare for quoted, bare in _WORD.findall(text)]
        if not words or words[0].startswith(("%", "#")):
            continue
        name = words[0][1:].lower().partition(":")[0]
        is_node_data = bool(sections) and sections[-1].name in _NODE_DATA_SECTIONS
        if words[0].startswith("*") and not (is_node_data and name == "vertices"):
            sections.append(_Section(name, line, words[1:]))
        elif sections:
            # In a network of several relations, a link may open with its relation, as in `2:`.
            sections[-1].rows.append(
                (line, words[1:] if words[0].endswith(":") and words[1:] else words)
            )
    return sections


def _read_intervals(source: Source, text: str, line: int) -> list[Contact]:
    """Read `1-3,5,8-*`. Pajek counts time in steps, and an interval includes its last."""
    contacts = []
    for interval in text.replace(" ", "").split(","):
        if not (found := re.fullmatch(r"(\d{1,15})(?:-(\d{1,15}|\*))?", interval)):
            raise source.error(f"expected times such as [1-3,5,8-*] (got {quote(text)})", line)
        end = math.inf if found[2] == "*" else int(found[2] or found[1]) + 1
        contacts.append(read_contact(source, found[1], end, line))
    return contacts


def _contacts(source: Source, *times: list[Contact] | None) -> list[Contact] | None:
    """Return when a link and both of its vertices are there, or None if always."""
    contacts = [ALWAYS]
    for each in filter(None, times):
        contacts = shared_times(source, contacts, each)
    return None if contacts == [ALWAYS] else contacts


def _add_vertices(builder: Builder, section: _Section) -> int:
    """Add the vertices, and return how many are of the first mode in a network of two modes."""
    count, first_mode, *_ = map(to_whole, [*section.arguments, "", ""])
    if count is None:
        raise builder.source.error("expected a count, as in '*Vertices 10'", section.line)
    # Some writers count from 0, against the format.
    first = 0 if any(words[0] == "0" for _, words in section.rows) else 1
    builder.add_numbered_nodes(first, count, section.line)
    for line, words in section.rows:
        given = dict(zip(("label", "x", "y"), words[1:], strict=False))
        if (y := to_number(given.get("y"))) is not None:
            given["y"] = str(1 - y)  # Pajek's y runs down the page.
        builder.add_node(_vertex(builder, words[0], line), given)
    return first_mode or 0


def _vertex(builder: Builder, word: str, line: int) -> str:
    name = str(to_whole(word.removeprefix("-")))
    if name not in builder.declared:
        cause = f"{quote(word)} is not the number of one of the {len(builder.declared):,} vertices"
        raise builder.source.error(cause, line)
    return name


def _add_links(builder: Builder, section: _Section, lives: dict[str, list[Contact]]) -> None:
    is_list = section.name.endswith("list")
    for line, words in section.rows:
        if len(words) < 2 and not is_list:
            raise builder.source.error("expected two vertex numbers", line)
        tail, *heads = (_vertex(builder, word, line) for word in (words if is_list else words[:2]))
        given = {} if is_list else dict(zip(words[3::2], words[4::2], strict=False))
        if not is_list and words[2:] and to_number(words[2]) != 1:
            given["weight"] = words[2]
        for head in heads:
            times = section.times.get(line), lives.get(tail), lives.get(head)
            contacts, is_arc = _contacts(builder.source, *times), section.name.startswith("arcs")
            builder.add_edge(tail, head, given, is_one_way=is_arc, contacts=contacts, line=line)


def _add_matrix(
    builder: Builder, section: _Section, first_mode: int, lives: dict[str, list[Contact]]
) -> None:
    names = list(builder.declared)
    tails, heads = names[: first_mode or None], names[first_mode:]
    cells = [word for _, words in section.rows for word in words]
    if len(cells) != len(tails) * len(heads) or not are_numbers(cells):
        cause = f"expected a matrix of {len(tails):,} × {len(heads):,} numbers"
        raise builder.source.error(cause, section.line)
    places = (divmod(index, len(heads)) for index, cell in enumerate(cells) if to_number(cell))
    entries = dict.fromkeys((tails[row], heads[column]) for row, column in places)
    is_one_way = not first_mode and any((head, tail) not in entries for tail, head in entries)
    for tail, head in entries:
        contacts = _contacts(builder.source, lives.get(tail), lives.get(head))
        builder.add_edge(tail, head, is_one_way=is_one_way, contacts=contacts)
    if {to_number(cell) for cell in cells} - {0, 1}:
        builder.source.note("ignored the weights in the matrix")
