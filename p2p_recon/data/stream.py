"""The workload `stream`, which goes on for as long as is asked, and can drift."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from p2p_recon.core.arrays import Integers
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.plugins import Traits, listed, option
from p2p_recon.core.streams import Stream
from p2p_recon.core.units import SECOND_US, text_of
from p2p_recon.core.workload import PlannedMission, period_at
from p2p_recon.data.workloads import MAX_OBSERVATIONS, Skew, Staggered, rows_by_client, split_by
from p2p_recon.scenario import fields

_Name = Annotated[str, BeforeValidator(text_of)]


@dataclass(frozen=True)
class Change:
    """This is an item of `missions.drift`."""

    at: fields.Duration
    swap: tuple[_Name, ...] = ()
    labels: dict[_Name, _Name] = field(default_factory=dict)
    domain: _Name | None = None

    def __post_init__(self) -> None:
        if not (self.swap or self.labels or self.domain):
            raise ValueError("each item needs swap, labels or domain")
        if self.swap and (len(self.swap) != 2 or len(set(self.swap)) != 2 or self.labels):
            raise ValueError("swap takes two classes, and can't stand beside labels")


class Streaming(Staggered):
    """This gives missions at random times, and goes through each class's rows again and again."""

    @dataclass(frozen=True)
    class Options(Skew):
        examples: fields.Count = listed(5)
        duration: fields.Period = option(600 * SECOND_US, "How long the missions go on.")
        drift: tuple[Change, ...] = option((), "The changes of labels or of the domain.")

    traits = Traits(gives=("classes", "domain data"))

    @classmethod
    def _expected_sightings(
        cls, options: Any, every_us: int, clients: int, dataset: Dataset
    ) -> float | None:
        if (log := dataset.observation_log) is not None and log.times_us is not None:
            return None
        size = min(options.classes, dataset.field_classes) * options.examples
        if (sightings := float(clients * size * options.duration / every_us)) > MAX_OBSERVATIONS:
            cause = f"is so long that it would pass the limit of {MAX_OBSERVATIONS:,} observations"
            raise InputError(cause, key="missions.options.duration")
        return sightings

    @cached_property
    def _changes(self) -> list[tuple[str, Change]]:
        """Return the changes in order of time, each with its key."""
        changes = enumerate(self.setup.options.drift)
        keyed = [(f"missions.options.drift.{number}", change) for number, change in changes]
        return sorted(keyed, key=lambda each: each[1].at)

    @cached_property
    def _looks(self) -> list[tuple[int, int | None]]:
        """Return when the stream moves to each domain. None stands for all the rows."""
        names, moves = self.setup.dataset.domain_names, list[tuple[int, int | None]]()
        for key, change in self._changes:
            if change.domain is None:
                continue
            if change.domain not in names:
                hint = suggest(change.domain, names) if names else "data.domains: all reads them"
                raise InputError(f"there is no domain {change.domain!r}; {hint}", key=key)
            moves.append((change.at, names.index(change.domain)))
        return [(0, 0 if moves else None), *moves]

    def _in_view(self, rows: Integers, time_us: int) -> Integers:
        _, domain = self._looks[period_at(self._looks, time_us)]
        domains = self.setup.dataset.domains
        return rows if domain is None or domains is None else rows[domains[rows] == domain]

    def missions(self) -> Iterator[PlannedMission]:
        setup, options, log = self.setup, self.setup.options, self.setup.dataset.observation_log
        if log is not None and log.times_us is not None:
            yield from self.replayed(log)
            return
        (dealt, party_of), rng = self._parties(), Stream(setup.seed, "missions")
        pools: dict[tuple[int, int], list[tuple[list[int], list[int]]]] = {}
        for time_us, client in self._due():
            if (key := (party_of[client], period_at(self._looks, time_us))) not in pools:
                own = self._in_view(dealt[party_of[client]], time_us)
                by_class = split_by(own, setup.labels[own], setup.dataset.field_classes)
                pools[key] = [(each.tolist(), []) for each in by_class if len(each)]
            classes, rows = list(pools[key]), []
            for _ in range(min(options.classes, len(classes))):
                whole, unseen = rng.take(classes)
                unseen += [] if unseen else whole
                rows += [rng.take(unseen) for _ in range(min(options.examples, len(unseen)))]
            if rows:
                yield PlannedMission(time_us, client, np.array(rows))

    def _parties(self) -> tuple[list[Integers], Sequence[int]]:
        setup, log = self.setup, self.setup.dataset.observation_log
        if log is not None:
            log = log.only(np.isin(log.rows, setup.rows))
            return rows_by_client(log, setup.client_names), range(setup.clients)
        if setup.options.skew == "popularity":
            raise InputError("popularity needs missions.mode: staggered", key="missions.skew")
        return self._dealt()

    def _due(self) -> list[tuple[int, int]]:
        setup, options = self.setup, self.setup.options
        self._expected_sightings(options, setup.every_us, setup.clients, setup.dataset)
        due = sorted(
            (time_us, client)
            for client in range(setup.clients)
            for time_us in itertools.takewhile(lambda us: us < options.duration, self.times(client))
        )
        if not due:
            cause = "is over before the first mission; make it longer than missions.every"
            raise InputError(cause, key="missions.options.duration")
        return due

    def test_rows(self) -> Integers:
        return self._in_view(np.flatnonzero(self.setup.dataset.is_test), 0)

    def drift(self) -> Iterator[Sequence[Any]]:
        dataset, labels = self.setup.dataset, self.setup.labels
        for key, change in self._changes:
            new_of = np.arange(len(dataset.class_names))
            pairs = (change.swap, change.swap[::-1]) if change.swap else change.labels.items()
            for old, new in pairs:
                new_of[dataset.field_class(old, key)] = dataset.field_class(new, key)
            labels = new_of[labels]
            yield change.at, labels, self._in_view(np.flatnonzero(dataset.is_test), change.at)
