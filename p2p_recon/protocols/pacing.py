"""When a peer speaks, to whom, and how long it waits before asking again.

A class is worth sending again once it has grown enough. A mean's squared error falls as 1 ÷ count,
so for a given number of sends the regret is least when each comes at a fixed multiple of the last
count. No peer knows how long the run will be, so under a budget that multiple rises as it drains.
"""

import math
from dataclasses import dataclass
from typing import Literal

from p2p_recon.core.peer import PeerSetup, Step
from p2p_recon.core.plugins import option
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.core.streams import Stream
from p2p_recon.core.units import SECOND_US

EAGER_TRIES = 3
LONGEST_WAIT_BEATS = 8
PATIENCE = 10
"""Unanswered tries, after which a peer that must save bytes takes the other for spent."""


class Beat(Stateful):
    """A timer every `gossip.every`, at a phase of the peer's own, set only when asked for."""

    is_set: Saved[bool]

    def __init__(self, setup: PeerSetup) -> None:
        self._every_us = setup.every_us
        self._phase_us = Stream(setup.seed, "phase", setup.address).below(setup.every_us)
        self.is_set = False

    def request(self, step: Step) -> None:
        """Set the timer for the next beat, unless it is set."""
        if not self.is_set:
            self.is_set = True
            since_last_us = (step.now_us - self._phase_us) % self._every_us
            step.set_timer(step.now_us - since_last_us + self._every_us)

    def fired(self) -> None:
        """Call this from `on_timer`, so that the next beat can be requested."""
        self.is_set = False


@dataclass(slots=True)
class Retry:
    """Ask until answered: on every beat at first, then after 2, 4 and at most 8 beats.

    It never asks while an answer could still be on its way, or while the link is still sending.
    """

    unanswered: int = 0
    beats_to_skip: int = 0
    answer_due_us: int = 0

    def take_turn(self, step: Step, neighbour: int) -> bool:
        """Call once a beat while there is something to ask. True means ask now."""
        if step.now_us <= self.answer_due_us or step.is_sending(neighbour):
            return False
        if self.beats_to_skip:
            self.beats_to_skip -= 1
            return False
        self.unanswered += 1
        doublings = min(max(0, self.unanswered - EAGER_TRIES), LONGEST_WAIT_BEATS)
        self.beats_to_skip = min(2**doublings, LONGEST_WAIT_BEATS) - 1
        self.expect_answer(step, neighbour)
        return True

    @property
    def is_hopeless(self) -> bool:
        return self.unanswered >= PATIENCE

    def expect_answer(self, step: Step, neighbour: int, size: int = 0) -> None:
        """`size` is the bytes of a long question or answer."""
        link = step.links[neighbour]
        # A tenth more allows for the time that two short messages take to send.
        self.answer_due_us = step.now_us + link.round_trip_us * 11 // 10
        self.answer_due_us += 8 * size * SECOND_US // link.bandwidth_bit_s

    def answered(self) -> None:
        self.unanswered = self.beats_to_skip = self.answer_due_us = 0


def has_total(setup: PeerSetup) -> bool:
    """Whether peers can run out of bytes for good."""
    return setup.budget is not None and not setup.budget.is_rate


def can_ever_send(setup: PeerSetup, step: Step, size: int) -> bool:
    """Now, or once a rate has paid for it."""
    budget = setup.budget
    return size <= step.budget_left or (budget is not None and budget.is_refilled)


_CLASS_OVERHEAD = 16


def tables_left(setup: PeerSetup, bytes_left: float, classes_known: int) -> float:
    """How many more times every class could be received. A total keeps some for unseen classes."""
    tables = bytes_left / (setup.classes * (setup.codec.size + _CLASS_OVERHEAD))
    return tables - (1 - classes_known / setup.classes if has_total(setup) else 0)


def growth_needed(
    setup: PeerSetup, step: Step, thrift: float, spent: float, classes_known: int
) -> float:
    """`thrift` is what is needed with one table left, and `spent` the average client's bytes."""
    if setup.options.growth != "auto":
        return float(setup.options.growth)
    if setup.budget is None:
        return 0
    tables = tables_left(setup, setup.budget.bytes_by(step.now_us) - spent, classes_known)
    return thrift / tables if tables > 0 else math.inf


class Selection(Stateful):
    """Chooses the neighbours that a baseline talks to, at random."""

    @dataclass(frozen=True)
    class Options:
        exchange: Literal["push", "pull", "both"] = option("push", key="gossip.exchange")
        fanout: int | Literal["all", "auto"] = option("auto", key="gossip.fanout")
        growth: float | Literal["auto"] = option("auto", key="gossip.growth")

    rng: Saved[Stream]

    def __init__(self, setup: PeerSetup, usual_fanout: int | None) -> None:
        """A fan-out of None is every neighbour."""
        self.rng, options = Stream(setup.seed, "peer", setup.address), setup.options
        self._fanout = {"auto": usual_fanout, "all": None}.get(options.fanout, options.fanout)
        self.pushes, self.pulls = options.exchange != "pull", options.exchange != "push"

    def pick(self, neighbours: list[int]) -> list[int]:
        count = min(self._fanout or len(neighbours), len(neighbours))
        return [self.rng.take(neighbours) for _ in range(count)]
