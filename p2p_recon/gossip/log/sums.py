"""The prototypes that follow from any subset of some entries, as one sparse product.

Invariants:
- A class's count is the size of the union of its contributions' ids, so it is never too high.
- A class's mean is exact when every example that several contributions claim has its patch.
- Rows are added in the order of their keys, and one that isn't held weighs exactly 0. So no bit of
  a mean depends on the order of arrival, or on what other peers hold.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from p2p_recon.basics.arrays import Floats, Integers
from p2p_recon.gossip import wire
from p2p_recon.gossip.codec import Codec
from p2p_recon.gossip.log.entries import Entry, client_of
from p2p_recon.gossip.log.robust import robust_means
from p2p_recon.prototypes.means import Prototypes

_MOST_REMEMBERED = 16


class Sums:
    def __init__(
        self, entries: list[Entry], claimants: dict[int, dict[int, list[Entry]]], codec: Codec
    ) -> None:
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
        labels, keys, self._holder = (np.array([row[at] for row in rows], int) for at in range(3))
        self._sizes = np.array([len(row.ids) // wire.ID_BYTES for *_, row in rows], np.float64)
        self._vectors = codec.decode(b"".join(row.vector for *_, row in rows)).astype(np.float64)
        self._row_starts = np.append(np.searchsorted(labels, self._classes), len(rows))
        self._matrix = csr_array(
            (self._sizes.copy(), np.arange(len(rows)), self._row_starts),
            shape=(len(self._classes), len(rows)),
        )

        self._origins = client_of(keys)
        self._patches = (keys < 0).nonzero()[0]
        patched = [(rows[at][0], wire.unpack_ids(rows[at][3].ids)[0]) for at in self._patches]
        names = ((label, each) for label in sorted(claimants) for each in claimants[label])
        number_of = {example: at for at, example in enumerate(names)} if patched else {}
        self._patched = np.array([number_of[example] for example in patched], dtype=np.intp)

    def prototypes(self, held: bytes, is_robust: bool) -> Prototypes:
        """`held` has a 1 at each held entry's number. Equal subsets get one read-only answer."""
        if held not in self._remembered:
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            marks = np.frombuffer(held, dtype=np.uint8).astype(np.float64)
            table = self._add_up(marks)
            if is_robust:
                origins = self._origins[self._contributed(marks > 0)]
                table = replace(table, means=robust_means(self.contributions(marks > 0), origins))
            self._remembered[held] = table
            for column in (table.classes, table.means, table.counts):
                column.flags.writeable = False
        return self._remembered[held]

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
