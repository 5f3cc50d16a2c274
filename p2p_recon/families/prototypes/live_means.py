"""Pooled and isolated where sightings can stop counting, or rows can change their class.

These go sighting by sighting. So wherever `References` lists missions, this lists sightings.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from p2p_recon.core.arrays import Integers
from p2p_recon.core.retraction import Retraction
from p2p_recon.engine.references import ReadyRun
from p2p_recon.families.prototypes.plain_means import MeanReferences, PlainMeans
from p2p_recon.families.prototypes.table import Prototypes


class LiveReferences(MeanReferences):
    def _maker_of_means(self, run: ReadyRun) -> Callable[[], PlainMeans]:
        seen = run.plan.sightings
        missions, _, _, rows = seen.columns
        # A row that is seen in two classes takes two places.
        pairs = seen.labels * len(seen.ids) + rows
        _, firsts, places = np.unique(pairs, return_index=True, return_inverse=True)
        table = seen.labels[firsts], seen.examples[firsts], run.vectors[rows[firsts]]

        def by_mission(sightings: list[int]) -> list[Integers]:
            starts = np.flatnonzero(np.diff(missions[sightings])) + 1
            return np.split(places[sightings], starts) if sightings else []

        return partial(PlainMeans, run.plan.plugins.head.kind, by_mission, *table)

    def pooled(self, time_us: int) -> Prototypes:
        return self._pooled.learn(np.flatnonzero(self._plan.sightings.count_at(time_us)).tolist())

    def of_news(
        self, missions: list[int], retractions: Sequence[Retraction], time_us: int
    ) -> Prototypes:
        left = self._plan.sightings.left_of(missions, retractions, time_us)
        return self._new_means().learn(left.tolist())

    def _remembered_missions(self, clients: list[int], time_us: int) -> dict[int, list[int]]:
        seen, remembered = self._plan.sightings, super()._remembered_missions(clients, time_us)
        missions = [number for own in remembered.values() for number in own]
        places = np.flatnonzero(seen.count_at(time_us) & np.isin(seen.columns.missions, missions))
        observers = seen.columns.clients[places].tolist()
        sightings_of: dict[int, list[int]] = {client: [] for client in clients}
        for client, place in zip(observers, places.tolist(), strict=True):
            sightings_of[client].append(place)
        return sightings_of
