"""`isolated`: each client keeps what it sees and sends nothing. It is the lower bound."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.peer import ALL_GOSSIP_KEYS, Peer, PeerSetup, Step
from p2p_recon.core.plugins import Traits
from p2p_recon.core.retraction import RETRACTIONS, Retraction
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.scatter import ScatterMatrix
from p2p_recon.families.prototypes.table import Prototypes, SeenExamples


class IsolatedPeer(Peer):
    """This peer keeps the plain mean of the distinct examples that its client has seen."""

    traits = Traits(("means",), ("scatter",), variants=(f"{__name__}:ForgettingLoner",))
    needs_two_way_links, ignores = False, ALL_GOSSIP_KEYS
    _seen: Saved[SeenExamples]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._seen = SeenExamples(setup._embeddings)

    def on_mission(self, step: Step, mission: Mission) -> None:
        self._seen.add(mission)

    def is_sound(self, payload: bytes) -> bool:
        return False

    def prototypes(self) -> Prototypes:
        table = Prototypes.of_rows(self._seen.rows(), self.setup.dimension)
        if self.setup.terms.wants_scatter:
            return replace(table, scatter=self._seen.whole_scatter(self.setup.dimension))
        return table


class ForgettingLoner(Peer):
    """This is `isolated` where sightings can be taken back, or grow too old."""

    traits = Traits(("means",), ("scatter", RETRACTIONS))
    needs_two_way_links, ignores = False, ALL_GOSSIP_KEYS
    _seen: Saved[dict[int, dict[int, tuple[int, Floats]]]]
    """This holds each class's examples by id, with the time of the latest sighting."""

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._seen = {}

    def on_mission(self, step: Step, mission: Mission) -> None:
        rows = zip(mission.classes.tolist(), mission.ids.tolist(), mission.embeddings, strict=True)
        for label, example, embedding in rows:
            self._seen.setdefault(label, {})[example] = mission.time_us, embedding.copy()

    def on_retraction(self, step: Step, retraction: Retraction) -> None:
        is_own, ids = retraction.client == self.setup.address, set(retraction.ids)
        self._drop(retraction.time_us, lambda example: is_own or example in ids)

    def expire(self, now_us: int) -> None:
        if self.setup.forget_after_us:
            self._drop(now_us - self.setup.forget_after_us, lambda _: True)

    def _drop(self, until_us: int, is_named: Callable[[int], bool]) -> None:
        for label, own in list(self._seen.items()):
            for example, (time_us, _) in list(own.items()):
                if time_us <= until_us and is_named(example):
                    del own[example]
            if not own:
                del self._seen[label]

    def is_sound(self, payload: bytes) -> bool:
        return False

    def prototypes(self) -> Prototypes:
        width = self.setup.dimension
        classes = {
            label: np.array([embedding for _, (_, embedding) in sorted(own.items())])
            for label, own in sorted(self._seen.items())
        }
        rows = {label: (own.mean(0, np.float64), len(own)) for label, own in classes.items()}
        table = Prototypes.of_rows(rows, width)
        if self.setup.terms.wants_scatter:
            return replace(table, scatter=ScatterMatrix.of_classes(classes.values(), width))
        return table
