"""A Worker holds one Host for the driver. A Ray actor is a Worker in a process of its own."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.data.space import Space
from p2p_recon.engine.events import RECEIVER, TIME, Event, Windows
from p2p_recon.engine.host import Host, HostResult, Report
from p2p_recon.engine.host_spec import Embed, Equipment, HostSpec
from p2p_recon.engine.lockstep import Lockstep, WindowBatch
from p2p_recon.engine.scorer import Scorer
from p2p_recon.engine.snapshot import StatelessPeerError, restore, snapshot_of
from p2p_recon.engine.wall_clock import WallLoop, WallStatus
from p2p_recon.scenario.data import Backbone

MessageBatch: TypeAlias = Any
"""A batch is one window's messages from one Host to another, as `Worker.wrap` gives them."""
WindowReport: TypeAlias = tuple[float, list[tuple[int, int, MessageBatch]], list[Report]]
"""A report is the next event's time, each (Host, first arrival, batch) sent, and new metrics."""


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
    _wall: WallLoop
    torch_threads: int | None = None

    def __init__(self, gpu_fraction: float, workers: Sequence[Any] = ()) -> None:
        self._gpu_fraction = gpu_fraction
        self._workers = workers

    def load(self, spec: HostSpec, shared: Shared) -> dict[str, Any]:
        """Build the Host and its backbone, and say where they are."""
        clients = [peer.address for peer in spec.peers if peer.is_client]
        embed: Embed | None = np.asarray
        device = None
        if spec.learner.takes_images:
            embed, device = None, self._claim_device()
        elif shared.embeddings is not None:
            embed = shared.embeddings.__getitem__
        elif clients and shared.backbone is not None:
            device = self._claim_device()
            embed = _embedder(*shared.backbone, device)
        equipment = Equipment(
            shared.scorer, embed, shared.embeddings, shared.prepared, device or "cpu"
        )
        self._host, self._host_of = Host(spec, equipment), shared.host_of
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
        sent = [
            (to, min(batch)[TIME], self.wrap(batch)) for to, batch in self._take_outbox().items()
        ]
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
        return self._lockstep.start_us(), self._lockstep.is_paused, self._host.take_reports()

    def prepare_wall(self, speed: float, until_us: float) -> None:
        self._wall = WallLoop(self._host, speed, until_us, self._flush_outbox)

    def start_wall(self) -> None:
        self._wall.start()

    def receive(self, messages: list[Event]) -> None:
        """Take messages that another Worker sends directly, on the wall clock."""
        self._wall.receive(messages)

    def post(self, host: int, messages: list[Event]) -> None:
        self._workers[host].receive(messages)

    def poll(self) -> tuple[WallStatus, list[Report]]:
        return self._wall.status(), self._host.take_reports()

    def stop_wall(self) -> None:
        if hasattr(self, "_wall"):
            self._wall.stop()

    def next_us(self) -> float:
        return self._host.queue.next_us

    def last_event_us(self) -> int:
        return self._host.last_event_us

    def result(self, end_us: int) -> HostResult:
        return self._host.result(end_us)

    def _flush_outbox(self) -> int:
        batches = self._take_outbox()
        for host, messages in batches.items():
            self.post(host, messages)
        return len(batches)

    def _take_outbox(self) -> dict[int, list[Event]]:
        batches: dict[int, list[Event]] = {}
        for message in self._host.sender.outbox:
            batches.setdefault(self._host_of[message[RECEIVER]], []).append(message)
        self._host.sender.outbox.clear()
        return batches


def _embedder(settings: Backbone, weights: Arrays, space: Space, device: str) -> Embed:
    from p2p_recon.data.backbones.backbone import FrozenBackbone

    backbone = FrozenBackbone(settings, weights, device)
    return lambda images: space(backbone(images))
