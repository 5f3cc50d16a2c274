"""What each client's peer is given at its missions."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from p2p_recon.basics.arrays import Ids, Integers
from p2p_recon.basics.errors import InputError
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.domains.course import Task
from p2p_recon.gossip.screening import MAX_MAGNITUDE
from p2p_recon.planning.plan import Plan


class Sighting(NamedTuple):
    """A mission before it is embedded."""

    time_us: int
    classes: Integers
    ids: Ids
    inputs: NDArray[Any]
    """Its images, its vectors, or the numbers of its rows."""

    task: Task | None = None


Sightings: TypeAlias = dict[int, list[Sighting]]
"""By client, in order of time."""


def sightings_of(plan: Plan, dataset: Dataset, inputs: NDArray[Any]) -> Sightings:
    """`inputs` has what stands for each row."""
    sightings: Sightings = {}
    for time_us, client, rows, task in plan.missions:
        seen = Sighting(time_us, dataset.labels[rows], dataset.ids[rows], inputs[rows], task)
        sightings.setdefault(client, []).append(seen)
    return sightings


def check_range(sightings: Sightings, codec: str) -> None:
    """Noise can take vectors beyond what the embeddings themselves were checked for."""
    seen = (each.inputs for own in sightings.values() for each in own)
    largest = max((float(np.abs(vectors).max(initial=0)) for vectors in seen), default=0)
    if not largest <= (float(np.finfo(np.float16).max) if codec == "float16" else MAX_MAGNITUDE):
        cause = f"{codec} can't carry vectors that reach {largest:.3g} with their noise"
        raise InputError(cause, key="gossip.codec")
