"""The collective ascent: the Hosts' tallies, put together beside the references."""

import math
import statistics
import time
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from p2p_recon.basics.arrays import Floats
from p2p_recon.engine.examiner import Tally
from p2p_recon.planning.plan import Plan
from p2p_recon.prototypes.exam import Score, mean_of_defined
from p2p_recon.results.references import References
from p2p_recon.scenario.units import SECOND_US

MAX_SPREAD_TIMES = 500
_NO_SCORE = Score(math.nan, math.nan)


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
    accuracy_known: float
    accuracy_aggregator: float
    sampling_error: float
    clients_running: int
    clients_evaluated: int
    cross_entropy: float
    cross_entropy_pooled: float


class Spread(NamedTuple):
    """How far each field class has got at one time. NaN for one that nobody has seen yet."""

    time: float
    known: Floats
    """The share of the evaluated clients that have heard of it."""
    held: Floats
    """Their mean count, as a share of the pooled count."""


class Ascent:
    def __init__(self, references: References, plan: Plan, hosts: int) -> None:
        self._references, self._hosts, self._clients = references, hosts, plan.clients
        started = time.monotonic()
        # Worked out beforehand, so that the driver takes no processor from a wall-clock run.
        for time_us in plan.evaluations_us:
            references.at(time_us)
        stride = len(plan.evaluations_us) // MAX_SPREAD_TIMES + 1
        self._without_spread_us = set(plan.evaluations_us) - set(plan.evaluations_us[::stride])
        self._partial: dict[int, list[Tally]] = {}
        self.points: list[Point] = []
        self.scores: list[tuple[Score, Score]] = []
        """At each point: the clients' mean, and the aggregator's."""
        self.spread: list[Spread] = []
        self.latest_scores: dict[int, Score] = {}
        self._has_domains = plan.course is not None
        self.clients_scores: list[dict[int, Score]] = []
        """At each point, with domains."""
        self.seconds = time.monotonic() - started
        """Spent on evaluating: the references, and at each time the slowest Host."""

    def add(self, tally: Tally) -> None:
        parts = self._partial.setdefault(tally.time_us, [])
        parts.append(tally)
        if len(parts) < self._hosts:
            return
        del self._partial[tally.time_us]
        self.latest_scores = dict(sorted(each for part in parts for each in part.scores.items()))
        self.clients_scores += [self.latest_scores] * self._has_domains
        aggregator = next((part.aggregator for part in parts if part.aggregator), _NO_SCORE)
        self.scores.append((_mean_score(list(self.latest_scores.values())), aggregator))
        self.points.append(self._point(parts, *self.scores[-1]))
        self.seconds += max(part.seconds for part in parts)
        if tally.time_us not in self._without_spread_us:
            self.spread.append(self._spread(parts))

    def _point(self, parts: list[Tally], mean: Score, aggregator: Score) -> Point:
        time_us, sent = parts[0].time_us, sum(part.bytes_sent for part in parts)
        running, evaluated = sum(part.running for part in parts), len(self.latest_scores)
        scores = list(self.latest_scores.values()) or [_NO_SCORE]
        accuracies = np.array([score.accuracy for score in scores])
        moment = self._references.at(time_us)
        return Point(
            time_us / SECOND_US,
            sent,
            sent / self._clients,
            statistics.mean(accuracies.tolist()),  # Exact, so never below the least of equals.
            float(accuracies.min()),
            float(accuracies.max()),
            mean.base,
            mean.field,
            moment.pooled.accuracy,
            moment.isolated_accuracy,
            statistics.fmean(score.accuracy_on_known for score in scores),
            aggregator.accuracy,
            _sampling_error(accuracies[:evaluated], running),
            running,
            evaluated,
            mean.cross_entropy,
            moment.pooled.cross_entropy,
        )

    def _spread(self, parts: list[Tally]) -> Spread:
        pooled = self._references.at(parts[0].time_us).pooled_counts
        running = np.where(pooled > 0, len(self.latest_scores) or np.nan, np.nan)
        known = np.sum([part.holders for part in parts], axis=0) / running
        held = np.sum([part.held for part in parts], axis=0) / running / pooled
        return Spread(parts[0].time_us / SECOND_US, known, held)


def _mean_score(scores: list[Score]) -> Score:
    """Each measure over the clients that have it: one with no mission yet knows no field class."""
    columns = zip(*(score[:-1] for score in scores or [_NO_SCORE]), strict=True)
    base, field, known, loss, pool = (mean_of_defined(*column) for column in columns)
    by_domain = zip(*(score.by_domain for score in scores), strict=True)
    return Score(base, field, known, loss, pool, tuple(mean_of_defined(*at) for at in by_domain))


def _sampling_error(sample: Floats, population: int) -> float:
    """Half the width of the mean's 95% interval, for a sample drawn without replacement."""
    if len(sample) == population:
        return 0.0
    if len(sample) < 2:
        return math.nan
    variance = sample.var(ddof=1) / len(sample) * (1 - len(sample) / population)
    return float(stdtrit(len(sample) - 1, 0.975) * math.sqrt(variance))
