"""How a Host evaluates its peers."""

import math
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.learner import BaseLearner, Knowledge
from p2p_recon.core.peer import Peer
from p2p_recon.core.scoring import ClientView, Metric, MetricSetup, Score
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.engine.host_spec import HostSpec
from p2p_recon.engine.scorer import Scorer
from p2p_recon.engine.slot import PeerSlot, numbers_of
from p2p_recon.engine.trace import Tracer
from p2p_recon.scenario.options import Chosen


class PartialMetrics(NamedTuple):
    time_us: int
    bytes_sent: int
    running: int
    scores: dict[int, Score]
    holders: Floats
    """This counts, per field class, the evaluated clients that have heard of it."""
    held: Floats
    """This sums, per field class, the evaluated clients' counts of examples."""
    aggregator: Score | None
    seconds: float
    measures: dict[int, list[dict[str, float]]]
    """This holds what each metric gave for each evaluated client."""
    counters: list[tuple[str, float]]
    of_fleet: Sequence[Any] | None = None
    """This is what `Scorer.fleet_part` gave."""
    clients: Mapping[int, Sequence[int]] = {}
    """These are each evaluated client's bytes sent, bytes received and number of classes."""


def metrics_of(chosen: Iterable[Chosen], classes: int, scorer: Scorer) -> list[Metric]:
    return [
        each.kind(MetricSetup(classes, scorer.exam.test.test_set.labels, each.options))
        for each in chosen
    ]


class Evaluator(Stateful):
    _times_us: Saved[deque[int]]

    def __init__(
        self, spec: HostSpec, slots: dict[int, PeerSlot], scorer: Scorer, tracer: Tracer | None
    ) -> None:
        self._tracer = tracer
        self._scorer, self._samples, self._classes = scorer, spec.samples, spec.classes
        self._new_metrics = partial(metrics_of, spec.metrics, self._classes, scorer)
        self._metrics = self._new_metrics()
        self._metrics_from_us = scorer.exam.start_us if scorer else 0  # A fault check has none.
        self._counted = [slot for slot in slots.values() if _charts_counters(slot)]
        self._clients = {address: slot for address, slot in slots.items() if slot.spec.is_client}
        self._aggregators = [
            slot
            for slot in slots.values()
            if not slot.spec.is_client and slot.learner.has_classifier
        ]
        self._stoppable = [
            slot for slot in self._clients.values() if slot.spec.stops or not slot.spec.is_evaluated
        ]
        self._times_us = deque(spec.evaluations_us)
        self._done: deque[PartialMetrics] = deque()

    @property
    def next_us(self) -> float:
        return self._times_us[0] if self._times_us else math.inf

    def catch_up(self, time_us: int, bytes_sent: int) -> None:
        """Make the evaluations due before this time. They can wait, as only events change peers."""
        while self.next_us < time_us:
            due_us, clients = self._times_us.popleft(), self._clients.keys()
            chosen = clients & self._samples[due_us] if self._samples else clients
            self._evaluate(due_us, bytes_sent, chosen)

    def take_metrics(self) -> list[PartialMetrics]:
        """Hand over the finished evaluations. This is safe while another thread evaluates."""
        return [self._done.popleft() for _ in range(len(self._done))]

    def finish(self, end_us: int, bytes_sent: int) -> dict[int, Knowledge]:
        """Evaluate every client, and return their tables."""
        self.catch_up(end_us, bytes_sent)
        return self._evaluate(end_us, bytes_sent, self._clients)

    def _evaluate(self, time_us: int, sent: int, chosen: Collection[int]) -> dict[int, Knowledge]:
        started = time.monotonic()
        self._scorer.exam.move_to(time_us)
        if self._scorer.exam.start_us != self._metrics_from_us:  # The right answers have changed.
            self._metrics, self._metrics_from_us = self._new_metrics(), self._scorer.exam.start_us
        for slot in (*map(self._clients.__getitem__, chosen), *self._aggregators):
            slot.expire(time_us)
            if self._tracer:
                self._tracer.note_expiry(slot, time_us)
        known = self._scorer.distinct(self._clients[client].knowledge() for client in chosen)
        tables = dict(zip(chosen, known, strict=True))
        scores, measures, (holders, held) = {}, {}, np.zeros((2, self._classes))
        slots = {each: slot for each in tables if (slot := self._clients[each]).is_evaluated}
        clients = [(slot.learner, tables[address]) for address, slot in slots.items()]
        found = self._scorer.scores(clients, time_us, with_answers=bool(self._metrics))
        for (address, slot), (score, predictions) in zip(slots.items(), found, strict=True):
            scores[address], table = score, tables[address]
            holders[table.classes] += 1
            held[table.classes] += table.counts
            if predictions is not None:
                view = ClientView(time_us, address, table, predictions, slot.peer, slot.learner)
                measures[address] = [
                    numbers_of(each.measure(view), each, "measure") for each in self._metrics
                ]
        aggregator = None
        for slot in (each for each in self._aggregators if each.is_running):
            alone = [(slot.learner, slot.knowledge())]
            aggregator, _ = next(self._scorer.scores(alone, time_us, with_answers=False))
        counters = []
        for slot in self._counted:
            with suppress(Exception):  # A counter may have no value until the end, as a ratio has.
                counters += slot.counters()
        running = len(self._clients) - sum(not slot.is_evaluated for slot in self._stoppable)
        of_fleet = self._scorer.fleet_part([slots[address] for address in sorted(slots)], time_us)
        part = PartialMetrics(
            time_us,
            sent,
            running,
            scores,
            holders,
            held,
            aggregator,
            time.monotonic() - started,
            measures,
            counters,
            of_fleet,
            {address: _totals(slot, tables[address]) for address, slot in slots.items()},
        )
        self._done.append(part)
        return tables


def _totals(slot: PeerSlot, table: Knowledge) -> tuple[int, int, int]:
    sent = sum(link.bytes_sent for link in slot.outgoing.values())
    return sent, sum(slot.bytes_from.values()), int(np.count_nonzero(table.counts))


def _charts_counters(slot: PeerSlot) -> bool:
    owners = (slot.spec.kind, Peer), (type(slot.learner), BaseLearner)
    return any(kind.charts_counters and kind.counters is not base.counters for kind, base in owners)
