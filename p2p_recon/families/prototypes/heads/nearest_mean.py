"""The head `nearest-mean`: base and field prototypes compete, and the nearest one wins.

A round changes a few classes of many. Every query is then scored against those rows, and only the
queries whose nearest prototype was among them are scored against all.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import xxhash

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.classifier import Rule
from p2p_recon.core.scoring import UNKNOWN, Answers, Logits
from p2p_recon.data.space import centre_of
from p2p_recon.families.prototypes.head import Head, HeadSetup
from p2p_recon.families.prototypes.table import Prototypes

MOST_TABLES, MOST_BYTES = 64, 128_000_000
_SCORES_AT_ONCE = 1 << 17
MAX_REMEMBERED_BYTES = 128_000_000
_WORTH_REMEMBERING = 256
"""Below this dimension, a prototype's scores are quicker to work out than to look up."""
_MOST_PREPARED, _MANY_CLASSES = 1_000, 100
_BLOCK_ROWS = 512  # This keeps a block of distances in the processor's cache.


class _Scored(NamedTuple):
    """This is an earlier table, with each query's nearest class in it."""

    classes: Integers
    means: Floats
    sums: Floats
    """This sums each class's row, or is NaN, to tell quickly how alike two tables are."""
    nearest: Integers
    scores: Floats


class IncrementalNearest:
    """This finds nearest prototypes from an earlier table's answers and the rows that differ."""

    def __init__(self, queries: Floats) -> None:
        self._queries, self._columns = queries, np.ascontiguousarray(queries.T)
        self._lengths = np.linalg.norm(queries, axis=1)
        self._rounding = 2 * (queries.shape[1] + 2) * np.finfo(np.float32).eps
        self._earlier: list[_Scored] = []

    def __call__(self, classes: Integers, means: Floats) -> tuple[Integers, Floats]:
        """Return each query's nearest class (the lowest of equals), and a score of nearness."""
        sums = np.full(classes[-1] + 1, np.nan)
        sums[classes] = means.sum(axis=1)
        old_sums = (earlier.sums for earlier in self._earlier)
        alike = [np.count_nonzero(sums[: len(old)] == old[: len(sums)]) for old in old_sums]
        if 2 * max(alike, default=0) <= len(classes):
            nearest, scores = self._best(self._queries, classes, means)
        else:
            self._earlier.append(earlier := self._earlier.pop(int(np.argmax(alike))))
            _, rows, old_rows = np.intersect1d(classes, earlier.classes, True, return_indices=True)
            kept = rows[(means[rows] == earlier.means[old_rows]).all(axis=1)]
            if len(kept) == len(classes) == len(earlier.classes):
                return earlier.nearest, earlier.scores
            nearest, scores = self._updated(earlier, classes, means, kept)
        self._earlier.append(_Scored(classes, means, sums, nearest, scores))
        size = means.nbytes + nearest.nbytes + scores.nbytes
        del self._earlier[: -max(2, min(MOST_TABLES, MOST_BYTES // size))]
        return nearest, scores

    def _updated(
        self, earlier: _Scored, classes: Integers, means: Floats, kept: Integers
    ) -> tuple[Integers, Floats]:
        """Update an earlier table's answers. `kept` are the rows that both tables have."""
        nearest, scores = earlier.nearest.copy(), earlier.scores.copy()
        is_changed = np.ones(len(classes), bool)
        is_changed[kept] = False
        if is_changed.any():
            near = self._within_reach(means[is_changed], scores)
            rival, its = self._best(self._queries[near], classes[is_changed], means[is_changed])
            wins = (its > scores[near]) | ((its == scores[near]) & (rival < nearest[near]))
            nearest[near[wins]], scores[near[wins]] = rival[wins], its[wins]
        is_gone = np.ones(max(classes[-1], earlier.classes[-1]) + 1, bool)
        is_gone[classes[kept]] = False
        # A query whose score has risen is nearer to a changed row than to any that was kept.
        stale = np.flatnonzero(is_gone[earlier.nearest] & (scores <= earlier.scores))
        nearest[stale], scores[stale] = self._best(self._queries[stale], classes, means)
        return nearest, scores

    def _within_reach(self, means: Floats, scores: Floats) -> Integers:
        """Find the queries that one of these rows may win, allowing for float32's worst error."""
        half_norms = np.square(means).sum(axis=1) / 2
        rough = (means @ self._columns - half_norms[:, None]).max(axis=0)
        error = (self._lengths * np.sqrt(2 * half_norms.max()) + half_norms.max()) * self._rounding
        return np.flatnonzero(rough + error >= scores)

    @staticmethod
    def _best(queries: Floats, classes: Integers, means: Floats) -> tuple[Integers, Floats]:
        # In double precision, a score rounds to the same float32 whichever rows it came with. So
        # no answer depends on the tables that a Host happened to see before.
        means = means.astype(np.float64)
        half_norms, size = np.square(means).sum(axis=1) / 2, 1 + _SCORES_AT_ONCE // len(means)
        nearest, scores = np.empty(len(queries), np.int64), np.empty(len(queries), np.float32)
        for start in range(0, len(queries), size):
            rows = slice(start, start + size)
            block = np.subtract(queries[rows] @ means.T, half_norms).astype(np.float32)
            best = block.argmax(axis=1)
            nearest[rows], scores[rows] = classes[best], block[np.arange(len(best)), best]
        return nearest, scores


class NearestMeanHead(Head):
    """This head answers with the nearest prototype. A logit is a negative squared distance.

    A subclass measures that distance after a map of the space.
    """

    has_plain_rule = True

    def __init__(self, setup: HeadSetup) -> None:
        self._dimension, self._base = setup.queries.shape[1], setup.base
        self._wants_logits, self._changes_little = setup.wants_logits, setup.changes_little
        # Centring keeps float32 accurate for embeddings that lie far from the origin.
        mapped = self.map(setup.queries)
        self._centre, self._mapped_centre = centre_of(setup.queries), centre_of(mapped)
        self._embeddings = (mapped - self._mapped_centre).astype(np.float32)
        self._is_wide = mapped.shape[1] >= _WORTH_REMEMBERING
        self._remembered: dict[bytes, Floats] = {}
        self._incremental: IncrementalNearest | None = None
        # Base prototypes never change, so they are scored once.
        self._base_means = self._placed(setup.base)
        self._base_classes, self._base_scores = self._nearest(setup.base.classes, self._base_means)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_remembered": {}, "_incremental": None}

    def map(self, vectors: Floats) -> Floats:
        return vectors

    def linear_rule(self, classes: Integers, means: Floats) -> Rule:
        return Rule.nearest(classes, means - self._centre, means - self._centre, self._centre)

    def rule(self, field: Prototypes) -> Rule:
        table = self._base.joined(field)
        return self.linear_rule(table.classes, table.means[:, : self._dimension])

    def prepare(self, tables: Collection[Prototypes]) -> None:
        """Read the queries once for the new means of a few tables, and not once for each."""
        if self._is_wide and 0 < sum(len(table.classes) for table in tables) <= _MOST_PREPARED:
            self._products(np.concatenate([self._placed(table) for table in tables]))

    def classify(self, field: Prototypes) -> Answers:
        means = self._placed(field)
        if self._wants_logits:
            return Logits(np.append(self._base.classes, field.classes), self._logits(means))
        if self._changes_little and len(means) >= _MANY_CLASSES:
            self._incremental = self._incremental or IncrementalNearest(self._embeddings)
            classes, scores = self._incremental(field.classes, means)
        else:
            classes, scores = self._nearest(field.classes, means)
        return np.where(scores > self._base_scores, classes, self._base_classes)

    def _placed(self, table: Prototypes) -> Floats:
        mapped = self.map(table.means[:, : self._dimension])
        placed: Floats = (mapped - self._mapped_centre).astype(np.float32, order="C")
        return placed

    def _logits(self, field_means: Floats) -> Floats:
        """Return negative squared distances, base classes first, up to a constant per query."""
        means = np.concatenate([self._base_means, field_means])
        is_wide = self._is_wide and len(means)
        products = np.stack(self._products(means)).T if is_wide else self._embeddings @ means.T
        logits: Floats = 2 * products - np.square(means).sum(axis=1)
        return logits

    def _nearest(self, labels: Integers, means: Floats) -> tuple[Integers, Floats]:
        """Return each query's nearest class, and a score that rises as the distance falls."""
        classes = np.full(len(self._embeddings), UNKNOWN)
        scores = np.full(len(self._embeddings), -np.inf, dtype=np.float32)
        if not len(labels):
            return classes, scores
        half_norms = np.square(means).sum(axis=1) / 2
        products = np.stack(self._products(means)).T if self._is_wide else None
        for start in range(0, len(classes), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            block = self._embeddings[rows] @ means.T if products is None else products[rows]
            block = np.subtract(block, half_norms, order="C")
            best = block.argmax(axis=1)
            classes[rows], scores[rows] = labels[best], block[np.arange(len(best)), best]
        return classes, scores

    def _products(self, means: Floats) -> list[Floats]:
        """Multiply each query by each mean, reusing the products of prototypes seen before."""
        if len(self._remembered) * 4 * len(self._embeddings) > MAX_REMEMBERED_BYTES:
            self._remembered = {}
        remembered, keys = self._remembered, list(map(xxhash.xxh3_128_digest, means))
        row_of = {key: row for row, key in enumerate(keys) if key not in remembered}
        if new := list(row_of.values()):
            # One row alone would go to another BLAS routine, whose last bits differ.
            products = means[[*new, new[0]]] @ self._embeddings.T
            remembered.update(zip(row_of, products, strict=False))
        return [remembered[key] for key in keys]
