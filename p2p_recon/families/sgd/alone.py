"""`isolated` in gossip SGD: each client trains on its own examples."""

from dataclasses import dataclass

from p2p_recon.core.arrays import Floats
from p2p_recon.core.peer import Step
from p2p_recon.core.state import State
from p2p_recon.core.workload import Mission
from p2p_recon.families.sgd.interface import timetable_of
from p2p_recon.families.sgd.peers import Received, SyncPeer


class LoneTrainer(SyncPeer):
    """This peer goes through the rounds of gossip SGD, and sends to nobody."""

    @dataclass(frozen=True)
    class Options:
        """There is nothing to choose."""

    charts_counters = False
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
        if timetable_of(self.setup) is None:  # Version 0.2 trained to the end at once.
            self.learner.fit()
        else:
            super().on_mission(step, mission)

    def counters(self) -> dict[str, float]:
        return {"rounds": self._mixes} if self._mixes else {}

    def restore(self, state: State) -> None:
        if state:  # Version 0.2 kept none.
            super().restore(state)
