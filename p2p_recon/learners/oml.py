"""OML (Javed and White, 2019): one pass of SGD on a linear head, over a frozen encoder.

The encoder was meta-trained so that this pass forgets little; `embedding/losses.py` has that half.
"""

import numpy as np
from scipy.special import softmax

from p2p_recon.core.head import Logits, Predictor, Queries
from p2p_recon.core.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.core.prototypes import Prototypes
from p2p_recon.protocols.isolated import IsolatedPeer
from p2p_recon.scenario.schema import OML_OUTPUTS, OML_RATE


class OmlPeer(Peer):
    needs_two_way_links = keeps_means = False
    ignores = IsolatedPeer.ignores

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._head = np.zeros((max(OML_OUTPUTS, setup.classes), setup.dimension), np.float32)
        self._counts = np.zeros(setup.classes, np.int64)

    def on_mission(self, step: Step, mission: Mission) -> None:
        rate = self.setup._learner.learning_rate or OML_RATE
        for label, embedding in zip(mission.classes.tolist(), mission.embeddings, strict=True):
            error = softmax(self._head @ embedding)
            error[label] -= 1
            self._head -= np.outer(rate * error, embedding)
            self._counts[label] += 1

    def prototypes(self) -> Prototypes:
        known = np.flatnonzero(self._counts)
        return Prototypes(known, np.empty((len(known), 0)), self._counts[known])

    def predictor(self, prototypes: Prototypes) -> Predictor:
        def answer(queries: Queries) -> Logits:
            assert queries.inputs is not None
            return Logits(prototypes.classes, queries.inputs @ self._head[prototypes.classes].T)

        return answer

    def state(self) -> State:
        return {"head": self._head.tobytes(), "counts": self._counts.tolist()}

    def restore(self, state: State) -> None:
        self._head[:] = np.frombuffer(state["head"], np.float32).reshape(self._head.shape)
        self._counts[:] = state["counts"]
