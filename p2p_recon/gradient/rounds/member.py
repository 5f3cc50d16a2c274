"""What clients and the aggregator share in a run with domains."""

from typing import Any, ClassVar

import numpy as np

from p2p_recon.gossip import wire
from p2p_recon.gossip.peer import Peer, PeerSetup, State
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.domains.methods import BY_NAME
from p2p_recon.gradient.star.delivery import Message
from p2p_recon.prototypes.exam import Predictor
from p2p_recon.prototypes.heads import Logits
from p2p_recon.prototypes.means import Prototypes

HEADER_BYTES = 32
"""The most that a message has beside its model."""


class Member(Peer):
    takes_images = True
    keeps_means = False
    ignores: ClassVar[tuple[str, ...]] = ("growth", "exchange", "fanout")

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        assert setup._course is not None
        self.course = setup._course
        self.method = BY_NAME[setup._learner.name](setup._learner, setup._outfit)
        self.counts = np.zeros(setup.classes, np.int64)
        """Of the examples that it has seen for itself."""
        self.model_bytes = len(self.message(self.method.initial).payload) + HEADER_BYTES

    def message(self, model: Classifier, *fields: object) -> Message:
        packed = model.pack(self.setup.codec_name)
        return Message(wire.encode(*fields, packed), sum(map(len, packed[-1])))

    def unpack(self, packed: tuple[object, ...]) -> Classifier:
        return self.method.initial.unpack(packed, self.setup.codec_name)

    def is_model(self, field: Any) -> bool:
        initial, classes = self.method.initial, self.setup.classes
        return initial.is_packed(field, self.setup.codec_name, classes) and len(field[0]) == classes

    def prototypes(self) -> Prototypes:
        classes = np.arange(self.setup.classes)
        return Prototypes(classes, np.empty((len(classes), 0)), self.counts.copy())

    def predictor(self, prototypes: Prototypes) -> Predictor:
        return lambda queries: Logits(prototypes.classes, self.method.logits(queries))

    def _pool_size(self) -> int:
        return max(1, len(self.method.pool))

    def state(self) -> State:
        return {"method": self.method.state(), "counts": self.counts.tolist()}

    def restore(self, state: State) -> None:
        self.method.restore(state["method"])
        self.counts[:] = state["counts"]
