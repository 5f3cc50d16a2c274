"""The fleet on Ray: its actors, their shares of the CPUs and GPUs, and a sweep's tasks.

Shares are checked and reserved first, since Ray would wait for ever for what doesn't fit.
"""

import copyreg
import dataclasses
import gc
import math
import pickle
import pkgutil
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pickle import PicklingError
from types import FunctionType
from typing import Any, Literal, TypeVar

import ray
import ray.cloudpickle
from ray import exceptions
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from p2p_recon.core.errors import InputError, RunError
from p2p_recon.core.machine import RARE_COLLECTIONS
from p2p_recon.core.plugins import plugin_failure
from p2p_recon.core.progress import Progress
from p2p_recon.core.units import SECOND_US
from p2p_recon.core.user_code import modules_beside
from p2p_recon.engine.fleet import (
    ActorDiedError,
    Fleet,
    Layout,
    MessageBatch,
    Shared,
    Worker,
    call_all,
    lay_out,
)
from p2p_recon.engine.lockstep import WindowBatch
from p2p_recon.engine.loop import Event
from p2p_recon.engine.plan import Plan
from p2p_recon.engine.slot import HostSpec
from p2p_recon.scenario.plugins import Chosen, Plugins

_GRAINS = 10_000
"""Ray counts resources in ten-thousandths."""

MOST_CPU, LEAST_GPU = 0.25, 1 / _GRAINS


def cpu_share(actors: int, cpus: float) -> float:
    """Return a share so small that all actors together reserve at most half of the CPUs."""
    grains = math.floor(min(MOST_CPU, cpus / 2 / actors) * _GRAINS)
    if not grains:
        cause = f"{actors} actors don't fit on Ray's {cpus:g} CPUs"
        raise InputError(cause, key="runtime.actors")
    return grains / _GRAINS


def gpu_share(asked: float | Literal["auto"], actors: int, gpus: int) -> float:
    if asked == 0 or (asked == "auto" and not gpus):
        return 0.0
    if not gpus:
        cause = f"is {asked}, but Ray has no GPU; use auto or 0"
        raise InputError(cause, key="clients.gpu_fraction")
    largest = _GRAINS // math.ceil(actors / gpus) / _GRAINS
    if asked == "auto":
        return largest
    grains = math.floor(round(asked * _GRAINS, 6))
    if not grains:
        cause = f"is {asked}, below Ray's least share of {LEAST_GPU}"
        raise InputError(cause, key="clients.gpu_fraction")
    if grains / _GRAINS > largest:
        raise InputError(
            f"{actors} actors of {asked} don't fit on {gpus} GPU{'s' * (gpus > 1)}: a fraction "
            f"can't span GPUs, so there is room for {gpus * (_GRAINS // grains)}. "
            f"Use auto, at most {largest}, or fewer runtime.actors",
            key="clients.gpu_fraction",
        )
    return grains / _GRAINS


OWN_RAY_WAIT_S = 8
_POLL_S = 2


def can_grow() -> bool:
    """Say whether Ray may scale up. One that this process started has no autoscaler."""
    node: Any = ray._private.worker.global_worker.node
    return not (node and node.is_head())


@contextmanager
def reserved(
    bundles: list[dict[str, float]], wait_us: int, progress: Progress
) -> Iterator[PlacementGroup]:
    """Reserve all bundles or none. Leaving gives them back, which ends the actors in them."""
    wait_s = wait_us / SECOND_US if can_grow() else OWN_RAY_WAIT_S
    group, deadline = placement_group(bundles, strategy="SPREAD"), time.monotonic() + wait_s
    try:
        if not (is_placed := group.wait(_POLL_S)) and can_grow():
            progress.note(
                f"Waiting up to {wait_s:g} s (runtime.cluster_wait) for the Ray cluster to scale "
                "up, or for other work on it to end"
            )
        while not is_placed:
            if time.monotonic() >= deadline:
                raise _no_room(bundles, wait_s)
            is_placed = group.wait(_POLL_S)
        yield group
    finally:
        remove_placement_group(group)


def grow_to(bundles: list[dict[str, float]], wait_us: int, progress: Progress) -> None:
    """Have a cluster that could not hold these, even if it were idle, scale up until it can."""
    totals = ray.cluster_resources()
    if can_grow() and any(need > totals.get(name, 0) for name, need in _needs(bundles).items()):
        with reserved(bundles, wait_us, progress):
            pass


def _needs(bundles: list[dict[str, float]]) -> dict[str, float]:
    return {name: round(sum(at.get(name, 0) for at in bundles), 4) for name in ("CPU", "GPU")}


def _no_room(bundles: list[dict[str, float]], wait_s: float) -> InputError:
    needs, free, totals = _needs(bundles), ray.available_resources(), ray.cluster_resources()
    lacking = "CPU" if not needs["GPU"] or free.get("CPU", 0) < needs["CPU"] else "GPU"
    cause = f"Ray could not place {needs['CPU']:g} CPU and {needs['GPU']:g} GPU in {wait_s:g} s: "
    if totals.get(lacking):
        cause += (
            f"other work leaves {free.get(lacking, 0):g} of its {totals[lacking]:g} {lacking}s free"
        )
    else:
        cause += f"it has no {lacking}, and added no node"
    advice = ". runtime.cluster_wait sets how long to wait" * can_grow()
    return InputError(
        cause + advice, key="runtime.actors" if lacking == "CPU" else "clients.gpu_fraction"
    )


# A dataclass that is sent by value would get a copy of this marker, and seem to have more defaults.
copyreg.pickle(
    type(dataclasses.MISSING), lambda _: (pkgutil.resolve_name, ("dataclasses:MISSING",))
)


def _definitions(plugin: Chosen) -> Iterator[Any]:
    """Yield the classes and functions that a plug-in and any model of its are made of."""
    yield from (*plugin.kind.__mro__, getattr(plugin.kind, "aggregator", None) or plugin.kind)
    for given in plugin.code().values():
        if isinstance(given := getattr(given, "func", given), type | FunctionType):
            yield given
        else:
            yield from map(type, getattr(given, "modules", lambda: [given])())  # noqa: B023


@contextmanager
def code_by_value(plugins: Iterable[Chosen]) -> Iterator[None]:
    """Make Ray send these plug-ins' code, and not only their names, within this context."""
    pickler: Any = ray.cloudpickle
    names = {
        name
        for each in {defined for plugin in plugins for defined in _definitions(plugin)}
        for name in modules_beside(each)
        if sys.modules[name].__name__ == name
    }
    names -= pickler.list_registry_pickle_by_value()
    for name in names:
        pickler.register_pickle_by_value(sys.modules[name])
    try:
        yield
    finally:
        for name in names:
            pickler.unregister_pickle_by_value(sys.modules[name])


T = TypeVar("T")

REPLACEMENT_TIMEOUT_S = 600
LARGEST_INLINE_ARGUMENT, LARGEST_INLINE_CALL = 100_000, 8_000_000
"""Ray sends up to these sizes with a call. The object store takes several times as long."""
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
    """Torch gets one thread, whatever $OMP_NUM_THREADS says, since actors share the cores."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method, and word any plug-in's failure here, since a traceback can't travel."""
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            if failure := plugin_failure(error):
                raise RunError(failure) from None
            raise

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

    def wrap(self, messages: list[Event]) -> MessageBatch:
        if sum(len(each[-1][0]) for each in messages) <= LARGEST_INLINE_ARGUMENT:
            return messages
        return ray.put(messages)

    def unwrap(self, batches: list[MessageBatch]) -> list[list[Event]]:
        return [ray.get(each) if isinstance(each, ray.ObjectRef) else each for each in batches]

    def post(self, host: int, messages: list[Event]) -> None:
        self._workers[host].receive.remote(messages)

    def post_batch(self, host: int, batch: WindowBatch) -> None:
        whole = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
        size = LARGEST_INLINE_ARGUMENT if len(whole) <= LARGEST_INLINE_CALL else len(whole)
        pieces = (whole[start : start + size] for start in range(0, len(whole), size))
        self._workers[host].receive_pieces.remote(*pieces)

    def receive_pieces(self, *pieces: bytes) -> None:
        self.receive_batch(pickle.loads(b"".join(pieces)))


_ACTOR_CLASS: Any = ray.remote(ActorWorker)
"""This is made once, since Ray keeps every class that it is given for the life of a session."""


class RayFleet:
    """This fleet's actors start at once, so that they are up when the driver has prepared."""

    def __init__(
        self,
        group: PlacementGroup,
        bundles: list[dict[str, float]],
        plugins: Plugins,
        *,
        is_connected: bool,
    ) -> None:
        """Set up the fleet. With `is_connected`, its actors can call each other."""
        self._group, self._bundles, self._is_connected = group, bundles, is_connected
        self._plugins = plugins
        self.has_gpu = any("GPU" in bundle for bundle in bundles)
        self._actors: list[Any] = []
        self._is_used = False
        self._start()

    def __len__(self) -> int:
        return len(self._bundles)

    def load(self, specs: list[HostSpec], shared: Shared) -> list[dict[str, Any]]:
        """Load the Hosts, into new actors if these have had some already."""
        if self._is_used:
            self._start_afresh()
        self._is_used = True
        call_all(self, ActorWorker.connect, self._actors if self._is_connected else [])
        with code_by_value(self._plugins):
            stored = ray.put(shared)
            calls = {host: (spec, stored) for host, spec in enumerate(specs)}
            return list(self.call(Worker.load, calls).values())

    def _start(self) -> None:
        for index, bundle in enumerate(self._bundles):
            gpu_fraction = bundle.get("GPU", 0.0)
            placed = _ACTOR_CLASS.options(
                num_cpus=bundle["CPU"],
                num_gpus=gpu_fraction,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
                enable_task_events=False,
            )
            self._actors.append(placed.remote(gpu_fraction))

    def _start_afresh(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())
        try:
            is_placed = self._group.wait(REPLACEMENT_TIMEOUT_S)
        except Exception as error:  # Ray raises no narrower kind when its head node has gone.
            raise RunError(f"Ray itself has failed, so the run can't roll back: {error}") from None
        if not is_placed:
            raise RunError(f"Ray lost a node, and had no other within {REPLACEMENT_TIMEOUT_S} s")
        self._start()

    def call(self, method: Callable[..., T], calls: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        pending = [
            self._actors[host].call.remote(method.__name__, *arguments)
            for host, arguments in calls.items()
        ]
        try:
            return dict(zip(calls, ray.get(pending), strict=True))
        except _DEATHS as error:
            raise ActorDiedError(f"a Ray actor died: {error}") from None
        except exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), RunError):
                raise cause from None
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
        yield RayFleet(group, bundles, plan.plugins, is_connected=is_connected), layout


_QUEUED_A_CPU = 2
"""This many tasks per CPU keep every CPU busy, and give a cluster a reason to grow."""
_TASK_POLL_S = 1.0


def _call(function: Callable[[Any, Any], T], shared: object, own: object) -> T:
    return function(shared, own)


# A call that killed its worker would kill the next one too, so it isn't retried.
_TASK: Any = ray.remote(num_cpus=1, max_retries=0)(_call)


def cluster_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


def run_tasks(
    function: Callable[[Any, Any], T], calls: Sequence[tuple[Any, Any]]
) -> Generator[dict[int, T | Exception], None, None]:
    """Yield the results that have come, by their places in `calls`, at least once per second.

    A call that can't be sent, or whose worker dies, gives an exception as its result. A call's
    first argument is large, and is stored once for all the calls that have it. Closing the
    generator ends the tasks that are left.
    """
    if not cluster_cpus():
        cause = "the Ray cluster has no CPU to run on; add a node, or use local"
        raise InputError(cause, key="runtime.engine")
    stored = {key: ray.put(each) for key, each in {id(at[0]): at[0] for at in calls}.items()}
    waiting = deque(enumerate(calls))
    running: dict[Any, int] = {}
    try:
        while waiting or running:
            room = _QUEUED_A_CPU * max(1, cluster_cpus())
            while waiting and len(running) < room:
                index, (shared, own) = waiting.popleft()
                try:
                    running[_TASK.remote(function, stored[id(shared)], own)] = index
                except (TypeError, PicklingError) as error:
                    yield {index: error}
            ready, _ = ray.wait(list(running), timeout=_TASK_POLL_S)
            yield {running.pop(reference): _result(reference) for reference in ready}
    finally:
        for reference in running:
            ray.cancel(reference, force=True)


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        return error
