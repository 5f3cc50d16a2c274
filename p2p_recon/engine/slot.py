"""What a Host is given to run, and what it keeps for each peer: its links, budget and traffic."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, cast

import msgpack
import numpy as np

from p2p_recon.core.classifier import Classifier
from p2p_recon.core.codec import Codecs
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import RunError
from p2p_recon.core.learner import BaseLearner, Knowledge, LearnerSetup
from p2p_recon.core.packets import Packets
from p2p_recon.core.peer import LinkView, Outgoing, Peer, PeerSetup, Step
from p2p_recon.core.plugins import Plugin
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.core.streams import Stream
from p2p_recon.core.units import FOREVER, Budget
from p2p_recon.core.workload import Mission
from p2p_recon.engine.plan import MissionInput, MissionInputs, Plan
from p2p_recon.network.faults import Garbling, Slowdown, Stop
from p2p_recon.network.link import LINK_DROPS, REFUSALS, ChangingLink, Link, LinkSpec, garbled
from p2p_recon.scenario.plugins import Chosen


class ByteBudget(Stateful):
    """This enforces a client's budget in the engine. It outlasts a loss of memory.

    Messages wait here, in order, until a rate has paid for them. Under a total none ever waits.
    Invariant: the bytes sent by any time are at most the budget's bytes by that time.
    """

    __slots__ = ("_budget", "_packets", "_promised", "_sent", "alarm_us", "waiting")
    _sent: Saved[int]
    _promised: Saved[int]
    """These are the bytes that have been sent, or are waiting."""
    waiting: Saved[deque[Outgoing]]
    alarm_us: Saved[float]
    """The Host has arranged to look at the waiting messages again at this time."""

    def __init__(self, budget: Budget, packets: Packets) -> None:
        self._budget, self._packets, self._sent, self._promised = budget, packets, 0, 0
        self.waiting, self.alarm_us = deque(), math.inf

    @property
    def next_us(self) -> float:
        if not self.waiting:
            return math.inf
        return self._budget.time_for(self._sent + self.cost(self.waiting[0]))

    def cost(self, message: Outgoing) -> int:
        return self._packets.cost(len(message[1]))

    def spend(self, size: int) -> None:
        """Pay for packets that a link has sent again, out of what is `left`."""
        self._sent, self._promised = self._sent + size, self._promised + size

    def left(self, now_us: int) -> int:
        return max(0, self._budget.bytes_by(now_us) - self._promised)

    def admit(self, message: Outgoing) -> int | None:
        """Queue a message and return when it is paid for, unless that is never."""
        paid_us = self._budget.time_for(self._promised + self.cost(message))
        if paid_us == math.inf:
            return None
        self._promised += self.cost(message)
        self.waiting.append(message)
        return int(paid_us)

    def take_paid(self, now_us: int) -> list[Outgoing]:
        paid = []
        while self.next_us <= now_us:
            paid.append(self.waiting.popleft())
            self._sent += self.cost(paid[-1])
        return paid

    def cancel(self, neighbours: set[int]) -> list[Outgoing]:
        """Take back what waits for these links."""
        cancelled = [each for each in self.waiting if each[0] in neighbours]
        self.waiting = deque(each for each in self.waiting if each[0] not in neighbours)
        self._promised -= sum(map(self.cost, cancelled))
        return cancelled


FATES = ("sent", "repeated", "delivered", "dropped", "in_flight")
_OF_PACKETS = ("packets", "retries", "header_bytes", "retry_bytes")


class Traffic(Stateful):
    """This counts messages and bytes, so that sent + repeated = delivered + dropped + in flight."""

    messages: Saved[dict[str, int]]
    bytes: Saved[dict[str, int]]
    drops: Saved[dict[str, int]]
    waste: Saved[dict[str, int]]

    def __init__(self) -> None:
        self.messages = dict.fromkeys(FATES, 0)
        self.bytes = dict.fromkeys(FATES, 0)
        self.drops = dict.fromkeys((*LINK_DROPS, *REFUSALS), 0)
        """This counts the dropped messages, by cause."""
        self.contents = {"vectors": 0, "ids": 0}
        """This counts the bytes sent that are vectors and ids. The rest are control."""
        self.waste = {"duplicate_bytes": 0, "withheld_messages": 0, "withheld_bytes": 0}
        self.waste |= dict.fromkeys(_OF_PACKETS, 0)
        """This counts what was delivered to no purpose, never sent, or sent for the link's sake."""
        self.messages_sent_on: Counter[tuple[int, int]] = Counter()
        self.bytes_sent_on: Counter[tuple[int, int]] = Counter()
        self.bytes_delivered_on: Counter[tuple[int, int]] = Counter()

    def count(self, fate: str, size: int) -> None:
        self.messages[fate] += 1
        self.bytes[fate] += size

    def count_slot(self, slot: "PeerSlot") -> None:
        """Add what a slot and its links have counted for themselves, which is quicker."""
        address = slot.spec.address
        for target, link in slot.outgoing.items():
            self.messages["sent"] += link.messages_sent
            self.bytes["sent"] += link.bytes_sent
            self.messages_sent_on[ends := (address, target)] = link.messages_sent
            self.bytes_sent_on[ends] = link.bytes_sent
        for source, size in slot.bytes_from.items():
            self.bytes_delivered_on[source, address] = size
            self.bytes["delivered"] += size

    def count_dropped(self, cause: str, size: int) -> None:
        self.count("dropped", size)
        self.drops[cause] += 1

    def count_packets(self, sizes: list[int], again: list[int], header: int, links: int) -> None:
        """Count one sending. A packet that is sent again stands for one that was lost."""
        counts = len(sizes) + len(again), len(again), header * len(sizes), sum(again)
        for name, count in zip(_OF_PACKETS, counts, strict=True):
            self.waste[name] += count
        self.bytes["dropped"] += sum(again)
        # Each link of a broadcast has counted the message, which was sent only once.
        self.messages["sent"] -= links - 1
        self.messages["repeated"] += links - 1
        self.bytes["repeated"] += (links - 1) * sum(sizes)

    def count_withheld(self, size: int) -> None:
        self.waste["withheld_messages"] += 1
        self.waste["withheld_bytes"] += size

    def bytes_by_content(self) -> dict[str, int]:
        links = {"headers": self.waste["header_bytes"], "retries": self.waste["retry_bytes"]}
        control = self.bytes["sent"] - sum(self.contents.values()) - sum(links.values())
        return {**self.contents, "control": control, **(links if self.waste["packets"] else {})}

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
    """This is one peer's part of the plan."""

    address: int
    kind: type[Peer]
    is_client: bool
    links: dict[int, LinkSpec]
    missions: list[MissionInput]
    stops: list[Stop]
    slowdowns: list[Slowdown]
    garblings: list[Garbling]
    is_evaluated: bool
    """If true, the peer counts in the clients' accuracy while it runs."""


class TraceSpec(NamedTuple):
    """This says which messages a trace has, and spares it needless looks at what peers know."""

    clients: frozenset[int] | None
    from_us: int
    until_us: int
    first_seen_us: list[int]
    """These are the times when each class is first seen, in order, if there are prototypes."""
    vector_bytes: int


def _trace_spec(plan: Plan, dataset: Dataset, setup: PeerSetup) -> TraceSpec:
    settings, first_us = plan.scenario.evaluation, np.full(dataset.field_classes, FOREVER)
    for mission in reversed(plan.missions):
        first_us[dataset.labels[mission.rows]] = mission.time_us
    has_means = plan.plugins.give("means")
    return TraceSpec(
        plan.traced_peers,
        settings.trace_from_us,
        settings.trace_until_us or FOREVER,
        sorted(first_us.tolist()) * has_means,
        setup.codec.size if has_means else 0,
    )


@dataclass(frozen=True, eq=False)
class HostSpec:
    """This is one Host's part of the plan."""

    peers: list[PeerSpec]
    peer_setup: PeerSetup
    learner: type[BaseLearner]
    learner_setup: LearnerSetup
    """Each peer and learner gets its setup with its own address and incarnation."""
    evaluations_us: list[int]
    metrics: tuple[Chosen, ...] = ()
    samples: dict[int, set[int]] | None = None
    other_backbones: frozenset[int] = frozenset()
    """These are the clients that have another backbone."""

    screens: bool = False
    """If true, some peer of the run can send malformed messages, so all are screened."""
    trace: TraceSpec | None = None


def host_specs(
    plan: Plan,
    hosts: list[list[int]],
    dataset: Dataset,
    dimension: int,
    inputs_of: MissionInputs,
    terms: Any,
) -> list[HostSpec]:
    """Cut the plan into each Host's part. `dimension` is a prototype's."""
    scenario, fault_schedule, gossip, plugins = (
        plan.scenario,
        plan.fault_schedule,
        plan.scenario.gossip,
        plan.plugins,
    )
    shape = dataset.field_classes, dimension * (2 if gossip.variance else 1)
    setup = PeerSetup(
        0,
        scenario.seed,
        *shape,
        plan.every_us,
        budget=gossip.budget and gossip.budget.with_floor(dataset.floor_bytes(dimension)),
        growth=gossip.growth,
        exchange=gossip.exchange,
        fanout=gossip.fanout,
        options=plugins.protocol.options,
        codecs=Codecs(plugins.codec.kind, plugins.codec.options),
        pacing_span_us=plan.paced_over_us,
        training_end_us=plan.training_end_us,
        terms=terms,
        began_with=scenario.began_with,
        missions_end_us=FOREVER
        if plan.missions_cut or not plan.missions
        else plan.missions[-1].time_us,
        packets=scenario.network.packets,
    )

    def peer_spec(address: int) -> PeerSpec:
        is_client = address != plan.aggregator
        return PeerSpec(
            address,
            plan.protocol if is_client else cast(type[Peer], plan.protocol.aggregator),
            is_client,
            plan.links[address],
            inputs_of.get(address, []),
            fault_schedule.stops.get(address, []),
            fault_schedule.slowdowns.get(address, []),
            fault_schedule.garblings.get(address, []),
            is_evaluated=address not in fault_schedule.unevaluated,
        )

    options = plugins.learner.options
    spec = HostSpec(
        [],
        setup,
        plan.learner,
        LearnerSetup(0, scenario.seed, *shape, options=options, schedule=plan.schedule),
        plan.evaluations_us,
        plugins.metrics,
        plan.samples,
        frozenset(fault_schedule.other_backbones),
        screens=bool(fault_schedule.faulty or fault_schedule.garblings),
        trace=_trace_spec(plan, dataset, setup) if scenario.evaluation.trace else None,
    )
    return [replace(spec, peers=list(map(peer_spec, addresses))) for addresses in hosts]


MAX_TIMERS_AN_INSTANT = 10_000

LinkChanges: TypeAlias = list[tuple[int, int | None]]
"""Each change is a neighbour, with the end of a contact that begins, or None if one ends."""


class PeerSlot(Stateful):
    """A slot holds a peer, its learner, and what their Host keeps through contacts and crashes."""

    incarnation: Saved[int]
    is_running: Saved[bool]
    byte_budget: Saved[ByteBudget | None]
    outgoing: Saved[dict[int, Link]]
    _views: Saved[dict[int, LinkView]]
    bytes_from: Saved[dict[int, int]]
    """These are the bytes that were delivered, by sender."""
    outputs: Saved[int]
    """This counts the timers and messages so far, which orders those of one instant."""
    trace: Saved[int]
    born_at_output: Saved[int]
    """Timers up to this output were set by an incarnation that is gone."""
    overdue_tags: Saved[list[int]]
    """These are the timers that fell due while the peer was stopped."""
    _prompt_timers: Saved[tuple[int, int]]
    _past_counters: Saved[list[tuple[str, int | float]]]

    def __init__(self, spec: PeerSpec, host: HostSpec) -> None:
        self.spec, self._host, setup = spec, host, host.peer_setup
        self.is_running, self._views, self.bytes_from = True, {}, defaultdict(int)
        self.links = MappingProxyType(self._views)
        """This holds what the peer may know of the links that are up."""
        self.byte_budget = (
            ByteBudget(setup.budget, setup.packets) if setup.budget and spec.is_client else None
        )
        self.outgoing = {
            target: ChangingLink(link, setup.seed, spec.address, target)
            if link.changes
            else Link(link.network, setup.seed, spec.address, target)
            for target, link in spec.links.items()
        }
        self.incarnation = self.outputs = self.trace = self.born_at_output = 0
        self.overdue_tags, self._prompt_timers, self._past_counters = [], (0, 0), []
        self.keeps_rows = setup._embeddings is not None
        self.start_afresh()

    def start_afresh(self) -> None:
        """Make a learner and a peer that know nothing."""
        own: dict[str, Any] = {"address": self.spec.address, "incarnation": self.incarnation}
        setup = self._host.learner_setup._replace(is_aggregator=not self.spec.is_client, **own)
        self.learner = learner = self._host.learner(setup)
        self.setup = replace(
            self._host.peer_setup, classes=learner.table_size, learner=learner, **own
        )
        self.peer = self.spec.kind(self.setup)

    def stop(self, loses_memory: bool) -> None:
        """Stop the peer, and put in place the one that will start again."""
        self.is_running = False
        if loses_memory:
            self._past_counters = self.counters()
            self.incarnation, self.born_at_output = self.incarnation + 1, self.outputs
            self.start_afresh()
        elif (state := self.peer.state()) is not None:
            self.peer = self.spec.kind(self.setup)
            self.peer.restore(msgpack.unpackb(msgpack.packb(state), strict_map_key=False))

    def observe(self, step: Step, mission: Mission) -> bool:
        """Give a mission to the learner and then the peer, and say whether the peer was told."""
        if (told := self.learner.take_mission(mission, self.peer)) is not None:
            self.peer.on_mission(step, told)
        return told is not None

    def knowledge(self) -> Knowledge:
        return self.learner.knowledge_of(self.peer)

    def final_classifier(self, known: Knowledge) -> Classifier | None:
        """Return the learner's models, unless a subclass has its own way to predict."""
        kind = type(self.learner)
        nearest = next(
            vars(base)
            for base in kind.__mro__
            if vars(base).keys() & {"predict", "final_classifier"}
        )
        if "final_classifier" not in nearest:
            return None
        if not isinstance(found := self.learner.final_classifier(known), Classifier | None):
            cause = f"must give a Classifier or None, not {type(found).__name__}"
            raise RunError(f"{kind.__name__}.final_classifier {cause}")
        return found

    def counters(self) -> list[tuple[str, int | float]]:
        """Return the counters of every incarnation so far, as Python's own numbers."""
        found = list(self._past_counters)
        for owner in (self.peer, self.learner):
            found += numbers_of(owner.counters(), owner, "counters").items()
        return found

    def planned_link_changes(self) -> dict[int, LinkChanges]:
        changes: defaultdict[int, LinkChanges] = defaultdict(list)
        for neighbour, link in self.spec.links.items():
            for start_us, end_us in link.uptime:
                changes[start_us].append((neighbour, end_us))
                changes[end_us].append((neighbour, None))
        changes.pop(FOREVER, None)
        return changes

    def change_links(self, step: Step, changes: LinkChanges) -> None:
        """Apply all of one instant's changes before the peer hears of any."""
        for neighbour, down_at_us in changes:
            if down_at_us is None:
                del self._views[neighbour]
            else:
                self._open_view(neighbour, step.now_us)
                self.outgoing[neighbour].open(down_at_us)
        for neighbour, down_at_us in changes:
            if down_at_us is None:
                self.peer.on_link_down(step, neighbour)
        for neighbour, down_at_us in changes:
            if down_at_us is not None:
                self.peer.on_link_up(step, neighbour)

    def _open_view(self, neighbour: int, now_us: int) -> None:
        link = self.spec.links[neighbour]
        network = link.at(now_us)
        longer_us = 2 * (network.latency_us - link.network.latency_us)
        self._views[neighbour] = LinkView(link.round_trip_us + longer_us, network.bandwidth_bit_s)

    def timer_due_us(self, now_us: int, at_us: int) -> int:
        """Return when a timer fires: never in the past, and later for a slow client."""
        if at_us <= now_us:
            self._count_prompt_timer(now_us)
        return max(now_us, at_us) + round((self.slowness(now_us) - 1) * self.setup.every_us)

    def _count_prompt_timer(self, now_us: int) -> None:
        """Count a timer that is due already, and refuse so many that the clock would stop."""
        when_us, count = self._prompt_timers
        self._prompt_timers = now_us, count + 1 if when_us == now_us else 1
        if count > MAX_TIMERS_AN_INSTANT:
            raise RunError(
                f"{self.spec.kind.__name__} keeps setting timers that are due already; "
                "set_timer takes a time, such as step.now_us + delay"
            )

    @property
    def is_evaluated(self) -> bool:
        return self.is_running and self.spec.is_evaluated

    def garble(self, step: Step) -> None:
        """Spoil some of the step's messages that carry vectors."""
        setup, spells = self.setup, self.spec.garblings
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


def numbers_of(given: object, owner: Plugin, method: str) -> dict[str, int | float]:
    """Return a plug-in's numbers by name as Python's own."""
    who = f"{type(owner).__name__}.{method}"
    if not isinstance(given, Mapping):
        raise RunError(f"{who} must give a dict of numbers by name, not {type(given).__name__}")
    numbers: dict[str, int | float] = {}
    for name, value in given.items():
        try:
            numbers[str(name)] = (
                int(value) if isinstance(value, Integral | np.bool_) else float(value)
            )
        except (TypeError, ValueError):
            raise RunError(f"{who} must give numbers, but {name!r} is {value!r:.60}") from None
    return numbers
