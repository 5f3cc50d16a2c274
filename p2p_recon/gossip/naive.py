"""`naive`: the paper's Algorithm 1 between peers, with no bookkeeping. It exists to show the harm.

On each beat a client sends its whole table to one random neighbour, who takes it as new examples.
Every echo is counted again, so counts grow exponentially, the first examples drown out all later
ones, and the fleet never falls silent.
"""

from p2p_recon.gossip import wire
from p2p_recon.gossip.pacing import Beat
from p2p_recon.gossip.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.gossip.wire import Kind
from p2p_recon.prototypes.means import Prototypes, RunningMeans
from p2p_recon.streams import Stream


class NaivePeer(Peer):
    needs_two_way_links = False

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._table = RunningMeans(setup.classes, setup.dimension)
        self._choice = Stream(setup.seed, "peer", setup.address)
        self._beat = Beat(setup)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._keep_talking(step)

    def on_mission(self, step: Step, mission: Mission) -> None:
        self._table.absorb(Prototypes.of_examples(mission.classes, mission.embeddings))
        self._keep_talking(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        match wire.decode(payload):
            case (Kind.TABLE, table):
                self._table.absorb(wire.unpack_table(table, self.setup.dimension))
            case _:
                raise wire.WireError("not a message of the naive protocol")
        self._keep_talking(step)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        if free := [other for other in step.links if not step.is_sending(other)]:
            table = wire.pack_table(self.prototypes())
            step.send(self._choice.take(free), wire.encode(Kind.TABLE, table))
        self._keep_talking(step)

    def _keep_talking(self, step: Step) -> None:
        if step.links and self._table.counts.any():
            self._beat.request(step)

    def prototypes(self) -> Prototypes:
        return self._table.prototypes()

    def state(self) -> State:
        return {
            "table": self._table.state(),
            "draws": self._choice.draws,
            "beat": self._beat.is_set,
        }

    def restore(self, state: State) -> None:
        self._table.restore(state["table"])
        self._choice.draws = state["draws"]
        self._beat.is_set = state["beat"]
