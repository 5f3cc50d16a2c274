"""A class's variance, carried as a mean of squares behind its mean.

Both are then plain means, so every protocol merges, patches and encodes them with no more code.
"""

from typing import NamedTuple, Self

import numpy as np

from p2p_recon.basics.arrays import Floats


class Moments(NamedTuple):
    centre: Floats
    """Squares are taken about it, or a small variance far from 0 would be lost in rounding."""
    scale: float
    """Brings them to the size of the means, with which they share a codec's range."""

    @classmethod
    def fit(cls, examples: Floats) -> Self:
        centre = examples.mean(axis=0, dtype=np.float64)
        return cls(centre, float(examples.std(axis=0, dtype=np.float64).max()) or 1.0)

    def __call__(self, embeddings: Floats) -> Floats:
        squares = np.square(embeddings - self.centre) / self.scale
        return np.hstack([embeddings, squares], dtype=np.float32)

    def split(self, vectors: Floats) -> tuple[Floats, Floats]:
        """The means, and the variances with n as the divisor."""
        means, squares = np.split(vectors, 2, axis=-1)
        return means, np.maximum(0, self.scale * squares - np.square(means - self.centre))
