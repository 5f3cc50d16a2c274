"""Pooled and isolated: what the same missions give with no network in between.

Both are plain means over distinct examples. They share no state with the peers, and come from the
driver's own embeddings, so they check the protocols independently.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from p2p_recon.basics.arrays import Floats, Integers
from p2p_recon.data.dataset import Dataset
from p2p_recon.planning.plan import Plan
from p2p_recon.prototypes.exam import Exam, Marks, Queries, Score, by_prototypes
from p2p_recon.prototypes.heads import Fitting, fit_head
from p2p_recon.prototypes.means import Prototypes, Residuals
from p2p_recon.prototypes.space import Space
from p2p_recon.scenario.learner import HEADS_OF_CONTRIBUTIONS

TOLERANCE = 1e-5


class Exactness(NamedTuple):
    """The clients' final prototypes against pooled."""

    counts: bool
    means: bool
    largest_count_excess: int
    largest_mean_error: float
    """Relative to the length of the pooled prototype. A missing prototype has an error of 1."""


class Moment(NamedTuple):
    """The references at one time."""

    pooled: Score
    isolated_accuracy: float
    """The mean of the clients that are running."""
    pooled_counts: Integers
    """For each field class."""


class _Learner:
    """Sums over distinct examples, kept up as missions are added."""

    def __init__(self, dataset: Dataset, embeddings: Floats) -> None:
        self._dataset, self._embeddings = dataset, embeddings
        self._missions: list[int] = []
        self._examples: set[tuple[int, int]] = set()
        self._sums: dict[int, Floats] = {}
        self._means: dict[int, tuple[Floats, int]] = {}
        self._contributions: dict[int, Prototypes] = {}
        """What was new in each mission, if the head reads that."""
        self._residuals: list[Residuals] = []

    def learn(self, plan: Plan, missions: list[int]) -> Prototypes:
        """From just these missions. It is quick if they begin with those of the last call."""
        if missions[: len(self._missions)] != self._missions:
            self._missions, self._examples, self._sums, self._contributions = [], set(), {}, {}
            self._means, self._residuals = {}, []
        new: dict[int, list[int]] = {}
        for number in missions[len(self._missions) :]:
            rows = self._first_seen(plan.missions[number].rows)
            labels = self._dataset.labels[rows]
            for row, label in zip(rows, labels.tolist(), strict=True):
                new.setdefault(label, []).append(row)
            if plan.scenario.head in HEADS_OF_CONTRIBUTIONS:
                self._contributions[number] = Prototypes.of_examples(labels, self._embeddings[rows])
            if plan.scenario.head == "own-covariance" and rows:
                self._residuals.append(Residuals.of_examples(labels, self._embeddings[rows]))
        self._missions = list(missions)
        for label, of_class in new.items():
            total = self._sums.get(label, 0) + self._embeddings[of_class].sum(0, np.float64)
            count = self._means.get(label, (0, 0))[1] + len(of_class)
            self._sums[label], self._means[label] = total, (total / count, count)
        table = Prototypes.of_rows(self._means, self._embeddings.shape[1])
        if parts := [(at.classes, at.means, at.counts) for at in self._contributions.values()]:
            classes, batch_means, counts = map(np.concatenate, zip(*parts, strict=True))
            table = replace(table, contributions=Prototypes(classes, batch_means, counts))
        return replace(table, _residuals=tuple(self._residuals))

    def _first_seen(self, rows: Integers) -> list[int]:
        labels, ids = self._dataset.labels[rows].tolist(), self._dataset.ids[rows].tolist()
        first = []
        for row, example in zip(rows.tolist(), zip(labels, ids, strict=True), strict=True):
            if example not in self._examples:
                self._examples.add(example)
                first.append(row)
        return first


class References:
    def __init__(self, plan: Plan, dataset: Dataset, vectors: Floats, space: Space) -> None:
        """`vectors` are every row's, in the space in which the peers work."""
        self._plan, self._dataset, self.vectors, self.space = plan, dataset, vectors, space
        self.dimension = space.dimension(vectors.shape[1])
        self._moments: dict[tuple[int, int], Moment] = {}
        self._pooled = _Learner(dataset, vectors)
        self._alone: defaultdict[int, _Learner] = defaultdict(lambda: _Learner(dataset, vectors))
        self._hits_alone: dict[int, tuple[list[int], Floats]] = {}
        """Each isolated client's missions, and what they let it classify."""
        stops = (stop for each in plan.outages.stops.values() for stop in each)
        self._stop_edges_us = sorted(time_us for stop in stops for time_us in stop[:2])
        rows = dataset.distinct(dataset.training_rows(field=False))
        labels, examples = dataset.labels[rows], vectors[rows]
        self.base = Prototypes.of_examples(labels, examples)
        self.exam = self._set_exam(examples, labels)
        self._idle_hits = self.exam.mark(by_prototypes(self.of_missions([]))).hits

    def _set_exam(self, base_examples: Floats, base_labels: Integers) -> Exam:
        plan, dataset, settings = self._plan, self._dataset, self._plan.scenario.evaluation
        first_seen_us = np.full(dataset.field_classes, np.inf)
        for mission in reversed(plan.missions):
            first_seen_us[dataset.labels[mission.rows]] = mission.time_us
        test = dataset.is_test & ((dataset.labels < dataset.field_classes) | settings.base)
        embeddings = self.vectors[test, : self.dimension]
        competing = self.base if settings.base else self.of_missions([])
        known = embeddings, base_examples, base_labels, competing, self.space.moments
        head = fit_head(
            plan.scenario.head, Fitting(*known, settings.cross_entropy, bool(plan.evals))
        )
        inputs = None
        if not plan.protocol.keeps_means:
            inputs = dataset.inputs[test] if plan.protocol.takes_images else embeddings
        queries = Queries(head, inputs, None if dataset.domains is None else dataset.domains[test])
        return Exam(
            queries,
            dataset.labels[test],
            first_seen_us,
            wants_loss=settings.cross_entropy,
            domains=len(dataset.domain_names),
        )

    def pooled(self, time_us: int) -> Prototypes:
        return self._pooled.learn(self._plan, list(range(self._missions_by(time_us))))

    def at(self, time_us: int) -> Moment:
        done = self._missions_by(time_us), bisect_right(self._stop_edges_us, time_us)
        if done not in self._moments:
            pooled = self.pooled(time_us)
            counts = np.zeros(self._dataset.field_classes, dtype=np.int64)
            counts[pooled.classes] = pooled.counts
            score, isolated = self.score(pooled, time_us), self._isolated_accuracy(time_us)
            self._moments[done] = Moment(score, isolated, counts)
        return self._moments[done]

    def _missions_by(self, time_us: int) -> int:
        return bisect_right(self._plan.missions, time_us, key=lambda mission: mission.time_us)

    def _isolated_accuracy(self, time_us: int) -> float:
        plan, outages = self._plan, self._plan.outages
        stopped = {peer for peer in outages.stops if not outages.is_running(peer, time_us)}
        stopped |= outages.unjudged
        if not (running := plan.clients - len(stopped - {plan.aggregator})):
            return math.nan
        since_us = {peer: outages.remembers_from_us(peer, time_us) for peer in outages.stops}
        missions_of: dict[int, list[int]] = {}
        for number, (at_us, client, *_) in enumerate(plan.missions[: self._missions_by(time_us)]):
            if client not in stopped and at_us >= since_us.get(client, 0):
                missions_of.setdefault(client, []).append(number)
        changed = {
            client: self._alone[client].learn(plan, missions)
            for client, missions in missions_of.items()
            if client not in self._hits_alone or self._hits_alone[client][0] != missions
        }
        self.exam.prepare(changed.values())
        for client, table in changed.items():
            self._hits_alone[client] = (
                missions_of[client],
                self.exam.mark(by_prototypes(table)).hits,
            )
        hits = self._idle_hits * (running - len(missions_of))
        hits += sum(self._hits_alone[client][1] for client in missions_of)
        return self.exam.score(Marks(hits / running), time_us).accuracy

    def score(self, table: Prototypes, time_us: int) -> Score:
        return self.exam.score(self.exam.mark(by_prototypes(table)), time_us, table.classes)

    def of_missions(self, numbers: list[int]) -> Prototypes:
        return _Learner(self._dataset, self.vectors).learn(self._plan, numbers)


def on_classes(prototypes: Prototypes, classes: Integers) -> tuple[Floats, Integers]:
    """Means and counts for all these sorted classes, with zeros for those that are unknown."""
    means = np.zeros((len(classes), prototypes.means.shape[1]))
    counts = np.zeros(len(classes), dtype=np.int64)
    _, places, rows = np.intersect1d(classes, prototypes.classes, True, return_indices=True)
    means[places], counts[places] = prototypes.means[rows], prototypes.counts[rows]
    return means, counts


def measure_exactness(clients: list[Prototypes], pooled: Prototypes) -> Exactness:
    lengths = np.linalg.norm(pooled.means, axis=1)
    lengths[lengths == 0] = 1
    counts_agree, excess, error = bool(clients), 0, float(not clients)
    for prototypes in set(clients):  # Clients with equal tables have one object.
        means, counts = on_classes(prototypes, pooled.classes)
        counts_agree &= np.array_equal(counts, pooled.counts)
        counts_agree &= bool(counts.sum() == prototypes.counts.sum())
        excess = int((counts - pooled.counts).max(initial=excess))
        error = float((np.linalg.norm(means - pooled.means, axis=1) / lengths).max(initial=error))
    return Exactness(counts_agree, error <= TOLERANCE, excess, error)
