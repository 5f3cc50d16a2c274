"""The peer: it gathers the examples that a class's version lacks, and publishes them when they pay.

Invariants:
- A peer publishes once what it could add would grow the count by `growth`. Until then it hands that
  on to its parent, so examples meet where the version came from.
- Any peer may publish, so none has a role that another can't take over.
"""

from p2p_recon.gossip import screening, wire
from p2p_recon.gossip.pacing import Beat, has_total
from p2p_recon.gossip.peer import Mission, Peer, PeerSetup, State, Step, shared_on_host
from p2p_recon.gossip.screening import fields, number, rows_of, whole
from p2p_recon.gossip.thrifty.holding import Holdings
from p2p_recon.gossip.thrifty.pace import pace_of, pace_without_budget
from p2p_recon.gossip.thrifty.slots import MARKS, SLOTS, are_slots
from p2p_recon.gossip.thrifty.spreading import Spreader
from p2p_recon.gossip.thrifty.turn import Turn
from p2p_recon.gossip.thrifty.version import Block, Versions
from p2p_recon.gossip.wire import Kind
from p2p_recon.prototypes.means import Prototypes

_WITH_RANKS = Kind.HAVE, Kind.FETCH, Kind.BLOCK, Kind.PASS, Kind.REMIND


class ThriftyPeer(Peer):
    delivers_everything = False
    ignores = ("exchange", "fanout")

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._holdings = Holdings(shared_on_host(setup, Versions))
        self._spreader = Spreader(self._holdings, setup.classes, gives_up=has_total(setup))
        self._steady_pace = None if setup.budget else pace_without_budget(setup)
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
        message = wire.decode(payload)
        if message[0] in _WITH_RANKS:
            self._spreader.on_ranks(turn, sender, message)
        elif message[0] == Kind.GATHER:
            for label, slots, mean in zip(message[1::3], message[2::3], message[3::3], strict=True):
                if not self._holdings[label].take_into_pool(block := Block(slots, mean)):
                    step.count_duplicate(block.size)
                turn.classes.add(label)
        elif message[0] == Kind.HELLO:
            self._spreader.on_hello(turn, sender, message[1])
        else:
            raise wire.WireError("not a message of the thrifty protocol")
        self._finish(turn, is_late=turn.pace.reluctance > 0)

    def is_sound(self, payload: bytes) -> bool:
        label = screening.label(self.setup.classes)
        rank = whole(0, SLOTS), whole(0, MARKS - 1)
        block = are_slots, screening.vectors(self.setup.codec)
        kinds = dict.fromkeys(_WITH_RANKS, rows_of(label, *rank)) | {
            Kind.BLOCK: rows_of(label, *rank, *block),
            Kind.GATHER: rows_of(label, *block),
            Kind.HELLO: fields(number),
        }
        return screening.is_message(payload, kinds)

    def _begin(self, step: Step) -> Turn:
        if self._steady_pace is not None:
            return Turn(step, self._steady_pace)
        traffic = self._bytes_sent, self._bytes_received
        return Turn(step, pace_of(self.setup, step, *traffic, len(self._holdings)))

    def _finish(self, turn: Turn, *, is_late: bool) -> None:
        """A peer that is late tells its news on its next beat. The smallest classes come first."""
        spreader, fetcher = self._spreader, self._spreader.fetcher
        if spreader.may_be_wanted:
            spreader.serve(turn)
        labels = turn.classes
        for label in sorted(labels, key=self._urgency) if len(labels) > 1 else labels:
            holding, is_ours = self._holdings[label], False
            if holding.best_offer > holding.version.rank and label not in fetcher.pending:
                fetcher.ask(turn, label)
            if (holding.own_slots or holding.pool_slots) and label not in fetcher.pending:
                is_ours = self._contribute(turn, label)
            if is_late and not is_ours:
                self._for_next_beat.add(label)
            else:
                spreader.tell(turn, label, is_ours=is_ours)
        turn.end()
        if self._steady_pace is None:
            self._bytes_sent += sum(len(payload) for _, payload, _, _ in turn.step.messages)
        if not self._beat.is_set:
            self._keep_talking(turn.step)

    def _urgency(self, label: int) -> tuple[int, int]:
        return self._holdings[label].version.rank, label

    def _contribute(self, turn: Turn, label: int) -> bool:
        """Publish what the version lacks, or hand it on. True if there is a new version."""
        holding = self._holdings[label]
        if not (unpublished := holding.unpublished):
            return False
        if not turn.has_room_for(holding.version.codec.size):
            if turn.pace.is_refilled:
                self._for_next_beat.add(label)
            return False
        count = holding.version.count
        if not count or unpublished.bit_count() >= turn.pace.growth * count:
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
        holdings = self._holdings.items()
        rows = {at: each.row() for at, each in holdings if each.version.count or each.own_slots}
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
