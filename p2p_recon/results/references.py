"""Pooled and isolated: what the same missions give with no network in between.

Both are plain means over distinct examples. They share no state with the peers, and come from the
driver's own embeddings, so they check the protocols independently.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from p2p_recon.arrays import Floats, Integers
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.missions import PlannedMission
from p2p_recon.plan import Plan
from p2p_recon.prototypes.exam import Exam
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


class References:
    def __init__(self, plan: Plan, dataset: Dataset, embeddings: Floats) -> None:
        self._plan, self._dataset, self._embeddings = plan, dataset, embeddings
        self._accuracies: dict[int, tuple[float, float]] = {}
        self.base = self._plain_means([dataset.training_rows(field=False)])
        first_seen_us = np.full(dataset.field_classes, np.inf)
        for mission in reversed(plan.missions):
            first_seen_us[dataset.labels[mission.rows]] = mission.time_us
        test = dataset.is_test
        self.exam = Exam(embeddings[test], dataset.labels[test], self.base, first_seen_us)

    def pooled(self, time_us: int) -> Prototypes:
        return self._plain_means([mission.rows for mission in self._missions_by(time_us)])

    def accuracies(self, time_us: int) -> tuple[float, float]:
        """Pooled, and the clients' mean when isolated."""
        done = len(self._missions_by(time_us))
        if done not in self._accuracies:
            pooled = self._accuracy(self.pooled(time_us), time_us)
            self._accuracies[done] = pooled, self._isolated_accuracy(time_us)
        return self._accuracies[done]

    def _missions_by(self, time_us: int) -> list[PlannedMission]:
        missions = self._plan.missions
        return missions[: bisect_right(missions, time_us, key=lambda mission: mission.time_us)]

    def _isolated_accuracy(self, time_us: int) -> float:
        rows_of: dict[int, list[Integers]] = {}
        for mission in self._missions_by(time_us):
            rows_of.setdefault(mission.client, []).append(mission.rows)
        total = sum(self._accuracy(self._plain_means(rows), time_us) for rows in rows_of.values())
        if idle := self._plan.clients - len(rows_of):
            total += idle * self._accuracy(self._plain_means([]), time_us)
        return total / self._plan.clients

    def _accuracy(self, prototypes: Prototypes, time_us: int) -> float:
        return self.exam.score(nearest_mean(prototypes), time_us).accuracy

    def _plain_means(self, batches: list[Integers]) -> Prototypes:
        rows = self._dataset.distinct(np.concatenate([np.empty(0, dtype=np.int64), *batches]))
        return Prototypes.of_examples(self._dataset.labels[rows], self._embeddings[rows])


def on_classes(prototypes: Prototypes, classes: Integers) -> tuple[Floats, Integers]:
    """Means and counts for all these sorted classes, with zeros for those that are unknown."""
    means = np.zeros((len(classes), prototypes.means.shape[1]))
    counts = np.zeros(len(classes), dtype=np.int64)
    places = np.searchsorted(classes, prototypes.classes)
    means[places], counts[places] = prototypes.means, prototypes.counts
    return means, counts


def measure_exactness(clients: list[Prototypes], pooled: Prototypes) -> Exactness:
    lengths = np.linalg.norm(pooled.means, axis=1)
    lengths[lengths == 0] = 1
    counts_agree, excess, error = True, 0, 0.0
    for prototypes in clients:
        means, counts = on_classes(prototypes, pooled.classes)
        counts_agree &= np.array_equal(counts, pooled.counts)
        excess = int((counts - pooled.counts).max(initial=excess))
        error = float((np.linalg.norm(means - pooled.means, axis=1) / lengths).max(initial=error))
    return Exactness(counts_agree, error <= TOLERANCE, excess, error)
