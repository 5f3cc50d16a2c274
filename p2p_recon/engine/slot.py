"""A client's budget, as the engine enforces it. It outlasts a loss of memory.

Invariant: the bytes that have been sent by any time are at most the budget's bytes by that time.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from types import MappingProxyType
from typing import Any, TypeAlias

import msgpack
import numpy as np

from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import RunError
from p2p_recon.core.peer import LinkView, Outgoing, Peer, PeerSetup, State, Step
from p2p_recon.core.prototypes import Prototypes
from p2p_recon.core.streams import Stream
from p2p_recon.core.units import FOREVER, Budget
from p2p_recon.engine.plan import MissionInput, MissionInputs, Plan
from p2p_recon.network.faults import Garbling, Slowdown, Stop
from p2p_recon.network.link import LINK_DROPS, REFUSALS, Link, LinkSpec, garbled
from p2p_recon.scenario.schema import HEADS_OF_CONTRIBUTIONS


def size_of(message: Outgoing) -> int:
    return len(message[1])


class ByteBudget:
    """Messages wait here, in order, until a rate has paid for them. A total never waits."""

    __slots__ = ("_budget", "_promised", "_sent", "alarm_us", "waiting")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._sent = 0
        self._promised = 0
        """Sent, or waiting."""
        self.waiting: deque[Outgoing] = deque()
        self.alarm_us = math.inf
        """When the Host has arranged to look again."""

    @property
    def next_us(self) -> float:
        if not self.waiting:
            return math.inf
        return self._budget.time_for(self._sent + size_of(self.waiting[0]))

    def left(self, now_us: int) -> int:
        return max(0, self._budget.bytes_by(now_us) - self._promised)

    def admit(self, message: Outgoing) -> int | None:
        """Queue a message and return when it is paid for, unless that is never."""
        paid_us = self._budget.time_for(self._promised + size_of(message))
        if paid_us == math.inf:
            return None
        self._promised += size_of(message)
        self.waiting.append(message)
        return int(paid_us)

    def take_paid(self, now_us: int) -> list[Outgoing]:
        paid = []
        while self.next_us <= now_us:
            paid.append(self.waiting.popleft())
            self._sent += size_of(paid[-1])
        return paid

    def cancel(self, neighbours: set[int]) -> list[Outgoing]:
        """Take back what waits for these links."""
        cancelled = [each for each in self.waiting if each[0] in neighbours]
        self.waiting = deque(each for each in self.waiting if each[0] not in neighbours)
        self._promised -= sum(map(size_of, cancelled))
        return cancelled

    def state(self) -> list[Any]:
        return [self._sent, self._promised, self.alarm_us, list(self.waiting)]

    def restore(self, state: list[Any]) -> None:
        self._sent, self._promised, self.alarm_us, waiting = state
        self.waiting = deque(map(tuple, waiting))


FATES = ("sent", "repeated", "delivered", "dropped", "in_flight")


class Traffic:
    def __init__(self) -> None:
        self.messages = dict.fromkeys(FATES, 0)
        self.bytes = dict.fromkeys(FATES, 0)
        self.drops = dict.fromkeys((*LINK_DROPS, *REFUSALS), 0)
        """The dropped messages, by cause."""
        self.contents = {"vectors": 0, "ids": 0}
        """Of the bytes sent. The rest are control."""
        self.waste = {"duplicate_bytes": 0, "withheld_messages": 0, "withheld_bytes": 0}
        """Delivered to no purpose, or never sent for lack of budget."""
        self.messages_sent_on: Counter[tuple[int, int]] = Counter()
        self.bytes_sent_on: Counter[tuple[int, int]] = Counter()
        self.bytes_delivered_on: Counter[tuple[int, int]] = Counter()

    def count(self, fate: str, size: int) -> None:
        self.messages[fate] += 1
        self.bytes[fate] += size

    def count_link(self, link: tuple[int, int], messages: int, size: int) -> None:
        """All that was sent on it."""
        self.messages["sent"] += messages
        self.bytes["sent"] += size
        self.messages_sent_on[link], self.bytes_sent_on[link] = messages, size

    def count_dropped(self, cause: str, size: int) -> None:
        self.count("dropped", size)
        self.drops[cause] += 1

    def count_withheld(self, size: int) -> None:
        self.waste["withheld_messages"] += 1
        self.waste["withheld_bytes"] += size

    def bytes_by_content(self) -> dict[str, int]:
        return {**self.contents, "control": self.bytes["sent"] - sum(self.contents.values())}

    def bytes_by_use(self) -> dict[str, int]:
        duplicate = self.waste["duplicate_bytes"]
        return {
            "useful": self.bytes["delivered"] - duplicate,
            "duplicate": duplicate,
            "dropped": self.bytes["dropped"],
            "in_flight": self.bytes["in_flight"],
        }

    def bytes_sent_by(self) -> Counter[int]:
        sent: Counter[int] = Counter()
        for (source, _), size in self.bytes_sent_on.items():
            sent[source] += size
        return sent


def total_traffic(parts: Iterable[Traffic]) -> Traffic:
    total = Traffic()
    for part in parts:
        for name, counts in vars(part).items():
            sums = getattr(total, name)
            for key, count in counts.items():
                sums[key] += count
    return total


@dataclass(frozen=True, eq=False)
class PeerSpec:
    kind: type[Peer]
    setup: PeerSetup
    is_client: bool
    links: dict[int, LinkSpec]
    inputs_of: list[MissionInput]
    stops: list[Stop]
    slowdowns: list[Slowdown]
    garblings: list[Garbling]
    is_judged: bool
    """Whether it counts in the clients' accuracy while it runs."""


@dataclass(frozen=True, eq=False)
class HostSpec:
    peers: list[PeerSpec]
    evaluations_us: list[int]
    samples: dict[int, set[int]] | None = None
    strangers: frozenset[int] = frozenset()
    """The clients that have another backbone."""

    screens: bool = False
    """Whether any peer of the run can send what isn't sound."""

    def with_outfit(self, initial_model: object) -> "HostSpec":
        peers = [
            replace(peer, setup=replace(peer.setup, _outfit=initial_model)) for peer in self.peers
        ]
        return replace(self, peers=peers)


def host_specs(
    plan: Plan, hosts: list[list[int]], dataset: Dataset, dimension: int, inputs_of: MissionInputs
) -> list[HostSpec]:
    """`dimension` is a prototype's."""
    scenario, outages, gossip = plan.scenario, plan.outages, plan.scenario.gossip
    budget = gossip.budget and gossip.budget.with_floor(dataset.floor_bytes(dimension))

    def peer_spec(address: int, host_cache: dict[object, Any]) -> PeerSpec:
        is_client = address != plan.aggregator
        kind = plan.protocol if is_client else plan.protocol.aggregator
        assert kind is not None
        setup = PeerSetup(
            address,
            scenario.seed,
            dataset.field_classes,
            dimension * (2 if gossip.variance else 1),
            plan.every_us,
            codec_name=gossip.codec,
            budget=budget,
            growth=gossip.growth,
            exchange=gossip.exchange,
            fanout=gossip.fanout,
            _commons=host_cache,
            _course=plan.schedule,
            _learner=scenario.learner,
            _wants_contributions=scenario.head in HEADS_OF_CONTRIBUTIONS,
            _is_robust=gossip.merge == "robust",
            _sends_patches=not scenario.privacy.is_on,
            _paced_over_us=plan.paced_over_us,
        )
        return PeerSpec(
            kind,
            setup,
            is_client,
            plan.links[address],
            inputs_of.get(address, []),
            outages.stops.get(address, []),
            outages.slowdowns.get(address, []),
            outages.garblings.get(address, []),
            is_judged=address not in outages.unjudged,
        )

    def host_spec(addresses: list[int]) -> HostSpec:
        host_cache: dict[object, Any] = {}
        peers = [peer_spec(address, host_cache) for address in addresses]
        screens = bool(outages.faulty or outages.garblings)
        return HostSpec(
            peers, plan.evaluations_us, plan.samples, frozenset(outages.strangers), screens
        )

    return list(map(host_spec, hosts))


MAX_TIMERS_AN_INSTANT = 10_000

LinkChanges: TypeAlias = list[tuple[int, int | None]]
"""Neighbours, each with the end of the contact that now begins, or None where one ends."""


class PeerSlot:
    __slots__ = (
        "_past_counters",
        "_prompt_timers",
        "_views",
        "born_at_output",
        "byte_budget",
        "bytes_from",
        "is_running",
        "links",
        "outputs",
        "overdue_tags",
        "peer",
        "spec",
        "trace",
        "wires",
    )

    def __init__(self, spec: PeerSpec) -> None:
        setup = spec.setup
        self.spec = spec
        self.peer = spec.kind(setup)
        self.is_running = True
        self.byte_budget = ByteBudget(setup.budget) if setup.budget and spec.is_client else None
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
        rng = Stream(setup.seed, "garbling", setup.address, self.trace)
        for at, (neighbour, payload, vectors, ids) in enumerate(step.messages):
            if vectors and rng.chance(share):
                payload = garbled(payload, min(vectors, setup.codec.size), rng)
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
            self.byte_budget and self.byte_budget.state(),
        ]

    def restore(self, state: list[Any], peer_state: State) -> None:
        life, numbers, wires, views, bytes_from, byte_budget = state
        incarnation, self.is_running, self.overdue_tags, self._past_counters = life
        self.outputs, self.born_at_output, self.trace, self._prompt_timers = numbers
        for link, own in zip(self.wires.values(), wires, strict=True):
            link.restore(own)
        for neighbour, free_at_us in views.items():
            self._open_view(neighbour).free_at_us = free_at_us
        self.bytes_from.update(bytes_from)
        if self.byte_budget:
            self.byte_budget.restore(byte_budget)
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
