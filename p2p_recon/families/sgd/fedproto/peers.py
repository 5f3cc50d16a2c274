"""FedProto's rounds, over the protocols whose means can be replaced.

On each beat, a client shares the means of the network that it has just trained. The protocol
spreads them on a quicker beat of its own. The next training begins as late as it can, with the
prototypes that have come by then.

Invariants:
- No client waits for another, so a lost message or a crash only leaves a prototype older.
- If every message comes in time, all clients train towards the same means of the round before.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from p2p_recon.core.peer import BeatUse, Peer, PeerSetup, Step
from p2p_recon.core.plugins import Traits
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.revisable.aggregator import RevisableAggregator
from p2p_recon.families.prototypes.revisable.central import RevisableClient
from p2p_recon.families.prototypes.revisable.ledger import RevisableLedger
from p2p_recon.families.prototypes.table import Prototypes, Terms

if TYPE_CHECKING:
    from p2p_recon.families.sgd.fedproto.learner import FedProto

_TRAIN, _SHARE = -1, -2
"""The protocols' own timers have no negative tag."""


class Rounds(Peer):
    """This peer has its learner train once for each beat. By itself it is `isolated`."""

    traits, charts_counters = Traits(needs=("changing means",)), False
    needs_two_way_links = False
    ignores: ClassVar[tuple[str, ...]] = ("codec", "budget", "growth", "exchange", "fanout")
    _learner: "FedProto"
    _is_idle: Saved[bool]
    _rounds: Saved[int]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._learner, self._is_idle, self._rounds = setup.learner, True, 0

    @classmethod
    def use_of_beats(cls, options: Any) -> BeatUse:
        return "always"

    def prototypes(self) -> Prototypes:
        return Prototypes.of_rows({}, self._learner.width)

    def _share(self, step: Step) -> None:
        """Replace the client's earlier means."""

    def on_mission(self, step: Step, mission: Mission) -> None:
        if self._is_idle:
            self._await_training(step)

    def on_timer(self, step: Step, tag: int) -> None:
        if tag == _SHARE:
            self._learner.adopt()
            self._rounds += 1
            self._share(step)
            self._await_training(step)
        elif beat_us := self._next_beat_us(step):
            self._learner.train_towards(self.prototypes())
            step.set_timer(beat_us, _SHARE)

    def _next_beat_us(self, step: Step) -> int | None:
        """Return the first beat by which a training would be over, if any is left."""
        every_us, ready_us = self.setup.every_us, step.now_us + self._learner.training_time_us
        beat_us = -(-max(step.now_us + 1, ready_us) // every_us) * every_us
        return beat_us if beat_us <= self.setup.training_end_us else None

    def _await_training(self, step: Step) -> None:
        beat_us = self._next_beat_us(step)
        self._is_idle = beat_us is None
        if beat_us is not None:
            # With this lead, all of a Host's clients have begun before any result is read.
            lead_us = self._learner.training_time_us + self.setup.terms
            step.set_timer(max(step.now_us, beat_us - lead_us), _TRAIN)

    def is_sound(self, payload: bytes) -> bool:
        return False

    def counters(self) -> dict[str, float]:
        return {"rounds": self._rounds}


class Carried(Rounds):
    """This peer hands its means, and all that is about links, to a protocol inside it."""

    kind_of_carrier: ClassVar[type[Peer]]
    needs_two_way_links, ignores = True, ("growth", "exchange", "fanout")
    _carrier: Saved[Peer]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        own = replace(setup, dimension=self._learner.width, every_us=setup.terms, terms=Terms())
        self._carrier = self.kind_of_carrier(own)

    def prototypes(self) -> Prototypes:
        return cast(Prototypes, cast(Any, self._carrier).prototypes())

    def _share(self, step: Step) -> None:
        means, codec = self._learner.contribution(), self._carrier.setup.codec
        with np.errstate(all="ignore"):
            if not np.isfinite(codec.decode(codec.encode(means.means))).all():
                means = super().prototypes()  # They are too large for the codec.
        cast(Any, self._carrier).replace(step, means)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._carrier.on_link_up(step, neighbour)

    def on_link_down(self, step: Step, neighbour: int) -> None:
        self._carrier.on_link_down(step, neighbour)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        self._carrier.on_message(step, sender, payload)

    def on_timer(self, step: Step, tag: int) -> None:
        if tag in (_TRAIN, _SHARE):
            super().on_timer(step, tag)
        else:
            self._carrier.on_timer(step, tag)

    def is_sound(self, payload: bytes) -> bool:
        return self._carrier.is_sound(payload)

    def message_kind(self, payload: bytes) -> str:
        return self._carrier.message_kind(payload)


class OverLedger(Carried):
    Options, kind_of_carrier = RevisableLedger.Options, RevisableLedger
    traits = Rounds.traits._replace(gives=("contributions",))


class Aggregator(Carried):
    """It is given no examples, so it never trains."""

    kind_of_carrier = RevisableAggregator


class OverStar(Carried):
    kind_of_carrier, aggregator = RevisableClient, Aggregator
