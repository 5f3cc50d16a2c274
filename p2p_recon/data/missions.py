"""Who sees which rows, and when."""

import heapq
import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from p2p_recon.basics.arrays import Integers
from p2p_recon.basics.errors import InputError
from p2p_recon.basics.streams import Stream
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.domains.course import Task
from p2p_recon.data.shares import MAX_DRAWS, shared_out, shuffled
from p2p_recon.scenario.missions import Missions

MAX_OBSERVATIONS = 10_000_000

_Unseen: TypeAlias = dict[int, list[int]]
"""By class, the rows that no one has seen."""


class PlannedMission(NamedTuple):
    time_us: int
    client: int
    rows: Integers
    task: Task | None = None


def plan_missions(
    settings: Missions, dataset: Dataset, clients: int, seed: int, regions: Sequence[int] = ()
) -> list[PlannedMission]:
    """In order of time, until every field example has been seen or each client has done `count`.

    `regions` has each client's, if the skew needs them.
    """
    expected_observations(settings, dataset, clients)
    world = (_PopularWorld if settings.skew == "popularity" else _World)(settings, dataset, seed)
    unseen_by = [
        _by_class(rows, dataset) for rows in _dealt(settings, dataset, clients, seed, regions)
    ]
    party_of = {"region": regions, "dirichlet": range(clients)}.get(settings.skew, [0] * clients)
    timers = [mission_times(settings, seed, client) for client in range(clients)]
    due = sorted((next(timer), client, 1) for client, timer in enumerate(timers))
    missions = []
    while due:
        time_us, client, number = heapq.heappop(due)
        if unseen := unseen_by[party_of[client]]:
            missions.append(PlannedMission(time_us, client, world.draw_mission(unseen)))
            if number != settings.count:
                heapq.heappush(due, (next(timers[client]), client, number + 1))
    return missions


def mission_times(settings: Missions, seed: int, client: int) -> Iterator[int]:
    every_us, luck = settings.every_us, Stream(seed, "mission timer", client)
    if settings.mode == "rounds":
        return itertools.count(every_us, every_us)
    waits_us = ((every_us + 1) // 2 + luck.below(every_us) for _ in itertools.count())
    return itertools.accumulate(waits_us, initial=luck.below(every_us))


def _dealt(
    settings: Missions, dataset: Dataset, clients: int, seed: int, regions: Sequence[int]
) -> Iterable[Integers]:
    """The rows that each party is the first to see: a client, a region, or the whole fleet."""
    rows, luck = dataset.training_rows(field=True), Stream(seed, "skew")
    labels = dataset.labels[rows]
    if settings.skew == "dirichlet":
        if clients * dataset.field_classes > MAX_DRAWS:
            cause = f"dirichlet is limited to {MAX_DRAWS:,} clients × classes"
            raise InputError(cause, key="missions.skew")
        return shared_out(rows, labels, clients, settings.alpha, luck)
    if settings.skew == "region":
        homes = np.array(shuffled(range(dataset.field_classes), luck)) % settings.regions
        return (rows[homes[labels] == region] for region in range(settings.regions))
    return [rows]


def _by_class(rows: Integers, dataset: Dataset) -> _Unseen:
    unseen: _Unseen = {}
    for row, label in zip(rows.tolist(), dataset.labels[rows].tolist(), strict=True):
        unseen.setdefault(label, []).append(row)
    return unseen


def expected_observations(settings: Missions, dataset: Dataset, clients: int) -> float:
    """Refuses too many."""
    examples = len(dataset.training_rows(field=True))
    if dataset.diary is not None:
        return len(dataset.diary.rows)
    if settings.mode == "domains":
        return examples
    by_data = examples / (1 - settings.reshare) if settings.reshare < 1 else np.inf
    by_count = (settings.count or np.inf) * clients * settings.classes * settings.examples
    if min(by_data, by_count) > MAX_OBSERVATIONS:
        raise InputError(
            f"with reshare {settings.reshare} the missions would pass the limit of "
            f"{MAX_OBSERVATIONS:,} observations; set a count that ends them sooner",
            key="missions.count",
        )
    return min(by_data, by_count)


class _World:
    """It remembers what has been seen, and so can be reshared."""

    def __init__(self, settings: Missions, dataset: Dataset, seed: int) -> None:
        self._settings, self._luck = settings, Stream(seed, "missions")
        self._reshares_owed = 0
        self._seen: defaultdict[int, list[int]] = defaultdict(list)

    def draw_mission(self, unseen: _Unseen) -> Integers:
        open_classes = self._ranked(unseen)
        count = min(self._settings.classes, len(open_classes))
        labels = [self._take(open_classes) for _ in range(count)]
        rows = [row for label in labels for row in self._draw_examples(label, unseen[label])]
        for label in labels:
            if not unseen[label]:
                del unseen[label]
        return np.array(rows)

    def _draw_examples(self, label: int, unseen: list[int]) -> list[int]:
        seen = self._seen[label]
        rows: list[int] = []
        while unseen and len(rows) < self._settings.examples:
            # A class that is new has nothing to reshare, so such a draw is made up for later.
            self._reshares_owed += self._luck.chance(self._settings.reshare)
            is_reshare = bool(self._reshares_owed and seen)
            self._reshares_owed -= is_reshare
            rows.append(self._take(seen) if is_reshare else self._luck.take(unseen))
        seen += rows
        self._put_in_order(seen)
        return rows

    def _ranked(self, classes: Iterable[int]) -> list[int]:
        return list(classes)

    def _put_in_order(self, rows: list[int]) -> None:
        return

    def _take(self, items: list[int]) -> int:
        return self._luck.take(items)


class _PopularWorld(_World):
    """Zipf's law. Classes have a random rank, and a class's images that of their first sighting."""

    def __init__(self, settings: Missions, dataset: Dataset, seed: int) -> None:
        super().__init__(settings, dataset, seed)
        self._rank_of_class = shuffled(range(dataset.field_classes), Stream(seed, "skew"))
        self._rank_of_row: dict[int, int] = {}
        ranks = range(1, 1 + max(dataset.field_classes, np.bincount(dataset.labels).max()))
        self._totals = list(itertools.accumulate(rank**-settings.zipf for rank in ranks))

    def _ranked(self, classes: Iterable[int]) -> list[int]:
        return sorted(classes, key=self._rank_of_class.__getitem__)

    def _put_in_order(self, rows: list[int]) -> None:
        rows.sort(key=lambda row: self._rank_of_row.setdefault(row, len(self._rank_of_row)))

    def _take(self, items: list[int]) -> int:
        last = len(items) - 1
        return items.pop(
            bisect_right(self._totals, self._luck.uniform() * self._totals[last], hi=last)
        )
