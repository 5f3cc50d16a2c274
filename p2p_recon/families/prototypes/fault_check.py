"""The fault check: seeded runs that inject faults, heal, and then demand exactness.

Example i of a class has the i-th unit vector for its embedding. So a mean shows which examples are
in it, and how often, and any protocol can be checked from its prototypes alone.

After every event, a peer counts no example twice, and none that no chain of delivered messages
could have brought it. In the end, the clients of each component agree on all that survived in it:
what they saw since they last lost their memory, and what they held when the last fault was over.
A peer that `finishes_exact` must end with just the former, unless it counts more by holding
examples that no client remembers, since no peer can take a mean apart again.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar, cast

import networkx as nx
import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError
from p2p_recon.core.peer import Peer
from p2p_recon.core.plugins import culprit_of, traits_of
from p2p_recon.core.streams import Stream
from p2p_recon.core.units import FOREVER, SECOND_US
from p2p_recon.data.splits import content_ids
from p2p_recon.engine.events import LINKS, MESSAGE, MISSION, START, STOP, Event
from p2p_recon.engine.host import Host
from p2p_recon.engine.host_spec import Equipment, host_specs
from p2p_recon.engine.missions import mission_inputs_of
from p2p_recon.engine.plan import Plan, ResolvedScenario, make_plan
from p2p_recon.engine.scorer import Scorer
from p2p_recon.engine.slot import PeerSlot
from p2p_recon.families.prototypes.exactness import TOLERANCE, on_classes
from p2p_recon.families.prototypes.family import PrototypeFamily
from p2p_recon.families.prototypes.table import Prototypes
from p2p_recon.network.link import LINK_DROPS, frame_defect
from p2p_recon.network.topology import build_topology
from p2p_recon.scenario.loading import RawScenario
from p2p_recon.scenario.plugins import check_fit
from p2p_recon.scenario.schema import replace_key

T = TypeVar("T")

CLASSES, EXAMPLES = 2, 12
_FAULTY_MS = 20_000

_EMBEDDINGS = np.tile(np.eye(EXAMPLES, dtype=np.float32), (CLASSES, 1))
UNIT_VECTORS = Dataset(
    title="unit vectors",
    inputs=_EMBEDDINGS,
    ids=content_ids(_EMBEDDINGS),
    names=np.arange(CLASSES * EXAMPLES),
    labels=np.repeat(np.arange(CLASSES), EXAMPLES),
    is_test=np.zeros(CLASSES * EXAMPLES, dtype=np.bool_),
    class_names=np.arange(CLASSES),
    field_classes=CLASSES,
)


class _Choices(Stream):
    def pick(self, *choices: T) -> T:
        return choices[self.below(len(choices))]

    def spell(self, longest_ms: int = 8_000) -> tuple[str, str]:
        start_ms = self.below(_FAULTY_MS)
        return f"{start_ms}ms", f"{start_ms + 1 + self.below(longest_ms)}ms"


def draw_scenario(seed: int, protocol: type[Peer], packets: bool = False) -> dict[str, Any]:
    rng = _Choices(seed, "trial")
    clients = 2 + rng.below(5)
    is_one_way = not protocol.needs_two_way_links and seed % 5 == 4
    return {
        "seed": seed,
        "missions": {
            "classes": rng.pick(1, 2),
            "examples": rng.pick(2, 3, 5),
            "every": f"{rng.pick(300, 1000, 2000) * clients}ms",
            "reshare": rng.pick(0, 0.3, 0.6),
        },
        "topology": {"links": _draw_links(rng, clients), "directed": is_one_way},
        "network": {
            "latency": rng.pick("0s", "20ms", "400ms"),
            "jitter": rng.pick("0s", "50ms", "1500ms"),
            "bandwidth": rng.pick("2kbit/s", "20kbit/s", "1Mbit/s"),
            "loss": rng.pick(0, 0.1, 0.4),
            "burst": rng.pick("0s", "2s"),
            "repeat": rng.pick(0, 0.3),
            "reorder": rng.pick(0, 0.3),
            "reorder_delay": "4s",
            "corrupt": rng.pick(0, 0.1),
            **(_draw_packets(_Choices(seed, "packets")) if packets else {}),
        },
        "faults": [_draw_fault(rng, clients, protocol) for _ in range(1 + rng.below(5))],
        "gossip": {"every": rng.pick("500ms", "1s", "3s")},
    }


def _draw_packets(rng: _Choices) -> dict[str, Any]:
    """Cut messages only on links that retry, or at a high loss a long one would never arrive."""
    retries, costs = rng.pick(0, 3), {"header": rng.pick(0, 28), "broadcast": rng.chance(0.5)}
    return costs | {"retries": retries, "mtu": rng.pick(None, 128) if retries else None}


def plan_trial(document: dict[str, Any], protocol: type[Peer], options: Any = None) -> Plan:
    chosen = {**document.get("gossip", {}), "protocol": protocol, "options": options}
    scenario, plugins, _ = RawScenario(document | {"gossip": chosen}).load()
    check_fit(scenario, plugins)
    given = build_topology(scenario)
    topology = given.with_aggregator() if protocol.aggregator else given
    scenario = replace_key(scenario, "clients.count", len(given.names))
    resolved = ResolvedScenario(scenario, plugins, given, topology, None)
    return make_plan(resolved, UNIT_VECTORS, PrototypeFamily())


@contextmanager
def loaded_check(
    protocol: type[Peer] | str, options: Any, exact: bool, settle: bool, packets: bool
) -> Iterator["FaultCheck"]:
    """Yield a protocol's fault check, keeping any user's module loaded within this context."""
    with RawScenario({"gossip": {"protocol": protocol, "options": options}}).loaded() as loaded:
        if "gradients" in traits_of((chosen := loaded.plugins.protocol).kind).needs:
            cause = "is a method of gossip SGD, and the fault check is for the counts of prototypes"
            raise InputError(f"{chosen.name} {cause}", key="protocol")
        yield FaultCheck(chosen.kind, exact, settle, options, packets)


def _draw_links(rng: _Choices, clients: int) -> list[list[Any]]:
    """Draw a tree that is up in the end, and other links that may not be."""
    tree = [(rng.below(client), client) for client in range(1, clients)]
    others = [(rng.below(clients), rng.below(clients)) for _ in range(rng.below(2 * clients))]
    links: list[list[Any]] = []
    for pair in tree + others:
        if rng.chance(0.6):
            links.append([*pair])
            continue
        for start, end in (rng.spell(4_000) for _ in range(4)):
            links.append([*pair, start, start if rng.chance(0.2) else end])
        if pair in tree:
            links.append([*pair, rng.spell()[1], None])
    return links


def _draw_fault(rng: _Choices, clients: int, protocol: type[Peer]) -> dict[str, Any]:
    start, end = rng.spell()
    spell, one = {"at": start, "until": end}, {"clients": [rng.below(clients)]}
    crash = {"kind": "crash", "memory": rng.pick("kept", "lost", "lost")}
    churn = {"kind": "churn", "share": 0.3, "downtime": "1s"}
    return rng.pick(
        {"kind": "partition", "groups": rng.pick(2, 3), **spell},
        {"kind": "offline", **one, **spell},
        {"kind": "join", **one, "at": start},
        {"kind": "slow", **one, **spell},
        {**crash, **one, **spell},
        {**crash, **one, "at": start},
        {**crash, "clients": "aggregator" if protocol.aggregator else "50%", **spell},
        {**churn, "memory": rng.pick(None, "kept", "lost"), **spell},
    )


_PRESENT = 1e-4
"""A weight in a mean above this is an example, and not rounding."""

Rows: TypeAlias = set[int]


class InvariantError(AssertionError):
    """A protocol has broken what the check demands."""


class Checker:
    """This checks the invariants of one trial. Of a peer, it judges only the prototypes."""

    def __init__(self, plan: Plan, host: Host, *, exact: bool) -> None:
        self._plan, self._slots, self._is_exact = plan, host.slots, exact
        self._within_reach = np.zeros((len(plan.links), CLASSES, EXAMPLES), dtype=np.bool_)
        self._rows_seen = {(each.time_us, each.client): each.rows for each in plan.missions}
        self._sightings: Counter[int] = Counter()
        self._remembered: dict[int, Rows] = {peer: set() for peer in plan.links}
        for time_us, client, rows, _ in plan.missions:
            self._sightings.update(rows.tolist())
            if time_us >= plan.fault_schedule.remembers_from_us(client, FOREVER):
                self._remembered[client].update(rows.tolist())
        self._survivors: list[tuple[list[int], Rows]] = []

    def after_event(self, event: Event) -> None:
        time_us, kind, source, _, peer, content = event
        within_reach = self._within_reach[peer]
        if kind == MISSION:
            within_reach.flat[self._rows_seen[time_us, peer]] = True
        elif kind == MESSAGE and not frame_defect(content, time_us):
            within_reach |= self._within_reach[source]
            _check_fields(self._slots[peer], content[0])
        elif kind == STOP and content:
            within_reach[:] = False
        held = _table_of(self._slots[peer])
        possible = within_reach[held.classes]
        if self._is_exact:
            is_present = held.means > _PRESENT
            if (is_present & ~possible).any():
                cause = "an example that no message could have brought it; do peers share state?"
                raise InvariantError(f"peer {peer} has {cause}")
            possible = is_present
            # An exact protocol may weigh a repeated example twice until its patch comes.
            is_finishing = self._slots[peer].peer.is_finishing
            if not (self._plan.protocol.delivers_everything or is_finishing):
                weights = held.means * held.counts[:, None]
                if (np.minimum(np.abs(weights), np.abs(weights - 1)) > _PRESENT).any():
                    cause = f"its examples weigh {np.round(weights, 4).tolist()}"
                    raise InvariantError(f"peer {peer} has a mean that isn't plain: {cause}")
        for label, count, most in zip(held.classes, held.counts, possible.sum(axis=1), strict=True):
            if count > most:
                raise InvariantError(
                    f"peer {peer} counts {count} examples of class {label}, "
                    f"but can have only {most} distinct ones"
                )

    def note_survivors(self) -> None:
        """Record the examples that survive in each component. Call this after the last fault."""
        plan = self._plan
        if plan.topology.graph.is_directed():
            return  # With no way back, a peer can't know what has arrived.
        lasting: nx.Graph[int] = nx.Graph()
        lasting.add_nodes_from(peer for peer, slot in self._slots.items() if slot.is_running)
        for source, links in plan.links.items():
            targets = (target for target, link in links.items() if link.uptime[-1][1] == FOREVER)
            lasting.add_edges_from((source, target) for target in targets)
        for component in map(sorted, nx.connected_components(lasting)):
            # In a star, what a client has of others is only a copy of the aggregator's.
            keepers = component if plan.aggregator is None else [plan.aggregator]
            survived = self._seen_in(component).union(*map(self._rows_of, keepers))
            clients = [peer for peer in component if peer != plan.aggregator]
            self._survivors.append((clients, survived))

    def at_end(self) -> int:
        """Check the final state, and count the classes of which only the count could be exact."""
        only_counted = 0
        for clients, survived in self._survivors if self._is_exact else []:
            if not self._plan.protocol.delivers_everything:
                for client in clients:
                    known = _table_of(self._slots[client]).classes.tolist()
                    if missing := {row // EXAMPLES for row in survived}.difference(known):
                        raise InvariantError(f"client {client} ends without class {min(missing)}")
                    if self._slots[client].peer.finishes_exact:
                        self._check_finished(client, self._seen_in(clients))
                continue
            for client in clients:
                self._check_counts(client, survived)
                if np.abs(self._means_of(client) - self._means_of(clients[0])).max() > TOLERANCE:
                    raise InvariantError(f"clients {clients[0]} and {client} end apart")
            only_counted += self._check_means(clients) if clients else 0
        return only_counted

    def _check_finished(self, client: int, remembered: Rows) -> None:
        means, counts = on_classes(_table_of(self._slots[client]), np.arange(CLASSES))
        is_due = np.isin(np.arange(CLASSES * EXAMPLES), list(remembered)).reshape(CLASSES, EXAMPLES)
        for label, (mean, count, due) in enumerate(zip(means, counts, is_due, strict=True)):
            if (mean[~due] > _PRESENT).any():
                is_finished = count > due.sum()
            else:
                is_finished = count == due.sum() and np.abs(mean * count - due).max() <= _PRESENT
            if not is_finished:
                raise InvariantError(
                    f"client {client} doesn't finish class {label}: {due.sum()} examples are "
                    f"remembered, and its {count} weigh {np.round(mean, 4).tolist()}"
                )

    def _check_counts(self, client: int, survived: Rows) -> None:
        if missing := survived - self._rows_of(client):
            label, example = divmod(min(missing), EXAMPLES)
            raise InvariantError(
                f"client {client} ends without {len(missing)} of the {len(survived)} examples "
                f"that survived, such as example {example} of class {label}"
            )
        held = _table_of(self._slots[client])
        if (held.counts != (held.means > _PRESENT).sum(axis=1)).any():
            raise InvariantError(f"client {client} ends with counts that are too low")

    def _check_means(self, clients: list[int]) -> int:
        """Count uneven means. Only a repeated example that no witness remembers may weigh more."""
        means, witnessed = self._means_of(clients[0]), self._seen_in(clients)
        uneven = 0
        for label, mean in enumerate(means):
            weights = mean[np.abs(mean) > TOLERANCE]
            if not len(weights) or np.abs(weights - 1 / len(weights)).max() <= TOLERANCE:
                continue
            heavy = (label * EXAMPLES + np.flatnonzero(mean > weights.min() + TOLERANCE)).tolist()
            is_mean = abs(weights.sum() - 1) <= TOLERANCE and weights.min() > 0
            if not is_mean or any(row in witnessed or self._sightings[row] < 2 for row in heavy):
                raise InvariantError(
                    f"client {clients[0]} ends with a wrong mean of class {label}: "
                    f"its examples weigh {np.round(weights, 4).tolist()}"
                )
            uneven += 1
        return uneven

    def _seen_in(self, peers: list[int]) -> Rows:
        return set().union(*(self._remembered[peer] for peer in peers))

    def _means_of(self, peer: int) -> Floats:
        return on_classes(_table_of(self._slots[peer]), np.arange(CLASSES))[0]

    def _rows_of(self, peer: int) -> Rows:
        return set(np.flatnonzero(self._means_of(peer) > _PRESENT).tolist())


MAX_EVENTS = 300_000
_PATIENCE_US = 3_600 * SECOND_US
_LOOK_EVERY_US = 30 * SECOND_US
_REPEAT_EVERY = 10


def check_protocol(
    protocol: type[Peer] | str,
    seeds: int | Iterable[int] = 200,
    *,
    exact: bool = True,
    settle: bool = True,
    options: Mapping[str, Any] | None = None,
    packets: bool = False,
) -> dict[str, int]:
    """Put a protocol through seeded faults, and return how many of each kind it met.

    `seeds` is a number of them, or the seeds themselves. With `exact=False`, counts need only stay
    within what was seen. With `settle=False`, the peers need not fall silent. `options` are the
    values of the protocol's `Options`. With `packets`, links have headers, retries and broadcast.

    Raises AssertionError at the first seed that fails, which fails in the same way alone.
    """
    met: Counter[str] = Counter()
    with loaded_check(protocol, dict(options or {}), exact, settle, packets) as check:
        for seed in seeds if isinstance(seeds, Iterable) else range(seeds):
            try:
                met.update(check.try_seed(int(seed)))
            except Exception as error:
                cause = f"{describe_failure(seed, error)}; replay it with seeds=[{seed}]"
                raise AssertionError(cause) from error
    if not met:
        raise InputError("needs at least one seed", key="seeds")
    return dict(met)


def describe_failure(seed: int, error: Exception) -> str:
    kind = "" if isinstance(error, InvariantError) else f"{type(error).__name__}: "
    where = [f"in {culprit.method}"] if (culprit := culprit_of(error)) else []
    return ", ".join([f"seed {seed}: {kind}{error}", *getattr(error, "__notes__", []), *where])


@dataclass(frozen=True)
class FaultCheck:
    protocol: type[Peer]
    exact: bool
    settle: bool
    options: Any = None
    packets: bool = False

    def scenario(self, seed: int) -> dict[str, Any]:
        return draw_scenario(seed, self.protocol, self.packets)

    def try_seed(self, seed: int, tell: Callable[[str], None] | None = None) -> Counter[str]:
        """Run one seed, and count what it met. `tell` gets a line for each event."""
        plan, host, events, only_counted = self._play(seed, tell)
        traces = [slot.trace for slot in host.slots.values()]
        if seed % _REPEAT_EVERY == 0 and self.traces(seed) != traces:
            cause = "two runs differ; does the protocol use a clock or a random state of its own?"
            raise InvariantError(cause)
        met = Counter({"seeds": 1, "events": events, "classes exact in count only": only_counted})
        met.update(f"{planned.fault.kind} faults" for planned in plan.fault_schedule.faults)
        drops = host.traffic.drops
        met.update({f"messages {cause.replace('_', ' ')}": drops[cause] for cause in LINK_DROPS})
        return met

    def traces(self, seed: int) -> list[int]:
        """Return a hash of each peer's events."""
        return [slot.trace for slot in self._play(seed, None)[1].slots.values()]

    def _play(self, seed: int, tell: Callable[[str], None] | None) -> tuple[Plan, Host, int, int]:
        plan = plan_trial(self.scenario(seed), self.protocol, self.options)
        host = trial_host(plan)
        checker, events = Checker(plan, host, exact=self.exact), 0

        def run_until(end_us: int) -> None:
            nonlocal events
            while host.queue.next_us <= end_us:
                events += 1
                if events > MAX_EVENTS:
                    raise InvariantError(f"the peers are still busy after {MAX_EVENTS:,} events")
                event = host.step()
                if tell:
                    tell(_describe_event(event, host))
                checker.after_event(event)

        healed_us = plan.last_planned_us
        run_until(healed_us)
        checker.note_survivors()
        for end_us in range(healed_us + _LOOK_EVERY_US, healed_us + _PATIENCE_US, _LOOK_EVERY_US):
            run_until(end_us)
            if host.queue.next_us == math.inf:
                break
            if not self.settle:
                with suppress(InvariantError):  # There may still be time to pass.
                    return plan, host, events, checker.at_end()
        if self.settle and host.queue.first():
            raise InvariantError("the peers still talk an hour after the last fault")
        return plan, host, events, checker.at_end()


def trial_host(plan: Plan) -> Host:
    inputs_of = mission_inputs_of(plan.missions, UNIT_VECTORS, UNIT_VECTORS.inputs)
    terms = PrototypeFamily().terms(plan, UNIT_VECTORS)
    (spec,) = host_specs(plan, [list(plan.links)], UNIT_VECTORS, EXAMPLES, inputs_of, terms)
    # The check makes no evaluation, and so needs no scorer.
    return Host(replace(spec, evaluations_us=[]), Equipment(cast(Scorer, None)))


def _describe_event(event: Event, host: Host) -> str:
    time_us, kind, source, _, peer, content = event
    slot = host.slots[peer]
    if kind == MESSAGE:
        what = f"{len(content[0])} bytes from {source} {frame_defect(content, time_us) or ''}"
    elif kind == LINKS:
        what = f"links now to {sorted(slot.links)}"
    elif kind == STOP:
        what = f"stops, memory {'lost' if content else 'kept'}"
    else:
        what = {START: "starts", MISSION: "mission"}.get(kind, "timer")
    counts = {label: count for label, (_, count) in _table_of(slot).rows().items()}
    return f"{time_us / SECOND_US:11.6f} s  peer {peer}  {what:<30} counts {counts}"


def _table_of(slot: PeerSlot) -> Prototypes:
    return cast(Prototypes, slot.knowledge())


def _check_fields(slot: PeerSlot, payload: bytes) -> None:
    """Where their types screen messages, a run with faulty clients would drop one that fails."""
    if type(slot.peer).is_sound is Peer._fits_its_type and not slot.peer.is_sound(payload):
        kind = slot.peer.message_kind(payload)
        raise InvariantError(
            f"an honest message of the kind {kind!r} doesn't fit its fields' types"
        )
