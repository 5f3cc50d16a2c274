"""Shares of Ray's CPUs and GPUs: choosing them, reserving them, and keeping to them.

Shares are checked and reserved first, since Ray would wait for ever for what doesn't fit.
"""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from p2p_recon.core.errors import InputError
from p2p_recon.core.machine import environment
from p2p_recon.core.progress import Progress
from p2p_recon.core.units import SECOND_US, counted
from p2p_recon.engine.ray.internals import can_grow

_GRAINS = 10_000
"""Ray counts resources in ten-thousandths."""
MOST_CPU, LEAST_GPU = 0.25, 1 / _GRAINS
_LEAST_USEFUL = 0.1
"""Less of a GPU than this has too little memory to be worth sharing out."""
OWN_RAY_WAIT_S = 8
_SETTLING_S = _POLL_S = 2


def cpu_share(actors: int, cpus: float) -> float:
    """Return a share so small that all actors together reserve at most half of the CPUs."""
    grains = math.floor(min(MOST_CPU, cpus / 2 / actors) * _GRAINS)
    if not grains:
        cause = f"{actors} actors don't fit on Ray's {cpus:g} CPUs"
        raise InputError(cause, key="runtime.actors")
    return grains / _GRAINS


def gpu_share(asked: float, actors: int) -> float:
    """Round a share that the scenario gives to Ray's precision, or refuse it if it can't fit."""
    gpus, grains = cluster_gpus(), math.floor(round(asked * _GRAINS, 6))
    if not gpus:
        cause = f"is {asked}, but Ray has no GPU; use auto or 0"
    elif not grains:
        cause = f"is {asked}, below Ray's least share of {LEAST_GPU}"
    elif grains / _GRAINS > (largest := equal_share(actors, gpus, gpus)):
        cause = (
            f"{actors} actors of {asked} don't fit on {counted(gpus, 'GPU')}: a fraction "
            f"can't span GPUs, so there is room for {gpus * (_GRAINS // grains)}. "
            f"Use auto, at most {largest}, or fewer runtime.actors"
        )
    else:
        return grains / _GRAINS
    raise InputError(cause, key="clients.gpu_fraction")


def equal_share(holders: int, free: float, gpus: int) -> float:
    """Return the largest share that all are sure to get, given that none can span two GPUs."""
    whole, rest = divmod(round(free * _GRAINS), _GRAINS)
    if rest < _LEAST_USEFUL * _GRAINS:
        return _GRAINS // math.ceil(holders / whole) / _GRAINS if whole else 0.0
    # Ray tells only the sum of what is free, so each GPU may have a piece that is just too small.
    return round(free * _GRAINS) // (holders + gpus - 1) / _GRAINS


def cluster_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


def cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def free_gpus() -> float:
    """Count the GPUs that no work holds. Ray takes a moment to count those just given back."""
    total, deadline = cluster_gpus(), time.monotonic() + _SETTLING_S
    while (free := ray.available_resources().get("GPU", 0)) < total and time.monotonic() < deadline:
        time.sleep(0.05)
    return float(free)


def free_share(holders: int, free: float, progress: Progress) -> float:
    """Divide the free GPUs equally. If other work leaves no room, say so and return 0."""
    share = equal_share(holders, free, cluster_gpus())
    if cluster_gpus() and not share:
        progress.note(
            "Note: other work holds Ray's GPUs, so clients compute on the CPU. To wait for a GPU, "
            "give clients.gpu_fraction a number"
        )
    return share


def only_reserved_gpus() -> AbstractContextManager[None]:
    """Hide all GPUs from a task or an actor that reserved none, as Ray leaves them in view."""
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    return environment({} if ray.get_gpu_ids() else hidden)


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
    return {name: round(sum(each.get(name, 0) for each in bundles), 4) for name in ("CPU", "GPU")}


def _no_room(bundles: list[dict[str, float]], wait_s: float) -> InputError:
    needs, free, totals = _needs(bundles), ray.available_resources(), ray.cluster_resources()
    lacking = "CPU" if not needs["GPU"] or free.get("CPU", 0) < needs["CPU"] else "GPU"
    cause = f"Ray could not place {needs['CPU']:g} CPU and {needs['GPU']:g} GPU in {wait_s:g} s: "
    if totals.get(lacking):
        left = free.get(lacking, 0)
        cause += f"other work leaves {left:g} of its {totals[lacking]:g} {lacking}s free"
    else:
        cause += f"it has no {lacking}, and added no node"
    if can_grow():
        cause += ". runtime.cluster_wait sets how long to wait"
    return InputError(cause, key="runtime.actors" if lacking == "CPU" else "clients.gpu_fraction")
