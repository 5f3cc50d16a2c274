"""Workers in this process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from p2p_recon.basics.errors import InputError
from p2p_recon.engine.layout import Layout, lay_out
from p2p_recon.engine.specs import HostSpec
from p2p_recon.engine.worker import Fleet, Shared, Worker, call_all
from p2p_recon.planning.plan import Plan

T = TypeVar("T")


class LocalFleet:
    def __init__(self, hosts: int, gpu_fraction: float) -> None:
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
        len(layout.hosts), _gpu_fraction(plan, has_images and layout.runs_networks(plan))
    )
    try:
        yield fleet, layout
    finally:
        call_all(fleet, Worker.stop_wall)


def _gpu_fraction(plan: Plan, needs_backbone: bool) -> float:
    """The whole process's share, since all its Hosts have one memory cap."""
    asked = plan.scenario.clients.gpu_fraction
    if asked == 0 or (asked == "auto" and not needs_backbone):
        return 0.0
    from p2p_recon.embedding.device import has_gpu

    if asked == "auto":
        return float(has_gpu())
    if not has_gpu():
        cause = f"is {asked}, but this machine has no GPU; use auto or 0"
        raise InputError(cause, key="clients.gpu_fraction")
    return asked
