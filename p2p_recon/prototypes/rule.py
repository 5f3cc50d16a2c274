"""What a head makes of one table, in a form that can be stored and put to new queries."""

from typing import NamedTuple, Self

import numpy as np

from p2p_recon.basics.arrays import Floats, Integers


class Rule(NamedTuple):
    """The answer is the class of the row with the highest score. A class may have several."""

    classes: Integers
    weights: Floats
    """Of a query less the centre; and if they are twice as long, then of its squares."""

    biases: Floats
    centre: Floats

    @classmethod
    def linear(cls, classes: Integers, means: Floats, weights: Floats, centre: Floats) -> Self:
        """Linear discriminants, from centred means and those times an inverse covariance."""
        return cls(classes, weights, -(weights * means).sum(axis=1) / 2, centre)

    def scores(self, queries: Floats) -> Floats:
        centred = queries - self.centre
        if self.weights.shape[1] > centred.shape[1]:
            centred = np.hstack([centred, np.square(centred)])
        return centred @ self.weights.T + self.biases


def nearest_distances(queries: Floats, means: Floats) -> Floats:
    centre = means.mean(axis=0, dtype=np.float64)
    queries, means = queries - centre, means - centre
    nearest = (np.square(means).sum(axis=1) - 2 * queries @ means.T).min(axis=1)
    distances: Floats = np.sqrt(np.maximum(0, nearest + np.square(queries).sum(axis=1)))
    return distances
