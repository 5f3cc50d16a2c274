"""Prototypes, and the rule that merges them.

Both are then plain means, so every protocol merges, patches and encodes them with no more code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from p2p_recon.core.arrays import Floats, Integers

MAX_COUNT = 2**53
"""Counts stop growing here, where a double still holds them exactly. Only `naive` gets this far."""


@dataclass(frozen=True, eq=False)
class Prototypes:
    """One row a prototype: its class, its mean embedding, and the examples behind it."""

    classes: Integers
    means: Floats
    counts: Integers
    contributions: "Prototypes | None" = None
    """The batches' means that these were merged from, several a class. Some heads read them."""
    _by_domain: "Prototypes | None" = None
    """Those that these merge, with domain × classes + class for a class."""
    _residuals: "Sequence[Residuals]" = ()
    """Of each mission that the holder saw for itself. Only `own-covariance` reads them."""

    @classmethod
    def of_examples(cls, classes: Integers | Sequence[int], embeddings: Floats) -> Self:
        """The plain mean of each class, taking every row as one example."""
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
        """From the mean and the count of each class."""
        classes = sorted(rows)
        return cls(
            np.array(classes, dtype=np.int64),
            np.array([rows[label][0] for label in classes]).reshape(len(classes), dimension),
            np.array([rows[label][1] for label in classes], dtype=np.int64),
        )

    def rows(self) -> dict[int, tuple[Floats, int]]:
        means_and_counts = zip(self.means, self.counts.tolist(), strict=True)
        return dict(zip(self.classes.tolist(), means_and_counts, strict=True))


class Residuals(NamedTuple):
    """Some examples, each less the mean of its class among them."""

    offsets: Floats
    freedom: int

    @classmethod
    def of_examples(cls, classes: Integers, embeddings: Floats) -> Self:
        table = Prototypes.of_examples(classes, embeddings)
        offsets = embeddings - table.means[table.classes.searchsorted(classes)]
        return cls(offsets.astype(np.float32), len(classes) - len(table.classes))

    @classmethod
    def of_contributions(cls, parts: Prototypes, merged: Prototypes) -> Self:
        """The mean of n examples has 1/n of their covariance, so its offset counts n times."""
        offsets = parts.means - merged.means[merged.classes.searchsorted(parts.classes)]
        freedom = len(parts.classes) - len(np.unique(parts.classes))
        return cls(offsets * np.sqrt(parts.counts)[:, None], freedom)


class RunningMeans:
    """The online mean of Federated Reconnaissance (Eq. 11). It takes every batch as new."""

    def __init__(self, classes: int, dimension: int) -> None:
        self.means = np.zeros((classes, dimension))
        self.counts = np.zeros(classes, dtype=np.int64)

    def absorb(self, batch: Prototypes) -> None:
        totals = self.counts[batch.classes] + batch.counts
        old = self.means[batch.classes]
        self.means[batch.classes] = old + (batch.counts / totals)[:, None] * (batch.means - old)
        self.counts[batch.classes] = np.minimum(totals, MAX_COUNT)

    def prototypes(self, classes: Integers | None = None) -> Prototypes:
        """The given classes, or else all that have an example."""
        rows = np.flatnonzero(self.counts) if classes is None else classes
        return Prototypes(rows, self.means[rows], self.counts[rows])

    def state(self) -> list[bytes]:
        return [self.means.tobytes(), self.counts.tobytes()]

    def restore(self, state: list[bytes]) -> None:
        self.means[:] = np.frombuffer(state[0]).reshape(self.means.shape)
        self.counts[:] = np.frombuffer(state[1], dtype=np.int64)


def centre_of(vectors: Floats) -> Floats:
    """Their mean, or the origin if there are none."""
    centre: Floats = vectors.sum(0, np.float64) / max(1, len(vectors))
    return centre


class Projection(NamedTuple):
    centre: Floats
    axes: Floats
    """Orthonormal rows, so that distances along them are kept."""

    @classmethod
    def fit(cls, examples: Floats, dimension: int) -> Self:
        """The directions in which the examples vary most: their principal components."""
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
    centre: Floats
    """Squares are taken about it, or a small variance far from 0 would be lost in rounding."""
    scale: float
    """Brings them to the size of the means, with which they share a codec's range."""

    @classmethod
    def fit(cls, examples: Floats) -> Self:
        centre = examples.mean(axis=0, dtype=np.float64)
        return cls(centre, float(examples.std(axis=0, dtype=np.float64).max()) or 1.0)

    def __call__(self, embeddings: Floats) -> Floats:
        squares = np.square(embeddings - self.centre) / self.scale
        return np.hstack([embeddings, squares], dtype=np.float32)

    def split(self, vectors: Floats) -> tuple[Floats, Floats]:
        """The means, and the variances with n as the divisor."""
        means, squares = np.split(vectors, 2, axis=-1)
        return means, np.maximum(0, self.scale * squares - np.square(means - self.centre))


class Space(NamedTuple):
    projection: Projection | None = None
    moments: Moments | None = None

    def __call__(self, embeddings: Floats) -> Floats:
        vectors = embeddings if self.projection is None else self.projection(embeddings)
        return vectors if self.moments is None else self.moments(vectors)

    def dimension(self, width: int) -> int:
        """Of the prototype in a vector of this width."""
        return width if self.moments is None else width // 2
