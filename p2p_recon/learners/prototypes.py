"""`stored`: the paper's second variant, which ships and keeps every embedding.

Each example travels as a batch of its own, and a prototype is worked out from all that are kept.

There a client first moves its copy of a prototype by n/(k+n) of the way to its batch's mean. The
server then takes that for the batch's mean, and moves by the same share of that way.
"""

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.peer import PeerSetup, State
from p2p_recon.protocols.central import Aggregator, CentralClient
from p2p_recon.protocols.flood import FloodPeer
from p2p_recon.protocols.ledger import LedgerPeer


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


class SquaredStepAggregator(Aggregator):
    def absorb(self, label: int, mean: Floats, count: int) -> None:
        old, share = self.table.means[label], count / (self.table.counts[label] + count)
        super().absorb(label, old + share * (mean - old), count)


class SquaredStepClient(CentralClient):
    aggregator = SquaredStepAggregator
