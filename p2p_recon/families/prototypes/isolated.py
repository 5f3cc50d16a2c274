"""`isolated`: each client keeps what it sees and sends nothing. It is the lower bound."""

from dataclasses import replace

from p2p_recon.core.peer import ALL_GOSSIP_KEYS, Peer, PeerSetup, Step
from p2p_recon.core.plugins import Traits
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.table import Prototypes, SeenExamples


class IsolatedPeer(Peer):
    """This peer keeps the plain mean of the distinct examples that its client has seen."""

    traits = Traits(("means",), ("scatter",))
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
