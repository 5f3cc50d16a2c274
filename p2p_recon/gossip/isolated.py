"""`isolated`: each client keeps what it sees and sends nothing. The lower bound."""

from p2p_recon.gossip.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.gossip.seen import SeenExamples
from p2p_recon.prototypes.means import Prototypes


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
