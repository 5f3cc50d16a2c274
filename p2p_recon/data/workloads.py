"""Dealing examples out unevenly."""

import heapq
import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from scipy.special import gammaincinv, softmax

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError
from p2p_recon.core.streams import Stream
from p2p_recon.core.workload import Task
from p2p_recon.scenario.data import SOURCE_KEY
from p2p_recon.scenario.schema import Missions

T = TypeVar("T")

MAX_DRAWS = 10_000_000
"""Of parties × classes, and with domains also of clients × stages × rounds."""


def shared_out(
    rows: Integers, labels: Integers, parties: int, alpha: float, rng: Stream
) -> Iterator[Integers]:
    """Each party's rows. Its share of a class is drawn from a Dirichlet distribution."""
    owners = np.empty(len(rows), np.int64)
    for label in np.unique(labels):
        places = shuffled(np.flatnonzero(labels == label).tolist(), rng)
        ends = np.cumsum(dirichlet(alpha, parties, rng))[:-1] * len(places)
        owners[places] = ends.searchsorted(np.arange(len(places)) + rng.uniform())
    order = owners.argsort(kind="stable")
    return iter(np.split(rows[order], owners[order].searchsorted(np.arange(1, parties))))


def dirichlet(alpha: float, count: int, rng: Stream) -> Floats:
    """Gamma(α) is Gamma(α + 1) × U^(1/α), whose logarithm can't underflow."""
    first, second = np.reshape([rng.uniform() or 0.5 for _ in range(2 * count)], (2, count))
    shares: Floats = softmax(np.log(gammaincinv(alpha + 1, first)) + np.log(second) / alpha)
    return shares


def shuffled(items: Sequence[T], rng: Stream) -> list[T]:
    left = list(items)
    return [rng.take(left) for _ in items]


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
    sampler = (_ZipfSampler if settings.skew == "popularity" else _Sampler)(settings, dataset, seed)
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
            missions.append(PlannedMission(time_us, client, sampler.draw_mission(unseen)))
            if number != settings.count:
                heapq.heappush(due, (next(timers[client]), client, number + 1))
    return missions


def mission_times(settings: Missions, seed: int, client: int) -> Iterator[int]:
    every_us, rng = settings.every_us, Stream(seed, "mission timer", client)
    if settings.mode == "rounds":
        return itertools.count(every_us, every_us)
    waits_us = ((every_us + 1) // 2 + rng.below(every_us) for _ in itertools.count())
    return itertools.accumulate(waits_us, initial=rng.below(every_us))


def _dealt(
    settings: Missions, dataset: Dataset, clients: int, seed: int, regions: Sequence[int]
) -> Iterable[Integers]:
    """The rows that each party is the first to see: a client, a region, or the whole fleet."""
    rows, rng = dataset.training_rows(field=True), Stream(seed, "skew")
    labels = dataset.labels[rows]
    if settings.skew == "dirichlet":
        if clients * dataset.field_classes > MAX_DRAWS:
            cause = f"dirichlet is limited to {MAX_DRAWS:,} clients × classes"
            raise InputError(cause, key="missions.skew")
        return shared_out(rows, labels, clients, settings.alpha, rng)
    if settings.skew == "region":
        homes = np.array(shuffled(range(dataset.field_classes), rng)) % settings.regions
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
    if dataset.observation_log is not None:
        return len(dataset.observation_log.rows)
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


class _Sampler:
    """It remembers what has been seen, and so can be reshared."""

    def __init__(self, settings: Missions, dataset: Dataset, seed: int) -> None:
        self._settings, self._rng = settings, Stream(seed, "missions")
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
            self._reshares_owed += self._rng.chance(self._settings.reshare)
            is_reshare = bool(self._reshares_owed and seen)
            self._reshares_owed -= is_reshare
            rows.append(self._take(seen) if is_reshare else self._rng.take(unseen))
        seen += rows
        self._put_in_order(seen)
        return rows

    def _ranked(self, classes: Iterable[int]) -> list[int]:
        return list(classes)

    def _put_in_order(self, rows: list[int]) -> None:
        return

    def _take(self, items: list[int]) -> int:
        return self._rng.take(items)


class _ZipfSampler(_Sampler):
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
            bisect_right(self._totals, self._rng.uniform() * self._totals[last], hi=last)
        )


def replay_missions(
    settings: Missions, dataset: Dataset, clients: list[str], seed: int
) -> list[PlannedMission]:
    """In order of time. Where the table gives no client, one is drawn for each row."""
    observation_log = dataset.observation_log
    assert observation_log is not None
    observation_log = observation_log.only(
        np.isin(observation_log.rows, dataset.training_rows(field=True))
    )
    if not len(observation_log.rows):
        cause = f"{dataset.title} has no observation of a field class left to replay"
        raise InputError(cause, key=SOURCE_KEY)
    if observation_log.times_us is not None and settings.mode == "rounds":
        raise InputError(f"can't be rounds, since {dataset.title} gives times", key="missions.mode")
    if observation_log.clients is None:
        rng = Stream(seed, "observers")
        observers = [rng.below(len(clients)) for _ in observation_log.rows]
    else:
        number_of = {name: number for number, name in enumerate(clients)}
        observers = [number_of[name] for name in observation_log.clients.tolist()]

    if observation_log.times_us is None:
        size = settings.classes * settings.examples
        timers = {client: mission_times(settings, seed, client) for client in set(observers)}
        counts, latest_us, times_us = dict.fromkeys(timers, 0), dict.fromkeys(timers, 0), []
        for client in observers:
            if not counts[client] % size:
                latest_us[client] = next(timers[client])
            counts[client] += 1
            times_us.append(latest_us[client])
    else:
        times_us = observation_log.times_us.tolist()

    seen: dict[tuple[int, int], list[int]] = {}
    for time_us, client, row in zip(
        times_us, observers, observation_log.rows.tolist(), strict=True
    ):
        seen.setdefault((time_us, client), []).append(row)
    return [PlannedMission(*at, np.array(rows)) for at, rows in sorted(seen.items())]
