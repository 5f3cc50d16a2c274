"""When to speak: a peer's own beat, and how long to wait before asking again."""

from dataclasses import dataclass

from p2p_recon.gossip.peer import PeerSetup, Step
from p2p_recon.streams import Stream

EAGER_TRIES = 3
LONGEST_WAIT_BEATS = 8


class Beat:
    """A timer every `gossip.every`, at a phase of the peer's own, set only when asked for."""

    def __init__(self, setup: PeerSetup) -> None:
        self._every_us = setup.every_us
        self._phase_us = Stream(setup.seed, "phase", setup.address).below(setup.every_us)
        self.is_set = False

    def request(self, step: Step) -> None:
        if not self.is_set:
            self.is_set = True
            since_last_us = (step.now_us - self._phase_us) % self._every_us
            step.set_timer(step.now_us - since_last_us + self._every_us)

    def fired(self) -> None:
        self.is_set = False


@dataclass(slots=True)
class Retry:
    """Ask until answered: on every beat at first, then after 2, 4 and at most 8 beats."""

    unanswered: int = 0
    beats_to_skip: int = 0

    def take_turn(self) -> bool:
        """Call once a beat while there is something to ask. True means ask now."""
        if self.beats_to_skip:
            self.beats_to_skip -= 1
            return False
        self.unanswered += 1
        doublings = min(max(0, self.unanswered - EAGER_TRIES), LONGEST_WAIT_BEATS)
        self.beats_to_skip = min(2**doublings, LONGEST_WAIT_BEATS) - 1
        return True

    def answered(self) -> None:
        self.unanswered = self.beats_to_skip = 0
