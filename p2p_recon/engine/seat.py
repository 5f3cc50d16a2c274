"""A peer, and what its Host keeps for it through contacts, crashes and restarts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from types import MappingProxyType
from typing import Any, TypeAlias

import msgpack
import numpy as np

from p2p_recon.basics.errors import RunError
from p2p_recon.basics.streams import Stream
from p2p_recon.engine.purse import Purse
from p2p_recon.engine.specs import PeerSpec
from p2p_recon.gossip.peer import LinkView, State, Step
from p2p_recon.network.garbling import garbled
from p2p_recon.network.link import Link
from p2p_recon.network.spans import FOREVER
from p2p_recon.prototypes.means import Prototypes

MAX_TIMERS_AN_INSTANT = 10_000

LinkChanges: TypeAlias = list[tuple[int, int | None]]
"""Neighbours, each with the end of the contact that now begins, or None where one ends."""


class Seat:
    __slots__ = (
        "_past_counters",
        "_prompt_timers",
        "_views",
        "born_at_output",
        "bytes_from",
        "is_running",
        "links",
        "outputs",
        "overdue_tags",
        "peer",
        "purse",
        "spec",
        "trace",
        "wires",
    )

    def __init__(self, spec: PeerSpec) -> None:
        setup = spec.setup
        self.spec = spec
        self.peer = spec.kind(setup)
        self.is_running = True
        self.purse = Purse(setup.budget) if setup.budget and spec.is_client else None
        self.wires = {
            target: Link(link.network, setup.seed, setup.address, target)
            for target, link in spec.links.items()
        }
        self._views: dict[int, LinkView] = {}
        self.links = MappingProxyType(self._views)
        """What the peer may know of the links that are up."""
        self.bytes_from: defaultdict[int, int] = defaultdict(int)
        """Delivered, by sender."""
        self._prompt_timers = (0, 0)
        self.outputs = self.trace = 0
        self.born_at_output = 0
        """Timers up to this output were set by an incarnation that is gone."""
        self.overdue_tags: list[int] = []
        """Of the timers that fell due while the peer was stopped."""
        self._past_counters: list[dict[str, float]] = []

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
                del self._views[neighbour]
            else:
                self._open_view(neighbour)
                self.wires[neighbour].open(down_at_us)
        for neighbour, down_at_us in changes:
            if down_at_us is None:
                self.peer.on_link_down(step, neighbour)
        for neighbour, down_at_us in changes:
            if down_at_us is not None:
                self.peer.on_link_up(step, neighbour)

    def _open_view(self, neighbour: int) -> LinkView:
        link = self.spec.links[neighbour]
        self._views[neighbour] = view = LinkView(link.round_trip_us, link.network.bandwidth_bit_s)
        return view

    def stop(self, loses_memory: bool) -> None:
        """Put in place the peer that will start again."""
        self.is_running = False
        setup = self.peer.setup
        if loses_memory:
            self._past_counters.append(dict(self.peer.counters()))
            self.peer = self.spec.kind(replace(setup, incarnation=setup.incarnation + 1))
            self.born_at_output = self.outputs
        elif (state := self.peer.state()) is not None:
            self.peer = self.spec.kind(setup)
            self.peer.restore(msgpack.unpackb(msgpack.packb(state), strict_map_key=False))

    def count_prompt_timer(self, now_us: int) -> None:
        """A peer that keeps setting timers that are due already would stop the clock for ever."""
        when_us, count = self._prompt_timers
        self._prompt_timers = now_us, count + 1 if when_us == now_us else 1
        if count > MAX_TIMERS_AN_INSTANT:
            raise RunError(
                f"{self.spec.kind.__name__} keeps setting timers that are due already; "
                "set_timer takes a time, such as step.now_us + delay"
            )

    @property
    def is_judged(self) -> bool:
        return self.is_running and self.spec.is_judged

    def garble(self, step: Step) -> None:
        """Spoil some of the step's messages that carry vectors."""
        setup, spells = self.spec.setup, self.spec.garblings
        share = max((at for start, end, at in spells if start <= step.now_us < end), default=0)
        luck = Stream(setup.seed, "garbling", setup.address, self.trace)
        for at, (neighbour, payload, vectors, ids) in enumerate(step.messages):
            if vectors and luck.chance(share):
                payload = garbled(payload, min(vectors, setup.codec.size), luck)
                vectors = min(vectors, len(payload))
                step.messages[at] = neighbour, payload, vectors, min(ids, len(payload) - vectors)

    def slowness(self, now_us: int) -> float:
        spells = self.spec.slowdowns
        return max((factor for start, end, factor in spells if start <= now_us < end), default=1)

    def prototypes(self) -> Prototypes:
        """Checked, since they may come from a user's code."""
        held = self.peer.prototypes()
        setup = self.spec.setup
        if flaw := _flaw_in(held, setup.classes, setup.dimension if self.peer.keeps_means else 0):
            raise RunError(f"{self.spec.kind.__name__}.prototypes must give {flaw}")
        return held

    def state(self) -> list[Any]:
        """All but its peer's."""
        return [
            [self.peer.setup.incarnation, self.is_running, self.overdue_tags, self._past_counters],
            [self.outputs, self.born_at_output, self.trace, self._prompt_timers],
            [link.state() for link in self.wires.values()],
            {neighbour: view.free_at_us for neighbour, view in self._views.items()},
            self.bytes_from,
            self.purse and self.purse.state(),
        ]

    def restore(self, state: list[Any], peer_state: State) -> None:
        life, numbers, wires, views, bytes_from, purse = state
        incarnation, self.is_running, self.overdue_tags, self._past_counters = life
        self.outputs, self.born_at_output, self.trace, self._prompt_timers = numbers
        for link, own in zip(self.wires.values(), wires, strict=True):
            link.restore(own)
        for neighbour, free_at_us in views.items():
            self._open_view(neighbour).free_at_us = free_at_us
        self.bytes_from.update(bytes_from)
        if self.purse:
            self.purse.restore(purse)
        self.peer = self.spec.kind(replace(self.spec.setup, incarnation=incarnation))
        self.peer.restore(peer_state)

    def counters(self) -> Iterator[tuple[str, float]]:
        """Those of each incarnation, as Python's own numbers."""
        for counters in (*self._past_counters, self.peer.counters()):
            for name, value in counters.items():
                try:
                    is_whole = isinstance(value, Integral | np.bool_)
                    yield str(name), int(value) if is_whole else float(value)
                except (TypeError, ValueError):
                    cause = f"must give numbers, but {name!r} is {repr(value)[:60]}"
                    raise RunError(f"{self.spec.kind.__name__}.counters {cause}") from None


def _flaw_in(held: object, count: int, dimension: int) -> str | None:
    if not isinstance(held, Prototypes):
        return f"Prototypes, not {type(held).__name__}"
    classes, means, counts = held.classes, held.means, held.counts
    if not all(isinstance(each, np.ndarray) for each in (classes, means, counts)):
        return "numpy arrays"
    if not all(
        each.dtype.kind in "iu" and each.shape == (len(means),) for each in (classes, counts)
    ):
        return "an integer class and an integer count for each mean"
    if means.shape[1:] != (dimension,):
        return f"means of the shape (classes, {dimension}), not {means.shape}"
    if (labels := [-1, *classes.tolist(), count]) != sorted(set(labels)):
        return f"classes in rising order, from 0 to {count - 1}"
    if min(counts.tolist(), default=0) < 0 or not np.isfinite(means).all():
        return "finite means, and no count below 0"
    return None
