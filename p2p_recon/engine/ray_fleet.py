"""Workers as Ray actors, each holding its share of a CPU and of a GPU."""

import gc
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import ray
from ray import exceptions
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from p2p_recon.basics.errors import RunError
from p2p_recon.basics.machine import RARE_COLLECTIONS
from p2p_recon.basics.progress import Progress
from p2p_recon.engine.agenda import Event
from p2p_recon.engine.layout import Layout, lay_out
from p2p_recon.engine.lockstep import Letter
from p2p_recon.engine.ray_resources import grow_to, reserved
from p2p_recon.engine.ray_shipping import code_by_value
from p2p_recon.engine.shares import LEAST_GPU, MOST_CPU, cpu_share, gpu_share
from p2p_recon.engine.specs import HostSpec
from p2p_recon.engine.worker import ActorDiedError, Fleet, Parcel, Shared, Worker, call_all
from p2p_recon.planning.plan import Plan

T = TypeVar("T")

REPLACEMENT_TIMEOUT_S = 600
LARGEST_INLINE_ARGUMENT, LARGEST_INLINE_CALL = 100_000, 8_000_000
"""Bytes that Ray sends with a call. Through the object store they take several times as long."""
_DEATHS = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
)
"""Ray's memory monitor and the loss of a node have errors of their own, beside a dead actor's."""


class ActorWorker(Worker):
    torch_threads = 1
    """Actors share the cores already, whatever $OMP_NUM_THREADS says."""

    def connect(self, workers: list[Any]) -> None:
        self._workers = workers
        gc.set_threshold(*RARE_COLLECTIONS)

    def resources(self) -> dict[str, Any]:
        context: Any = ray.get_runtime_context()
        # Inside a placement group Ray renames a resource, to GPU_group_<id>.
        held = {name[:3]: amount for name, amount in context.get_assigned_resources().items()}
        return {
            "node": context.get_node_id(),
            "cpu_fraction": held.get("CPU", 0.0),
            "gpu_fraction": held.get("GPU", 0.0),
            "gpu_ids": context.get_accelerator_ids()["GPU"],
        }

    def wrap(self, messages: list[Event]) -> Parcel:
        if sum(len(each[-1][0]) for each in messages) <= LARGEST_INLINE_ARGUMENT:
            return messages
        return ray.put(messages)

    def unwrap(self, parcels: list[Parcel]) -> list[list[Event]]:
        return [ray.get(each) if isinstance(each, ray.ObjectRef) else each for each in parcels]

    def post(self, host: int, messages: list[Event]) -> None:
        self._workers[host].receive.remote(messages)

    def post_letter(self, host: int, letter: Letter) -> None:
        whole = pickle.dumps(letter, pickle.HIGHEST_PROTOCOL)
        size = LARGEST_INLINE_ARGUMENT if len(whole) <= LARGEST_INLINE_CALL else len(whole)
        pieces = (whole[start : start + size] for start in range(0, len(whole), size))
        self._workers[host].receive_pieces.remote(*pieces)

    def receive_pieces(self, *pieces: bytes) -> None:
        self.receive_letter(pickle.loads(b"".join(pieces)))


_ACTOR_CLASS: Any = ray.remote(ActorWorker)
"""Made once, since Ray keeps every class that it is given for the life of a session."""


class RayFleet:
    """Actors start at `load`, so that they don't compete with pretraining for the machine."""

    def __init__(
        self, group: PlacementGroup, bundles: list[dict[str, float]], *, is_connected: bool
    ) -> None:
        """Actors that are connected can call each other."""
        self._group, self._bundles, self._is_connected = group, bundles, is_connected
        self._actors: list[Any] = []

    def __len__(self) -> int:
        return len(self._bundles)

    def load(self, specs: list[HostSpec], shared: Shared) -> list[dict[str, Any]]:
        """Any earlier actors are ended first."""
        if self._actors:
            self._start_afresh()
        for index, bundle in enumerate(self._bundles):
            gpu_fraction = bundle.get("GPU", 0.0)
            placed = _ACTOR_CLASS.options(
                num_cpus=bundle["CPU"],
                num_gpus=gpu_fraction,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
                enable_task_events=False,
            )
            self._actors.append(placed.remote(gpu_fraction))
        call_all(self, ActorWorker.connect, self._actors if self._is_connected else [])
        stored = ray.put(shared)
        calls = {host: (spec, stored) for host, spec in enumerate(specs)}
        with code_by_value({peer.kind for spec in specs for peer in spec.peers}):
            return list(self.call(Worker.load, calls).values())

    def _start_afresh(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())
        try:
            is_placed = self._group.wait(REPLACEMENT_TIMEOUT_S)
        except Exception as error:  # Ray raises no narrower kind when its head node has gone.
            raise RunError(f"Ray itself has failed, so the run can't roll back: {error}") from None
        if not is_placed:
            raise RunError(f"Ray lost a node, and had no other within {REPLACEMENT_TIMEOUT_S} s")

    def call(self, method: Callable[..., T], calls: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        pending = [
            getattr(self._actors[host], method.__name__).remote(*arguments)
            for host, arguments in calls.items()
        ]
        try:
            return dict(zip(calls, ray.get(pending), strict=True))
        except _DEATHS as error:
            raise ActorDiedError(f"a Ray actor died: {error}") from None
        except exceptions.RayError as error:
            raise RunError(f"a Ray actor failed: {error}") from None


@contextmanager
def ray_fleet(
    plan: Plan, layout: Layout | None, progress: Progress
) -> Iterator[tuple[Fleet, Layout]]:
    """Reserve every actor's resources, all or none, in a Ray session that is open."""
    asked, wait_us = plan.scenario.clients.gpu_fraction, plan.scenario.runtime.cluster_wait_us
    grow_to([{"CPU": MOST_CPU}], wait_us, progress)
    layout = layout or lay_out(plan, int(ray.cluster_resources().get("CPU", 0)))
    if asked != "auto" and asked >= LEAST_GPU:
        grow_to([{"GPU": asked}] * layout.client_hosts, wait_us, progress)
    totals = ray.cluster_resources()
    asked = 0 if asked == "auto" and not layout.runs_networks(plan) else asked
    gpu = gpu_share(asked, layout.client_hosts, int(totals.get("GPU", 0)))
    cpu = cpu_share(len(layout.hosts), totals.get("CPU", 0))
    bundles = [
        {"CPU": cpu, "GPU": gpu} if gpu and host < layout.client_hosts else {"CPU": cpu}
        for host in range(len(layout.hosts))
    ]
    with reserved(bundles, wait_us, progress) as group:
        is_connected = plan.scenario.runtime.clock == "wall" or layout.runs_in_lockstep(plan)
        yield RayFleet(group, bundles, is_connected=is_connected), layout
