"""The numbers from which a run's memory is estimated."""

from typing import Any, NamedTuple

from p2p_recon.core.dataset import Dataset


class RunSize(NamedTuple):
    """This says how large a run will be, before it is planned."""

    scenario: Any
    dataset: Dataset
    clients: int
    links: float
    """A two-way link counts once."""
    observations: float
    classes: float
    """This is the number of rows in a client's table at the end."""
    dimension: int
    vector_bytes: int
    examples_a_batch: int
    repeats: float = 0
    """A stream that outlasts its data has so many sightings beyond `observations`."""

    @property
    def table_bytes(self) -> float:
        return 8 * self.classes * self.dimension

    @property
    def is_cut_short(self) -> bool:
        """Say whether clients may end with unequal tables. Equal ones are held once."""
        return self.scenario.runtime.until_us is not None or self.scenario.gossip.budget is not None
