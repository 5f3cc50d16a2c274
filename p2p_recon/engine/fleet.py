"""The fleet as the driver sees it: which peers share a Host, and the Workers that hold the Hosts.

A Ray actor is a Worker in its own process. With `engine: local`, all Workers are in this one.
"""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from networkx.utils import UnionFind

from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.core.errors import InputError, RunError
from p2p_recon.core.units import FOREVER, SECOND_US
from p2p_recon.data.backbones.hardware import has_gpu
from p2p_recon.data.space import Space
from p2p_recon.engine.host import Embed, Event, Host, HostResult, Report, Windows
from p2p_recon.engine.lockstep import Lockstep, WindowBatch
from p2p_recon.engine.plan import Plan
from p2p_recon.engine.scorer import Scorer
from p2p_recon.engine.slot import HostSpec
from p2p_recon.engine.snapshot import StatelessPeerError, restore, snapshot_of
from p2p_recon.engine.timing import GRACE_US
from p2p_recon.engine.wall_clock import WallLoop, WallStatus
from p2p_recon.network.link import least_delay_us
from p2p_recon.network.topology import even_blocks
from p2p_recon.scenario.data import Backbone

SMALL_FLEET = 16
"""An actor with torch takes about 300 MB, so larger fleets share actors unless told otherwise."""
CLIENTS_WORTH_A_BATCH = 250
"""This many clients' work in a window costs about one exchange of batches with another actor.

So n actors pay off from n² times as many clients.
"""

_MOST_OVER_EVEN_LOAD = 1.5
_MANY_WINDOWS, _FEW_CHANGES = 1_000, 20
_LEAST_TO_PARTITION = 8
_SHORTEST_WINDOW_US = 1_000
"""A window shorter than this holds too few events to pay for exchanging its batches."""


@dataclass(frozen=True)
class Layout:
    """A layout says which peers share a Host, and so how far Hosts may run independently."""

    hosts: list[list[int]]
    """These are the peers of each Host. The clients' Hosts come first."""
    client_hosts: int
    clients: int

    @property
    def is_shared(self) -> bool:
        """Say whether the fleet is large and shares Hosts, and so takes the driver's embeddings."""
        return self.clients > max(SMALL_FLEET, self.client_hosts)

    def runs_networks(self, plan: Plan, has_images: bool) -> bool:
        """Say whether the Hosts would train or embed on a GPU, if they had one."""
        is_embedded = self.is_shared or plan.scenario.backbone.is_frozen or plan.changes_vectors
        return plan.learner.takes_images or (has_images and not is_embedded)

    def runs_in_lockstep(self, plan: Plan) -> bool:
        """Say whether Hosts bypass the driver, which pays as shared actors are mostly busy."""
        return self.is_shared and len(self.hosts) > 1 and plan.scenario.runtime.engine == "ray"

    def host_of(self) -> dict[int, int]:
        return {address: host for host, peers in enumerate(self.hosts) for address in peers}

    def lookahead_us(self, plan: Plan) -> int:
        """Return the least time that a message takes from one Host to another."""
        if len(self.hosts) == 1:
            return FOREVER
        host_of = self.host_of()
        crossing = (delay for delay, one, other in _delays(plan) if host_of[one] != host_of[other])
        return min(crossing, default=FOREVER)


def lay_out(plan: Plan, cpus: int) -> Layout:
    runtime = plan.scenario.runtime
    if runtime.actors != "auto":
        return _on_hosts(plan, runtime.actors)
    if runtime.engine == "local":
        return Layout([list(plan.links)], 1, plan.clients)
    if plan.clients <= SMALL_FLEET:
        return _on_hosts(plan, plan.clients)
    if runtime.clock == "wall":
        return _on_hosts(plan, max(1, cpus))
    count = min(cpus, math.isqrt(plan.clients // CLIENTS_WORTH_A_BATCH))
    if count > 1 and not _changes_one_by_one(plan):
        layout = _on_hosts(plan, count)
        if layout.lookahead_us(plan) >= _SHORTEST_WINDOW_US:
            return layout
    return _on_hosts(plan, 1)


def _on_hosts(plan: Plan, count: int) -> Layout:
    blocks = _blocks(plan, min(count, plan.clients))
    aggregator_host = [] if plan.aggregator is None else [[plan.aggregator]]
    return Layout(blocks + aggregator_host, len(blocks), plan.clients)


def _changes_one_by_one(plan: Plan) -> bool:
    """Say whether links change singly, as in a trace, so that actors would only take turns."""
    links = (link for each in plan.links.values() for link in each.values())
    starts_us = [start_us for link in links for start_us, _ in link.uptime if start_us]
    return len(set(starts_us)) > max(_MANY_WINDOWS, len(starts_us) / _FEW_CHANGES)


def _delays(plan: Plan) -> Iterator[tuple[int, int, int]]:
    for source, links in plan.links.items():
        for target, link in links.items():
            yield least_delay_us(link.network), source, target


def _blocks(plan: Plan, count: int) -> list[list[int]]:
    """Group clients that are close in latency, since that lengthens the clock's windows."""
    if count == 1 or len({delay for delay, _, _ in _delays(plan)}) <= 1:
        return _cutting_few_links(plan, count)
    groups, left = UnionFind(range(plan.clients)), plan.clients
    most = math.floor(_MOST_OVER_EVEN_LOAD * plan.clients / count)
    for _, one, other in sorted(_delays(plan)):
        if groups[one] != groups[other]:
            if left == count or groups.weights[groups[one]] + groups.weights[groups[other]] > most:
                break
            groups.union(one, other)
            left -= 1
    blocks: list[list[int]] = [[] for _ in range(count)]
    for group in sorted(map(sorted, groups.to_sets()), key=lambda each: (-len(each), each)):
        min(blocks, key=len).extend(group)
    return sorted(map(sorted, blocks))


def _cutting_few_links(plan: Plan, count: int) -> list[list[int]]:
    """Cut the clients into even blocks, by METIS (Karypis and Kumar) if that can save links."""
    if count == 1 or plan.aggregator is not None or plan.clients < _LEAST_TO_PARTITION * count:
        return even_blocks(plan.clients, count)
    import pymetis

    neighbours = [set(plan.links[client]) for client in range(plan.clients)]
    for source, links in plan.links.items():
        for target in links:
            neighbours[target].add(source)
    parts = pymetis.part_graph(count, list(map(sorted, neighbours)), recursive=True).vertex_part
    blocks: list[list[int]] = [[] for _ in range(count)]
    for client, part in enumerate(parts):
        blocks[part].append(client)
    return blocks if all(blocks) else even_blocks(plan.clients, count)


T = TypeVar("T")

MessageBatch: TypeAlias = Any
"""A batch is one window's messages from one Host to another, as `Worker.wrap` gives them."""

WindowReport: TypeAlias = tuple[float, list[tuple[int, int, MessageBatch]], list[Report]]
"""A report is the next event's time, each (Host, first arrival, batch) sent, and new metrics."""


class ActorDiedError(RunError):
    """A Worker is gone, so the run must roll back to its last checkpoint."""


@dataclass(frozen=True, eq=False)
class Shared:
    """Every Host gets this. Ray stores it once per node, and never copies its arrays."""

    host_of: dict[int, int]
    scorer: Scorer
    embeddings: Floats | None
    """These embed every row, if missions name rows. With None, missions hold images or vectors."""
    backbone: tuple[Backbone, Arrays, Space] | None = None
    prepared: Any = None
    """This holds what the learner has prepared for its clients."""


class Worker:
    """This is one Host as the driver sees it, on either clock."""

    _host: Host
    _host_of: dict[int, int]
    _lockstep: Lockstep
    _wall: WallLoop | None = None
    torch_threads: int | None = None

    def __init__(self, gpu_fraction: float, workers: Sequence[Any] = ()) -> None:
        self._gpu_fraction = gpu_fraction
        self._workers = workers

    def load(self, spec: HostSpec, shared: Shared) -> dict[str, Any]:
        """Build the Host and its backbone, and say where they are."""
        clients = [peer.address for peer in spec.peers if peer.is_client]
        embed: Embed = np.asarray
        device = None
        if spec.learner.takes_images:
            embed, device = None, self._claim_device()
        elif shared.embeddings is not None:
            embed = shared.embeddings.__getitem__
            spec = replace(spec, peer_setup=replace(spec.peer_setup, _embeddings=shared.embeddings))
        elif clients and shared.backbone is not None:
            device = self._claim_device()
            embed = _embedder(*shared.backbone, device)
        setup = spec.learner_setup._replace(prepared=shared.prepared, device=device or "cpu")
        self._host = Host(replace(spec, learner_setup=setup), embed, shared.scorer)
        self._host_of = shared.host_of
        return {"clients": clients, "pid": os.getpid(), "device": device, **self.resources()}

    def _claim_device(self) -> str:
        from p2p_recon.data.backbones.device import claim_device

        return claim_device(self._gpu_fraction, threads=self.torch_threads)

    def resources(self) -> dict[str, Any]:
        return {"gpu_fraction": self._gpu_fraction}

    def advance(
        self, end_us: int, batches: list[MessageBatch], most_s: float = math.inf
    ) -> WindowReport:
        """Take the batches, and run the events before `end_us` on the virtual clock."""
        host = self._host
        for messages in self.unwrap(batches):
            host.queue.messages += messages
        host.run_before(end_us, time.monotonic() + most_s)
        sent = [(to, min(batch)[0], self.wrap(batch)) for to, batch in self._take_outbox().items()]
        return host.queue.next_us, sent, host.take_reports()

    def snapshot(self) -> bytes | str:
        """Return a snapshot, or why there is none. Metrics and batches must be handed over."""
        try:
            return snapshot_of(self._host)
        except StatelessPeerError as error:
            return str(error)

    def restore(self, snapshot: bytes) -> None:
        restore(self._host, snapshot)

    def wrap(self, messages: list[Event]) -> MessageBatch:
        return messages

    def unwrap(self, batches: list[MessageBatch]) -> list[list[Event]]:
        return batches

    def prepare_lockstep(self, others: list[int], windows: Windows, interval_s: float) -> None:
        self._lockstep = Lockstep(
            self._host, others, windows, self._take_outbox, self.post_batch, interval_s
        )

    def start_lockstep(self) -> None:
        self._lockstep.start()

    def post_batch(self, host: int, batch: WindowBatch) -> None:
        self._workers[host].receive_batch(batch)

    def receive_batch(self, batch: WindowBatch) -> None:
        self._lockstep.receive(batch)

    def poll_lockstep(self) -> tuple[float, bool, list[Report]]:
        return (
            self._lockstep.start_us(),
            self._lockstep.is_paused,
            self._host.take_reports(),
        )

    def prepare_wall(self, speed: float, until_us: float) -> None:
        self._wall = WallLoop(self._host, speed, until_us, self._flush_outbox)

    def start_wall(self) -> None:
        self._loop.start()

    def receive(self, messages: list[Event]) -> None:
        """Take messages that another Worker sends directly, on the wall clock."""
        self._loop.receive(messages)

    def post(self, host: int, messages: list[Event]) -> None:
        self._workers[host].receive(messages)

    def poll(self) -> tuple[WallStatus, list[Report]]:
        return self._loop.status(), self._host.take_reports()

    def stop_wall(self) -> None:
        if self._wall is not None:
            self._wall.stop()

    def next_us(self) -> float:
        return self._host.queue.next_us

    def last_event_us(self) -> int:
        return self._host.last_event_us

    def result(self, end_us: int) -> HostResult:
        return self._host.result(end_us)

    @property
    def _loop(self) -> WallLoop:
        assert self._wall is not None
        return self._wall

    def _flush_outbox(self) -> int:
        batches = self._take_outbox()
        for host, messages in batches.items():
            self.post(host, messages)
        return len(batches)

    def _take_outbox(self) -> dict[int, list[Event]]:
        batches: dict[int, list[Event]] = {}
        for message in self._host.outbox:
            batches.setdefault(self._host_of[message[4]], []).append(message)
        self._host.outbox.clear()
        return batches


def _embedder(settings: Backbone, weights: Arrays, space: Space, device: str) -> Embed:
    from p2p_recon.data.backbones.backbone import FrozenBackbone

    backbone = FrozenBackbone(settings, weights, device)
    return lambda images: space(backbone(images))


class Fleet(Protocol):
    """A fleet is the Workers of a run, wherever they live."""

    has_gpu: bool
    """This says whether the clients' Workers hold shares of a GPU."""

    def __len__(self) -> int: ...

    def load(self, specs: list[HostSpec], shared: Shared) -> list[dict[str, Any]]: ...

    def call(self, method: Callable[..., T], calls: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        """Call a method of some Workers, each with its own arguments, and wait for all."""


def call_all(fleet: Fleet, method: Callable[..., T], *arguments: Any) -> list[T]:
    return list(fleet.call(method, dict.fromkeys(range(len(fleet)), arguments)).values())


class LocalFleet:
    """This fleet keeps its Workers in this process."""

    def __init__(self, hosts: int, gpu_fraction: float) -> None:
        self.has_gpu = gpu_fraction > 0
        self._workers: list[Worker] = []
        self._workers += [Worker(gpu_fraction, self._workers) for _ in range(hosts)]

    def __len__(self) -> int:
        return len(self._workers)

    def load(self, specs: list[HostSpec], shared: Shared) -> list[dict[str, Any]]:
        return [
            worker.load(spec, shared) for worker, spec in zip(self._workers, specs, strict=True)
        ]

    def call(self, method: Callable[..., T], calls: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        return {host: method(self._workers[host], *arguments) for host, arguments in calls.items()}


@contextmanager
def local_fleet(
    plan: Plan, layout: Layout | None, *, has_images: bool
) -> Iterator[tuple[Fleet, Layout]]:
    layout = layout or lay_out(plan, cpus=1)
    fleet = LocalFleet(
        len(layout.hosts), _gpu_fraction(plan, layout.runs_networks(plan, has_images))
    )
    try:
        yield fleet, layout
    finally:
        call_all(fleet, Worker.stop_wall)


def _gpu_fraction(plan: Plan, needs_backbone: bool) -> float:
    """Return the whole process's share of the GPU, since all its Hosts have one memory cap."""
    asked = plan.scenario.clients.gpu_fraction
    if asked == 0 or (asked == "auto" and not needs_backbone):
        return 0.0
    if asked == "auto":
        return float(has_gpu())
    if not has_gpu():
        cause = f"is {asked}, but this machine has no GPU; use auto or 0"
        raise InputError(cause, key="clients.gpu_fraction")
    return asked


Observer: TypeAlias = Callable[[int, list[Report]], None]
"""An observer is told the time, and the reports that have come in since its last call."""

_PROGRESS_STEPS = 500
_POLL_EVERY_S, _LOCKSTEP_POLL_EVERY_S = 0.1, 0.25
_LEAST_GRACE_S = 10


class Ending(NamedTuple):
    """An ending says when a run ended, and whether its peers had fallen silent."""

    is_quiet: bool
    time_us: int
    worst_lag_us: int | None = None


def run_virtual(
    fleet: Fleet, plan: Plan, observe: Observer, lookahead_us: int, interval_s: float
) -> Ending | None:
    """Advance in windows so short that nothing sent in one can arrive in it.

    Idle time is skipped, and a Host is called only for the windows in which it has an event. Its
    batches wait until then, so that a window costs one call for each busy Host and no more.

    After `interval_s` real seconds it pauses and returns None, with every message at a Host.
    """
    windows, next_us = _windows(plan, lookahead_us), call_all(fleet, Worker.next_us)
    pause_at, is_paused = time.monotonic() + interval_s, False
    waiting: dict[int, list[MessageBatch]] = {}
    while (start_us := min(next_us)) <= plan.until_us and not is_paused:
        end_us = windows.end_us(start_us)
        busy = [host for host, time_us in enumerate(next_us) if time_us < end_us]
        left_s = pause_at - time.monotonic()
        reports = fleet.call(
            Worker.advance, {host: (end_us, waiting.pop(host, []), left_s) for host in busy}
        )
        is_paused = time.monotonic() >= pause_at
        for host, (time_us, _, _) in reports.items():
            next_us[host] = time_us
        for _, batches, news in reports.values():
            for host, arrival_us, batch in batches:
                waiting.setdefault(host, []).append(batch)
                next_us[host] = min(next_us[host], arrival_us)
            observe(int(start_us), news)
    if start_us == math.inf:
        return Ending(True, max(call_all(fleet, Worker.last_event_us)))
    fleet.call(Worker.advance, {host: (0, batches) for host, batches in waiting.items()})
    return Ending(False, plan.until_us) if start_us > plan.until_us else None


def run_lockstep(
    fleet: Fleet, plan: Plan, observe: Observer, lookahead_us: int, interval_s: float
) -> Ending | None:
    """Advance like `run_virtual`, but let Hosts trade messages directly while the driver polls."""
    hosts, windows = range(len(fleet)), _windows(plan, lookahead_us)
    others = {host: [other for other in hosts if other != host] for host in hosts}
    fleet.call(
        Worker.prepare_lockstep, {host: (others[host], windows, interval_s) for host in hosts}
    )
    call_all(fleet, Worker.start_lockstep)
    while True:
        time.sleep(min(_LOCKSTEP_POLL_EVERY_S, interval_s))
        answers = call_all(fleet, Worker.poll_lockstep)
        start_us = min(start_us for start_us, _, _ in answers)
        observe(int(min(start_us, plan.until_us)), [one for *_, each in answers for one in each])
        if start_us == math.inf:
            return Ending(True, max(call_all(fleet, Worker.last_event_us)))
        if start_us > plan.until_us:
            return Ending(False, plan.until_us)
        if all(is_paused for _, is_paused, _ in answers):
            return None


def _windows(plan: Plan, lookahead_us: int) -> Windows:
    return Windows(min(lookahead_us, max(1, plan.until_us // _PROGRESS_STEPS)), plan.until_us)


def run_wall(fleet: Fleet, plan: Plan, observe: Observer) -> Ending:
    """Let the Hosts run by themselves, and poll until they are quiet or out of time."""
    runtime = plan.scenario.runtime
    deadline_us = math.inf if runtime.until_us is None else runtime.until_us
    call_all(fleet, Worker.prepare_wall, runtime.speed, deadline_us)
    call_all(fleet, Worker.start_wall)
    started = time.monotonic()

    def poll() -> tuple[int, list[WallStatus]]:
        time.sleep(_POLL_EVERY_S)
        answers = call_all(fleet, Worker.poll)
        clock_us = int((time.monotonic() - started) * runtime.speed * SECOND_US)
        observe(clock_us, [report for _, reports in answers for report in reports])
        return clock_us, [status for status, _ in answers]

    statuses: list[WallStatus] = []
    while True:
        earlier, (clock_us, statuses) = statuses, poll()
        if statuses == earlier and _is_quiet(statuses):
            break
        if any(status.planned_left for status in statuses):
            continue
        if deadline_us == math.inf:
            # This counts from when the plan really ended, since a high speed can leave Hosts
            # behind.
            deadline_us = clock_us + max(GRACE_US, int(_LEAST_GRACE_S * runtime.speed * SECOND_US))
        if clock_us >= deadline_us:
            break
    call_all(fleet, Worker.stop_wall)
    while not _all_received(statuses := poll()[1]):
        pass
    is_quiet = _is_quiet(statuses)
    end_us = max(0 if is_quiet else int(deadline_us), *call_all(fleet, Worker.last_event_us))
    return Ending(is_quiet, end_us, max(status.worst_lag_us for status in statuses))


def _all_received(statuses: list[WallStatus]) -> bool:
    return sum(status.posted - status.received for status in statuses) == 0


def _is_quiet(statuses: list[WallStatus]) -> bool:
    return _all_received(statuses) and all(status.next_us == math.inf for status in statuses)
