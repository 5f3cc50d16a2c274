"""This module reads Pajek files.

networkx reads only one section of links, and takes an empty *Arcs to mean a directed graph.
"""

import math
import re
from typing import NamedTuple

from p2p_recon.core.cell_text import to_number, to_whole
from p2p_recon.network.readers.graph_file import GraphFile
from p2p_recon.network.readers.table_rows import are_numbers
from p2p_recon.network.readers.text_file import ALWAYS, Contact, quote

_WORD = re.compile(r'"([^"]*)"|([^\s,;]+)')
_LINK_SECTIONS = ("edges", "arcs", "edgeslist", "arcslist")
_NODE_DATA_SECTIONS = ("partition", "vector", "permutation", "cluster")
TIME_INTERVALS = re.compile(r"(?m)\s\[([\d*, -]+)\][ \t]*$")


class _Line(NamedTuple):
    number: int
    words: list[str]
    times: list[Contact]


def read_pajek(file: GraphFile) -> None:
    file.check_words()
    first_mode = 0
    for name, (heading, *rows) in _sections(file):
        if name == "vertices":
            first_mode = _add_vertices(file, heading, rows)
        elif name == "matrix":
            _add_matrix(file, heading, rows, first_mode)
        elif name in _LINK_SECTIONS:
            _add_links(file, name, rows)
        elif name not in ("network", *_NODE_DATA_SECTIONS):
            raise file.error(f"unknown section {quote('*' + name)}", heading.number)


def _sections(file: GraphFile) -> list[tuple[str, list[_Line]]]:
    """Return each section's name, and its lines from a heading such as `*Vertices 10` on."""
    sections: list[tuple[str, list[_Line]]] = []
    for number, text in file.lines():
        times = [ALWAYS]
        if (intervals := TIME_INTERVALS.search(text)) and sections and text.strip()[0] not in "%#":
            times, text = _read_intervals(file, intervals[1], number), text[: intervals.start()]
        words = [quoted or bare for quoted, bare in _WORD.findall(text)]
        if not words or words[0].startswith(("%", "#")):
            continue
        name = words[0][1:].lower().partition(":")[0]
        is_node_data = bool(sections) and sections[-1][0] in _NODE_DATA_SECTIONS
        if words[0].startswith("*") and not (is_node_data and name == "vertices"):
            sections.append((name, []))
        elif words[0].endswith(":") and words[1:]:
            del words[0]  # In a network of several relations, a link may open with one, as in `2:`.
        if sections:
            sections[-1][1].append(_Line(number, words, times))
    return sections


def _read_intervals(file: GraphFile, text: str, line: int) -> list[Contact]:
    """Read `1-3,5,8-*`. Pajek counts time in steps, and an interval includes its last."""
    contacts = []
    for interval in text.replace(" ", "").split(","):
        if not (found := re.fullmatch(r"(\d{1,15})(?:-(\d{1,15}|\*))?", interval)):
            raise file.error(f"expected times such as [1-3,5,8-*] (got {quote(text)})", line)
        end = math.inf if found[2] == "*" else int(found[2] or found[1]) + 1
        contacts.append(file.contact(found[1], end, line))
    return contacts


def _add_vertices(file: GraphFile, heading: _Line, rows: list[_Line]) -> int:
    """Add the vertices, and return how many are of the first mode in a network of two modes."""
    if file.nodes:
        raise file.error("holds a second network; expected one", heading.number)
    count, first_mode, *_ = map(to_whole, [*heading.words[1:], "", ""])
    if count is None:
        raise file.error("expected a count, as in '*Vertices 10'", heading.number)
    # Some writers count from 0, against the format.
    first = 0 if any(row.words[0] == "0" for row in rows) else 1
    file.add_numbered_nodes(first, count, heading.number)
    for line, words, times in rows:
        given = dict(zip(("label", "x", "y"), words[1:], strict=False))
        if (y := to_number(given.get("y"))) is not None:
            given["y"] = str(1 - y)  # Pajek's y runs down the page.
        file.add_node(name := _vertex(file, words[0], line), given)
        if times != [ALWAYS]:
            file.lives[name] = times
    return first_mode or 0


def _vertex(file: GraphFile, word: str, line: int) -> str:
    name = str(to_whole(word.removeprefix("-")))
    if name not in file.nodes:
        cause = f"{quote(word)} is not the number of one of the {len(file.nodes):,} vertices"
        raise file.error(cause, line)
    return name


def _contacts(file: GraphFile, tail: str, head: str, times: list[Contact]) -> list[Contact] | None:
    contacts = file.while_present(tail, head, times)
    return None if contacts == [ALWAYS] else contacts


def _add_links(file: GraphFile, section: str, rows: list[_Line]) -> None:
    is_list, is_arc = section.endswith("list"), section.startswith("arcs")
    for line, words, times in rows:
        if len(words) < 2 and not is_list:
            raise file.error("expected two vertex numbers", line)
        tail, *heads = (_vertex(file, word, line) for word in (words if is_list else words[:2]))
        given = {} if is_list else dict(zip(words[3::2], words[4::2], strict=False))
        if not is_list and words[2:] and to_number(words[2]) != 1:
            given["weight"] = words[2]
        for head in heads:
            contacts = _contacts(file, tail, head, times)
            file.add_edge(tail, head, given, is_one_way=is_arc, contacts=contacts, line=line)


def _add_matrix(file: GraphFile, heading: _Line, rows: list[_Line], first_mode: int) -> None:
    names = list(file.nodes)
    tails, heads = names[: first_mode or None], names[first_mode:]
    cells = [word for row in rows for word in row.words]
    if len(cells) != len(tails) * len(heads) or not are_numbers(cells):
        cause = f"expected a matrix of {len(tails):,} × {len(heads):,} numbers"
        raise file.error(cause, heading.number)
    places = (divmod(index, len(heads)) for index, cell in enumerate(cells) if to_number(cell))
    entries = dict.fromkeys((tails[row], heads[column]) for row, column in places)
    is_one_way = not first_mode and any((head, tail) not in entries for tail, head in entries)
    for tail, head in entries:
        contacts = _contacts(file, tail, head, [ALWAYS])
        file.add_edge(tail, head, is_one_way=is_one_way, contacts=contacts)
    if {to_number(cell) for cell in cells} - {0, 1}:
        file.note("ignored the weights in the matrix")
