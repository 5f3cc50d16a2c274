"""When `thrifty` takes it that no more examples are on their way, and publishes what is left.

While missions go on, a lull must be as long as the run before it, so that a gap between two is
seldom mistaken for one. Once they are over, a few beats will do.
"""

from p2p_recon.core.peer import PeerSetup, Step
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.core.streams import Stream
from p2p_recon.core.units import SECOND_US
from p2p_recon.protocols.thrifty.outbox import MOST_HELD_BEATS

LULL = 5
"""This is the tag of the timer."""
_A_CHILDS_LULLS = 8
_BITS_AN_ID = 32


class Lull(Stateful):
    """This times the quiet since a peer's last mission, gathered block or new version."""

    _news_us: Saved[int]
    _is_set: Saved[bool]

    def __init__(self, setup: PeerSetup, beats: float) -> None:
        self._setup, self._least_us = setup, round(beats * setup.every_us)
        # What the last mission brought may be held for a while.
        end_us = setup.missions_end_us
        self._end_us = end_us + min(end_us, MOST_HELD_BEATS * setup.every_us)
        self._news_us, self._is_set = 0, False

    def note_news(self, step: Step) -> None:
        self._news_us = step.now_us

    def watch(self, step: Step) -> None:
        """Set the timer, unless it is set. Call this while there is something left to publish."""
        if not self._is_set:
            self._is_set, due_us = True, self._due_us(step)
            step.set_timer(
                due_us if due_us > step.now_us else self._later_us(step, step.now_us), LULL
            )

    def fired(self) -> None:
        self._is_set = False

    def has_lasted(self, step: Step, *, has_parent: bool) -> bool:
        """Say whether to publish. A child waits until what it handed on must have been lost.

        Children wait for different times, so one's version has the others hand theirs on again.
        """
        if not has_parent:
            return step.now_us >= self._due_us(step)
        draw = Stream(self._setup.seed, "lull", self._setup.address).uniform()
        wait_us = _A_CHILDS_LULLS * (1 + draw) * self._length_us(step)
        return step.now_us >= max(self._news_us, self._end_us) + wait_us

    def _due_us(self, step: Step) -> int:
        return self._later_us(step, self._news_us)

    def _later_us(self, step: Step, time_us: int) -> int:
        return max(time_us, min(2 * time_us, self._end_us)) + self._length_us(step)

    def _length_us(self, step: Step) -> int:
        """Allow for all the ids to be queued on one link."""
        bits = _BITS_AN_ID * self._setup.classes * self._setup.largest_class
        sending_us = (bits * SECOND_US // link.bandwidth_bit_s for link in step.links.values())
        return max(1, self._least_us + max(sending_us, default=0))
