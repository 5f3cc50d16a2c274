"""A labelled source, split into base and field classes and into training and test rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from p2p_recon.core.arrays import Ids, Integers
from p2p_recon.core.cache import digest
from p2p_recon.core.errors import InputError


class ObservationLog(NamedTuple):
    """Observations that a table gives: of which row, and by whom or when, or both."""

    rows: Integers
    clients: NDArray[np.str_] | None
    times_us: Integers | None

    def only(self, is_kept: NDArray[np.bool_]) -> "ObservationLog":
        clients, times_us = self.clients, self.times_us
        return ObservationLog(
            self.rows[is_kept],
            None if clients is None else clients[is_kept],
            None if times_us is None else times_us[is_kept],
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    title: str
    inputs: NDArray[Any]
    """Images, or else embeddings [n, d]."""
    ids: Ids
    """A hash of each row's content."""
    names: NDArray[Any]
    """What the source calls each row: a number or a relative path."""
    labels: Integers
    is_test: NDArray[np.bool_]
    class_names: NDArray[Any]
    field_classes: int
    """Labels below this are field classes, and the rest are base classes."""
    quarter_turns: bool = False
    """Whether a turned image makes a new class for pretraining."""
    domains: Integers | None = None
    """Each row's. With domains there are no base classes."""
    domain_names: tuple[str, ...] = ()
    observation_log: ObservationLog | None = None
    notes: tuple[str, ...] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Unreadable images, each with why."""
    has_own_split: bool = False
    """Whether a user's source says which rows are for testing."""
    preprocessing: str | None = None
    """That of a pretrained model's library, as JSON, if the images are meant for one."""
    awaits_resizing: bool = False
    """Small images are kept as they are, and get that library's size as they are embedded."""

    @property
    def has_images(self) -> bool:
        return self.inputs.ndim == 4

    def dimension(self, backbone: Any) -> int:
        """Return the numbers in an embedding, given the scenario's `backbone` section."""
        shape = self.inputs.shape
        return int(backbone.dimension(shape[2]) if self.has_images else shape[1])

    @property
    def base_classes(self) -> int:
        return len(self.class_names) - self.field_classes

    def floor_bytes(self, dimension: int) -> int:
        """Bytes a client: each field prototype received once, at a byte a number."""
        return self.field_classes * dimension

    def training_rows(self, *, field: bool) -> Integers:
        return np.flatnonzero(~self.is_test & ((self.labels < self.field_classes) == field))

    def distinct(self, rows: Integers) -> Integers:
        """The first row of each example among these. An example is a class and an id."""
        examples = np.stack([self.labels[rows].astype(np.uint64), self.ids[rows]], axis=1)
        return rows[np.sort(np.unique(examples, axis=0, return_index=True)[1])]

    @property
    def cells(self) -> Integers:
        """A number for each row that tells its class and its domain."""
        return self.labels + len(self.class_names) * (0 if self.domains is None else self.domains)

    @property
    def digest(self) -> str:
        """It tells one copy of a data set from another."""
        return digest({"ids": self.ids, "labels": self.cells, "is_test": self.is_test})

    def with_rows(self, rows: Integers) -> Self:
        """They are in rising order."""
        columns = ["inputs", "ids", "names", "labels", "is_test"]
        columns += [] if self.domains is None else ["domains"]
        kept = {name: getattr(self, name)[rows] for name in columns}
        observation_log = self.observation_log and self.observation_log.only(
            np.isin(self.observation_log.rows, rows)
        )
        observation_log = observation_log and observation_log._replace(
            rows=rows.searchsorted(observation_log.rows)
        )
        return replace(self, **kept, observation_log=observation_log)

    def leaks(self) -> list[tuple[Any, Any]]:
        """The name of each test row that training has too, under any label, and that copy's."""
        trained = np.flatnonzero(~self.is_test)
        leaked = np.flatnonzero(self.is_test & np.isin(self.ids, self.ids[trained]))
        trained = trained[self.ids[trained].argsort(kind="stable")]
        copies = trained[self.ids[trained].searchsorted(self.ids[leaked])]
        return list(zip(self.names[leaked].tolist(), self.names[copies].tolist(), strict=True))

    def with_field_classes(self, count: int) -> Self:
        is_kept = (self.labels < count) | (self.labels >= self.field_classes)
        labels = self.labels[is_kept]
        return replace(
            self.with_rows(np.flatnonzero(is_kept)),
            labels=np.where(labels < count, labels, labels - (self.field_classes - count)),
            class_names=np.delete(self.class_names, slice(count, self.field_classes)),
            field_classes=count,
        )


def classes_of_path(given: ArrayLike, settings: Any) -> tuple[NDArray[Any], Integers]:
    """The classes' names, with the base classes last, and each row's label."""
    names, ranks = np.unique(given, return_inverse=True)
    if (base := settings.base_classes) >= len(names):
        cause = f"{base} leaves no field class: {settings.source} has {len(names)} classes"
        raise InputError(f"{cause}; set fewer, or 0", key="data.base_classes")
    return np.roll(names, -base), (ranks - base) % len(names)


def content_ids(contents: NDArray[Any] | list[bytes]) -> Ids:
    return np.array([xxhash.xxh3_64_intdigest(content) for content in contents], dtype=np.uint64)


def places_in_class(labels: Integers) -> Integers:
    """For each row, how many earlier rows have its label."""
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    places = np.empty(len(labels), dtype=np.int64)
    places[order] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[order]]
    return places


def last_of_each_class(labels: Integers, count: int) -> NDArray[np.bool_]:
    return places_in_class(labels[::-1])[::-1] < count


def last_share_of_each(groups: Integers, share: float) -> NDArray[np.bool_]:
    """At least one row of a group, but never all."""
    sizes = np.bincount(groups)[groups]
    counts = np.minimum(np.maximum(np.rint(share * sizes), share > 0), sizes - 1)
    return places_in_class(groups) >= sizes - counts  # type: ignore[no-any-return]
