"""A finished run: its ascent, from the Hosts' evaluations and the references, and its summary."""

import math
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash
from scipy.special import stdtrit

from p2p_recon import __version__
from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.core.errors import RunError
from p2p_recon.core.scoring import Point, Score, mean_of_defined, total_counters
from p2p_recon.core.units import FOREVER, SECOND_US, counted
from p2p_recon.core.workload import Dataset
from p2p_recon.engine.evaluator import PartialMetrics, metrics_of
from p2p_recon.engine.fleet import Ending
from p2p_recon.engine.host import HostResult
from p2p_recon.engine.plan import Plan
from p2p_recon.engine.slot import Traffic, numbers_of, total_traffic
from p2p_recon.families.domains.stages import Eval, Stages, evals_of
from p2p_recon.families.prototypes.table import Prototypes
from p2p_recon.families.references import References, describe_reach, measure_exactness
from p2p_recon.families.sgd.interface import WeightSpread
from p2p_recon.network.faults import PlannedFault
from p2p_recon.results.record import FORMAT, Columns
from p2p_recon.results.trace_files import Spool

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
    """This puts the Hosts' parts of each evaluation together, beside the references."""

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
        """These are the metrics' values at each point."""
        self._counters: list[dict[str, float]] = []
        self._metrics = metrics_of(
            plan.plugins.metrics, references.field_classes, references.test_set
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
        self.clients_scores += [self.latest_scores] * self._has_domains
        aggregator = next((part.aggregator for part in parts if part.aggregator), _NO_SCORE)
        self.scores.append((_mean_score(list(self.latest_scores.values())), aggregator))
        self.points.append(self._point(parts, *self.scores[-1]))
        self._add_clients(parts)
        self.measures.append(self._combined(parts))
        self._counters.append(total_counters(each for part in parts for each in part.counters))
        self.seconds += max(part.seconds for part in parts)
        if partial_metrics.time_us not in self._without_spread_us:
            self.spread.append(self._spread(parts))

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

    def columns(self) -> Columns:
        """Return metrics.csv. A counter gives way to any other column that has its name."""
        columns = as_columns(Point._fields, self.points)
        for rows, prefix in ((self.measures, "metric_"), (self._counters, "counter_")):
            for name in sorted({name for row in rows for name in row}):
                values = np.array([row.get(name, math.nan) for row in rows], np.float64)
                columns[prefix * (name in columns) + name] = values
        return columns

    def _combined(self, parts: list[PartialMetrics]) -> dict[str, float]:
        of_clients = [
            own for _, own in sorted(at for part in parts for at in part.measures.items())
        ]
        spreads = [part.weights for part in parts if part.weights]
        combined = WeightSpread.columns(spreads) if spreads else {}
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
    by_domain = zip(*(score.by_domain for score in scores), strict=True)
    return Score(base, field, known, loss, pool, tuple(mean_of_defined(*at) for at in by_domain))


def _sampling_error(sample: Floats, population: int) -> float:
    """Return half the mean's 95% interval, for a sample drawn without replacement."""
    if len(sample) == population:
        return 0.0
    if len(sample) < 2:
        return math.nan
    variance = sample.var(ddof=1) / len(sample) * (1 - len(sample) / population)
    return float(stdtrit(len(sample) - 1, 0.975) * math.sqrt(variance))


@dataclass(frozen=True, eq=False)
class Outcome:
    """This holds everything that a finished simulation holds."""

    plan: Plan
    dataset: Dataset
    weights: Arrays | None
    references: References
    ascent: Ascent
    """These are the planned evaluations, then one at the end."""
    ending: Ending
    hosts: list[HostResult]
    actors: list[dict[str, Any]]
    notes: list[str]
    simulate_s: float
    privacy: dict[str, Any] | None
    recoveries: dict[str, int]
    input_shape: list[int]
    spool: Spool | None

    @cached_property
    def pooled(self) -> Prototypes:
        return self.references.pooled(self.ending.time_us)

    @cached_property
    def traffic(self) -> Traffic:
        parts = [host.traffic for host in self.hosts]
        return parts[0] if len(parts) == 1 else total_traffic(parts)

    @cached_property
    def client_prototypes(self) -> list[Prototypes]:
        by_client = {
            client: each for host in self.hosts for client, each in host.prototypes.items()
        }
        return [by_client[client] for client in range(self.plan.clients)]

    @cached_property
    def evals(self) -> list[Eval]:
        return (
            evals_of(self.plan, self.ascent.points, self.ascent.scores) if self.plan.evals else []
        )

    @cached_property
    def stages(self) -> Stages | None:
        if self.plan.schedule is None:
            return None
        return Stages(
            self.plan,
            self.dataset.domain_names,
            self.ascent.points,
            self.ascent.clients_scores,
            self.ending.is_quiet,
        )

    @property
    def floor(self) -> int:
        return self.dataset.floor_bytes(self.references.dimension)

    def fingerprint(self) -> str | None:
        """Hash the run's ids, counts, event times and message lengths, but no float."""
        if self.plan.scenario.runtime.clock == "wall":
            return None
        traces = sorted(trace for host in self.hosts for trace in host.traces.items())
        hasher = xxhash.xxh3_128(repr(traces).encode())
        for prototypes in self.client_prototypes:
            hasher.update(repr((prototypes.classes.tolist(), prototypes.counts.tolist())).encode())
        return hasher.hexdigest()

    def summary(self) -> dict[str, Any]:
        plan, points, scores = self.plan, self.ascent.points, self.ascent.latest_scores
        during = self._points_of_regret()
        final, lag_us = points[-1], self.ending.worst_lag_us
        running = [self.client_prototypes[client] for client in scores]
        reach = describe_reach(
            plan, self.references, self.ending.time_us, scores, self.client_prototypes
        )
        return {
            "format": FORMAT,
            "version": __version__,
            "data": self.dataset.title,
            "protocol": plan.plugins.protocol.name,
            "learner": plan.plugins.learner.name,
            "head": plan.plugins.head.name,
            "codec": plan.plugins.codec.name,
            "options": plan.plugins.stored_options(),
            "workload": plan.plugins.workload.name,
            "input_shape": self.input_shape,
            "features": self.dataset.feature_names,
            "every": plan.every_us / SECOND_US,
            "clients": plan.clients,
            "clients_running": sum(
                plan.fault_schedule.is_running(at, self.ending.time_us)
                for at in plan.fault_schedule.unevaluated
            )
            + len(running),
            "clients_faulty": sorted(plan.fault_schedule.faulty),
            "settled": self.ending.is_quiet and not plan.missions_cut,
            "time": final.time,
            "fingerprint": self.fingerprint(),
            "accuracy": {
                "mean": _defined(final.accuracy_mean),
                "min": _defined(final.accuracy_min),
                "pooled": _defined(final.accuracy_pooled),
                "isolated": _defined(final.accuracy_isolated),
                "base": _defined(final.accuracy_base),
                "field": _defined(final.accuracy_field),
            },
            "cross_entropy": {
                "mean": _defined(final.cross_entropy),
                "pooled": _defined(final.cross_entropy_pooled),
            },
            "evals": [
                {key: _defined(value) for key, value in row._asdict().items()}
                for row in {each.eval: each for each in self.evals}.values()
            ],
            "domains": self.stages and _defined(self.stages.summary()),
            "regret": _mean([at.accuracy_pooled - at.accuracy_mean for at in during]),
            "regret_error": _error_of_mean([at.sampling_error for at in during]),
            "isolated_regret": _mean([at.accuracy_pooled - at.accuracy_isolated for at in during]),
            "exact": measure_exactness(running, self.pooled)._asdict()
            if plan.plugins.give("means")
            else None,
            "reach": [{key: _defined(value) for key, value in row.items()} for row in reach],
            "examples": {
                "observed": sum(len(mission.rows) for mission in plan.missions),
                "distinct": int(self.pooled.counts.sum()),
            },
            "skipped": dict(self.dataset.skipped),
            "in_train_and_test": list(map(list, self.dataset.leaks())),
            "privacy": self.privacy,
            "recoveries": self.recoveries,
            "metrics": _defined(self.ascent.measures[-1]),
            "counters": _defined(total_counters(at for host in self.hosts for at in host.counters)),
            "messages": self.traffic.messages,
            "bytes": self.traffic.bytes,
            "drops": self.traffic.drops,
            "packets": {"sent": waste["packets"], "retries": waste["retries"]}
            if (waste := self.traffic.waste)["packets"]
            else None,
            "bytes_per_client": final.bytes_per_client,
            "floor": self.floor,
            "bytes_by_content": self.traffic.bytes_by_content(),
            "bytes_by_use": self.traffic.bytes_by_use(),
            "budget": self._spending(),
            "faults": [self._describe(planned) for planned in plan.fault_schedule.faults],
            "notes": self.notes,
            "worst_lag": None if lag_us is None else lag_us / SECOND_US,
            "seconds": {
                "simulate": round(self.simulate_s, 3),
                "evaluate": round(self.ascent.seconds, 3),
            },
            "actors": self.actors,
        }

    def _points_of_regret(self) -> list[Point]:
        by_time = {point.time: point for point in self.ascent.points}
        # A fleet that has settled stays as it is.
        settled = self.ascent.points[-1] if self.ending.is_quiet else None
        points = (
            by_time.get(time_us / SECOND_US, settled) for time_us in self.plan.regret_times_us
        )
        return [point for point in points if point and point.clients_evaluated]

    def _spending(self) -> dict[str, int | None]:
        budget, sent = self.plan.scenario.gossip.budget, self.traffic.bytes_sent_by()
        return {
            "allowed": budget.with_floor(self.floor).bytes_by(self.ending.time_us)
            if budget
            else None,
            "most_sent": max(sent[client] for client in range(self.plan.clients)),
            "withheld_messages": self.traffic.waste["withheld_messages"],
            "withheld_bytes": self.traffic.waste["withheld_bytes"],
        }

    def _describe(self, planned: PlannedFault) -> dict[str, Any]:
        fault, (start_us, end_us), spans_of, _ = planned
        who = counted(len(spans_of), "client")
        if len(spans_of) == 1:
            (peer,) = spans_of
            is_client = peer != self.plan.aggregator
            who = f"client {self.plan.topology.names[peer]}" if is_client else "aggregator"
        what = {
            "partition": "partition",
            "offline": f"{who} offline",
            "crash": f"{who} down, memory {fault.memory}",
            "join": f"{who} yet to join",
            "slow": f"{who} slow",
            "churn": f"churn of {who}",
        }
        end = None if end_us == FOREVER else end_us / SECOND_US
        text = what.get(fault.kind, f"{who} with {fault.kind.replace('_', ' ')}")
        return {"what": text, "start": start_us / SECOND_US, "end": end}


def _defined(value: Any) -> Any:
    """Replace NaN and infinity with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _defined(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_defined, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _mean(values: list[float]) -> Any:
    return _defined(sum(values) / len(values)) if values else None


def _error_of_mean(errors: list[float]) -> Any:
    """Combine the evaluations' errors, which are independent since each has its own sample."""
    return _defined(math.hypot(*errors) / len(errors)) if errors else None


def as_columns(names: Sequence[str], rows: Iterable[Sequence[object]]) -> Columns:
    rows = list(rows)
    return {name: np.array([row[index] for row in rows]) for index, name in enumerate(names)}
