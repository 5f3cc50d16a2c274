"""This module turns a scenario's faults into the times at which peers and links fail."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from p2p_recon.core.errors import InputError
from p2p_recon.core.streams import Stream
from p2p_recon.core.units import FOREVER, parse_fraction, text_of
from p2p_recon.network.link import Span, last_change_us, union, without
from p2p_recon.network.topology import Topology, even_blocks, no_such_client
from p2p_recon.scenario.faults import AGGREGATOR, EVERYONE, MISCONDUCT, Fault

MAX_ABSENCES = 1_000_000


class Stop(NamedTuple):
    start_us: int
    end_us: int
    loses_memory: bool


class Slowdown(NamedTuple):
    start_us: int
    end_us: int
    factor: float


class Garbling(NamedTuple):
    start_us: int
    end_us: int
    share: float


class PlannedFault(NamedTuple):
    """A planned fault is a fault of the scenario with its peers and times drawn."""

    fault: Fault
    span: Span
    spans_of: dict[int, list[Span]]
    """The fault holds in these spans for each peer that it touches. A partition has none."""
    side_of: dict[int, int]
    """A partition puts each peer on a side. Peers that aren't listed share one more side."""


class FaultSchedule:
    """A fault schedule holds all of a run's faults, drawn from its seed before the run starts."""

    def __init__(
        self, faults: tuple[Fault, ...], topology: Topology, seed: int, last_mission_us: int
    ) -> None:
        self.faults: list[PlannedFault] = []
        self.notes: list[str] = []
        for number, fault in enumerate(faults):
            key = f"faults.{number}"
            if fault.clients == AGGREGATOR and topology.aggregator is None:
                self.notes.append(f"{key} is left out: this protocol has no aggregator")
            else:
                rng = Stream(seed, "fault", number)
                self.faults.append(_plan_fault(fault, key, topology, rng, last_mission_us))
            if fault.kind == "churn" and not fault.until_us and fault.at_us >= last_mission_us:
                cause = "with no until, churn ends with the missions"
                self.notes.append(f"{key} does nothing: {cause}")
        self._partitions = [each for each in self.faults if each.fault.kind == "partition"]
        self._outages: defaultdict[int, list[Span]] = defaultdict(list)
        self.slowdowns: dict[int, list[Slowdown]] = {}
        stops: defaultdict[int, list[Stop]] = defaultdict(list)
        self.garblings: dict[int, list[Garbling]] = {}
        self.other_backbones: set[int] = set()
        faulty: set[int] = set()
        for fault, _, spans_of, _ in self.faults:
            for peer, spans in spans_of.items():
                if fault.kind == "garbled_messages":
                    garbling = Garbling(*spans[0], fault.share or 0)
                    self.garblings.setdefault(peer, []).append(garbling)
                if fault.kind == "other_backbone":
                    self.other_backbones.add(peer)
                if fault.kind in MISCONDUCT:
                    faulty.add(peer)
                elif fault.factor is not None:
                    self.slowdowns.setdefault(peer, []).append(Slowdown(*spans[0], fault.factor))
                else:
                    self._outages[peer] += spans
                    if fault.memory or fault.kind == "join":
                        stops[peer] += [Stop(*span, fault.memory == "lost") for span in spans]
        self.stops = {peer: _joined(each) for peer, each in stops.items()}
        self.faulty = faulty - {topology.aggregator}
        self.unevaluated = self.faulty if len(self.faulty) < len(topology.names) else set()
        """Accuracy leaves these faulty clients out, unless every client is faulty."""

    @property
    def last_change_us(self) -> int:
        spans = (each.span for each in self.faults if each.fault.kind not in MISCONDUCT)
        return last_change_us(spans)

    def uptime(self, source: int, target: int, contacts: tuple[Span, ...]) -> tuple[Span, ...]:
        """Return what the faults leave of a link's contacts."""
        gaps = [*self._outages.get(source, ()), *self._outages.get(target, ())]
        for _, span, _, side_of in self._partitions:
            if side_of.get(source) != side_of.get(target):
                gaps.append(span)
        return without(contacts, gaps)

    def is_running(self, peer: int, time_us: int) -> bool:
        return not any(start <= time_us < end for start, end, _ in self.stops.get(peer, ()))

    def runs_from_us(self, peer: int, time_us: int) -> int:
        """Return the first moment from a time on at which a peer runs, which may be FOREVER."""
        stops = self.stops.get(peer, ())
        return next((end for start, end, _ in stops if start <= time_us < end), time_us)

    def starts_us(self, peer: int, time_us: int) -> list[int]:
        """Say when to give a peer something of this time: once it runs, and after each wipe."""
        wiped = (end for _, end, wipes in self.stops.get(peer, ()) if wipes and time_us < end)
        return sorted({self.runs_from_us(peer, time_us), *wiped} - {FOREVER})

    def absences_after(self, peer: int, time_us: int) -> list[Span]:
        """List the spans in which a peer is offline or down, less those that are over by a time."""
        return [span for span in self._outages.get(peer, ()) if time_us < span[1]]

    def is_evaluated(self, peer: int, time_us: int) -> bool:
        return peer not in self.unevaluated and self.is_running(peer, time_us)

    def remembers_from_us(self, peer: int, time_us: int) -> int:
        stops = self.stops.get(peer, ())
        return max((start for start, _, wipes in stops if wipes and start <= time_us), default=0)


def _joined(stops: list[Stop]) -> list[Stop]:
    """Join overlapping stops into one, which loses the memory if any of them does."""
    wipes_us = np.sort([stop.start_us for stop in stops if stop.loses_memory])
    spans = union(stop[:2] for stop in stops)
    return [Stop(*span, bool(np.ptp(np.searchsorted(wipes_us, span)))) for span in spans]


def _plan_fault(
    fault: Fault, key: str, topology: Topology, rng: Stream, last_mission_us: int
) -> PlannedFault:
    span = fault.at_us, fault.until_us or FOREVER
    if fault.groups is not None:
        return PlannedFault(fault, span, {}, _sides(fault.groups, f"{key}.groups", topology))
    peers = chosen_peers(fault.clients or [], f"{key}.clients", topology, rng)
    if fault.kind == "join":
        span = 0, fault.at_us
    if fault.share is None or fault.downtime_us is None:
        return PlannedFault(fault, span, {peer: [span] for peer in peers}, {})
    span = fault.at_us, fault.until_us or max(fault.at_us, last_mission_us)
    if len(peers) * (span[1] - span[0]) * fault.share / fault.downtime_us > MAX_ABSENCES:
        cause = f"is so short that churn would pass the limit of {MAX_ABSENCES:,} absences"
        raise InputError(cause, key=f"{key}.downtime")
    absences = {peer: list(_churn(span, fault.share, fault.downtime_us, rng)) for peer in peers}
    return PlannedFault(fault, span, absences, {})


def _churn(span: Span, share: float, downtime_us: int, rng: Stream) -> Iterator[Span]:
    """Draw absences and stays of exponential length, with `share` away from the first moment."""
    (time_us, end_us), is_away = span, rng.chance(share)
    while time_us < end_us:
        mean_us = downtime_us if is_away else downtime_us * (1 - share) / share
        length_us = 1 + int(-mean_us * math.log(1 - rng.uniform()))
        if is_away:
            yield time_us, min(end_us, time_us + length_us)
        time_us, is_away = time_us + length_us, not is_away


def chosen_peers(clients: list[str] | str, key: str, topology: Topology, rng: Stream) -> list[int]:
    everyone = list(range(len(topology.names)))
    if clients == EVERYONE:
        return everyone
    if isinstance(clients, str) and clients != AGGREGATOR:
        wanted = math.ceil(round(parse_fraction(clients) * len(everyone), 6))
        return sorted(rng.take(everyone) for _ in range(wanted))
    return peers_named([clients] if isinstance(clients, str) else clients, key, topology)


def _sides(groups: list[list[str]] | int, key: str, topology: Topology) -> dict[int, int]:
    clients = len(topology.names)
    if isinstance(groups, int):
        blocks = even_blocks(clients, groups)
        blocks[0].append(clients)  # An aggregator stays with the first block.
    else:
        blocks = [peers_named(group, key, topology) for group in groups]
    side_of: dict[int, int] = {}
    for side, block in enumerate(blocks):
        for peer in block:
            if side_of.setdefault(peer, side) != side:
                raise InputError(f"'{topology.name_of(peer)}' is in two groups", key=key)
    return side_of


def peers_named(names: list[str], key: str, topology: Topology) -> list[int]:
    number_of = {text_of(name): number for number, name in enumerate(topology.names)}
    if len(number_of) < len(topology.names):
        alike = Counter(map(text_of, topology.names))
        for name in (name for name in names if alike[name] > 1):
            raise InputError(f"'{name}' could be any of {alike[name]} clients", key=key)
    if topology.aggregator is not None:
        number_of.setdefault(AGGREGATOR, topology.aggregator)
    for name in names:
        if name not in number_of and name != AGGREGATOR:
            raise no_such_client(name, topology.names, key)
    return sorted({number_of[name] for name in names if name in number_of})
