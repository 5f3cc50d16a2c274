"""A numbered graph as node-link JSON, which is also a topology file that gives it back."""

import json
from collections.abc import Hashable
from numbers import Integral

import networkx as nx

from p2p_recon.core import units
from p2p_recon.core.units import text_of
from p2p_recon.network.topology import Graph

MARK = "p2p_recon_format"


def dump_graph(graph: Graph) -> str:
    document = nx.node_link_data(graph, edges="edges")
    document["graph"] = {MARK: 1}
    for node in document["nodes"]:
        node["label"], node["name"] = text_of(node["name"]), stored_name(node["name"])
    for edge in document["edges"]:
        if "latency" in edge:
            edge["latency"] = units.format_duration(round(edge["latency"] * units.SECOND_US))
        if "bandwidth" in edge:
            edge["bandwidth"] = units.format_bandwidth(edge["bandwidth"])
    return json.dumps(document) + "\n"


def parse_graph(text: str) -> Graph:
    document = json.loads(text) | {"graph": {}}
    for node in document["nodes"]:
        del node["label"]
        node["name"] = stored_name(node["name"])
    for edge in document["edges"]:
        if "latency" in edge:
            edge["latency"] = units.parse_duration(edge["latency"]) / units.SECOND_US
        if "bandwidth" in edge:
            edge["bandwidth"] = units.parse_bandwidth(edge["bandwidth"])
    graph: Graph = nx.node_link_graph(document, edges="edges")
    return graph


def stored_name(name: object) -> Hashable:
    """A name as JSON can hold it, and as it comes back: text, a number, or a tuple of those."""
    if isinstance(name, tuple | list):
        return tuple(map(stored_name, name))
    if isinstance(name, Integral):
        return int(name)
    return name if isinstance(name, float) else str(name)
