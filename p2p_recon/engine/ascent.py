"""The ascent: the Hosts' parts of each evaluation put together, beside the references."""

import math
import statistics
import time
from itertools import starmap
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from p2p_recon.core.arrays import Columns, Floats, as_columns
from p2p_recon.core.errors import RunError
from p2p_recon.core.scoring import Point, Score, mean_of_defined, total_counters
from p2p_recon.core.units import SECOND_US
from p2p_recon.engine.evaluator import PartialMetrics, metrics_of
from p2p_recon.engine.plan import Plan
from p2p_recon.engine.references import References
from p2p_recon.engine.slot import numbers_of

MAX_SPREAD_TIMES = 500
CLIENT_COLUMNS = ("time", "client", "accuracy", "bytes_sent", "bytes_received", "classes")
_NO_SCORE = Score(math.nan, math.nan)


class Spread(NamedTuple):
    """This says how far each field class has spread at one time, or NaN if nobody has seen it."""

    time: float
    known: Floats
    """This is the share of the evaluated clients that have heard of each class."""
    held: Floats
    """This is the clients' mean count of each class, as a share of the pooled count."""


class Ascent:
    def __init__(self, references: References, plan: Plan, hosts: int) -> None:
        self._references, self._hosts, self._clients = references, hosts, plan.clients
        started = time.monotonic()
        # References are worked out first, so that the driver takes no CPU from a wall-clock run.
        for time_us in plan.evaluations_us:
            references.at(time_us)
        stride = len(plan.evaluations_us) // MAX_SPREAD_TIMES + 1
        self._without_spread_us = set(plan.evaluations_us) - set(plan.evaluations_us[::stride])
        self._partial: dict[int, list[PartialMetrics]] = {}
        self.points: list[Point] = []
        self.scores: list[tuple[Score, Score]] = []
        """This holds the clients' mean score and the aggregator's score, at each point."""
        self.measures: list[dict[str, float]] = []
        self._counters: list[dict[str, float]] = []
        self._metrics = metrics_of(
            plan.plugins.metrics, references.field_classes, references.scorer
        )
        self.spread: list[Spread] = []
        self._client_rows: list[Floats] = []
        self.latest_scores: dict[int, Score] = {}
        self._has_domains = plan.schedule is not None
        self.clients_scores: list[dict[int, Score]] = []
        """In a run with domains, this holds every client's score at each point."""
        self.seconds = time.monotonic() - started
        """This is the time spent evaluating the references, and the slowest Host at each point."""

    def add(self, partial_metrics: PartialMetrics) -> None:
        parts = self._partial.setdefault(partial_metrics.time_us, [])
        parts.append(partial_metrics)
        if len(parts) < self._hosts:
            return
        del self._partial[partial_metrics.time_us]
        self.latest_scores = dict(sorted(each for part in parts for each in part.scores.items()))
        if self._has_domains:
            self.clients_scores.append(self.latest_scores)
        aggregator = next((part.aggregator for part in parts if part.aggregator), _NO_SCORE)
        self.scores.append((_mean_score(list(self.latest_scores.values())), aggregator))
        self.points.append(self._point(parts, *self.scores[-1]))
        self._add_clients(parts)
        self.measures.append(self._combined(parts))
        self._counters.append(total_counters(each for part in parts for each in part.counters))
        self.seconds += max(part.seconds for part in parts)
        if partial_metrics.time_us not in self._without_spread_us:
            self.spread.append(self._spread(parts))

    @property
    def incomplete_us(self) -> list[int]:
        """List the times of the evaluations that some Hosts have reported, but not all."""
        return list(self._partial)

    def _add_clients(self, parts: list[PartialMetrics]) -> None:
        totals = {client: own for part in parts for client, own in part.clients.items()}
        time_s, unknown = parts[0].time_us / SECOND_US, [math.nan] * 3
        rows = [
            (time_s, client, score.accuracy, *totals.get(client, unknown))
            for client, score in self.latest_scores.items()
        ]
        self._client_rows.append(np.reshape(rows, (-1, len(CLIENT_COLUMNS))))

    def client_columns(self) -> Columns:
        """Return clients.csv. Totals are missing for the times before a format 1 checkpoint."""
        columns = dict(zip(CLIENT_COLUMNS, np.concatenate(self._client_rows).T, strict=True))
        for name in ("client", *CLIENT_COLUMNS[3:]):
            if not np.isnan(columns[name]).any():
                columns[name] = columns[name].astype(np.int64)
        return columns

    def columns(self, since: int = 0) -> Columns:
        """Return metrics.csv from a row on. A counter gives way to any column that has its name."""
        columns = as_columns(Point._fields, self.points[since:])
        for rows, prefix in ((self.measures, "metric_"), (self._counters, "counter_")):
            for name in sorted(set().union(*rows)):
                values = np.array([row.get(name, math.nan) for row in rows[since:]], np.float64)
                columns[prefix + name if name in columns else name] = values
        return columns

    def _combined(self, parts: list[PartialMetrics]) -> dict[str, float]:
        by_client = {client: own for part in parts for client, own in part.measures.items()}
        of_clients = [by_client[client] for client in sorted(by_client)]
        of_fleet = [part.of_fleet for part in parts if part.of_fleet]
        combined = dict(self._references.scorer.fleet_columns(of_fleet))
        for number, metric in enumerate(self._metrics):
            for name in dict.fromkeys(name for own in of_clients for name in own[number]):
                if name in combined:
                    cause = f"gives {name!r}, as another metric does"
                    raise RunError(f"{type(metric).__name__}.measure {cause}")
                values = (own[number].get(name, math.nan) for own in of_clients)
                defined = [value for value in values if not math.isnan(value)]
                value = metric.combine(defined) if defined else math.nan
                combined |= numbers_of({name: value}, metric, "combine")
        return combined

    def _point(self, parts: list[PartialMetrics], mean: Score, aggregator: Score) -> Point:
        time_us, sent = parts[0].time_us, sum(part.bytes_sent for part in parts)
        running, evaluated = sum(part.running for part in parts), len(self.latest_scores)
        scores = list(self.latest_scores.values()) or [_NO_SCORE]
        accuracies = np.array([score.accuracy for score in scores])
        moment = self._references.at(time_us)
        return Point(
            time_us / SECOND_US,
            sent,
            sent / self._clients,
            statistics.mean(accuracies.tolist()),  # It is exact, so never below the minimum.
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

    def _spread(self, parts: list[PartialMetrics]) -> Spread:
        pooled = self._references.at(parts[0].time_us).pooled_counts
        running = np.where(pooled > 0, len(self.latest_scores) or np.nan, np.nan)
        known = np.sum([part.holders for part in parts], axis=0) / running
        held = np.sum([part.held for part in parts], axis=0) / running / pooled
        return Spread(parts[0].time_us / SECOND_US, known, held)


def _mean_score(scores: list[Score]) -> Score:
    """Average each measure over the clients that have it, as some may know no field class."""
    columns = zip(*(score[:-1] for score in scores or [_NO_SCORE]), strict=True)
    base, field, known, loss, pool = (mean_of_defined(*column) for column in columns)
    by_domain = starmap(mean_of_defined, zip(*(score.by_domain for score in scores), strict=True))
    return Score(base, field, known, loss, pool, tuple(by_domain))


def _sampling_error(sample: Floats, population: int) -> float:
    """Return half the mean's 95% interval, for a sample drawn without replacement."""
    if len(sample) == population:
        return 0.0
    if len(sample) < 2:
        return math.nan
    variance = sample.var(ddof=1) / len(sample) * (1 - len(sample) / population)
    return float(stdtrit(len(sample) - 1, 0.975) * math.sqrt(variance))
