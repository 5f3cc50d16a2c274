"""Each actor's share of the CPUs and GPUs. Ray would wait for ever for what doesn't fit."""

import math
from typing import Literal

from p2p_recon.basics.errors import InputError

_GRAINS = 10_000
"""Ray counts resources in ten-thousandths."""

MOST_CPU, LEAST_GPU = 0.25, 1 / _GRAINS


def cpu_share(actors: int, cpus: float) -> float:
    """Small enough that all actors together reserve at most half of the CPUs."""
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
