"""The prototypes and the scatter of any subset of a log's entries."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core import messages as wire
from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.codec import Codec
from p2p_recon.families.prototypes.entries import Entry, client_of
from p2p_recon.families.prototypes.robust import robust_means
from p2p_recon.families.prototypes.scatter import ScatterMatrix
from p2p_recon.families.prototypes.table import Prototypes

_MOST_REMEMBERED = 16


class Sums:
    """This computes the prototypes of any subset of some entries, as one sparse product.

    Invariants:
    - A class's count is the size of the union of its contributions' ids, so it is never too high.
    - A class's mean is exact when every example that several contributions claim has its patch.
    - Rows are added in the order of their keys, and one that isn't held weighs exactly 0. So no bit
      of a mean depends on the order of arrival, or on what other peers hold.
    """

    def __init__(
        self, entries: list[Entry], claimants: dict[int, dict[int, list[Entry]]], codec: Codec
    ) -> None:
        from scipy.sparse import csr_array

        self._remembered: dict[bytes, Prototypes] = {}
        self._classes = np.array(sorted(claimants), dtype=np.int64)

        # Examples are numbered class by class. A claim is one entry's, on one example.
        by_class = [claimants[label] for label in self._classes.tolist()]
        examples = [each for of_class in by_class for each in of_class.values()]
        self._class_starts = np.cumsum([0, *map(len, by_class)])[:-1]
        self._claimed = np.repeat(np.arange(len(examples)), np.fromiter(map(len, examples), int))
        self._claimant = np.array([entry.number for each in examples for entry in each], int)

        rows = sorted(
            (row.label, entry.key, entry.number, row)
            for entry in entries
            for row in entry.rows
            if entry.key >= 0 or wire.unpack_ids(row.ids)[0] in claimants.get(row.label, ())
        )
        columns = list(zip(*rows, strict=True)) or [(), (), ()]
        labels, keys, self._holder = (np.array(each, int) for each in columns[:3])
        self._sizes = np.array([len(row.ids) // wire.ID_BYTES for *_, row in rows], np.float64)
        self._vectors = codec.decode(b"".join(row.mean for *_, row in rows)).astype(np.float64)
        self._row_starts = np.append(np.searchsorted(labels, self._classes), len(rows))
        self._matrix = csr_array(
            (self._sizes.copy(), np.arange(len(rows)), self._row_starts),
            shape=(len(self._classes), len(rows)),
        )

        self._origins = client_of(keys)
        self._patches = (keys < 0).nonzero()[0]
        patched = [(row.label, wire.unpack_ids(row.ids)[0]) for _, key, _, row in rows if key < 0]
        names = ((label, each) for label in sorted(claimants) for each in claimants[label])
        number_of = {example: index for index, example in enumerate(names)} if patched else {}
        self._patched = np.array([number_of[example] for example in patched], dtype=np.intp)

    def prototypes(
        self, held: bytes, is_robust: bool, moments: "SecondMoments | None"
    ) -> Prototypes:
        """Merge the entries that `held` marks. Equal subsets share one read-only answer."""
        if held not in self._remembered:
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            marks = np.frombuffer(held, dtype=np.uint8).astype(np.float64)
            table = self._add_up(marks)
            if is_robust:
                origins = self._origins[self._contributed(marks > 0)]
                table = replace(table, means=robust_means(self.contributions(marks > 0), origins))
            if moments:
                table = replace(table, scatter=self._scatter(table, moments.of(marks > 0)))
            self._remembered[held] = table
            for column in (table.classes, table.means, table.counts):
                column.flags.writeable = False
        return self._remembered[held]

    def _scatter(self, table: Prototypes, moments: Floats) -> ScatterMatrix:
        """Take the patches and the means from second moments, by the weights of `_add_up`."""
        weights, rows = self._matrix.data, self._classes.searchsorted(table.classes)
        totals = np.add.reduceat(weights, self._row_starts[:-1])[rows] if len(rows) else rows
        vectors = np.concatenate([table.means, self._vectors[self._patches]])
        taken = vectors * np.sqrt(np.append(totals, -weights[self._patches]))[:, None]
        return ScatterMatrix(int(totals.sum()) - len(totals), moments - taken.T @ taken, False)

    def contributions(self, held: NDArray[np.bool_]) -> Prototypes:
        rows = self._contributed(held)
        classes = np.repeat(self._classes, np.diff(self._row_starts))[rows]
        return Prototypes(classes, self._vectors[rows], self._sizes[rows].astype(np.int64))

    def _contributed(self, held: NDArray[np.bool_]) -> Integers:
        return np.setdiff1d(held[self._holder].nonzero()[0], self._patches)

    def _add_up(self, held: Floats) -> Prototypes:
        claims = np.bincount(self._claimed, held.take(self._claimant))
        counts = np.add.reduceat(claims > 0, self._class_starts, dtype=np.int64)
        weights = self._matrix.data
        weights[:] = self._sizes
        weights[self._patches] = np.minimum(0, 1 - claims[self._patched])
        weights *= held[self._holder]
        known = counts.nonzero()[0]
        totals = np.add.reduceat(weights, self._row_starts[:-1])[known]
        means = (self._matrix @ self._vectors)[known] / totals[:, None]
        return Prototypes(self._classes[known], means, counts[known])


class SecondMoments:
    """This sums z zᵀ over the examples of any subset of some entries.

    Peers that are evaluated together hold much the same, so it starts from the last subset's sum.
    """

    def __init__(self, entries: dict[int, Entry], codec: Codec) -> None:
        self._entries, self._codec = entries, codec
        self._held: set[int] = set()
        self._total = np.zeros((codec.dimension, codec.dimension))
        self._parts: dict[int, Floats] = {}
        """An entry is kept as its rows, or as their product if it has many."""

    def of(self, held: NDArray[np.bool_]) -> Floats:
        wanted = {each for each in held.nonzero()[0].tolist() if self._entries[each].key >= 0}
        if len(wanted ^ self._held) >= len(wanted):
            self._held, self._total = set(), np.zeros_like(self._total)
        for numbers, add in ((wanted - self._held, np.add), (self._held - wanted, np.subtract)):
            parts, side = list(map(self._part, sorted(numbers))), len(self._total)
            for product in (each for each in parts if len(each) == side):
                add(self._total, product, out=self._total)
            short = (part for part in parts if len(part) < side)
            for batch in wire.in_batches(short, len, 8 * side):
                add(self._total, (rows := np.concatenate(batch)).T @ rows, out=self._total)
        self._held = wanted
        return self._total

    def _part(self, number: int) -> Floats:
        if number not in self._parts:
            entry, codec = self._entries[number], self._codec
            sizes = np.array([len(row.ids) // wire.ID_BYTES for row in entry.rows])
            means = codec.decode(b"".join(row.mean for row in entry.rows)) * np.sqrt(sizes)[:, None]
            root = ScatterMatrix.unpack(entry.root, int(sizes.sum()) - len(sizes), codec).values
            rows = np.concatenate([means, root])
            self._parts[number] = rows if 4 * len(rows) < codec.dimension else rows.T @ rows
        return self._parts[number]
