"""The test set, which turns a client's answers into its score."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.scoring import UNKNOWN, Answers, Logits, Queries, Score, mean_of_defined


class TestSums(NamedTuple):
    """These are sums over each class's test examples. With domains there is a row per domain."""

    hits: Floats
    losses: Floats | None = None
    predictions: Integers | None = None
    answered: Integers = np.empty(0, np.int64)
    """These classes have logits. The other classes' `losses` mean nothing."""


class TestSet:
    def __init__(
        self,
        queries: Queries,
        labels: Integers,
        first_seen_us: Floats,
        *,
        wants_loss: bool = False,
        domains: int = 0,
    ) -> None:
        """`first_seen_us` is when anyone first sees each field class, or infinity."""
        self.queries, self._wants_loss = queries, wants_loss
        self.labels, self._first_seen_us = labels, first_seen_us
        self._classes = max(len(first_seen_us), labels.max(initial=-1) + 1)
        self._base = np.arange(len(first_seen_us), self._classes)
        self._cells, self._shape = labels, [self._classes]
        if queries.domains is not None:
            self._cells = labels + self._classes * queries.domains
            self._shape = [domains, self._classes]
        self._sizes = self._sums(np.ones(len(labels)))

    def _sums(self, values: NDArray[Any]) -> Floats:
        sums = np.bincount(self._cells, values, math.prod(self._shape))
        return sums.astype(np.float64).reshape(self._shape)

    def mark(self, answers: Answers) -> TestSums:
        if isinstance(answers, Logits):
            return self._mark_logits(answers)
        knows_nothing = self._wants_loss and (answers == UNKNOWN).all()
        losses = np.zeros(self._shape) if knows_nothing else None
        return TestSums(self._sums(answers == self.labels), losses, answers)

    def _mark_logits(self, logits: Logits) -> TestSums:
        classes, values = logits
        if not self._base.size:  # A trained network still has outputs for the base classes.
            is_field = classes < len(self._first_seen_us)
            classes, values = classes[is_field], values[:, is_field]
        if not classes.size:
            return self.mark(np.full(len(self.labels), UNKNOWN))
        best = classes[values.argmax(axis=1)]
        if not self._wants_loss:
            return self.mark(best)
        values = values - values.max(axis=1, keepdims=True)
        columns = np.zeros(max(self._classes, classes.max() + 1), dtype=np.intp)
        columns[classes] = np.arange(len(classes))
        of_truth = values[np.arange(len(values)), columns[self.labels]]
        losses = np.log(np.exp(values).sum(axis=1)) - of_truth
        return TestSums(self._sums(best == self.labels), self._sums(losses), best, classes)

    def score(self, marks: TestSums, time_us: int, known: Integers | None = None) -> Score:
        seen, hits = (self._first_seen_us <= time_us).nonzero()[0], marks.hits
        on_known = loss = math.nan
        if known is not None:
            known = known[self._first_seen_us[known] <= time_us]  # `upper` knows them all.
            on_known, loss = self._share(hits, known), self._loss(marks, seen, known)
        by_domain = tuple(self._shares(hits, seen)) if hits.ndim > 1 else ()
        base, field = self._share(hits, self._base), self._share(hits, seen)
        return Score(base, field, on_known, loss, by_domain=by_domain)

    def _loss(self, marks: TestSums, seen: Integers, known: Integers) -> float:
        """Return the cross-entropy on the rows that the accuracy covers, weighted as that is.

        Of K classes, each one without a logit gets the chance 1/K, and the others share the rest.
        """
        if marks.losses is None:
            return math.nan
        count = max(1, len(np.union1d(marks.answered, np.append(seen, self._base))))
        kept_share = max(1, len(marks.answered)) / count
        losses = np.where(
            np.isin(np.arange(self._classes), marks.answered),
            marks.losses - self._sizes * math.log(kept_share),
            self._sizes * math.log(count),
        )
        return mean_of_defined(self._share(losses, self._base), self._share(losses, seen))

    def _share(self, sums: Floats, classes: Integers) -> float:
        """Return the mean per example of these classes, counting each domain the same."""
        return mean_of_defined(*self._shares(sums, classes))

    def _shares(self, sums: Floats, classes: Integers) -> list[float]:
        totals, sizes = (
            np.atleast_2d(each)[:, classes].sum(axis=1).tolist() for each in (sums, self._sizes)
        )
        pairs = zip(totals, sizes, strict=True)
        return [total / size if size else math.nan for total, size in pairs]
