"""The table that an aggregator publishes from a revisable log, and how it ages.

A class is published as stages, each a mean that holds until a time. The last stage lasts until the
class's newest sighting is too old, so no table outlives all that is in it. Earlier stages say ahead
of time what the class becomes as its older sightings expire. The scatter is a sum of pieces, each
of which also holds until a time.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.messages import MAX_COUNT, Count, Label, Number, Vector
from p2p_recon.core.peer import PeerSetup
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.families.prototypes.revisable.entries import Entry
from p2p_recon.families.prototypes.scatter import ScatterMatrix
from p2p_recon.families.prototypes.table import Prototypes

NEVER = MAX_COUNT
_ROUNDING = 1e-8
"""A feature whose spread is below this share of its second moment is taken to be constant."""


class Stage(NamedTuple):
    until_us: Number
    examples: Count
    mean: Vector


class Staged(NamedTuple):
    """These are a class's stages, in order of time. A class that has none is gone."""

    label: Label
    stages: tuple[Stage, ...]


class Piece(NamedTuple):
    until_us: Number
    freedom: Number
    root: bytes

    def is_consistent(self, setup: PeerSetup) -> bool:
        return ScatterMatrix.is_sound(self.root, self.freedom, setup.codec)


Marks: TypeAlias = tuple[tuple[int, int], ...]
"""Each mark is the end of a stage, and a digest of its entries that depends on no float."""


def end_us(entry: Entry, setup: PeerSetup) -> int:
    return min(entry.time_us + (setup.forget_after_us or NEVER), NEVER)


def marks_of(entries: Iterable[Entry], setup: PeerSetup, reach_us: int) -> Marks:
    """Cut some entries' future into stages, with one for each expiry up to `reach_us`."""
    digests: dict[int, int] = {}
    digest, last_us = 0, 0
    for ends_us, key in sorted(((end_us(it, setup), it.key) for it in entries), reverse=True):
        digest, last_us = digest ^ key, last_us or ends_us
        digests[ends_us if ends_us <= reach_us else last_us] = digest
    return tuple(reversed(digests.items()))


def pieces_of(stages: list[tuple[int, Prototypes]], setup: PeerSetup) -> tuple[Piece, ...]:
    """Return what the scatter loses at the end of each stage. That has as low a rank as freedom."""
    if not stages:
        return ()
    scatters = [cast(ScatterMatrix, table.scatter) for _, table in stages]
    scatters.append(ScatterMatrix(0, np.empty((0, setup.dimension))))
    first, pieces = stages[0][1], []
    # Features of one size keep the roots from depending on their units.
    spreads = np.abs(scatters[0].matrix().diagonal()) + _ROUNDING * (first.counts @ first.means**2)
    sizes = np.sqrt(np.where(spreads, spreads, 1))
    for (until_us, _), before, after in zip(stages, scatters, scatters[1:], strict=False):
        if (freedom := before.freedom - after.freedom) > 0:
            root = _root((before.matrix() - after.matrix()) / np.outer(sizes, sizes), freedom)
            packed = ScatterMatrix(freedom, root * sizes).pack(setup.codec)
            pieces.append(Piece(until_us, freedom, packed))
    return tuple(pieces)


def _root(matrix: Floats, rank: int) -> Floats:
    values, axes = np.linalg.eigh(matrix)
    root: Floats = (axes * np.sqrt(values.clip(0))).T[-rank:]
    return root


class Outlook(Stateful):
    """This is a published table, as the aggregator and each client hold it."""

    classes: Saved[dict[int, tuple[Stage, ...]]]
    scatter: Saved[tuple[Piece, ...]]

    def __init__(self, setup: PeerSetup) -> None:
        self._setup, self.classes, self.scatter = setup, {}, ()
        self._table: Prototypes | None = None
        self._holds_until_us = 0

    def update(self, classes: Iterable[Staged], scatter: tuple[Piece, ...] | None) -> None:
        for label, stages in classes:
            self.classes[label] = stages
            if not stages:
                del self.classes[label]
        if scatter is not None:
            self.scatter = scatter
        self._table, self._holds_until_us = None, 0

    def expire(self, now_us: int) -> None:
        if self._setup.forget_after_us is None or now_us < self._holds_until_us:
            return
        classes = [
            Staged(label, tuple(each for each in stages if each.until_us > now_us))
            for label, stages in self.classes.items()
        ]
        self.update(classes, tuple(each for each in self.scatter if each.until_us > now_us))
        ends_us = [stages[0].until_us for stages in self.classes.values()]
        self._holds_until_us = min([NEVER, *ends_us, *(each.until_us for each in self.scatter)])

    def prototypes(self) -> Prototypes:
        if self._table is None:
            codec, dimension = self._setup.codec, self._setup.dimension
            now = {label: stages[0] for label, stages in self.classes.items()}
            rows = {label: (codec.decode(it.mean)[0], it.examples) for label, it in now.items()}
            self._table = Prototypes.of_rows(rows, dimension)
            if self._setup.terms.wants_scatter:
                pieces = [ScatterMatrix.unpack(it.root, it.freedom, codec) for it in self.scatter]
                roots = [np.empty((0, dimension), np.float32), *(each.values for each in pieces)]
                total = ScatterMatrix(sum(each.freedom for each in pieces), np.concatenate(roots))
                self._table = replace(self._table, scatter=total)
        return self._table
