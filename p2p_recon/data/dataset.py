"""A labelled source, split into base and field classes and into training and test rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from p2p_recon.basics.arrays import Ids, Integers
from p2p_recon.scenario.backbone import Backbone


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

    @property
    def has_images(self) -> bool:
        return self.inputs.ndim == 4

    def dimension(self, backbone: Backbone) -> int:
        """Of an embedding."""
        return backbone.dimension(self.inputs.shape[2]) if self.has_images else self.inputs.shape[1]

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

    def with_rows(self, rows: Integers) -> Self:
        columns = ["inputs", "ids", "names", "labels", "is_test"]
        columns += [] if self.domains is None else ["domains"]
        return replace(self, **{name: getattr(self, name)[rows] for name in columns})

    def with_field_classes(self, count: int) -> Self:
        is_kept = (self.labels < count) | (self.labels >= self.field_classes)
        labels = self.labels[is_kept]
        return replace(
            self.with_rows(np.flatnonzero(is_kept)),
            labels=np.where(labels < count, labels, labels - (self.field_classes - count)),
            class_names=np.delete(self.class_names, slice(count, self.field_classes)),
            field_classes=count,
        )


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
