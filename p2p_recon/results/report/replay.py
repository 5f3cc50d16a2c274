"""What the replay in report.html shows, as the tables that templates/replay.js reads.

Each table has a limit, which keeps the page under 10 MB. What is left out is said in a note.
"""

import base64
import itertools
import math
from typing import Any

import networkx as nx
import numpy as np

from p2p_recon.core.arrays import Columns, Floats
from p2p_recon.core.units import counted, text_of
from p2p_recon.engine.ascent import CLIENT_COLUMNS
from p2p_recon.network.topology import names_in
from p2p_recon.results.record import Record
from p2p_recon.results.report.graph import layout
from p2p_recon.results.report.summary import printable
from p2p_recon.results.trace_files import read_messages
from p2p_recon.results.uptime import absences, uptimes

MAX_CLIENTS, MAX_MESSAGES, MAX_SCORES = 1000, 100_000, 36_000
MAX_KNOWLEDGE, MAX_SPANS, _MAX_NAME = 80_000, 25_000, 60
_TABLES = ("positions", "links", "absences", "scores", "knowledge", "messages")


class Replay:
    """A replay holds some of a run's peers, which its tables number from 0."""

    def __init__(self, record: Record) -> None:
        self._record, self.notes = record, list[str]()
        self.peers = self._chosen_peers()
        self._number = np.full(len(record.graph) + 1, -1)  # The last stands for a broadcast's -1.
        self._number[self.peers] = np.arange(len(self.peers))
        self.graph = nx.relabel_nodes(
            record.graph.subgraph(self.peers), dict(zip(self.peers, itertools.count()))
        )
        self.classes: list[str] = []
        self.labels: dict[str, list[str]] = {"fate": [], "kind": []}
        self.positions, self.links, self.absences = self._positions(), self._links(), self._away()
        self.scores, self.knowledge = self._scores(), self._knowledge()
        self.messages = self._messages()

    def _chosen_peers(self) -> list[int]:
        """Of too many clients, take a piece of the graph that hangs together."""
        graph = self._record.graph.to_undirected(as_view=True)
        clients = self._record.summary["clients"]
        if clients <= MAX_CLIENTS:
            return list(range(len(graph)))
        self.notes.append(
            f"Of {clients:,} clients, this shows the {MAX_CLIENTS:,} nearest to the first, and the "
            "links and messages among them."
        )
        near = (peer for layer in nx.bfs_layers(graph, 0) for peer in layer)
        chosen = dict.fromkeys(itertools.islice(near, MAX_CLIENTS + len(graph) - clients))
        others = (peer for peer in range(clients) if peer not in chosen)
        return sorted([*chosen, *itertools.islice(others, max(0, MAX_CLIENTS - len(chosen)))])

    def _positions(self) -> Columns:
        """Give each peer one place, or several if it moves."""
        tracks = nx.get_node_attributes(self.graph, "track")
        if len(tracks) < len(self.graph):
            tracks = {peer: [[0, *place]] for peer, place in enumerate(layout(self.graph))}
        rows = np.array([[peer, *row] for peer in sorted(tracks) for row in tracks[peer]])
        rows = rows.reshape(-1, 4)
        places: Floats = rows[:, 2:] - rows[:, 2:].min(axis=0)
        x, y = (places / (places.max() or 1)).astype(np.float32).T
        return {"peer": rows[:, 0].astype(np.uint16), "time": rows[:, 1], "x": x, "y": y}

    def _links(self) -> Columns:
        edges = [(self.peers[one], self.peers[other]) for one, other in sorted(self.graph.edges)]
        spans = zip(edges, uptimes(self._record, edges), strict=True)
        rows = self._some([(*ends, *span) for ends, own in spans for span in own], 4, "contact")
        one, other = self._number[rows[:, :2].astype(int)].astype(np.uint16).T
        return {"one": one, "other": other, "start": rows[:, 2], "end": rows[:, 3]}

    def _away(self) -> Columns:
        spans = ((self._number[peer], own) for peer, own in absences(self._record).items())
        found = [(peer, *span) for peer, own in spans if peer >= 0 for span in own]
        rows = self._some(found, 3, "absence")
        return {"peer": rows[:, 0].astype(np.uint16), "start": rows[:, 1], "end": rows[:, 2]}

    def _some(self, rows: list[Any], width: int, noun: str) -> Floats:
        if (step := math.ceil(len(rows) / MAX_SPANS)) > 1:
            self.notes.append(f"Of {counted(len(rows), noun)}, one in {step:,} is drawn.")
        return np.array(rows[:: step or 1], np.float64).reshape(-1, width)

    def _scores(self) -> Columns:
        table, worded = self._record.clients, self._record.measure.worded
        is_shown = self._number[table["client"].astype(int)] >= 0
        times = np.unique(table["time"])
        if (step := math.ceil(is_shown.sum() / MAX_SCORES)) > 1:
            self.notes.append(worded(f"Clients' accuracies are from one evaluation in {step:,}."))
            is_shown &= np.isin(table["time"], times[::-step])
        metrics = self._record.metrics
        if (metrics["clients_evaluated"] < metrics["clients_running"]).any():
            self.notes.append(
                "Only a sample of the clients was tested each time, so a client keeps its last "
                f"{self._record.measure.name}, or has none. evaluation.sample: all tests them all."
            )
        columns = {name: table[name][is_shown].astype(np.float64) for name in CLIENT_COLUMNS}
        columns["peer"] = self._number[columns.pop("client").astype(int)].astype(np.uint16)
        columns["classes"] = columns["classes"].astype(np.float32)
        if not self._record.has_classes:
            del columns["classes"]
        return columns

    def _knowledge(self) -> Columns:
        table, has_classes = self._record.knowledge, self._record.has_classes
        if not table:
            shown = "messages and classes" if has_classes else "messages"
            self.notes.append(f"With evaluation.trace: true, {shown} are shown too.")
        if not (table and has_classes):
            return {}
        is_shown = self._number[table["client"].astype(int)] >= 0
        names, labels = np.unique(table["class"][is_shown], return_inverse=True)
        count = int((np.bincount(labels).cumsum() <= MAX_KNOWLEDGE).sum())
        if count < len(names):
            self.notes.append(f"Of {len(names):,} classes, the first {count:,} can be followed.")
        self.classes = list(map(_name, names[:count].tolist()))
        rows = np.flatnonzero(is_shown)[labels < count]
        return {
            "time": table["time"][rows].astype(np.float64),
            "peer": self._number[table["client"][rows].astype(int)].astype(np.uint16),
            "label": labels[labels < count].astype(np.uint32),
            "known": (table["event"][rows] != "forgot").astype(np.uint8),
        }

    def _messages(self) -> Columns:
        if not (trace := self._record.summary["trace"]) or not trace["messages"]:
            return {}
        if (step := math.ceil(trace["messages"] / MAX_MESSAGES)) > 1:
            self.notes.append(f"Of {trace['messages']:,} messages, one in {step:,} is shown.")
        table = read_messages(self._record, step)
        if not len(table.get("sent", ())):
            return {}
        sender, receiver = self._number[table["sender"]], self._number[table["receiver"]]
        receiver = np.where(table["receiver"] < 0, sender, receiver)
        rows = (sender >= 0) & (receiver >= 0)
        columns = {name: table[name][rows] for name in ("sent", "arrived")}
        for name in self.labels:
            labels, numbers = np.unique(table[name][rows], return_inverse=True)
            self.labels[name] = [_name(label.replace("_", " ")) for label in labels.tolist()]
            columns[name] = numbers.astype(np.min_scalar_type(len(labels)))
        return columns | {
            "sender": sender[rows].astype(np.uint16),
            "receiver": receiver[rows].astype(np.uint16),
            "bytes": table["bytes"][rows].astype(np.uint32),
        }

    def document(self) -> dict[str, Any]:
        """Return all of it as plain data."""
        summary, metrics = self._record.summary, self._record.metrics
        names = names_in(self._record.graph)
        rows = np.unique(np.linspace(0, len(metrics["time"]) - 1, 1000).round().astype(int))
        curve = {name: metrics[f"accuracy_{name}"] for name in ("mean", "pooled", "isolated")}
        curve["time"] = metrics["time"]
        tables = {"curve": {name: column[rows].astype(float) for name, column in curve.items()}}
        tables |= {name: getattr(self, name) for name in _TABLES}
        tables["scores"] = {
            "score" if name == "accuracy" else name: column for name, column in self.scores.items()
        }
        measure = self._record.measure
        return {
            "measure": {
                "name": measure.name,
                "title": measure.title,
                "percent": measure.is_percent,
            },
            "end": summary["time"],
            "names": [_name(names[peer]) for peer in self.peers],
            "clients": sum(peer < summary["clients"] for peer in self.peers),
            "classes": self.classes,
            "labels": self.labels,
            "faults": summary["faults"],
            "tables": {name: _packed(table) for name, table in tables.items()},
        }


def _name(name: object) -> str:
    return printable(text_of(name))[:_MAX_NAME]


def _packed(table: Columns) -> dict[str, list[str]]:
    packed = {}
    for name, column in table.items():
        content = column.astype(column.dtype.newbyteorder("<")).tobytes()
        packed[name] = [column.dtype.name, base64.b64encode(content).decode()]
    return packed
