"""A finished run, and its summary."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import xxhash

from p2p_recon import __version__
from p2p_recon.cache import Arrays
from p2p_recon.data.dataset import Dataset
from p2p_recon.engine.clocks import Ending
from p2p_recon.engine.host import HostResult
from p2p_recon.engine.traffic import total_traffic
from p2p_recon.plan import Plan
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.results.ascent import Point
from p2p_recon.results.references import measure_exactness
from p2p_recon.scenario.units import SECOND_US

FORMAT = 1
"""Of the whole run folder."""


@dataclass(frozen=True, eq=False)
class Outcome:
    plan: Plan
    dataset: Dataset
    weights: Arrays | None
    base: Prototypes
    pooled: Prototypes
    points: list[Point]
    """The planned evaluations, then one at the end."""
    ending: Ending
    hosts: list[HostResult]
    actors: list[dict[str, Any]]
    simulate_s: float

    def client_prototypes(self) -> list[Prototypes]:
        by_client = {
            client: each for host in self.hosts for client, each in host.prototypes.items()
        }
        return [by_client[client] for client in range(self.plan.clients)]

    def fingerprint(self) -> str | None:
        """Covers ids, counts, event times and message lengths, and no float."""
        if self.plan.scenario.runtime.clock == "wall":
            return None
        traces = sorted(trace for host in self.hosts for trace in host.traces.items())
        hasher = xxhash.xxh3_128(repr(traces).encode())
        for prototypes in self.client_prototypes():
            hasher.update(repr((prototypes.classes.tolist(), prototypes.counts.tolist())).encode())
        return hasher.hexdigest()

    def summary(self, total_s: float) -> dict[str, Any]:
        during, final = self.points[: len(self.plan.regret_times_us)], self.points[-1]
        traffic = total_traffic(host.traffic for host in self.hosts)
        lag_us = self.ending.worst_lag_us
        counters: Counter[str] = Counter()
        for host in self.hosts:
            counters.update(host.counters)  # Unlike +, this keeps a zero.
        return {
            "format": FORMAT,
            "version": __version__,
            "data": self.dataset.title,
            "protocol": self.plan.scenario.gossip.protocol,
            "clients": self.plan.clients,
            "settled": self.ending.is_quiet and not self.plan.missions_cut,
            "time": final.time,
            "fingerprint": self.fingerprint(),
            "accuracy": {
                "mean": _defined(final.accuracy_mean),
                "min": _defined(final.accuracy_min),
                "pooled": _defined(final.accuracy_pooled),
                "isolated": _defined(final.accuracy_isolated),
            },
            "regret": _mean([at.accuracy_pooled - at.accuracy_mean for at in during]),
            "isolated_regret": _mean([at.accuracy_pooled - at.accuracy_isolated for at in during]),
            "exact": measure_exactness(self.client_prototypes(), self.pooled)._asdict(),
            "examples": {
                "observed": sum(len(mission.rows) for mission in self.plan.missions),
                "distinct": int(self.pooled.counts.sum()),
            },
            "counters": dict(counters),
            "messages": traffic.messages,
            "bytes": traffic.bytes,
            "bytes_per_client": final.bytes_per_client,
            "worst_lag": None if lag_us is None else lag_us / SECOND_US,
            "seconds": {"simulate": round(self.simulate_s, 3), "total": round(total_s, 3)},
            "actors": self.actors,
        }


def _defined(value: float) -> float | None:
    return None if math.isnan(value) else value


def _mean(values: list[float]) -> float | None:
    return _defined(sum(values) / len(values)) if values else None
