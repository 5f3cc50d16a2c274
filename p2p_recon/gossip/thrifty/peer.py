"""The peer: it gathers the examples that a class's version lacks, and publishes them when they pay.

Invariants:
- A peer publishes once what it could add would grow the count by `growth`. Until then it hands that
  on to its parent, so examples meet where the version came from.
- Any peer may publish, so none has a role that another can't take over.
"""

from collections.abc import Sequence
from typing import Any

from p2p_recon.gossip import wire
from p2p_recon.gossip.pacing import Beat, has_total
from p2p_recon.gossip.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.gossip.thrifty.holding import Block, Holdings
from p2p_recon.gossip.thrifty.pace import pace_of
from p2p_recon.gossip.thrifty.spreading import Spreader
from p2p_recon.gossip.thrifty.turn import Turn
from p2p_recon.gossip.wire import Kind
from p2p_recon.prototypes.means import Prototypes


class ThriftyPeer(Peer):
    delivers_everything = False
    ignores = ("exchange", "fanout")

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._holdings = Holdings(setup.codec)
        self._spreader = Spreader(self._holdings, gives_up=has_total(setup))
        self._for_next_beat: set[int] = set()
        self._bytes_sent = self._bytes_received = self._versions = 0
        self._beat = Beat(setup)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._spreader.meet(neighbour, len(step.links))
        if step.now_us:
            step.send(neighbour, wire.encode(Kind.HELLO, self._spreader.digest()))
        self._for_next_beat.update(at for at, each in self._holdings.items() if each.unpublished)
        self._keep_talking(step)

    def on_link_down(self, step: Step, neighbour: int) -> None:
        self._spreader.part(neighbour)
        self._keep_talking(step)

    def on_mission(self, step: Step, mission: Mission) -> None:
        turn, labels = self._begin(step), mission.classes.tolist()
        rows = zip(labels, mission.ids.tolist(), mission.embeddings, strict=True)
        for label, example, embedding in rows:
            self._holdings[label].see(example, embedding)
        turn.classes.update(labels)
        self._finish(turn, is_late=False)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        turn = self._begin(step)
        turn.classes, self._for_next_beat = self._for_next_beat, set()
        self._spreader.on_beat(turn)
        self._finish(turn, is_late=False)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        self._bytes_received += len(payload)
        self._spreader.neighbours[sender].retry.answered()
        turn = self._begin(step)
        match wire.decode(payload):
            case (Kind.HAVE | Kind.REMIND | Kind.PASS | Kind.FETCH as kind, *fields):
                self._spreader.on_ranks(turn, sender, kind, _rows(fields, 3))
            case (Kind.BLOCK, *fields):
                self._spreader.on_ranks(turn, sender, Kind.BLOCK, _rows(fields, 5))
            case (Kind.GATHER, *fields):
                for label, slots, mean in _rows(fields, 3):
                    if not self._holdings[label].take_into_pool(block := Block(slots, mean)):
                        step.count_duplicate(block.size)
                    turn.classes.add(label)
            case (Kind.HELLO, digest):
                self._spreader.on_hello(turn, sender, digest)
            case _:
                raise wire.WireError("not a message of the thrifty protocol")
        self._finish(turn, is_late=turn.pace.reluctance > 0)

    def _begin(self, step: Step) -> Turn:
        traffic = self._bytes_sent, self._bytes_received
        return Turn(step, pace_of(self.setup, step, *traffic, len(self._holdings)))

    def _finish(self, turn: Turn, *, is_late: bool) -> None:
        """A peer that is late tells its news on its next beat. The smallest classes come first."""
        self._spreader.serve(turn)
        fetcher = self._spreader.fetcher
        for label in sorted(turn.classes, key=lambda label: (self._holdings[label].rank, label)):
            fetcher.ask_if_behind(turn, label)
            is_ours = label not in fetcher.pending and self._contribute(turn, label)
            if is_late and not is_ours:
                self._for_next_beat.add(label)
            else:
                self._spreader.tell(turn, label, is_ours=is_ours)
        turn.end()
        self._bytes_sent += sum(len(each.payload) for each in turn.step.messages)
        self._keep_talking(turn.step)

    def _contribute(self, turn: Turn, label: int) -> bool:
        """Publish what the version lacks, or hand it on. True if there is a new version."""
        holding = self._holdings[label]
        if not holding.unpublished:
            return False
        if not turn.has_room_for(holding.codec.size):
            if turn.pace.is_refilled:
                self._for_next_beat.add(label)
            return False
        if not holding.count or holding.unpublished.bit_count() >= turn.pace.growth * holding.count:
            holding.publish()
            self._versions += 1
            self._spreader.note_change(turn, label)
            return True
        parent = holding.parent
        if parent is None or parent not in turn.step.links or not turn.pace.gathers:
            return False
        if block := holding.hand_on():
            turn.send_to_gather(parent, label, block)
        return False

    def _keep_talking(self, step: Step) -> None:
        if not self._beat.is_set and (self._for_next_beat or self._spreader.has_work):
            self._beat.request(step)

    def prototypes(self) -> Prototypes:
        rows = {
            at: each.row() for at, each in self._holdings.items() if each.slots | each.own_slots
        }
        return Prototypes.of_rows(rows, self.setup.dimension)

    def counters(self) -> dict[str, int]:
        return {"versions": self._versions}

    def state(self) -> State:
        return {
            "holdings": [[label, each.state()] for label, each in self._holdings.items()],
            "spreader": self._spreader.state(),
            "next_beat": sorted(self._for_next_beat),
            "counts": [self._bytes_sent, self._bytes_received, self._versions],
            "beat": self._beat.is_set,
        }

    def restore(self, state: State) -> None:
        for label, holding in state["holdings"]:
            self._holdings[label].restore(holding)
        self._spreader.restore(state["spreader"])
        self._for_next_beat = set(state["next_beat"])
        self._bytes_sent, self._bytes_received, self._versions = state["counts"]
        self._beat.is_set = state["beat"]


def _rows(fields: Sequence[Any], width: int) -> list[tuple[Any, ...]]:
    return list(zip(*[iter(fields)] * width, strict=True))
