"""From an embedding to the vector that peers average and send."""

from typing import NamedTuple

from p2p_recon.basics.arrays import Floats
from p2p_recon.prototypes.moments import Moments
from p2p_recon.prototypes.projection import Projection


class Space(NamedTuple):
    projection: Projection | None = None
    moments: Moments | None = None

    def __call__(self, embeddings: Floats) -> Floats:
        vectors = embeddings if self.projection is None else self.projection(embeddings)
        return vectors if self.moments is None else self.moments(vectors)

    def dimension(self, width: int) -> int:
        """Of the prototype in a vector of this width."""
        return width if self.moments is None else width // 2
