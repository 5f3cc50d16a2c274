"""A graph, bare or with its traffic."""

from collections import Counter
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import ListedColormap, Normalize

from p2p_recon.core.arrays import Floats
from p2p_recon.core.units import byte_scale
from p2p_recon.experiments.record import Record
from p2p_recon.experiments.report import canvas
from p2p_recon.experiments.report.canvas import Canvas, plain
from p2p_recon.experiments.report.placing import place_nodes
from p2p_recon.network.topology import Graph, names_in

MAX_DRAWN_NODES, MAX_DRAWN_LINKS = 20_000, 100_000
_MOST_LABELLED = 50
_MOST_AS_VECTORS = 3_000


def can_draw(graph: Graph) -> bool:
    return len(graph) <= MAX_DRAWN_NODES and graph.number_of_edges() <= MAX_DRAWN_LINKS


def graph_figure(graph: Graph, title: str) -> Canvas:
    figure = canvas.new_canvas(9, 7, title)
    axes, places, edges = figure.subplots(), place_nodes(graph), list(graph.edges)
    _draw_links(axes, places, edges).set(color=canvas.GREY, linewidth=0.9 * _thinning(len(edges)))
    if graph.is_directed() and 0 < len(edges) <= _MOST_AS_VECTORS:
        tails, heads = places[np.array(edges).T]
        arrows = *tails.T, *(0.8 * (heads - tails)).T
        shape: dict[str, Any] = {
            "width": 0.001,
            "headwidth": 9,
            "headlength": 12,
            "headaxislength": 10,
        }
        axes.quiver(*arrows, angles="xy", scale_units="xy", scale=1, color=canvas.GREY, **shape)
    _draw_nodes(axes, graph, places).set_facecolor(canvas.BLUE)
    return figure


def traffic_figure(record: Record) -> Canvas:
    graph, links, clients = record.graph, record.links, record.summary["clients"]
    if not can_draw(graph):
        figure = canvas.new_canvas(10, 1)
        limits = f"{MAX_DRAWN_NODES:,} clients or {MAX_DRAWN_LINKS:,} links"
        canvas.say_instead(figure.subplots(), f"Over {limits} are too many to draw")
        return figure
    by_link: Counter[tuple[int, int]] = Counter()
    by_peer = np.zeros(len(graph))
    columns = (links[key].tolist() for key in ("source", "target", "bytes_sent"))
    for source, target, sent in zip(*columns, strict=True):
        by_link[min(source, target), max(source, target)] += sent
        by_peer[source] += sent
    edges = sorted(by_link, key=by_link.__getitem__)  # The busiest are drawn on top.
    loads = np.array([by_link[edge] for edge in edges], dtype=float)
    places = place_nodes(graph)
    wide, high = np.ptp(places, axis=0)
    figure = canvas.new_canvas(10, 3.5 if len(graph) < 3 or 2 * high < wide else 6)
    axes = figure.subplots()
    lines = _draw_links(axes, places, edges)
    lines.set_linewidth((0.5 + 3.5 * loads / loads.max(initial=1)) * _thinning(len(edges)))
    dots = _draw_nodes(axes, graph, places)
    for drawn, sizes, shade, label in (
        (lines, loads, "Oranges", "Sent over a link, both ways"),
        (
            dots,
            by_peer,
            "Blues",
            f"Sent by a client{' or the aggregator' * (len(graph) > clients)}",
        ),
    ):
        unit, scale = byte_scale(most := sizes.max(initial=1))
        colours = ListedColormap(matplotlib.colormaps[shade](np.linspace(0.2, 1, 64)))
        drawn.set(array=sizes / scale, cmap=colours, norm=Normalize(0, most / scale))
        figure.colorbar(drawn, ax=axes, label=f"{label} ({unit})", shrink=0.8, pad=0.01)
    return figure


def _thinning(links: int) -> float:
    return float(min(1, (60 / max(1, links)) ** 0.3))


def _draw_links(axes: Axes, places: Floats, edges: list[tuple[int, int]]) -> LineCollection:
    ends = [(places[one], places[other]) for one, other in edges]
    lines = LineCollection(ends, zorder=1, rasterized=len(edges) > _MOST_AS_VECTORS)
    axes.add_collection(lines)
    return lines


def _draw_nodes(axes: Axes, graph: Graph, places: Floats) -> PathCollection:
    size = min(170, 5_000 / len(graph) ** 0.9)
    is_many = len(graph) > _MOST_AS_VECTORS
    dots = axes.scatter(
        places[:, 0], places[:, 1], s=size, ec="white", lw=size / 170, rasterized=is_many
    )
    if len(graph) <= _MOST_LABELLED:
        backing = {"fc": "white", "alpha": 0.8, "lw": 0, "pad": 0.6}
        for name, (x, y) in zip(names_in(graph), places, strict=True):
            label = axes.annotate(plain(name)[:24], (x, y), (0, 10), textcoords="offset points")
            label.set(size=8, ha="center", bbox=backing)
    axes.margins(0.06)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_axis_off()
    return dots
