"""Edge lists: two client numbers a line."""

import re
from pathlib import Path

import networkx as nx

from p2p_recon.errors import InputError
from p2p_recon.files import read_text
from p2p_recon.scenario.schema import MAX_CLIENTS

MAX_BYTES = 16_000_000
_KEY = "topology.file"


def read_edge_list(path: Path) -> "nx.Graph[int]":
    """Read an undirected graph whose nodes are 0 to n − 1, each with a link.

    The rule is strict so that a header, a line of counts or a matrix is refused, not misread.
    """
    graph: nx.Graph[int] = nx.Graph()
    for number, line in enumerate(read_text(path, max_bytes=MAX_BYTES, key=_KEY).split("\n"), 1):
        words = re.findall(r'[^\s,;"]+', line.partition("#")[0])
        if not words:
            continue
        where = f"{path}, line {number}"
        if len(words) != 2 or not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
            cause = f"expected two client numbers, as in '0 1', or a # comment (got {line[:60]!r})"
            raise InputError(f"{where}: {cause}", key=_KEY)
        source, target = map(int, words)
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
