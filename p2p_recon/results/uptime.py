"""When a finished run's peers and links were up, from its graph and its faults."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import yaml

from p2p_recon.core.units import FOREVER, SECOND_US
from p2p_recon.network.link import ALWAYS, Span, union, without
from p2p_recon.results.record import Record, rows_of
from p2p_recon.scenario.faults import AGGREGATOR

Spans: TypeAlias = list[tuple[float, float]]
"""These spans are in seconds. One that never ends has infinity for its end."""
_ABSENCES = ("offline", "crash", "join", "churn")


def _span(start: float, end: float | None) -> Span:
    end_us = FOREVER if end is None or math.isnan(end) else round(end * SECOND_US)
    return round(start * SECOND_US), end_us


def _in_seconds(spans: Iterable[Span]) -> Spans:
    return [
        (start / SECOND_US, math.inf if end == FOREVER else end / SECOND_US) for start, end in spans
    ]


def _absences(record: Record) -> defaultdict[int, list[Span]]:
    found = defaultdict(list)
    for kind, peer, start, end in rows_of(record.faults, "kind", "client", "start", "end"):
        if kind in _ABSENCES:
            found[peer].append(_span(start, end))
    return found


def absences(record: Record) -> dict[int, Spans]:
    """Return when each peer was down or offline."""
    return {peer: _in_seconds(union(spans)) for peer, spans in _absences(record).items()}


def stops(record: Record) -> dict[int, list[tuple[float, bool]]]:
    """Return when each peer crashed, and whether it lost its memory then."""
    faults = yaml.safe_load(record.scenario_text).get("faults") or []
    if len(record.graph) == record.summary["clients"]:
        # faults.csv doesn't number the faults of an aggregator that the run doesn't have.
        faults = [fault for fault in faults if fault.get("clients") != AGGREGATOR]
    found = defaultdict(list)
    for fault, peer, start in rows_of(record.faults, "fault", "client", "start"):
        if memory := faults[fault].get("memory"):
            found[peer].append((start, memory == "lost"))
    return found


def uptimes(record: Record, links: Iterable[tuple[int, int]]) -> Iterator[Spans]:
    """Yield when each of these links could carry messages."""
    away = _absences(record)
    sides: defaultdict[tuple[int, Span], dict[int, float]] = defaultdict(dict)
    columns = "fault", "kind", "client", "start", "end", "side"
    for fault, kind, peer, start, end, side in rows_of(record.faults, *columns):
        if kind == "partition":
            sides[fault, _span(start, end)][peer] = side
    for one, other in links:
        contacts = record.graph[one][other].get("contacts")
        spans = ALWAYS if contacts is None else tuple(_span(*each) for each in contacts)
        cuts = [span for (_, span), side in sides.items() if side[one] != side[other]]
        yield _in_seconds(without(spans, away[one] + away[other] + cuts))
