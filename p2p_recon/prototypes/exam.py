"""The test set, and the accuracy of a predictor on it."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from p2p_recon.arrays import Floats, Images, Integers
from p2p_recon.prototypes.heads import Answers, Head, Logits
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.prototypes.nearest_mean import UNKNOWN

_MOST_REMEMBERED = 8


@dataclass(frozen=True, eq=False)
class Queries:
    """The test examples, without their labels, for each kind of learner."""

    head: Head
    inputs: Floats | Images | None = None
    """Embeddings or images, for a learner that keeps no prototypes."""
    _remembered: dict[bytes, Logits] = field(default_factory=dict)

    def remembered(self, key: bytes, work_out: Callable[[], Logits]) -> Logits:
        """So that peers with one model share one pass over the images."""
        if key not in self._remembered:
            if len(self._remembered) >= _MOST_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            self._remembered[key] = work_out()
        return self._remembered[key]


Predictor: TypeAlias = Callable[[Queries], Answers]


def by_prototypes(table: Prototypes) -> Predictor:
    return lambda queries: queries.head.classify(table)


class Marks(NamedTuple):
    """Sums over each class's test examples."""

    hits: Floats
    losses: Floats | None = None


class Score(NamedTuple):
    """NaN where there is nothing to test."""

    base: float
    field: float
    """On the field classes that anyone has seen."""
    known_field: float = math.nan
    """On those that this peer has heard of."""
    cross_entropy: float = math.nan
    """The mean of that on base classes, and on the field classes that this peer has heard of."""

    @property
    def accuracy(self) -> float:
        return _mean_of_defined(self.base, self.field)

    @property
    def accuracy_on_known(self) -> float:
        return _mean_of_defined(self.base, self.known_field)


class Exam:
    def __init__(
        self, queries: Queries, labels: Integers, first_seen_us: Floats, *, wants_loss: bool = False
    ) -> None:
        """`first_seen_us` tells when anyone first sees each field class: infinity for never."""
        self._queries, self._wants_loss = queries, wants_loss
        self._labels, self._first_seen_us = labels, first_seen_us
        self._sizes = np.bincount(labels, minlength=len(first_seen_us))
        self._base = np.arange(len(first_seen_us), len(self._sizes))

    def prepare(self, tables: Collection[Prototypes]) -> None:
        """Makes marking these quicker."""
        self._queries.head.prepare(tables)

    def mark(self, predictor: Predictor) -> Marks:
        answers, losses = predictor(self._queries), None
        if isinstance(answers, Logits):
            answers, losses = self._read(answers)
        hits = np.bincount(self._labels[answers == self._labels], minlength=len(self._sizes))
        return Marks(hits.astype(np.float64), losses)

    def _read(self, logits: Logits) -> tuple[Integers, Floats | None]:
        classes, values = logits
        if not self._base.size:  # A trained network still has their outputs.
            is_field = classes < len(self._first_seen_us)
            classes, values = classes[is_field], values[:, is_field]
        if not classes.size:
            return np.full(len(self._labels), UNKNOWN), None
        best = classes[values.argmax(axis=1)]
        if not self._wants_loss:
            return best, None
        values = values - values.max(axis=1, keepdims=True)
        columns = np.zeros(max(len(self._sizes), classes.max() + 1), dtype=np.intp)
        columns[classes] = np.arange(len(classes))  # An unknown class's loss is never read.
        of_truth = values[np.arange(len(values)), columns[self._labels]]
        losses = np.log(np.exp(values).sum(axis=1)) - of_truth
        return best, np.bincount(self._labels, losses, len(self._sizes)).astype(np.float64)

    def score(self, marks: Marks, time_us: int, known: Integers | None = None) -> Score:
        seen, (hits, losses) = (self._first_seen_us <= time_us).nonzero()[0], marks
        on_known = loss = math.nan
        if known is not None:
            known = known[self._first_seen_us[known] <= time_us]  # Upper knows them all.
            on_known = self._share(hits, known)
            if losses is not None:
                loss = _mean_of_defined(self._share(losses, self._base), self._share(losses, known))
        return Score(self._share(hits, self._base), self._share(hits, seen), on_known, loss)

    def _share(self, sums: Floats, classes: Integers) -> float:
        tested = int(self._sizes[classes].sum())
        return float(sums[classes].sum()) / tested if tested else math.nan


def _mean_of_defined(one: float, other: float) -> float:
    return other if math.isnan(one) else one if math.isnan(other) else (one + other) / 2
