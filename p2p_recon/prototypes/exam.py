"""The test set, and the accuracy of a predictor on it."""

import math
from collections.abc import Collection
from typing import NamedTuple, TypeAlias

import numpy as np

from p2p_recon.arrays import Floats, Integers
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.prototypes.nearest_mean import Predictor, Queries

Hits: TypeAlias = Floats
"""For each class, the test examples that were classified rightly."""


class Score(NamedTuple):
    """Accuracies; NaN where there is nothing to test."""

    base: float
    field: float
    """On the field classes that anyone has seen."""
    known_field: float = math.nan
    """On those that this peer has heard of."""

    @property
    def accuracy(self) -> float:
        return _mean_of_defined(self.base, self.field)

    @property
    def accuracy_on_known(self) -> float:
        return _mean_of_defined(self.base, self.known_field)


class Exam:
    def __init__(
        self, embeddings: Floats, labels: Integers, base: Prototypes, first_seen_us: Floats
    ) -> None:
        """`first_seen_us` tells when anyone first sees each field class: infinity for never."""
        self._queries = Queries(embeddings, base)
        self._labels, self._first_seen_us = labels, first_seen_us
        self._sizes = np.bincount(labels, minlength=len(first_seen_us))
        self._base = np.arange(len(first_seen_us), len(self._sizes))

    def prepare(self, tables: Collection[Prototypes]) -> None:
        """Makes marking these quicker."""
        self._queries.prepare(tables)

    def mark(self, predictor: Predictor) -> Hits:
        is_right = predictor(self._queries) == self._labels
        return np.bincount(self._labels[is_right], minlength=len(self._sizes)).astype(np.float64)

    def score(self, hits: Hits, time_us: int, known: Integers | None = None) -> Score:
        seen = (self._first_seen_us <= time_us).nonzero()[0]
        on_known = math.nan if known is None else self._share(hits, known)
        return Score(self._share(hits, self._base), self._share(hits, seen), on_known)

    def _share(self, hits: Hits, classes: Integers) -> float:
        tested = int(self._sizes[classes].sum())
        return float(hits[classes].sum()) / tested if tested else math.nan


def _mean_of_defined(one: float, other: float) -> float:
    return other if math.isnan(one) else one if math.isnan(other) else (one + other) / 2
