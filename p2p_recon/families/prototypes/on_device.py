"""Prototypes on a node, where no class is known beforehand."""

from typing import Any

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.errors import InputError
from p2p_recon.core.learner import BaseLearner
from p2p_recon.core.messages import are_vectors
from p2p_recon.core.on_device import Examples
from p2p_recon.core.peer import Peer
from p2p_recon.core.scoring import UNKNOWN, Logits
from p2p_recon.families.on_device import FamilyOnDevice
from p2p_recon.families.prototypes.head import HeadQueries, HeadSetup, nearest_distances
from p2p_recon.families.prototypes.learner import Learner
from p2p_recon.families.prototypes.table import Prototypes, Terms

_NO_LABELS = np.empty(0, np.int64)


class PrototypesOnDevice(FamilyOnDevice):
    def _check(self, given: dict[str, Any]) -> None:
        learner, protocol = self.plugins.learner, self.plugins.protocol
        if learner.kind.prepare.__func__ is not vars(BaseLearner)["prepare"].__func__:
            cause = f"{learner.name} prepares from a data set, and a node has none"
            raise InputError(cause, key=learner.key)
        try:
            self.start(0, 1)
        except MemoryError:
            cause = "keeps a row for every class, and a node has no list of classes"
            raise InputError(f"{protocol.name} {cause}", key=protocol.key) from None

    def _agreed(self) -> dict[str, Any]:
        return {"head": self.plugins.head.name.rpartition(":")[2]}

    def read(self, inputs: Any, width: int | None) -> Examples:
        ids, vectors = examples = super().read(inputs, width)
        codec = self.plugins.codecs()[vectors.shape[1]]
        with np.errstate(over="ignore"):
            if not are_vectors(codec.encode(vectors), codec, len(ids)):
                cause = f"can't hold numbers that reach {np.abs(vectors).max():.3g}"
                raise InputError(f"{self.plugins.codec.name} {cause}", key=self.plugins.codec.key)
        return examples

    def start(self, address: int, width: int) -> tuple[BaseLearner, Peer]:
        head = self.plugins.head
        if problem := head.kind.data_problem(_NO_LABELS, width):
            raise InputError(f"{head.name} {problem}", key=head.key)
        terms = Terms(head.kind.reads_contributions, head.kind.reads_scatter)
        return self._make(address, width, terms, self.plugins.learner.options)

    def _nearest(
        self, learner: Learner, peer: Peer, vectors: Floats, classes: Integers
    ) -> tuple[Integers, Floats]:
        """A class whose label is still on its way competes too, and then has no name."""
        known, chosen = learner.knowledge_of(peer), self.plugins.head
        if not known.counts.any():
            return np.full(len(vectors), UNKNOWN), np.full(len(vectors), np.inf)
        no_base = Prototypes.of_examples(_NO_LABELS, vectors[:0])
        head = chosen.kind(
            HeadSetup(vectors, vectors[:0], _NO_LABELS, no_base, options=chosen.options)
        )
        best = learner.predict(known, HeadQueries(len(vectors), vectors, head=head))
        if isinstance(best, Logits):
            best = best.classes[best.values.argmax(axis=1)]
        if directions := head._directions(known):
            return best, directions.distances(vectors)
        return best, nearest_distances(vectors, known.means)
