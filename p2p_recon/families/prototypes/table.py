"""A table of prototypes, the examples behind it, and the records in which both travel."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self, cast

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.codec import Codec
from p2p_recon.core.messages import Count, Label, Labels, PackedIds, Vector, are_vectors
from p2p_recon.core.peer import PeerSetup
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.families.prototypes.scatter import ScatterMatrix


@dataclass(frozen=True, eq=False)
class Prototypes:
    """A table has one row per prototype: its class, its mean embedding, and its example count."""

    classes: Integers
    means: Floats
    counts: Integers
    contributions: "Prototypes | None" = None
    """These are the batch means that were merged, several per class. Some heads read them."""
    clusters: "Prototypes | None" = None
    """These are finer prototypes, several per class, numbered cluster × classes + class."""
    residuals: "Sequence[Residuals]" = ()
    """These give the spread in each mission that the client saw itself. Some heads read them."""
    scatter: ScatterMatrix | None = None
    """This is the spread of examples about their classes' means. Some heads read it."""
    shared: "Prototypes | None" = None
    """This is the protocol's table, if the client has personalised it. Exactness is of that."""

    @classmethod
    def of_examples(cls, classes: Integers | Sequence[int], embeddings: Floats) -> Self:
        """Compute the plain mean of each class, taking every row as one example."""
        classes = np.asarray(classes, dtype=np.int64)
        order = np.argsort(classes, kind="stable")
        present, starts, counts = np.unique(classes[order], return_index=True, return_counts=True)
        embeddings = np.asarray(embeddings)
        sums = np.empty((len(present), *embeddings.shape[1:]))
        for row, (start, end) in enumerate(zip(starts, starts + counts, strict=True)):
            embeddings[order[start:end]].sum(axis=0, dtype=np.float64, out=sums[row])
        return cls(present, sums / counts[:, None], counts)

    @classmethod
    def of_rows(cls, rows: Mapping[int, tuple[Floats, int]], dimension: int) -> Self:
        """Build a table from the mean and the count of each class."""
        classes = sorted(rows)
        return cls(
            np.array(classes, dtype=np.int64),
            np.array([rows[label][0] for label in classes]).reshape(len(classes), dimension),
            np.array([rows[label][1] for label in classes], dtype=np.int64),
        )

    def joined(self, *others: "Prototypes") -> "Prototypes":
        """Return these rows followed by the others', as a head puts base and field classes."""
        columns = ((each.classes, each.means, each.counts) for each in (self, *others))
        classes, means, counts = map(np.concatenate, zip(*columns, strict=True))
        return Prototypes(classes, means, counts)

    def rows(self) -> dict[int, tuple[Floats, int]]:
        means_and_counts = zip(self.means, self.counts.tolist(), strict=True)
        return dict(zip(self.classes.tolist(), means_and_counts, strict=True))


class Residuals(NamedTuple):
    """Residuals are examples minus their class means, with their degrees of freedom."""

    offsets: Floats
    freedom: int

    @classmethod
    def of_examples(cls, classes: Integers, embeddings: Floats) -> Self:
        table = Prototypes.of_examples(classes, embeddings)
        offsets = embeddings - table.means[table.classes.searchsorted(classes)]
        return cls(offsets.astype(np.float32), len(classes) - len(table.classes))

    @classmethod
    def of_contributions(cls, parts: Prototypes, merged: Prototypes) -> Self:
        """Estimate residuals from batch means, weighting a mean of n examples n times.

        That is because such a mean has 1/n of their covariance.
        """
        offsets = parts.means - merged.means[merged.classes.searchsorted(parts.classes)]
        freedom = len(parts.classes) - len(np.unique(parts.classes))
        return cls(offsets * np.sqrt(parts.counts)[:, None], freedom)


class SeenExamples(Stateful):
    """The distinct examples that one client has seen for itself."""

    _embeddings: Saved[dict[int, dict[int, Floats | int]]]
    """Each class's examples by id, as an embedding or as its row in the Host's array."""

    def __init__(self, table: Floats | None = None) -> None:
        self._table, self._embeddings = table, {}
        self._means: dict[int, Floats] = {}
        """The means of whole classes are kept from when they were last read."""
        self._whole: ScatterMatrix | None = None

    def add(self, mission: Any) -> dict[int, list[int]]:
        """Keep a mission's examples. Return the ids that are new to this client, by class."""
        new: dict[int, list[int]] = {}
        kept = mission.embeddings if mission._rows is None else mission._rows.tolist()
        rows = zip(mission.classes.tolist(), mission.ids.tolist(), kept, strict=True)
        for label, example, each in rows:
            of_class = self._embeddings.setdefault(label, {})
            if example not in of_class:
                of_class[example] = each
                new.setdefault(label, []).append(example)
                self._means.pop(label, None)
                self._whole = None
        return new

    def classes(self) -> Iterable[int]:
        return self._embeddings

    def of(self, label: int) -> Iterable[int]:
        return self._embeddings[label]

    def embedding(self, label: int, example: int) -> Floats:
        kept = self._embeddings[label][example]
        return cast(Floats, self._table)[kept] if isinstance(kept, int) else kept

    def _stacked(self, label: int, ids: Iterable[int]) -> Floats:
        return np.array([self.embedding(label, example) for example in ids])

    def mean(self, label: int, ids: Iterable[int]) -> Floats:
        mean: Floats = np.mean(self._stacked(label, ids), axis=0, dtype=np.float64)
        return mean

    def scatter(self, batches: Iterable[tuple[int, Iterable[int]]], width: int) -> ScatterMatrix:
        """Return the scatter of some batches, each a class and its ids, about their own means."""
        return ScatterMatrix.of_classes((self._stacked(*batch) for batch in batches), width)

    def whole_scatter(self, width: int) -> ScatterMatrix:
        self._whole = self._whole or self.scatter(sorted(self._embeddings.items()), width)
        return self._whole

    def ids(self) -> dict[int, set[int]]:
        return {label: set(of_class) for label, of_class in self._embeddings.items()}

    def rows(self) -> dict[int, tuple[Floats, int]]:
        for label in self._embeddings.keys() - self._means.keys():
            self._means[label] = self.mean(label, self._embeddings[label])
        return {label: (self._means[label], len(ids)) for label, ids in self._embeddings.items()}


class Batch(NamedTuple):
    """A batch is some examples of one class, as their ids and their mean."""

    label: Label
    ids: Annotated[PackedIds, lambda packed, _: len(packed) > 0]
    mean: Vector

    @property
    def size(self) -> int:
        return len(self.ids) + len(self.mean)


class Table(NamedTuple):
    """A table holds some prototypes as they travel."""

    classes: Labels
    counts: tuple[Count, ...]
    means: bytes

    @classmethod
    def of(cls, rows: Prototypes, codec: Codec) -> Self:
        return cls(rows.classes.tolist(), rows.counts.tolist(), codec.encode(rows.means))

    def prototypes(self, codec: Codec) -> Prototypes:
        classes, counts = np.array(self.classes, np.int64), np.array(self.counts, np.int64)
        return Prototypes(classes, codec.decode(self.means), counts)

    def is_consistent(self, setup: PeerSetup) -> bool:
        rows = len(self.classes)
        return rows == len(self.counts) and are_vectors(self.means, setup.codec, rows)


class Terms(NamedTuple):
    """This is `setup.terms` in a run of prototypes."""

    wants_contributions: bool = False
    """If true, the head reads the `contributions` of the peer's prototypes."""
    wants_scatter: bool = False
    """If true, the head reads the `scatter` of the peer's prototypes."""
    is_private: bool = False
    """If true, missions hold batches' means in place of embeddings, as with `privacy`."""
    largest_class: int = 0
    """No field class has more training examples than this, so short ids can be sized for it."""
