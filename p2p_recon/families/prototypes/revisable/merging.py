"""The table of a set of entries, and all that the logs of a Host share to make it.

Invariants:
- A class's count is the size of the union of its rows' ids, plus the counts of rows with no ids.
- A class's mean is exact when every example that several batches hold also has a single.
- Rows are added in the order of their entries' keys. So no bit of a table depends on the order of
  arrival, on what other peers hold, or on when it was read before.
- The Host refers weakly to all that it shares. So a vector is gone once no log holds it.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from p2p_recon.core import messages as wire
from p2p_recon.core.arrays import Floats, Ids
from p2p_recon.core.peer import PeerSetup
from p2p_recon.families.prototypes.revisable.entries import Entry, Row
from p2p_recon.families.prototypes.robust import robust_means
from p2p_recon.families.prototypes.scatter import ScatterMatrix
from p2p_recon.families.prototypes.table import Prototypes

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class ClassMean:
    label: int
    mean: Floats
    count: int
    rows: list[Row]
    weights: Floats
    """The mean weighs each of the rows by this."""


class Merger:
    """This reads and merges entries, once for all the logs of a Host that hold the same."""

    def __init__(self, setup: PeerSetup) -> None:
        self._codec, self._terms = setup.codec, setup.terms
        self._made: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

    def _once(self, key: Hashable, make: Callable[..., T], *arguments: object) -> T:
        found: T | None = self._made.get(key)
        if found is None:
            found = self._made[key] = make(*arguments)
        return found

    def entry(self, body: bytes) -> Entry:
        return self._once(body, Entry, body)

    def class_mean(self, label: int, entries: Collection[Entry]) -> ClassMean:
        return self._once((label, frozenset(entries)), self._class_mean, label, entries)

    def _class_mean(self, label: int, entries: Collection[Entry]) -> ClassMean:
        rows = [row for each in sorted(entries, key=attrgetter("key")) for row in each.rows[label]]
        weights = np.array([row.examples for row in rows], np.float64)
        ids = np.frombuffer(b"".join([row.ids for row in rows]), "<u8")
        repeats = np.count_nonzero(np.diff(np.sort(ids)) == 0)
        count = min(int(weights.sum() - repeats), wire.MAX_COUNT)
        if repeats:
            _weigh_singles(weights, rows, ids)
        # A matrix product would be quicker, but its last bits vary with threads.
        mean = (self._vectors(rows) * weights[:, None]).sum(axis=0) / weights.sum()
        return ClassMean(label, mean, count, rows, weights)

    def _vectors(self, rows: Iterable[Row]) -> Floats:
        return self._codec.decode(b"".join([row.mean for row in rows]))

    def moments(self, entries: Iterable[Entry]) -> list[Floats]:
        """Return parts that add up to the sum of z zᵀ over the examples of all batches.

        Keys decide where a part ends, so logs that differ in their news share the older parts.
        """
        batched = sorted((it for it in entries if it.batched), key=attrgetter("time_us", "key"))
        stretches = _stretches(batched, max(16, self._codec.dimension // 8))
        return [self._once(each, self._moments, each) for each in stretches]

    def _moments(self, entries: Sequence[Entry]) -> Floats:
        parts = []
        for entry in entries:
            rows = [row for each in entry.rows.values() for row in each if row.examples > 1]
            sizes = np.array([row.examples for row in rows])
            scatter = ScatterMatrix.unpack(entry.root, int(sizes.sum()) - len(rows), self._codec)
            parts += [self._vectors(rows) * np.sqrt(sizes)[:, None], scatter.values]
        root = np.concatenate(parts)
        product: Floats = root.T @ root
        return product

    def table(
        self, classes: Sequence[ClassMean], is_robust: bool, moments: Callable[[], list[Floats]]
    ) -> Prototypes:
        """Join some classes, given in rising order. Equal ones share one read-only answer."""
        return self._once((is_robust, *classes), self._table, classes, is_robust, moments)

    def _table(
        self, classes: Sequence[ClassMean], is_robust: bool, moments: Callable[[], list[Floats]]
    ) -> Prototypes:
        rows = {each.label: (each.mean, each.count) for each in classes}
        table = Prototypes.of_rows(rows, self._codec.dimension)
        if self._terms.wants_scatter:
            table = replace(table, scatter=self._scatter(classes, table.means, moments()))
        if is_robust or self._terms.wants_contributions:
            labels = np.repeat(table.classes, [len(each.rows) for each in classes])
            counted = [(row, weight) for each in classes for row, weight in _weighted(each)]
            added = [row for row, weight in counted if weight > 0]
            labels = labels[[weight > 0 for _, weight in counted]]
            counts = np.array([row.examples for row in added], np.int64)
            parts = Prototypes(labels, self._vectors(added).astype(np.float64), counts)
            if is_robust:
                origins = np.array([row.origin for row in added], np.int64)
                table = replace(table, means=robust_means(parts, origins))
            if self._terms.wants_contributions:
                table = replace(table, contributions=parts)
        for column in (table.classes, table.means, table.counts):
            column.flags.writeable = False
        return table

    def _scatter(
        self, classes: Sequence[ClassMean], means: Floats, moments: list[Floats]
    ) -> ScatterMatrix:
        """Add the singles to the batches' second moments, and take the classes' means away."""
        singles = [it for each in classes for it in _weighted(each) if it[0].examples == 1]
        totals = np.array([each.weights.sum() for each in classes])
        vectors = np.concatenate([means, self._vectors(row for row, _ in singles)])
        weights = np.append(-totals, [weight for _, weight in singles])
        matrix = sum(moments, (vectors.T * weights) @ vectors)
        return ScatterMatrix(int(totals.sum()) - len(totals), matrix, is_root=False)


def _weighted(merged: ClassMean) -> Iterator[tuple[Row, float]]:
    return zip(merged.rows, merged.weights.tolist(), strict=True)


def _weigh_singles(weights: Floats, rows: list[Row], ids: Ids) -> None:
    """Give an example's first single the weight that makes it count once, and its others none."""
    sizes = np.array([len(row.ids) // wire.ID_BYTES for row in rows])
    is_single = sizes == 1
    batched = np.sort(ids[np.repeat(~is_single, sizes)])
    singles, firsts = np.unique(ids[np.repeat(is_single, sizes)], return_index=True)
    batches = batched.searchsorted(singles, "right") - batched.searchsorted(singles)
    weights[is_single] = 0
    weights[np.flatnonzero(is_single)[firsts]] = 1 - batches


def _stretches(entries: list[Entry], usual_length: int) -> Iterator[tuple[Entry, ...]]:
    start = 0
    for end, entry in enumerate(entries, 1):
        if entry.key % usual_length == 0 or end == len(entries):
            yield tuple(entries[start:end])
            start = end
