"""What each client's peer is given at its missions."""

from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from p2p_recon.basics.arrays import Ids, Integers
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.domains.course import Task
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
