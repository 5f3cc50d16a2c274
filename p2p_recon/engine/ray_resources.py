"""Asking Ray for CPUs and GPUs. A request that waits is what makes an autoscaler add nodes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from p2p_recon.basics.errors import InputError
from p2p_recon.basics.progress import Progress
from p2p_recon.scenario.units import SECOND_US

OWN_RAY_WAIT_S = 8
_POLL_S = 2


def can_grow() -> bool:
    """A Ray that this process started has no autoscaler."""
    node: Any = ray._private.worker.global_worker.node
    return not (node and node.is_head())


@contextmanager
def reserved(
    bundles: list[dict[str, float]], wait_us: int, progress: Progress
) -> Iterator[PlacementGroup]:
    """All of them or none. Leaving gives them back, which ends the actors that they hold."""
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
