"""One Host as the driver sees it, on either clock. A Ray actor is a Worker in its own process."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.basics.cache import Arrays
from p2p_recon.basics.errors import RunError
from p2p_recon.engine.agenda import Event
from p2p_recon.engine.examiner import Tally
from p2p_recon.engine.host import Embed, Host, HostResult
from p2p_recon.engine.lockstep import Letter, Lockstep, Windows
from p2p_recon.engine.snapshot import StatelessPeerError, restore, snapshot_of
from p2p_recon.engine.specs import HostSpec
from p2p_recon.engine.wall_loop import WallLoop, WallStatus
from p2p_recon.gradient.outfit import Outfit
from p2p_recon.prototypes.exam import Exam
from p2p_recon.prototypes.space import Space
from p2p_recon.scenario.backbone import Backbone

T = TypeVar("T")

Parcel: TypeAlias = Any
"""One window's messages from one Host to another, as `Worker.wrap` gives them."""

WindowReport: TypeAlias = tuple[float, list[tuple[int, int, Parcel]], list[Tally]]
"""The Host's next event; (Host, earliest arrival, parcel) for what it sent; its new tallies."""


class ActorDiedError(RunError):
    pass


@dataclass(frozen=True, eq=False)
class Shared:
    """What every Host gets. On Ray it is stored once a node, and its arrays are never copied."""

    host_of: dict[int, int]
    exam: Exam
    embeddings: Floats | None
    """Of every row, if missions name rows. With None they hold images, or vectors."""
    backbone: tuple[Backbone, Arrays, Space] | None = None
    outfit: Outfit | None = None
    """In place of both, for peers that take images."""


class Worker:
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
        clients = [peer.setup.address for peer in spec.peers if peer.is_client]
        embed: Embed = np.asarray
        device = None
        if shared.embeddings is not None:
            embed = shared.embeddings.__getitem__
        elif shared.outfit is not None:
            device = self._claim_device()
            spec = spec.with_outfit(replace(shared.outfit, device=device))
        elif clients and shared.backbone is not None:
            device = self._claim_device()
            embed = _embedder(*shared.backbone, device)
        self._host = Host(spec, embed, shared.exam)
        self._host_of = shared.host_of
        return {"clients": clients, "pid": os.getpid(), "device": device, **self.resources()}

    def _claim_device(self) -> str:
        from p2p_recon.embedding.device import claim_device

        return claim_device(self._gpu_fraction, threads=self.torch_threads)

    def resources(self) -> dict[str, Any]:
        return {"gpu_fraction": self._gpu_fraction}

    def advance(self, end_us: int, parcels: list[Parcel], most_s: float = math.inf) -> WindowReport:
        """On the virtual clock: take the parcels, and run the events before `end_us`."""
        host = self._host
        for messages in self.unwrap(parcels):
            host.agenda.messages += messages
        host.run_before(end_us, time.monotonic() + most_s)
        sent = [(to, min(batch)[0], self.wrap(batch)) for to, batch in self._take_outbox().items()]
        return host.agenda.next_us, sent, host.examiner.take_tallies()

    def snapshot(self) -> bytes | str:
        """Or why there is none. The driver has taken the tallies, and handed over all parcels."""
        try:
            return snapshot_of(self._host)
        except StatelessPeerError as error:
            return str(error)

    def restore(self, snapshot: bytes) -> None:
        restore(self._host, snapshot)

    def wrap(self, messages: list[Event]) -> Parcel:
        return messages

    def unwrap(self, parcels: list[Parcel]) -> list[list[Event]]:
        return parcels

    def prepare_lockstep(self, others: list[int], windows: Windows, leg_s: float) -> None:
        self._lockstep = Lockstep(
            self._host, others, windows, self._take_outbox, self.post_letter, leg_s
        )

    def start_lockstep(self) -> None:
        self._lockstep.start()

    def post_letter(self, host: int, letter: Letter) -> None:
        self._workers[host].receive_letter(letter)

    def receive_letter(self, letter: Letter) -> None:
        self._lockstep.receive(letter)

    def poll_lockstep(self) -> tuple[float, bool, list[Tally]]:
        return (
            self._lockstep.start_us(),
            self._lockstep.is_paused,
            self._host.examiner.take_tallies(),
        )

    def prepare_wall(self, speed: float, until_us: float) -> None:
        self._wall = WallLoop(self._host, speed, until_us, self._flush_outbox)

    def start_wall(self) -> None:
        self._loop.start()

    def receive(self, messages: list[Event]) -> None:
        """On the wall clock, other Workers call this directly."""
        self._loop.receive(messages)

    def post(self, host: int, messages: list[Event]) -> None:
        self._workers[host].receive(messages)

    def poll(self) -> tuple[WallStatus, list[Tally]]:
        return self._loop.status(), self._host.examiner.take_tallies()

    def stop_wall(self) -> None:
        if self._wall is not None:
            self._wall.stop()

    def next_us(self) -> float:
        return self._host.agenda.next_us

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
    from p2p_recon.embedding.backbone import FrozenBackbone

    backbone = FrozenBackbone(settings, weights, device)
    return lambda images: space(backbone(images))


class Fleet(Protocol):
    """The Workers of a run, wherever they live."""

    def __len__(self) -> int: ...

    def load(self, specs: list[HostSpec], shared: Shared) -> list[dict[str, Any]]: ...

    def call(self, method: Callable[..., T], calls: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        """Call a method of some Workers, each with its own arguments, and wait for all."""


def call_all(fleet: Fleet, method: Callable[..., T], *arguments: Any) -> list[T]:
    return list(fleet.call(method, dict.fromkeys(range(len(fleet)), arguments)).values())
