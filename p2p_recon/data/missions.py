"""Who sees which rows, and when."""

import heapq
from typing import NamedTuple

import numpy as np

from p2p_recon.basics.arrays import Integers
from p2p_recon.basics.errors import InputError
from p2p_recon.basics.streams import Stream
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.domains.course import Task
from p2p_recon.scenario.missions import Missions

MAX_OBSERVATIONS = 10_000_000


class PlannedMission(NamedTuple):
    time_us: int
    client: int
    rows: Integers
    task: Task | None = None


def plan_missions(
    settings: Missions, dataset: Dataset, clients: int, seed: int
) -> list[PlannedMission]:
    """In order of time, until every field example has been seen or each client has done `count`."""
    expected_observations(settings, dataset, clients)
    world = _World(settings, dataset, Stream(seed, "missions"))
    every_us = settings.every_us
    timers = [Stream(seed, "mission timer", client) for client in range(clients)]
    in_rounds = settings.mode == "rounds"
    firsts_us = (every_us if in_rounds else timer.below(every_us) for timer in timers)
    due = sorted((time_us, client, 1) for client, time_us in enumerate(firsts_us))
    missions = []
    while due and world.unseen:
        time_us, client, number = heapq.heappop(due)
        missions.append(PlannedMission(time_us, client, world.draw_mission()))
        if number != settings.count:
            wait_us = (
                every_us if in_rounds else (every_us + 1) // 2 + timers[client].below(every_us)
            )
            heapq.heappush(due, (time_us + wait_us, client, number + 1))
    return missions


def expected_observations(settings: Missions, dataset: Dataset, clients: int) -> float:
    """Refuses too many."""
    examples = len(dataset.training_rows(field=True))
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
    """The field examples, by class: those that someone has seen, and those that no one has."""

    def __init__(self, settings: Missions, dataset: Dataset, luck: Stream) -> None:
        self._settings, self._luck = settings, luck
        self._reshares_owed = 0
        self.unseen: dict[int, list[int]] = {}
        rows = dataset.training_rows(field=True)
        for row, label in zip(rows.tolist(), dataset.labels[rows].tolist(), strict=True):
            self.unseen.setdefault(label, []).append(row)
        self._seen: dict[int, list[int]] = {label: [] for label in self.unseen}

    def draw_mission(self) -> Integers:
        open_classes = list(self.unseen)
        count = min(self._settings.classes, len(open_classes))
        labels = [self._luck.take(open_classes) for _ in range(count)]
        return np.array([row for label in labels for row in self._draw_examples(label)])

    def _draw_examples(self, label: int) -> list[int]:
        seen, unseen = self._seen[label], self.unseen[label]
        rows: list[int] = []
        while unseen and len(rows) < self._settings.examples:
            # A class that is new has nothing to reshare, so such a draw is made up for later.
            self._reshares_owed += self._luck.chance(self._settings.reshare)
            is_reshare = bool(self._reshares_owed and seen)
            self._reshares_owed -= is_reshare
            rows.append(self._luck.take(seen if is_reshare else unseen))
        seen += rows
        if not unseen:
            del self.unseen[label]
        return rows
