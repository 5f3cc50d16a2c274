"""The distinct examples that one client has seen for itself."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.core.prototypes import Prototypes


class SeenExamples:
    def __init__(self) -> None:
        self._embeddings: dict[int, dict[int, Floats]] = {}
        self._means: dict[int, Floats] = {}
        """Of whole classes, kept from when they were last read."""

    def add(self, mission: Mission) -> dict[int, list[int]]:
        """Keep the mission's examples. Return the ids that are new to this client, by class."""
        new: dict[int, list[int]] = {}
        rows = zip(mission.classes.tolist(), mission.ids.tolist(), mission.embeddings, strict=True)
        for label, example, embedding in rows:
            of_class = self._embeddings.setdefault(label, {})
            if example not in of_class:
                of_class[example] = embedding
                new.setdefault(label, []).append(example)
                self._means.pop(label, None)
        return new

    def of(self, label: int) -> Iterable[int]:
        return self._embeddings[label]

    def embedding(self, label: int, example: int) -> Floats:
        return self._embeddings[label][example]

    def mean(self, label: int, ids: Iterable[int]) -> Floats:
        of_class = self._embeddings[label]
        mean: Floats = np.mean([of_class[example] for example in ids], axis=0, dtype=np.float64)
        return mean

    def ids(self) -> dict[int, set[int]]:
        return {label: set(of_class) for label, of_class in self._embeddings.items()}

    def rows(self) -> dict[int, tuple[Floats, int]]:
        """The mean and the count of each class."""
        for label in self._embeddings.keys() - self._means.keys():
            self._means[label] = self.mean(label, self._embeddings[label])
        return {label: (self._means[label], len(ids)) for label, ids in self._embeddings.items()}

    def state(self) -> list[Any]:
        return [
            [label, example, embedding.astype("<f4").tobytes()]
            for label, of_class in self._embeddings.items()
            for example, embedding in of_class.items()
        ]

    def restore(self, state: list[Any]) -> None:
        for label, example, packed in state:
            self._embeddings.setdefault(label, {})[example] = np.frombuffer(packed, dtype="<f4")


class IsolatedPeer(Peer):
    needs_two_way_links = False
    ignores = ("every_us", "codec", "budget", "growth", "exchange", "fanout")

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._seen = SeenExamples()

    def on_mission(self, step: Step, mission: Mission) -> None:
        self._seen.add(mission)

    def is_sound(self, payload: bytes) -> bool:
        return False

    def prototypes(self) -> Prototypes:
        return Prototypes.of_rows(self._seen.rows(), self.setup.dimension)

    def state(self) -> State:
        return {"seen": self._seen.state()}

    def restore(self, state: State) -> None:
        self._seen.restore(state["seen"])
