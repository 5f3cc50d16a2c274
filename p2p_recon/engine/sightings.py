"""Which sightings count at a time, and in which class. No peer's code has a part in this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Ids, Integers
from p2p_recon.core.retraction import Retraction
from p2p_recon.core.units import FOREVER
from p2p_recon.core.workload import Period, PlannedMission, period_at


class Relabelling(NamedTuple):
    """After this time, these examples are seen in another class."""

    time_us: int
    ids: Ids
    labels: dict[int, int]
    """This holds the class in each period from then on, as a drift may rename it."""


class Columns(NamedTuple):
    """Each sighting has a row here, in order of time."""

    missions: Integers
    times_us: Integers
    clients: Integers
    rows: Integers


def _joined(parts: Iterable[Integers]) -> Integers:
    return np.concatenate([np.empty(0, np.int64), *parts])


@dataclass(frozen=True, eq=False)
class Sightings:
    missions: list[PlannedMission]
    ids: Ids
    """This is the id of every row of the data set."""
    periods: list[Period]
    relabellings: list[Relabelling]
    retractions: list[Retraction]
    forget_after_us: int | None

    @property
    def can_change(self) -> bool:
        """Say whether a sighting can stop counting, or a row can change its class."""
        return bool(self.retractions or self.forget_after_us or len(self.periods) > 1)

    def labels_of(self, mission: PlannedMission) -> Integers:
        """Return the classes that a mission's rows have at its time."""
        period = period_at(self.periods, mission.time_us)
        labels = self.periods[period].labels[mission.rows]
        for time_us, ids, given in self.relabellings:
            if time_us < mission.time_us:
                labels[np.isin(self.ids[mission.rows], ids)] = given[period]
        return labels

    @cached_property
    def labels(self) -> Integers:
        return _joined(map(self.labels_of, self.missions))

    @cached_property
    def columns(self) -> Columns:
        sizes = np.array([len(each.rows) for each in self.missions], np.int64)
        heads = [(number, each.time_us, each.client) for number, each in enumerate(self.missions)]
        numbers, times_us, clients = np.array(heads, np.int64).reshape(-1, 3).repeat(sizes, 0).T
        return Columns(numbers, times_us, clients, _joined(each.rows for each in self.missions))

    @cached_property
    def examples(self) -> Integers:
        """Number the examples. An example is a class and an id."""
        numbers = np.unique(self.ids, return_inverse=True)[1]
        examples: Integers = self.labels * len(numbers) + numbers[self.columns.rows]
        return examples

    @cached_property
    def ends_us(self) -> Integers:
        """Return when each sighting stops counting."""
        return self.ends_under(self.retractions)

    def ends_under(
        self, retractions: Sequence[Retraction], places: Integers | slice = slice(None)
    ) -> Integers:
        """Return when some sightings would stop counting, if these were all the retractions."""
        _, times_us, clients, rows = (column[places] for column in self.columns)
        ids, age_us = self.ids[rows], self.forget_after_us
        ends_us = times_us + age_us if age_us else np.full(len(rows), FOREVER)
        for time_us, client, withdrawn in retractions:
            is_named = clients == client
            if withdrawn:
                is_named |= np.isin(ids, np.array(withdrawn, np.uint64))
            ends_us[is_named & (times_us <= time_us) & (time_us < ends_us)] = time_us
        return ends_us

    def count_at(self, time_us: int) -> NDArray[np.bool_]:
        """Mark the sightings that count at a time."""
        return (self.columns.times_us <= time_us) & (time_us < self.ends_us)

    def left_of(
        self, missions: list[int], retractions: Sequence[Retraction], time_us: int
    ) -> Integers:
        """Return the places of what someone holds who knows only these missions and retractions."""
        places = np.flatnonzero(np.isin(self.columns.missions, missions))
        left: Integers = places[time_us < self.ends_under(retractions, places)]
        return left

    def counts_at(self, time_us: int, classes: int) -> Integers:
        """Count each class's distinct examples among the sightings that count at a time."""
        examples = np.unique(self.examples[self.count_at(time_us)])
        return np.bincount(examples // len(self.ids), minlength=classes)

    @cached_property
    def changes_us(self) -> Integers:
        """Return, in order, the times at which a sighting stops counting or a period begins."""
        return np.unique(np.append(self.ends_us, [each.start_us for each in self.periods]))

    @cached_property
    def gaps(self) -> Integers:
        """Return a row (class, start, end) for each span in which a class has no example left."""
        gaps = [np.empty((0, 3), np.int64)]
        for label in np.unique(self.labels).tolist() if self.can_change else ():
            is_own = self.labels == label
            starts_us = np.maximum.accumulate(self.ends_us[is_own])
            ends_us = np.append(self.columns.times_us[is_own][1:], FOREVER)
            spans = np.stack([np.full(len(ends_us), label), starts_us, ends_us], axis=1)
            gaps.append(spans[starts_us < ends_us])
        return np.concatenate(gaps)

    def of_examples(self, ids: Ids, until_us: int) -> Integers:
        """Return the places of these examples' sightings up to a time, void or not."""
        _, times_us, _, rows = self.columns
        return np.flatnonzero(np.isin(self.ids[rows], ids) & (times_us <= until_us))
