"""`isolated`: each client keeps what it sees and sends nothing. It is the lower bound."""

from dataclasses import dataclass, replace

from p2p_recon.core.arrays import Floats
from p2p_recon.core.peer import Peer, PeerSetup, Step
from p2p_recon.core.plugins import Traits
from p2p_recon.core.state import Saved, State
from p2p_recon.core.workload import Mission
from p2p_recon.families.domains.rounds import ModelPeer, RoundClient
from p2p_recon.families.prototypes.table import Prototypes, SeenExamples
from p2p_recon.families.sgd.peers import Received, SyncPeer

_UNUSED = ("every_us", "codec", "budget", "growth", "exchange", "fanout")


class SilentPeer(ModelPeer):
    """This peer leaves everything to a learner that keeps its own model."""

    traits, needs_two_way_links, ignores = Traits(), False, _UNUSED

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        """Do nothing, since this peer has no state."""


class LoneClient(RoundClient):
    """This client follows the timetable of rounds, and adopts whatever it has trained."""

    needs_two_way_links, ignores = False, _UNUSED

    def on_round(self, step: Step, is_active: bool) -> None:
        if is_active:
            self.learner.adopt(self.learn())


class LoneTrainer(SyncPeer):
    """This peer goes through the rounds of gossip SGD, and sends to nobody."""

    @dataclass(frozen=True)
    class Options:
        """There is nothing to choose."""

    needs_two_way_links, ignores = False, ("budget", *SyncPeer.ignores)

    def targets(self, step: Step) -> list[int]:
        return []

    def patience_us(self, step: Step) -> int:
        return 0

    def mix(self, own: Floats, received: dict[int, Received]) -> Floats:
        return own

    def on_link_up(self, step: Step, neighbour: int) -> None:
        """Begin no round before there is an example."""

    def on_mission(self, step: Step, mission: Mission) -> None:
        if self.setup.timetable is None:  # Version 0.2 trained to the end at once.
            self.learner.fit()
        else:
            super().on_mission(step, mission)

    def counters(self) -> dict[str, float]:
        return {"rounds": self._mixes} if self._mixes else {}

    def restore(self, state: State) -> None:
        if state:  # Version 0.2 kept none.
            super().restore(state)


class IsolatedPeer(Peer):
    """This peer keeps the plain mean of the distinct examples that its client has seen."""

    traits = Traits(("means",), ("scatter",), variants=(LoneClient, LoneTrainer, SilentPeer))
    needs_two_way_links, ignores = False, _UNUSED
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
        if self.setup.wants_scatter:
            return replace(table, scatter=self._seen.whole_scatter(self.setup.dimension))
        return table
