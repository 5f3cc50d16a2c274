"""Prototypes, the examples behind them, and the vector space in which peers hold them.

With variances, a vector holds an embedding and its squares. Both average as plain means, so every
protocol merges, patches and encodes them with no more code.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.families.prototypes.scatter import ScatterMatrix

MAX_COUNT = 2**53
"""Counts stop growing here, where a double still holds them exactly. Only `naive` gets this far."""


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

    def joined(self, other: "Prototypes") -> "Prototypes":
        """Return these rows followed by the other's, as a head puts base and field classes."""
        means = np.concatenate([self.means, other.means])
        classes, counts = (
            np.append(self.classes, other.classes),
            np.append(self.counts, other.counts),
        )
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


def centre_of(vectors: Floats) -> Floats:
    """Return the vectors' mean, or the origin if there are none."""
    centre: Floats = vectors.sum(0, np.float64) / max(1, len(vectors))
    return centre


class Scaling(NamedTuple):
    """A scaling gives each feature a mean of 0 and a deviation of 1, so that units don't matter."""

    centre: Floats
    deviation: Floats

    @classmethod
    def fit(cls, examples: Floats) -> Self:
        # A centre that float32 holds exactly is the same one in an exported model.
        centre = examples.mean(axis=0, dtype=np.float64).astype(np.float32)
        deviation = examples.std(axis=0, dtype=np.float64)
        is_constant = examples.min(axis=0) == examples.max(axis=0)
        return cls(centre, np.where(is_constant, np.maximum(1, np.abs(centre)), deviation))

    def __call__(self, embeddings: Floats) -> Floats:
        scaled: Floats = embeddings - self.centre
        scaled /= self.deviation
        return scaled.astype(np.float32, copy=False)

    def undone(self, vectors: Floats) -> Floats:
        return (vectors * self.deviation + self.centre).astype(np.float32)


class Projection(NamedTuple):
    """A projection maps embeddings onto their first principal components."""

    centre: Floats
    axes: Floats
    """The rows are orthonormal, so that distances along them are kept."""

    @classmethod
    def fit(cls, examples: Floats, dimension: int) -> Self:
        """Find the examples' principal components, the directions in which they vary most."""
        import scipy.linalg  # Actors only apply a projection, and start sooner without this.

        centre = examples.mean(axis=0, dtype=np.float64)
        centred, given = examples - centre, examples.shape[1]
        largest = [given - dimension, given - 1]
        axes = scipy.linalg.eigh(centred.T @ centred, subset_by_index=largest)[1].T[::-1]
        # LAPACK may give either sign.
        signs = np.sign(axes[np.arange(dimension), np.abs(axes).argmax(axis=1)])
        return cls(centre, np.ascontiguousarray(axes * signs[:, None]))

    def __call__(self, embeddings: Floats) -> Floats:
        projected: Floats = ((embeddings - self.centre) @ self.axes.T).astype(np.float32)
        return projected


class Moments(NamedTuple):
    """This appends each embedding's scaled squares to it, so that means also carry variances."""

    centre: Floats
    """Squares are taken about this point, or a small variance far from 0 would be rounded away."""
    scale: float
    """This brings the squares to the size of the means, with which they share a codec's range."""

    @classmethod
    def fit(cls, examples: Floats) -> Self:
        centre = examples.mean(axis=0, dtype=np.float64)
        return cls(centre, float(examples.std(axis=0, dtype=np.float64).max()) or 1.0)

    def __call__(self, embeddings: Floats) -> Floats:
        squares = np.square(embeddings - self.centre) / self.scale
        return np.hstack([embeddings, squares], dtype=np.float32)

    def split(self, vectors: Floats) -> tuple[Floats, Floats]:
        """Split vectors into their means and their variances, with n as the divisor."""
        means, squares = np.split(vectors, 2, axis=-1)
        return means, np.maximum(0, self.scale * squares - np.square(means - self.centre))


class Space(NamedTuple):
    """A space maps embeddings to the vectors that peers hold. The scaling comes first."""

    projection: Projection | None = None
    moments: Moments | None = None
    scaling: Scaling | None = None

    def __call__(self, embeddings: Floats) -> Floats:
        vectors = embeddings if self.scaling is None else self.scaling(embeddings)
        vectors = vectors if self.projection is None else self.projection(vectors)
        return vectors if self.moments is None else self.moments(vectors)

    def dimension(self, width: int) -> int:
        """Return the length of the prototype in a vector of this width."""
        return width if self.moments is None else width // 2


def nearest_distances(queries: Floats, means: Floats) -> Floats:
    centre = means.mean(axis=0, dtype=np.float64)
    queries, means = queries - centre, means - centre
    nearest = (np.square(means).sum(axis=1) - 2 * queries @ means.T).min(axis=1)
    distances: Floats = np.sqrt(np.maximum(0, nearest + np.square(queries).sum(axis=1)))
    return distances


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
        for label, example, each in zip(
            mission.classes.tolist(), mission.ids.tolist(), kept, strict=True
        ):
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

    def mean(self, label: int, ids: Iterable[int]) -> Floats:
        mean: Floats = np.mean([self.embedding(label, at) for at in ids], axis=0, dtype=np.float64)
        return mean

    def scatter(self, batches: Iterable[tuple[int, Iterable[int]]], width: int) -> ScatterMatrix:
        """Return the scatter of some batches, each a class and its ids, about their own means."""
        examples = (np.array([self.embedding(label, at) for at in ids]) for label, ids in batches)
        return ScatterMatrix.of_classes(examples, width)

    def whole_scatter(self, width: int) -> ScatterMatrix:
        self._whole = self._whole or self.scatter(sorted(self._embeddings.items()), width)
        return self._whole

    def ids(self) -> dict[int, set[int]]:
        return {label: set(of_class) for label, of_class in self._embeddings.items()}

    def rows(self) -> dict[int, tuple[Floats, int]]:
        """Return the mean and the count of each class."""
        for label in self._embeddings.keys() - self._means.keys():
            self._means[label] = self.mean(label, self._embeddings[label])
        return {label: (self._means[label], len(ids)) for label, ids in self._embeddings.items()}
