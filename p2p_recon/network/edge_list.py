"""Edge lists: two client numbers a line."""

import re
from pathlib import Path

import networkx as nx

from p2p_recon.errors import InputError
from p2p_recon.files import read_text
from p2p_recon.scenario.schema import MAX_CLIENTS

MAX_BYTES = 16_000_000
_KEY = "topology.file"
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?][\s,;]).*")  # A spreadsheet's #N/A or #REF! is not one.


def read_edge_list(path: Path) -> "nx.Graph[int]":
    """Read an undirected graph whose nodes are 0 to n − 1, each with a link.

    The rule is strict so that a header, a line of counts or a matrix is refused, not misread.
    """
    graph: nx.Graph[int] = nx.Graph()
    for number, line in enumerate(read_text(path, max_bytes=MAX_BYTES, key=_KEY).split("\n"), 1):
        words = re.findall(r'[^\s,;"]+', _COMMENT.sub("", line))
        if not words:
            continue
        where = f"{path}, line {number}"
        if len(words) != 2 or not all(map(_is_whole_number, words)):
            cause = f"expected two client numbers, as in '0 1', or a # comment (got {line[:60]!r})"
            raise InputError(f"{where}: {cause}", key=_KEY)
        source, target = (int(float(word)) for word in words)
        if max(source, target) >= MAX_CLIENTS:
            raise InputError(f"{where}: over the limit of {MAX_CLIENTS:,} clients", key=_KEY)
        if source == target:
            raise InputError(f"{where}: client {source} is linked to itself", key=_KEY)
        graph.add_edge(source, target)
    if not graph:
        raise InputError(f"{path}: holds no links", key=_KEY)
    if missing := set(range(max(graph))) - set(graph):
        cause = f"clients must be numbered from 0 without gaps, but {min(missing)} has no link"
        raise InputError(f"{path}: {cause}", key=_KEY)
    return graph


def _is_whole_number(word: str) -> bool:
    """Also as `numpy.savetxt` writes it: 1.000e+00."""
    try:
        return float(word) >= 0 and float(word).is_integer()
    except ValueError:
        return False
