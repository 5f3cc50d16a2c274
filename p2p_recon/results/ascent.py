"""The collective ascent: the Hosts' tallies, put together beside the references."""

import statistics
from typing import NamedTuple

import numpy as np

from p2p_recon.engine.host import Tally
from p2p_recon.results.references import References
from p2p_recon.scenario.units import SECOND_US


class Point(NamedTuple):
    """One evaluation, and one row of metrics.csv. An undefined accuracy is NaN."""

    time: float
    bytes: int
    bytes_per_client: float
    accuracy_mean: float
    accuracy_min: float
    accuracy_max: float
    accuracy_base: float
    accuracy_field: float
    accuracy_pooled: float
    accuracy_isolated: float


class Ascent:
    def __init__(self, references: References, times_us: list[int], hosts: int) -> None:
        self._references, self._hosts = references, hosts
        # Worked out beforehand, so that the driver takes no processor from a wall-clock run.
        for time_us in times_us:
            references.accuracies(time_us)
        self._partial: dict[int, list[Tally]] = {}
        self.points: list[Point] = []

    def add(self, tally: Tally) -> None:
        parts = self._partial.setdefault(tally.time_us, [])
        parts.append(tally)
        if len(parts) == self._hosts:
            self.points.append(self._combine(self._partial.pop(tally.time_us)))

    def _combine(self, parts: list[Tally]) -> Point:
        time_us = parts[0].time_us
        scores = [
            score for _, score in sorted(each for part in parts for each in part.scores.items())
        ]
        accuracies = np.array([score.accuracy for score in scores])
        base, field = np.mean(scores, axis=0).tolist()
        sent = sum(part.bytes_sent for part in parts)
        return Point(
            time_us / SECOND_US,
            sent,
            sent / len(scores),
            statistics.mean(accuracies.tolist()),  # Exact, so never below the least of equals.
            float(accuracies.min()),
            float(accuracies.max()),
            base,
            field,
            *self._references.accuracies(time_us),
        )
