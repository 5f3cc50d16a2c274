"""`push-sum`: a client keeps half of a class's weight, and gives the other half away with its mean.

Invariant: the fleet's weights add up to the examples observed, and its weighted means to their sum.
So every mean tends to the pooled one, unless a message is lost or repeated, or an example reshared.
"""

from typing import Any

import numpy as np

from p2p_recon.basics.arrays import Integers
from p2p_recon.gossip import screening, wire
from p2p_recon.gossip.codec import codec_of
from p2p_recon.gossip.screening import fields
from p2p_recon.gossip.table_peer import TablePeer
from p2p_recon.gossip.wire import Kind
from p2p_recon.prototypes.means import Prototypes

_LEAST_WEIGHT = 1e-30
"""A client that is never answered would halve its weight to zero, and forget the class."""


class PushSumPeer(TablePeer):
    def give(self, classes: Integers) -> bytes:
        halves = np.maximum(self.weights[classes] / 2, _LEAST_WEIGHT).astype("<f4")
        self.weights[classes] = np.maximum(self.weights[classes] - halves, _LEAST_WEIGHT)
        means = self.codec.encode(self.means[classes])
        return wire.encode(Kind.SHARES, classes.tolist(), halves.tobytes(), means)

    def read(self, message: tuple[Any, ...]) -> Prototypes:
        match message:
            case (Kind.SHARES, classes, weights, means):
                shares: Any = np.frombuffer(weights, dtype="<f4")
                return Prototypes(np.array(classes, np.int64), self.codec.decode(means), shares)
        raise wire.WireError("not a message of the push-sum protocol")

    def is_sound(self, payload: bytes) -> bool:
        def are_shares(given: tuple[Any, ...]) -> bool:
            if len(given) != 3 or not screening.rising_labels(self.setup.classes)(given[0]):
                return False
            classes, weights, means = given
            return (
                screening.vectors(codec_of("float32", 1), len(classes))(weights)
                and bool((np.frombuffer(weights, "<f4") > 0).all())
                and screening.vectors(self.codec, len(classes))(means)
            )

        return screening.is_message(payload, {Kind.SHARES: are_shares, Kind.PULL: fields()})

    def merge(self, rows: Prototypes) -> None:
        self.absorb(rows)
