"""A projection to fewer dimensions, fitted on the base classes before anyone is deployed."""

from typing import NamedTuple, Self

import numpy as np

from p2p_recon.basics.arrays import Floats


class Projection(NamedTuple):
    centre: Floats
    axes: Floats
    """Orthonormal rows, so that distances along them are kept."""

    @classmethod
    def fit(cls, examples: Floats, dimension: int) -> Self:
        """The directions in which the examples vary most: their principal components."""
        import scipy.linalg  # Actors only apply a projection, and start sooner without this.

        centre = examples.mean(axis=0, dtype=np.float64)
        centred, given = examples - centre, examples.shape[1]
        largest = [given - dimension, given - 1]
        axes = scipy.linalg.eigh(centred.T @ centred, subset_by_index=largest)[1].T[::-1]
        # LAPACK may give either sign.
        signs = np.sign(axes[np.arange(dimension), np.abs(axes).argmax(axis=1)])
        return cls(centre, np.ascontiguousarray(axes * signs[:, None]))

    def __call__(self, embeddings: Floats) -> Floats:
        projected: Floats = ((embeddings - self.centre) @ self.axes.T).astype(np.float32)
        return projected
