"""The most that each client could know: the missions with a time-respecting path to it.

Links are taken as instant and lossless here, so no protocol can do better. On a graph that never
changes, that is a client's component.
"""

from collections import deque
from typing import Any

import numpy as np

from p2p_recon.planning.plan import Plan
from p2p_recon.prototypes.exam import Score
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.results.references import References, measure_exactness

_DOWN, _WIPE, _UP, _MISSION = range(4)


def reachable_missions(plan: Plan, end_us: int) -> dict[int, int]:
    """For each peer, a bit for each of the plan's missions."""
    known = dict.fromkeys(plan.links, 0)
    linked: dict[int, set[int]] = {peer: set() for peer in plan.links}
    with_news: deque[int] = deque()
    queued: set[int] = set()

    def tell(peer: int, missions: int) -> None:
        if missions & ~known[peer]:
            known[peer] |= missions
            if peer not in queued:
                queued.add(peer)
                with_news.append(peer)

    def spread() -> None:
        while with_news:
            queued.remove(peer := with_news.popleft())
            for neighbour in linked[peer]:
                tell(neighbour, known[peer])

    for time_us, kind, peer, other in _changes(plan):
        if time_us > end_us:
            break
        if kind == _UP:
            linked[peer].add(other)
            tell(other, known[peer])
        elif kind == _MISSION:
            tell(peer, 1 << other)
        else:
            spread()  # It can wait until something is about to be taken away.
            if kind == _DOWN:
                linked[peer].remove(other)
            else:
                known[peer] = 0
    spread()
    return known


def _changes(plan: Plan) -> list[tuple[int, int, int, int]]:
    changes = [(at, _MISSION, client, bit) for bit, (at, client, *_) in enumerate(plan.missions)]
    for source, links in plan.links.items():
        for target, link in links.items():
            for start_us, end_us in link.uptime:
                changes += [(start_us, _UP, source, target), (end_us, _DOWN, source, target)]
    for peer, stops in plan.outages.stops.items():
        changes += [(stop.start_us, _WIPE, peer, 0) for stop in stops if stop.loses_memory]
    return sorted(changes)


def describe_reach(
    plan: Plan,
    references: References,
    end_us: int,
    scores: dict[int, Score],
    prototypes: list[Prototypes],
) -> list[dict[str, Any]]:
    """The clients that are running at the end, in groups of one component and one reach."""
    if not plan.protocol.keeps_means:
        return []
    known = reachable_missions(plan, end_us)
    groups: dict[tuple[int, int], list[int]] = {}
    for number, peers in enumerate(plan.components):
        for client in sorted(peers & scores.keys()):
            groups.setdefault((number, known[client]), []).append(client)
    rows = []
    for (component, missions), clients in groups.items():
        bits = enumerate(reversed(f"{missions:b}"))
        best = references.of_missions([at for at, bit in bits if bit == "1"])
        exactness = measure_exactness([prototypes[client] for client in clients], best)
        rows.append(
            {
                "component": component,
                "clients": clients,
                "examples": int(best.counts.sum()),
                "best": references.score(best, end_us).accuracy,
                "accuracy": float(np.mean([scores[client].accuracy for client in clients])),
                "exact": exactness.counts and exactness.means,
                "exact_counts": exactness.counts,
            }
        )
    return sorted(rows, key=lambda row: (row["component"], -len(row["clients"]), -row["examples"]))
