"""Pooled and isolated: what the same missions give with no network in between.

Both are plain means over distinct examples. They share no state with the peers, and come from the
driver's own embeddings, so they check the protocols independently.
"""

import math
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from p2p_recon.arrays import Floats, Integers
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.missions import PlannedMission
from p2p_recon.plan import Plan
from p2p_recon.prototypes.exam import Exam, Marks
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


class References:
    def __init__(self, plan: Plan, dataset: Dataset, embeddings: Floats) -> None:
        self._plan, self._dataset, self._embeddings = plan, dataset, embeddings
        self._moments: dict[tuple[int, int], Moment] = {}
        self._alone: dict[int, tuple[tuple[float, int], Marks]] = {}
        """Each isolated client's marks, which hold until its next mission."""
        stops = (stop for each in plan.outages.stops.values() for stop in each)
        self._stop_edges_us = sorted(time_us for stop in stops for time_us in stop[:2])
        self.base = self.plain_means([dataset.training_rows(field=False)])
        first_seen_us = np.full(dataset.field_classes, np.inf)
        for mission in reversed(plan.missions):
            first_seen_us[dataset.labels[mission.rows]] = mission.time_us
        test = dataset.is_test
        self.exam = Exam(embeddings[test], dataset.labels[test], self.base, first_seen_us)

    def pooled(self, time_us: int) -> Prototypes:
        return self.plain_means([mission.rows for mission in self._missions_by(time_us)])

    def at(self, time_us: int) -> Moment:
        done = len(self._missions_by(time_us)), bisect_right(self._stop_edges_us, time_us)
        if done not in self._moments:
            pooled = self.pooled(time_us)
            counts = np.zeros(self._dataset.field_classes, dtype=np.int64)
            counts[pooled.classes] = pooled.counts
            accuracies = self.accuracy(pooled, time_us), self._isolated_accuracy(time_us)
            self._moments[done] = Moment(*accuracies, counts)
        return self._moments[done]

    def _missions_by(self, time_us: int) -> list[PlannedMission]:
        missions = self._plan.missions
        return missions[: bisect_right(missions, time_us, key=lambda mission: mission.time_us)]

    def _isolated_accuracy(self, time_us: int) -> float:
        outages, clients = self._plan.outages, range(self._plan.clients)
        running = [client for client in clients if outages.is_running(client, time_us)]
        since_us = {client: outages.remembers_from_us(client, time_us) for client in running}
        rows_of: dict[int, list[Integers]] = {}
        for mission in self._missions_by(time_us):
            if mission.time_us >= since_us.get(mission.client, math.inf):
                rows_of.setdefault(mission.client, []).append(mission.rows)
        total = 0.0
        for client, rows in rows_of.items():
            history = since_us[client], len(rows)
            if client not in self._alone or self._alone[client][0] != history:
                self._alone[client] = history, self.exam.mark(nearest_mean(self.plain_means(rows)))
            total += self.exam.score_marks(self._alone[client][1], time_us).accuracy
        if idle := len(running) - len(rows_of):
            total += idle * self.accuracy(self.plain_means([]), time_us)
        return total / len(running) if running else math.nan

    def accuracy(self, prototypes: Prototypes, time_us: int) -> float:
        return self.exam.score(nearest_mean(prototypes), time_us).accuracy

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
    for prototypes in clients:
        means, counts = on_classes(prototypes, pooled.classes)
        counts_agree &= np.array_equal(counts, pooled.counts)
        counts_agree &= bool(counts.sum() == prototypes.counts.sum())
        excess = int((counts - pooled.counts).max(initial=excess))
        error = float((np.linalg.norm(means - pooled.means, axis=1) / lengths).max(initial=error))
    return Exactness(counts_agree, error <= TOLERANCE, excess, error)
