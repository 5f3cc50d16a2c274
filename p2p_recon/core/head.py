"""What a head makes of one table, in a form that can be stored and put to new queries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from p2p_recon.core.arrays import Floats, Images, Integers
from p2p_recon.core.prototypes import Prototypes


class Rule(NamedTuple):
    """The answer is the class of the row with the highest score. A class may have several."""

    classes: Integers
    weights: Floats
    """Of a query less the centre; and if they are twice as long, then of its squares."""

    biases: Floats
    centre: Floats

    @classmethod
    def linear(cls, classes: Integers, means: Floats, weights: Floats, centre: Floats) -> Self:
        """Linear discriminants, from centred means and those times an inverse covariance."""
        return cls(classes, weights, -(weights * means).sum(axis=1) / 2, centre)

    def scores(self, queries: Floats) -> Floats:
        centred = queries - self.centre
        if self.weights.shape[1] > centred.shape[1]:
            centred = np.hstack([centred, np.square(centred)])
        return centred @ self.weights.T + self.biases


def nearest_distances(queries: Floats, means: Floats) -> Floats:
    centre = means.mean(axis=0, dtype=np.float64)
    queries, means = queries - centre, means - centre
    nearest = (np.square(means).sum(axis=1) - 2 * queries @ means.T).min(axis=1)
    distances: Floats = np.sqrt(np.maximum(0, nearest + np.square(queries).sum(axis=1)))
    return distances


class Logits(NamedTuple):
    classes: Integers
    values: Floats
    """A row a query, and a column a class. Their softmax is the prediction."""


Answers: TypeAlias = Integers | Logits
"""For each query: its class, which is quicker, or its logits."""


class Head(ABC):
    def prepare(self, tables: Collection[Prototypes]) -> None:
        """Makes classifying with these quicker."""
        return

    @abstractmethod
    def classify(self, field: Prototypes) -> Answers: ...

    @abstractmethod
    def rule(self, field: Prototypes) -> Rule:
        """It gives the same answers, from embeddings as they are."""


_MOST_REMEMBERED_BYTES = 256_000_000


@dataclass(frozen=True, eq=False)
class Queries:
    """The test examples, without their labels, for each kind of learner."""

    head: Head
    inputs: Floats | Images | None = None
    """Embeddings or images, for a learner that keeps no prototypes."""
    domains: Integers | None = None
    """Only for the baselines that are told each example's."""
    _remembered: dict[bytes, Floats] = field(default_factory=dict)

    def remembered(self, key: bytes, work_out: Callable[[], Floats]) -> Floats:
        """So that peers with one model share one pass over the images."""
        found = self._remembered.pop(key, None)
        found = work_out() if found is None else found
        while self._remembered and len(self._remembered) * found.nbytes > _MOST_REMEMBERED_BYTES:
            self._remembered.pop(next(iter(self._remembered)), None)
        self._remembered[key] = found
        return found


Predictor: TypeAlias = Callable[[Queries], Answers]


def by_prototypes(table: Prototypes) -> Predictor:
    return lambda queries: queries.head.classify(table)
