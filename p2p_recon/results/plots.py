"""The figures of a run, as SVG."""

import io

import matplotlib
import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from p2p_recon.arrays import Floats
from p2p_recon.plan import Plan
from p2p_recon.results.ascent import Point
from p2p_recon.scenario.units import byte_scale

_FLEET, _POOLED, _ISOLATED, _AGGREGATOR = "#0072b2", "#222222", "#d55e00", "#e69f00"
MAX_DRAWN_CLIENTS = 400
MAX_DRAWN_LINKS = 5_000
_MAX_LABELLED_CLIENTS = 40
_MAX_ON_A_CIRCLE = 12


def ascent_figure(points: list[Point], protocol: str, title: str) -> str:
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    by_time, by_bytes = figure.subplots(1, 2, sharey=True)
    _draw_ascent(by_time, np.array([point.time for point in points]), points, protocol)
    by_time.set_xlabel("Simulated time (s)")
    by_time.set_ylabel("Accuracy on the classes seen so far")
    by_time.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{round(100 * share, 2):g}%"))
    sent = np.array([point.bytes_per_client for point in points])
    unit, scale = byte_scale(sent[-1])
    by_bytes.set_xlabel(f"Bytes sent a client ({unit})")
    if sent[-1]:
        _draw_ascent(by_bytes, sent / scale, points, protocol)
    else:
        by_bytes.set_axis_off()
        by_bytes.text(0.5, 0.5, "No bytes were sent", ha="center", transform=by_bytes.transAxes)
    handles, labels = by_time.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(title, parse_math=False)
    return _as_svg(figure)


def _draw_ascent(axes: Axes, x: Floats, points: list[Point], protocol: str) -> None:
    column = dict(zip(Point._fields, np.array(points).T, strict=True))
    axes.plot(x, column["accuracy_mean"], "o-", color=_FLEET, ms=3.5, label=f"{protocol}: mean")
    worst, best = column["accuracy_min"], column["accuracy_max"]
    axes.fill_between(x, worst, best, color=_FLEET, alpha=0.18, lw=0, label="worst to best client")
    marker = "_" if len(points) == 1 else ""
    axes.plot(x, column["accuracy_pooled"], f"{marker}--", color=_POOLED, lw=1.2, label="pooled")
    axes.plot(x, column["accuracy_isolated"], f"{marker}:", color=_ISOLATED, lw=2, label="isolated")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def graph_figure(plan: Plan) -> str | None:
    """None for a graph too large to read."""
    graph = plan.graph
    if plan.clients > MAX_DRAWN_CLIENTS or graph.number_of_edges() > MAX_DRAWN_LINKS:
        return None
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.subplots()
    places = nx.get_node_attributes(graph, "pos")
    if not places:
        ring = nx.circular_layout(nx.empty_graph(plan.clients))
        places = {**ring, plan.aggregator: (0.0, 0.0)} if plan.aggregator else ring
        if plan.clients > _MAX_ON_A_CIRCLE and nx.is_connected(graph) and not plan.aggregator:
            places = nx.spring_layout(graph, pos=ring, iterations=200, seed=0)
    links = [(places[one], places[other]) for one, other in graph.edges]
    axes.add_collection(LineCollection(links, colors="#999999", linewidths=0.9, zorder=1))
    is_labelled = plan.clients <= _MAX_LABELLED_CLIENTS
    x, y = np.array([places[client] for client in range(plan.clients)]).T
    axes.scatter(x, y, s=260 if is_labelled else 25, color=_FLEET, label="client")
    for client in range(plan.clients if is_labelled else 0):
        axes.text(
            x[client],
            y[client],
            str(client),
            color="white",
            ha="center",
            va="center_baseline",
            size=9,
        )
    if plan.aggregator:
        axes.scatter([0], [0], s=260, marker="s", color=_AGGREGATOR, label="aggregator")
        figure.legend(loc="outside lower center", ncols=2, frameon=False, markerscale=0.6)
    axes.margins(0.08)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_axis_off()
    return _as_svg(figure)


def _as_svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "p2p-recon"}):
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
