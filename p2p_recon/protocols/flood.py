"""`flood`: the ledger's entries, passed on at once to neighbours who may have them already.

No protocol is quicker, and it never counts an example twice. It pays with a duplicate on most
links, and a push that is lost is not sent again. A pull fetches the tail of a neighbour's log.
"""

from collections.abc import Iterable

from p2p_recon.core.peer import BeatUse, Mission, PeerSetup, State, Step
from p2p_recon.protocols import wire
from p2p_recon.protocols.log import Numbers
from p2p_recon.protocols.log_peer import LogPeer
from p2p_recon.protocols.pacing import Beat, Selection, can_ever_send, growth_needed
from p2p_recon.protocols.wire import Kind, fields, number
from p2p_recon.scenario.schema import Gossip

_THRIFT = 0.2
_MOST_IN_A_TAIL = 8_000
_PULL_BYTES = 12


class FloodPeer(LogPeer):
    needs_two_way_links = False

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._selection = Selection(setup, usual_fanout=None)
        self._bytes_received = 0
        self._cursors: dict[int, tuple[int, int]] = {}
        """For pulls: each neighbour's incarnation, and how much of its log has come."""
        self._beat = Beat(setup)

    @classmethod
    def _beat_use(cls, gossip: Gossip) -> BeatUse:
        return "none" if gossip.exchange == "push" else "always"

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._keep_pulling(step)

    def on_mission(self, step: Step, mission: Mission) -> None:
        start, known = self.log.size, self.log.classes_known()
        self.contribute(
            mission, growth_needed(self.setup, step, _THRIFT, self._bytes_received, known)
        )
        self._push(step, start, None)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        for other in self._selection.pick([at for at in step.links if not step.is_sending(at)]):
            step.send(other, wire.encode(Kind.PULL, *self._cursors.get(other, (0, 0))))
        self._keep_pulling(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        start, patches = self.log.size, self._patches
        self._bytes_received += len(payload)
        match wire.decode(payload):
            case (Kind.RELAY, keys, bodies):
                self.receive_entries(step, keys, bodies)
            case (Kind.TAIL, incarnation, end, keys, bodies):
                self._cursors[sender] = max(self._cursors.get(sender, (0, 0)), (incarnation, end))
                self.receive_entries(step, keys, bodies)
            case (Kind.PULL, incarnation, cursor):
                self._answer(step, sender, cursor if incarnation == self.setup.incarnation else 0)
            case _:
                raise wire.WireError("not a message of the flood protocol")
        # A patch of our own is news to the sender too.
        self._push(step, start, sender if patches == self._patches else None)

    def is_sound(self, payload: bytes) -> bool:
        kinds = {
            Kind.RELAY: self.has_entries(),
            Kind.TAIL: self.has_entries(number, number),
            Kind.PULL: fields(number, number),
        }
        return wire.is_message(payload, kinds)

    def _push(self, step: Step, start: int, sender: int | None) -> None:
        if not self._selection.pushes or start == self.log.size:
            return
        others = self._selection.pick([other for other in step.links if other != sender])
        for entries in self._batches(start, wire.RELAY_BYTES):
            self.send_entries(step, others, (Kind.RELAY,), entries)

    def _answer(self, step: Step, sender: int, cursor: int) -> None:
        entries = next(iter(self._batches(cursor, _MOST_IN_A_TAIL)), None)
        if entries is not None and sender in step.links and not step.is_sending(sender):
            header = Kind.TAIL, self.setup.incarnation, cursor + len(entries)
            self.send_entries(step, [sender], header, entries)

    def _batches(self, start: int, most_bytes: int) -> Iterable[Numbers]:
        return self.log.batches(self.log.between(start, self.log.size), most_bytes)

    def _keep_pulling(self, step: Step) -> None:
        if self._selection.pulls and step.links and can_ever_send(self.setup, step, _PULL_BYTES):
            self._beat.request(step)

    def state(self) -> State:
        return super().state() | {
            "received": self._bytes_received,
            "cursors": [[other, *cursor] for other, cursor in self._cursors.items()],
            "draws": self._selection.rng.draws,
            "beat": self._beat.is_set,
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        self._bytes_received, self._selection.rng.draws = state["received"], state["draws"]
        self._cursors = {other: (life, end) for other, life, end in state["cursors"]}
        self._beat.is_set = state["beat"]
