"""The test set, and how a Host evaluates its peers. Clients with equal tables are scored once."""

import math
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.learner import Learner
from p2p_recon.core.peer import Peer
from p2p_recon.core.plugins import is_built_in
from p2p_recon.core.scoring import (
    UNKNOWN,
    Answers,
    ClientView,
    Logits,
    Metric,
    MetricSetup,
    Queries,
    Score,
    mean_of_defined,
)
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.engine.slot import HostSpec, PeerSlot, numbers_of
from p2p_recon.families.prototypes.table import Prototypes
from p2p_recon.families.sgd.interface import GradientLearner, WeightSpread
from p2p_recon.scenario.plugins import Chosen


class TestSums(NamedTuple):
    """These are sums over each class's test examples. With domains there is a row per domain."""

    hits: Floats
    losses: Floats | None = None
    predictions: Integers | None = None
    answered: Integers = np.empty(0, np.int64)
    """These classes have logits. The other classes' `losses` mean nothing."""


class TestSet:
    """This holds the labelled test examples, and turns a client's answers into its score."""

    def __init__(
        self,
        queries: Queries,
        labels: Integers,
        first_seen_us: Floats,
        *,
        wants_loss: bool = False,
        domains: int = 0,
    ) -> None:
        """Set up. `first_seen_us` is when anyone first sees each field class, or infinity."""
        self.queries, self._wants_loss = queries, wants_loss
        self.head = queries.head
        self.labels, self._first_seen_us = labels, first_seen_us
        self._classes = max(len(first_seen_us), labels.max(initial=-1) + 1)
        self._base = np.arange(len(first_seen_us), self._classes)
        self._cells, self._shape = labels, [self._classes]
        if queries.domains is not None:
            self._cells, self._shape = (
                labels + self._classes * queries.domains,
                [domains, self._classes],
            )
        self._sizes = self._sums(np.ones(len(labels)))

    def _sums(self, values: NDArray[Any]) -> Floats:
        sums = np.bincount(self._cells, values, math.prod(self._shape))
        return sums.astype(np.float64).reshape(self._shape)

    def prepare(self, tables: Collection[Prototypes]) -> None:
        """Let the head do shared work once, so that scoring these tables is quicker."""
        self.head.prepare(tables)

    def mark(self, answers: Answers) -> TestSums:
        if isinstance(answers, Logits):
            return self._mark_logits(answers)
        knows_nothing = self._wants_loss and (answers == UNKNOWN).all()
        losses = np.zeros(self._shape) if knows_nothing else None
        return TestSums(self._sums(answers == self.labels), losses, answers)

    def mark_table(self, table: Prototypes) -> TestSums:
        return self.mark(self.queries.classify(table))

    def _mark_logits(self, logits: Logits) -> TestSums:
        classes, values = logits
        if not self._base.size:  # A trained network still has outputs for the base classes.
            is_field = classes < len(self._first_seen_us)
            classes, values = classes[is_field], values[:, is_field]
        if not classes.size:
            return self.mark(np.full(len(self.labels), UNKNOWN))
        best = classes[values.argmax(axis=1)]
        if not self._wants_loss:
            return self.mark(best)
        values = values - values.max(axis=1, keepdims=True)
        columns = np.zeros(max(self._classes, classes.max() + 1), dtype=np.intp)
        columns[classes] = np.arange(len(classes))
        of_truth = values[np.arange(len(values)), columns[self.labels]]
        losses = np.log(np.exp(values).sum(axis=1)) - of_truth
        return TestSums(self._sums(best == self.labels), self._sums(losses), best, classes)

    def score(self, marks: TestSums, time_us: int, known: Integers | None = None) -> Score:
        seen, hits = (self._first_seen_us <= time_us).nonzero()[0], marks.hits
        on_known = loss = math.nan
        if known is not None:
            known = known[self._first_seen_us[known] <= time_us]  # `upper` knows them all.
            on_known, loss = self._share(hits, known), self._loss(marks, seen, known)
        by_domain = tuple(self._shares(hits, seen)) if hits.ndim > 1 else ()
        base, field = self._share(hits, self._base), self._share(hits, seen)
        return Score(base, field, on_known, loss, by_domain=by_domain)

    def _loss(self, marks: TestSums, seen: Integers, known: Integers) -> float:
        """Return the cross-entropy on the rows that the accuracy covers, weighted as that is.

        Of K classes, each one without a logit gets the chance 1/K, and the others share the rest.
        """
        if marks.losses is None:
            return math.nan
        count = max(1, len(np.union1d(marks.answered, np.append(seen, self._base))))
        kept_share = max(1, len(marks.answered)) / count
        losses = np.where(
            np.isin(np.arange(self._classes), marks.answered),
            marks.losses - self._sizes * math.log(kept_share),
            self._sizes * math.log(count),
        )
        return mean_of_defined(self._share(losses, self._base), self._share(losses, seen))

    def _share(self, sums: Floats, classes: Integers) -> float:
        """Return the mean per example of these classes, counting each domain the same."""
        return mean_of_defined(*self._shares(sums, classes))

    def _shares(self, sums: Floats, classes: Integers) -> list[float]:
        totals, sizes = (
            np.atleast_2d(each)[:, classes].sum(axis=1).tolist() for each in (sums, self._sizes)
        )
        return [
            total / size if size else math.nan for total, size in zip(totals, sizes, strict=True)
        ]


class PartialMetrics(NamedTuple):
    """This is one Host's part of one evaluation."""

    time_us: int
    bytes_sent: int
    running: int
    scores: dict[int, Score]
    """These are the scores of the running clients that were evaluated."""
    holders: Floats
    """This counts, per field class, the evaluated clients that have heard of it."""
    held: Floats
    """This sums, per field class, the evaluated clients' counts of examples."""
    aggregator: Score | None
    seconds: float
    measures: dict[int, list[dict[str, float]]]
    """This holds what each metric gave for each evaluated client."""
    counters: list[tuple[str, float]]
    """These are the counters of every peer, if a user's class gives any."""
    weights: WeightSpread | None = None
    """In gossip SGD, this says how far apart the evaluated clients' weights are."""
    clients: Mapping[int, Sequence[int]] = {}
    """These are each evaluated client's bytes sent, bytes received and number of classes."""


def metrics_of(chosen: Iterable[Chosen], classes: int, test_set: TestSet) -> list[Metric]:
    return [each.kind(MetricSetup(classes, test_set.labels, each.options)) for each in chosen]


class Evaluator(Stateful):
    """This makes one Host's part of each planned evaluation."""

    _times_us: Saved[deque[int]]

    def __init__(self, spec: HostSpec, slots: dict[int, PeerSlot], test_set: TestSet) -> None:
        self._test_set, self._samples = test_set, spec.samples
        self._classes = spec.learner_setup.classes
        self._metrics = metrics_of(spec.metrics, self._classes, test_set)
        self._asks_the_head = spec.learner.predict is Learner.predict and all(
            peer.kind.predictor is Peer.predictor for peer in spec.peers
        )
        self._has_weights = issubclass(spec.learner, GradientLearner)
        self._counted = [
            slot
            for slot in slots.values()
            if not (is_built_in(slot.spec.kind) and is_built_in(spec.learner))
        ]
        self._clients = {at: slot for at, slot in slots.items() if slot.spec.is_client}
        self._aggregators = [slot for slot in slots.values() if not slot.spec.is_client]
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
            due_us, started = self._times_us.popleft(), time.monotonic()
            chosen = self._clients.keys() & self._samples[due_us] if self._samples else None
            tables = self._tables(self._clients if chosen is None else chosen)
            self._done.append(self._evaluate(due_us, bytes_sent, tables, started))

    def take_metrics(self) -> list[PartialMetrics]:
        """Hand over the finished evaluations. This is safe while another thread evaluates."""
        return [self._done.popleft() for _ in range(len(self._done))]

    def finish(self, end_us: int, bytes_sent: int) -> dict[int, Prototypes]:
        """Evaluate every client, and return their tables."""
        self.catch_up(end_us, bytes_sent)
        started, tables = time.monotonic(), self._tables(self._clients)
        self._done.append(self._evaluate(end_us, bytes_sent, tables, started))
        return tables

    def _tables(self, clients: Iterable[int]) -> dict[int, Prototypes]:
        """Return clients' tables. Equal ones are one object, even after they are pickled."""
        distinct: dict[bytes, Prototypes] = {}
        tables = {}
        for address in clients:
            table = self._clients[address].prototypes()
            tables[address] = distinct.setdefault(_digest(table), table)
        return tables

    def _evaluate(
        self, time_us: int, bytes_sent: int, tables: dict[int, Prototypes], started: float
    ) -> PartialMetrics:
        scores, measures, (holders, held) = {}, {}, np.zeros((2, self._classes))
        scored: dict[Prototypes, tuple[Score, Any]] = {}
        if self._asks_the_head:
            self._test_set.prepare(dict.fromkeys(tables.values()))
        for address, table in tables.items():
            if (slot := self._clients[address]).is_evaluated:
                holders[table.classes] += 1
                held[table.classes] += table.counts
                if table not in scored or not self._asks_the_head:
                    scored[table] = self._score(slot, table, time_us)
                scores[address], predictions = scored[table]
                if self._metrics:
                    view = ClientView(time_us, address, table, predictions, slot.peer, slot.learner)
                    measures[address] = [
                        numbers_of(at.measure(view), at, "measure") for at in self._metrics
                    ]
        aggregator = None
        for slot in (each for each in self._aggregators if each.is_running):
            aggregator, _ = self._score(slot, slot.prototypes(), time_us)
        counters = []
        for slot in self._counted:
            with suppress(Exception):  # A counter may have no value until the end, as a ratio has.
                counters += slot.counters()
        running = len(self._clients) - sum(not slot.is_evaluated for slot in self._stoppable)
        weights = self._weight_spread(sorted(scores)) if self._has_weights else None
        seconds = time.monotonic() - started
        return PartialMetrics(
            time_us,
            bytes_sent,
            running,
            scores,
            holders,
            held,
            aggregator,
            seconds,
            measures,
            counters,
            weights,
            {at: self._totals(self._clients[at], tables[at]) for at in scores},
        )

    def _weight_spread(self, clients: list[int]) -> WeightSpread:
        learners = [cast(GradientLearner, self._clients[client].learner) for client in clients]
        spread = WeightSpread.of([each.weights[: sum(each.sizes)] for each in learners])
        return spread._replace(diverged=sum(each.has_diverged() for each in learners))

    @staticmethod
    def _totals(slot: PeerSlot, table: Prototypes) -> tuple[int, int, int]:
        sent = sum(link.bytes_sent for link in slot.outgoing.values())
        return sent, sum(slot.bytes_from.values()), int(np.count_nonzero(table.counts))

    def _score(self, slot: PeerSlot, table: Prototypes, time_us: int) -> tuple[Score, Any]:
        """Return a client's score, and its predictions if a metric may read them."""
        queries, learner = self._test_set.queries, slot.learner
        if slot.spec.kind.predictor is Peer.predictor:  # The peer needn't have kept its setup.
            answers = learner.predict(table, queries)
        else:
            answers = slot.peer.predictor(table)(queries)
        answers = queries.checked(answers, learner, "predict")
        sums = self._test_set.mark(answers)
        score = self._test_set.score(sums, time_us, table.classes)
        if self._has_weights and not (len(sums.answered) or math.isnan(score.cross_entropy)):
            score = score._replace(cross_entropy=math.inf)  # The model's scores aren't finite.
        predictions = sums.predictions if self._metrics else None
        return score._replace(pool=learner.pool_size(table)), predictions


def _digest(table: Prototypes) -> bytes:
    hasher = xxhash.xxh3_128()
    for column in (
        table.classes,
        table.counts,
        table.means,
        *(at.offsets for at in table.residuals),
    ):
        hasher.update(column.tobytes())
    hasher.update(table.scatter.key if table.scatter else b"")
    parts = filter(None, (table.contributions, table.clusters))
    return hasher.digest() + b"".join(map(_digest, parts))
