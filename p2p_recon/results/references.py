"""Pooled and isolated: what the same missions give with no network in between.

Both are plain means over distinct examples. They share no state with the peers, and come from the
driver's own embeddings, so they check the protocols independently.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from p2p_recon.arrays import Floats, Integers
from p2p_recon.data.dataset import Dataset
from p2p_recon.plan import Plan
from p2p_recon.prototypes.exam import Exam, Hits
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.prototypes.nearest_mean import nearest_mean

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

    pooled_accuracy: float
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
        self._sums: dict[int, tuple[Floats, int]] = {}

    def learn(self, plan: Plan, missions: list[int]) -> Prototypes:
        """From just these missions. It is quick if they begin with those of the last call."""
        if missions[: len(self._missions)] != self._missions:
            self._missions, self._examples, self._sums = [], set(), {}
        new: dict[int, list[int]] = {}
        for number in missions[len(self._missions) :]:
            rows = plan.missions[number].rows
            labels, ids = self._dataset.labels[rows].tolist(), self._dataset.ids[rows].tolist()
            for row, example in zip(rows.tolist(), zip(labels, ids, strict=True), strict=True):
                if example not in self._examples:
                    self._examples.add(example)
                    new.setdefault(example[0], []).append(row)
        self._missions = list(missions)
        for label, of_class in new.items():
            total, count = self._sums.get(label, (0, 0))
            total += self._embeddings[of_class].sum(axis=0, dtype=np.float64)
            self._sums[label] = total, count + len(of_class)
        means = {label: (total / count, count) for label, (total, count) in self._sums.items()}
        return Prototypes.of_rows(means, self._embeddings.shape[1])


class References:
    def __init__(self, plan: Plan, dataset: Dataset, embeddings: Floats) -> None:
        self._plan, self._dataset, self._embeddings = plan, dataset, embeddings
        self._moments: dict[tuple[int, int], Moment] = {}
        self._pooled = _Learner(dataset, embeddings)
        self._alone: defaultdict[int, _Learner] = defaultdict(lambda: _Learner(dataset, embeddings))
        self._hits_alone: dict[int, tuple[list[int], Hits]] = {}
        """Each isolated client's missions, and what they let it classify."""
        stops = (stop for each in plan.outages.stops.values() for stop in each)
        self._stop_edges_us = sorted(time_us for stop in stops for time_us in stop[:2])
        self.base = self.plain_means([dataset.training_rows(field=False)])
        first_seen_us = np.full(dataset.field_classes, np.inf)
        for mission in reversed(plan.missions):
            first_seen_us[dataset.labels[mission.rows]] = mission.time_us
        test = dataset.is_test
        self.exam = Exam(embeddings[test], dataset.labels[test], self.base, first_seen_us)
        self._idle_hits = self.exam.mark(nearest_mean(self.plain_means([])))

    def pooled(self, time_us: int) -> Prototypes:
        return self._pooled.learn(self._plan, list(range(self._missions_by(time_us))))

    def at(self, time_us: int) -> Moment:
        done = self._missions_by(time_us), bisect_right(self._stop_edges_us, time_us)
        if done not in self._moments:
            pooled = self.pooled(time_us)
            counts = np.zeros(self._dataset.field_classes, dtype=np.int64)
            counts[pooled.classes] = pooled.counts
            accuracies = self.accuracy(pooled, time_us), self._isolated_accuracy(time_us)
            self._moments[done] = Moment(*accuracies, counts)
        return self._moments[done]

    def _missions_by(self, time_us: int) -> int:
        return bisect_right(self._plan.missions, time_us, key=lambda mission: mission.time_us)

    def _isolated_accuracy(self, time_us: int) -> float:
        plan, outages = self._plan, self._plan.outages
        stopped = {peer for peer in outages.stops if not outages.is_running(peer, time_us)}
        if not (running := plan.clients - len(stopped - {plan.aggregator})):
            return math.nan
        since_us = {peer: outages.remembers_from_us(peer, time_us) for peer in outages.stops}
        missions_of: dict[int, list[int]] = {}
        for number, (at_us, client, _) in enumerate(plan.missions[: self._missions_by(time_us)]):
            if client not in stopped and at_us >= since_us.get(client, 0):
                missions_of.setdefault(client, []).append(number)
        changed = {
            client: self._alone[client].learn(plan, missions)
            for client, missions in missions_of.items()
            if client not in self._hits_alone or self._hits_alone[client][0] != missions
        }
        self.exam.prepare(changed.values())
        for client, table in changed.items():
            self._hits_alone[client] = missions_of[client], self.exam.mark(nearest_mean(table))
        hits = self._idle_hits * (running - len(missions_of))
        hits += sum(self._hits_alone[client][1] for client in missions_of)
        return self.exam.score(hits / running, time_us).accuracy

    def accuracy(self, prototypes: Prototypes, time_us: int) -> float:
        return self.exam.score(self.exam.mark(nearest_mean(prototypes)), time_us).accuracy

    def plain_means(self, batches: list[Integers]) -> Prototypes:
        rows = self._dataset.distinct(np.concatenate([np.empty(0, dtype=np.int64), *batches]))
        return Prototypes.of_examples(self._dataset.labels[rows], self._embeddings[rows])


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
