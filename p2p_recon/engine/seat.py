"""A peer, and what its Host keeps for it through contacts, crashes and restarts."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import TypeAlias

import msgpack
import numpy as np

from p2p_recon.engine.specs import PeerSpec
from p2p_recon.errors import RunError
from p2p_recon.gossip.peer import Step
from p2p_recon.network.link import Link
from p2p_recon.network.spans import FOREVER
from p2p_recon.prototypes.means import Prototypes

LinkChanges: TypeAlias = list[tuple[int, int | None]]
"""Neighbours, each with the end of the contact that now begins, or None where one ends."""


class Seat:
    __slots__ = (
        "_all_links",
        "_past_counters",
        "born_at_output",
        "is_running",
        "links",
        "outputs",
        "overdue_tags",
        "peer",
        "spec",
        "trace",
    )

    def __init__(self, spec: PeerSpec) -> None:
        setup = spec.setup
        self.spec = spec
        self.peer = spec.kind(setup)
        self.is_running = True
        self._all_links = {
            target: Link(link, setup.seed, setup.address, target)
            for target, link in spec.links.items()
        }
        self.links: dict[int, Link] = {}
        """Those that are up."""
        self.outputs = self.trace = 0
        self.born_at_output = 0
        """Timers up to this output were set by an incarnation that is gone."""
        self.overdue_tags: list[int] = []
        """Of the timers that fell due while the peer was stopped."""
        self._past_counters: Counter[str] = Counter()

    def planned_link_changes(self) -> dict[int, LinkChanges]:
        changes: defaultdict[int, LinkChanges] = defaultdict(list)
        for neighbour, link in self.spec.links.items():
            for start_us, end_us in link.uptime:
                changes[start_us].append((neighbour, end_us))
                changes[end_us].append((neighbour, None))
        changes.pop(FOREVER, None)
        return changes

    def change_links(self, step: Step, changes: LinkChanges) -> None:
        """All of one instant take effect before the peer hears of any."""
        for neighbour, down_at_us in changes:
            if down_at_us is None:
                del self.links[neighbour]
            else:
                self.links[neighbour] = self._all_links[neighbour]
                self.links[neighbour].open(down_at_us)
        for neighbour, down_at_us in changes:
            if down_at_us is None:
                self.peer.on_link_down(step, neighbour)
        for neighbour, down_at_us in changes:
            if down_at_us is not None:
                self.peer.on_link_up(step, neighbour)

    def stop(self, loses_memory: bool) -> None:
        """Put in place the peer that will start again."""
        self.is_running = False
        setup = self.peer.setup
        if loses_memory:
            self._past_counters.update(self.peer.counters())
            self.peer = self.spec.kind(replace(setup, incarnation=setup.incarnation + 1))
            self.born_at_output = self.outputs
        elif (state := self.peer.state()) is not None:
            self.peer = self.spec.kind(setup)
            self.peer.restore(msgpack.unpackb(msgpack.packb(state), strict_map_key=False))

    def slowness(self, now_us: int) -> float:
        spells = self.spec.slowdowns
        return max((factor for start, end, factor in spells if start <= now_us < end), default=1)

    def prototypes(self) -> Prototypes:
        """Checked, since they may come from a user's code."""
        held, setup = self.peer.prototypes(), self.spec.setup
        if not (
            isinstance(held, Prototypes)
            and all(isinstance(each, np.ndarray) for each in vars(held).values())
            and held.means.shape == (len(held.classes), setup.dimension)
            and held.counts.shape == (len(held.classes),)
            and _is_rising([-1, *held.classes.tolist(), setup.classes])
        ):
            raise RunError(
                f"{self.spec.kind.__name__}.prototypes must give Prototypes of arrays: rising "
                f"classes below {setup.classes}, each with a count and {setup.dimension} numbers"
            )
        return held

    def counters(self) -> Counter[str]:
        counters = self._past_counters.copy()
        counters.update({name: int(count) for name, count in self.peer.counters().items()})
        return counters


def _is_rising(numbers: list[int]) -> bool:
    return numbers == sorted(set(numbers))
