"""The records that several protocols for prototypes send."""

from typing import Annotated, NamedTuple, Self

import numpy as np

from p2p_recon.core.codec import Codec
from p2p_recon.core.messages import (
    Count,
    Label,
    Labels,
    PackedIds,
    Vector,
    are_vectors,
)
from p2p_recon.core.peer import PeerSetup
from p2p_recon.families.prototypes.table import Prototypes


class Batch(NamedTuple):
    """A batch is some examples of one class, as their ids and their mean."""

    label: Label
    ids: Annotated[PackedIds, lambda packed, _: len(packed) > 0]
    mean: Vector

    @property
    def size(self) -> int:
        return len(self.ids) + len(self.mean)


class Table(NamedTuple):
    """A table holds some prototypes as they travel."""

    classes: Labels
    counts: tuple[Count, ...]
    means: bytes

    @classmethod
    def of(cls, rows: Prototypes, codec: Codec) -> Self:
        return cls(rows.classes.tolist(), rows.counts.tolist(), codec.encode(rows.means))

    def prototypes(self, codec: Codec) -> Prototypes:
        classes, counts = np.array(self.classes, np.int64), np.array(self.counts, np.int64)
        return Prototypes(classes, codec.decode(self.means), counts)

    def is_consistent(self, setup: PeerSetup) -> bool:
        rows = len(self.classes)
        return rows == len(self.counts) and are_vectors(self.means, setup.codec, rows)


class Terms(NamedTuple):
    """This is `setup.terms` in a run of prototypes."""

    wants_contributions: bool = False
    """If true, the head reads the `contributions` of the peer's prototypes."""
    wants_scatter: bool = False
    """If true, the head reads the `scatter` of the peer's prototypes."""
    is_private: bool = False
    """If true, missions hold batches' means in place of embeddings, as with `privacy`."""
    largest_class: int = 0
    """No field class has more training examples than this, so short ids can be sized for it."""
