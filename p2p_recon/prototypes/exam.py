"""The test set, and the accuracy of a predictor on it."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from p2p_recon.basics.arrays import Floats, Images, Integers
from p2p_recon.prototypes.heads import Answers, Head, Logits
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.prototypes.nearest_mean import UNKNOWN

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


class Marks(NamedTuple):
    """Sums over each class's test examples; with domains, a row of those a domain."""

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
    pool: float = math.nan
    by_domain: tuple[float, ...] = ()
    """`field` is their mean."""

    @property
    def accuracy(self) -> float:
        return mean_of_defined(self.base, self.field)

    @property
    def accuracy_on_known(self) -> float:
        return mean_of_defined(self.base, self.known_field)


class Exam:
    def __init__(
        self,
        queries: Queries,
        labels: Integers,
        first_seen_us: Floats,
        *,
        wants_loss: bool = False,
        domains: int = 0,
    ) -> None:
        """`first_seen_us` tells when anyone first sees each field class: infinity for never."""
        self._queries, self._wants_loss = queries, wants_loss
        self.head = queries.head
        self._labels, self._first_seen_us = labels, first_seen_us
        self._classes = max(len(first_seen_us), labels.max(initial=-1) + 1)
        self._base = np.arange(len(first_seen_us), self._classes)
        self._cells, self._shape = labels, [self._classes]
        if queries.domains is not None:
            self._cells, self._shape = (
                labels + self._classes * queries.domains,
                [domains, self._classes],
            )
        self._sizes = self._sums(np.ones(len(labels)))

    def _sums(self, values: NDArray[Any]) -> Floats:
        sums = np.bincount(self._cells, values, math.prod(self._shape))
        return sums.astype(np.float64).reshape(self._shape)

    def prepare(self, tables: Collection[Prototypes]) -> None:
        """Makes marking these quicker."""
        self.head.prepare(tables)

    def mark(self, predictor: Predictor) -> Marks:
        answers, losses = predictor(self._queries), None
        if isinstance(answers, Logits):
            answers, losses = self._read(answers)
        return Marks(self._sums(answers == self._labels), losses)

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
        columns = np.zeros(max(self._classes, classes.max() + 1), dtype=np.intp)
        columns[classes] = np.arange(len(classes))  # An unknown class's loss is never read.
        of_truth = values[np.arange(len(values)), columns[self._labels]]
        losses = np.log(np.exp(values).sum(axis=1)) - of_truth
        return best, self._sums(losses)

    def score(self, marks: Marks, time_us: int, known: Integers | None = None) -> Score:
        seen, (hits, losses) = (self._first_seen_us <= time_us).nonzero()[0], marks
        on_known = loss = math.nan
        if known is not None:
            known = known[self._first_seen_us[known] <= time_us]  # Upper knows them all.
            on_known = self._share(hits, known)
            if losses is not None:
                loss = mean_of_defined(self._share(losses, self._base), self._share(losses, known))
        by_domain = tuple(self._shares(hits, seen)) if hits.ndim > 1 else ()
        base, field = self._share(hits, self._base), self._share(hits, seen)
        return Score(base, field, on_known, loss, by_domain=by_domain)

    def _share(self, sums: Floats, classes: Integers) -> float:
        """Each domain counts the same."""
        return mean_of_defined(*self._shares(sums, classes))

    def _shares(self, sums: Floats, classes: Integers) -> list[float]:
        totals, sizes = (
            np.atleast_2d(each)[:, classes].sum(axis=1).tolist() for each in (sums, self._sizes)
        )
        return [
            total / size if size else math.nan for total, size in zip(totals, sizes, strict=True)
        ]


def mean_of_defined(*values: float) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return math.fsum(defined) / len(defined) if defined else math.nan
