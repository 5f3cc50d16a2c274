"""The nearest prototype of each query, from that of an earlier table and the rows that differ.

A round changes a few classes of many. Every query is then scored against those rows, and only the
queries whose nearest prototype was among them are scored against all.
"""

from typing import NamedTuple

import numpy as np

from p2p_recon.basics.arrays import Floats, Integers

MOST_TABLES, MOST_BYTES = 64, 128_000_000
_SCORES_AT_ONCE = 1 << 17


class _Scored(NamedTuple):
    classes: Integers
    means: Floats
    sums: Floats
    """Of each class's row, or NaN if it has none. They tell quickly how alike two tables are."""
    nearest: Integers
    scores: Floats


class IncrementalNearest:
    def __init__(self, queries: Floats) -> None:
        self._queries, self._columns = queries, np.ascontiguousarray(queries.T)
        self._lengths = np.linalg.norm(queries, axis=1)
        self._rounding = 2 * (queries.shape[1] + 2) * np.finfo(np.float32).eps
        self._earlier: list[_Scored] = []

    def __call__(self, classes: Integers, means: Floats) -> tuple[Integers, Floats]:
        """Each query's nearest class, the lowest of equals; and a score, higher if nearer."""
        sums = np.full(classes[-1] + 1, np.nan)
        sums[classes] = means.sum(axis=1)
        alike = [
            np.count_nonzero(sums[: len(at.sums)] == at.sums[: len(sums)]) for at in self._earlier
        ]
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
        """`kept` are the rows that the earlier table has too."""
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
        """The queries that one of these rows may win, by single precision and its worst error."""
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
