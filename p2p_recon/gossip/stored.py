"""`stored`: the paper's second variant, which ships and keeps every embedding.

Each example travels as a batch of its own, and a prototype is worked out from all that are kept.
"""

import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.gossip.central import Aggregator, CentralClient
from p2p_recon.gossip.flood import FloodPeer
from p2p_recon.gossip.ledger import LedgerPeer
from p2p_recon.gossip.peer import PeerSetup, State


class StoringAggregator(Aggregator):
    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._stored: dict[int, list[Floats]] = {}

    def absorb(self, label: int, mean: Floats, count: int) -> None:
        self._stored.setdefault(label, []).append(mean)

    def mean_of(self, label: int) -> Floats:
        mean: Floats = np.mean(self._stored[label], axis=0, dtype=np.float64)
        return mean

    def state(self) -> State:
        stored = [[label, np.array(rows, "<f4").tobytes()] for label, rows in self._stored.items()]
        return super().state() | {"stored": stored}

    def restore(self, state: State) -> None:
        super().restore(state)
        for label, packed in state["stored"]:
            self._stored[label] = list(
                np.frombuffer(packed, "<f4").reshape(-1, self.setup.dimension)
            )


class StoringClient(CentralClient):
    aggregator = StoringAggregator
    sends_each_example = True


class StoringLedger(LedgerPeer):
    sends_each_example = True


class StoringFlood(FloodPeer):
    sends_each_example = True
