"""How far an input is from all that a client knows, which decides whether it is unknown."""

from typing import NamedTuple

import numpy as np

from p2p_recon.core.arrays import Floats


def nearest_distances(queries: Floats, means: Floats) -> Floats:
    centre = means.mean(axis=0, dtype=np.float64)
    queries, means = queries - centre, means - centre
    nearest = (np.square(means).sum(axis=1) - 2 * queries @ means.T).min(axis=1)
    distances: Floats = np.sqrt(np.maximum(0, nearest + np.square(queries).sum(axis=1)))
    return distances


class Directions(NamedTuple):
    """These are unit vectors from a centre. An input that points along none of them is unknown."""

    centre: Floats
    units: Floats
    scales: Floats = np.ones(1)
    """Each feature is multiplied by its scale, after the centre is subtracted."""

    def distances(self, queries: Floats) -> Floats:
        """Return 1 less the cosine with the nearest direction."""
        centred = (queries - self.centre) * self.scales
        lengths = np.linalg.norm(centred, axis=1)
        found: Floats = 1 - (centred @ self.units.T).max(axis=1) / np.where(lengths, lengths, 1)
        return found
