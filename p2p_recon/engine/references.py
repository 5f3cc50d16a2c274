"""Pooled and isolated: what the same missions give with no network in between.

They share no state with the peers, and come from the driver's own data, so they check the protocols
independently. This module says which missions each has had. A family says what it makes of them.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.scoring import Score
from p2p_recon.data.space import Space
from p2p_recon.engine.plan import Plan
from p2p_recon.engine.scorer import Scorer
from p2p_recon.engine.test_set import TestSums


class ReadyRun(NamedTuple):
    plan: Plan
    dataset: Dataset
    vectors: Floats
    """This is every row's vector, in the space in which the peers work."""
    space: Space
    prepared: Any
    """This is what the learner's `prepare` returned."""
    device: str

    @property
    def dimension(self) -> int:
        """Return the length of a prototype."""
        return self.space.dimension(self.vectors.shape[1])

    @property
    def test_rows(self) -> Integers:
        rows, dataset = self.plan.test_rows, self.dataset
        is_field = dataset.labels[rows] < dataset.field_classes
        return rows[is_field | self.plan.scenario.evaluation.base]


class ReferenceScores(NamedTuple):
    pooled: Score
    isolated_accuracy: float
    """This is the mean accuracy of the running clients, had they sent no messages."""
    pooled_counts: Integers


class References(ABC):
    """These are the pooled and isolated references, which are worked out once for each time."""

    def __init__(self, run: ReadyRun, scorer: Scorer) -> None:
        self._plan, self._dataset, self.scorer = run.plan, run.dataset, scorer
        self.field_classes, self.test_set = run.dataset.field_classes, scorer.test_set
        self._examples = run.dataset.example_numbers()
        self._scores: dict[tuple[int, ...], ReferenceScores] = {}
        self._hits_alone: dict[int, tuple[list[int], Floats]] = {}
        """This holds each isolated client's missions, and what they let it classify."""
        stops = (stop for each in run.plan.fault_schedule.stops.values() for stop in each)
        self._stop_edges_us = sorted(time_us for stop in stops for time_us in stop[:2])

    @abstractmethod
    def _pooled_score(self, time_us: int) -> Score: ...

    @abstractmethod
    def _hits_with(self, missions_of: dict[int, list[int]]) -> dict[int, Floats]:
        """Return what each of these clients classifies correctly, from these missions alone."""

    @cached_property
    def _first_sightings(self) -> tuple[Integers, Integers]:
        """Return the time and the class of each distinct example, in order of time."""
        missions, dataset = self._plan.missions, self._dataset
        rows = np.concatenate([np.empty(0, np.int64), *(each.rows for each in missions)])
        sizes = [len(each.rows) for each in missions]
        times_us = np.repeat([each.time_us for each in missions], sizes)
        firsts = np.sort(np.unique(self._examples[rows], return_index=True)[1])
        return times_us[firsts], dataset.labels[rows[firsts]]

    def pooled_counts(self, time_us: int) -> Integers:
        """Count the distinct examples of each field class that have been seen by a time."""
        times_us, labels = self._first_sightings
        seen = labels[: times_us.searchsorted(time_us, "right")]
        return np.bincount(seen, minlength=self.field_classes)

    def at(self, time_us: int) -> ReferenceScores:
        done = self._done_by(time_us)
        if done not in self._scores:
            pooled, isolated = self._pooled_score(time_us), self._isolated_accuracy(time_us)
            self._scores[done] = ReferenceScores(pooled, isolated, self.pooled_counts(time_us))
        return self._scores[done]

    def _done_by(self, time_us: int) -> tuple[int, ...]:
        """Count what has happened by a time. Times with equal counts have equal references."""
        return self._missions_by(time_us), bisect_right(self._stop_edges_us, time_us)

    @cached_property
    def _idle_hits(self) -> Floats:
        return self._hits_with({-1: []})[-1]

    def _left_out(self, time_us: int) -> set[int]:
        """Return the peers that don't count in isolated's accuracy at this time."""
        faults = self._plan.fault_schedule
        stopped = {peer for peer in faults.stops if not faults.is_running(peer, time_us)}
        return stopped | faults.unevaluated

    def _missions_by(self, time_us: int) -> int:
        return bisect_right(self._plan.missions, time_us, key=lambda mission: mission.time_us)

    def _isolated_accuracy(self, time_us: int) -> float:
        plan, faults, stopped = self._plan, self._plan.fault_schedule, self._left_out(time_us)
        if not (running := plan.clients - len(stopped - {plan.aggregator})):
            return math.nan
        since_us = {peer: faults.remembers_from_us(peer, time_us) for peer in faults.stops}
        missions_of: dict[int, list[int]] = {}
        for number, (at_us, client, *_) in enumerate(plan.missions[: self._missions_by(time_us)]):
            if client not in stopped and at_us >= since_us.get(client, 0):
                missions_of.setdefault(client, []).append(number)
        changed = {
            client: missions
            for client, missions in missions_of.items()
            if client not in self._hits_alone or self._hits_alone[client][0] != missions
        }
        for client, own_hits in self._hits_with(changed).items():
            self._hits_alone[client] = missions_of[client], own_hits
        hits = self._idle_hits * (running - len(missions_of))
        hits += sum(self._hits_alone[client][1] for client in missions_of)
        return self.test_set.score(TestSums(hits / running), time_us).accuracy
