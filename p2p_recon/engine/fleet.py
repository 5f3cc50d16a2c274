"""The Workers of a run as the driver sees them, and the fleet that has them all in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from p2p_recon.core.errors import InputError, RunError
from p2p_recon.data.backbones.hardware import has_gpu
from p2p_recon.engine.host_spec import HostSpec
from p2p_recon.engine.layout import Layout, lay_out
from p2p_recon.engine.plan import Plan
from p2p_recon.engine.worker import Shared, Worker

T = TypeVar("T")


class ActorDiedError(RunError):
    """A Worker is gone, so the run must roll back to its last checkpoint."""


class Fleet(ABC):
    """A fleet has a Worker for each Host of its layout."""

    layout: Layout
    has_gpu: bool
    """This says whether the clients' Workers hold shares of a GPU."""

    @abstractmethod
    def call(self, method: Callable[..., T], calls: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        """Call a method of some Workers, each with its own arguments, and wait for all."""

    def call_all(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        calls = dict.fromkeys(range(len(self.layout.hosts)), arguments)
        return list(self.call(method, calls).values())

    def load(self, specs: list[HostSpec], shared: Shared) -> list[dict[str, Any]]:
        calls = {host: (spec, shared) for host, spec in enumerate(specs)}
        return list(self.call(Worker.load, calls).values())


class LocalFleet(Fleet):
    def __init__(self, plan: Plan, layout: Layout | None, *, has_images: bool) -> None:
        self.layout = layout or lay_out(plan, cpus=1)
        gpu_fraction = _gpu_fraction(plan, self.layout.runs_networks(plan, has_images))
        self.has_gpu = gpu_fraction > 0
        self._workers: list[Worker] = []
        self._workers += [Worker(gpu_fraction, self._workers) for _ in self.layout.hosts]

    def call(self, method: Callable[..., T], calls: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        return {host: method(self._workers[host], *arguments) for host, arguments in calls.items()}

    def close(self) -> None:
        self.call_all(Worker.stop_wall)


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
