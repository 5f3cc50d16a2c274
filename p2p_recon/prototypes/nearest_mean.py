"""Classification by the nearest prototype, base and field classes competing."""

import numpy as np
import xxhash

from p2p_recon.basics.arrays import Floats, Integers
from p2p_recon.prototypes.incremental import IncrementalNearest
from p2p_recon.prototypes.means import Prototypes, centre_of

UNKNOWN = -1
MAX_REMEMBERED_BYTES = 128_000_000
_WORTH_REMEMBERING = 256
"""Below this dimension, a prototype's scores are quicker to work out than to look up."""
_MOST_PREPARED, _MANY_CLASSES = 1_000, 100
_BLOCK_ROWS = 512  # Keeps a block of distances in the processor's cache.


class NearestMean:
    """Embeddings to classify. Base prototypes never change, so their part is worked out once."""

    def __init__(self, embeddings: Floats, base: Prototypes, changes_little: bool = False) -> None:
        """`changes_little` says that most tables will differ in few rows from an earlier one."""
        # Centring keeps float32 accurate for embeddings that lie far from the origin.
        self._centre = centre_of(embeddings)
        self._embeddings = (embeddings - self._centre).astype(np.float32)
        self._remembered: dict[bytes, Floats] = {}
        self._changes_little = changes_little
        self._incremental: IncrementalNearest | None = None
        self._base_means = base.means
        self._base_classes, self._base_scores = self._nearest(base)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_remembered": {}, "_incremental": None}

    def classify(self, field: Prototypes) -> Integers:
        if self._changes_little and len(field.classes) >= _MANY_CLASSES:
            self._incremental = self._incremental or IncrementalNearest(self._embeddings)
            classes, scores = self._incremental(field.classes, self._centred(field.means))
        else:
            classes, scores = self._nearest(field)
        return np.where(scores > self._base_scores, classes, self._base_classes)

    def logits(self, field: Prototypes) -> Floats:
        """Negative squared distances, base classes first, less a number that each row shares."""
        means = self._centred(np.concatenate([self._base_means, field.means]))
        is_wide = len(means) and means.shape[1] >= _WORTH_REMEMBERING
        products = np.stack(self._products(means)).T if is_wide else self._embeddings @ means.T
        logits: Floats = 2 * products - np.square(means).sum(axis=1)
        return logits

    def gains_by_preparing(self, rows: int) -> bool:
        return len(self._centre) >= _WORTH_REMEMBERING and 0 < rows <= _MOST_PREPARED

    def prepare(self, means: Floats) -> None:
        """Read the queries once for the new means of a few tables, and not once for each."""
        self._products(self._centred(means))

    def _centred(self, means: Floats) -> Floats:
        centred: Floats = (means - self._centre).astype(np.float32, order="C")
        return centred

    def _nearest(self, prototypes: Prototypes) -> tuple[Integers, Floats]:
        """Each query's nearest class, and a score that rises as the distance to it falls."""
        classes = np.full(len(self._embeddings), UNKNOWN)
        scores = np.full(len(self._embeddings), -np.inf, dtype=np.float32)
        if not len(prototypes.classes):
            return classes, scores
        means = self._centred(prototypes.means)
        half_norms = np.square(means).sum(axis=1) / 2
        is_wide = means.shape[1] >= _WORTH_REMEMBERING
        products = np.stack(self._products(means)).T if is_wide else None
        for start in range(0, len(classes), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            block = self._embeddings[rows] @ means.T if products is None else products[rows]
            block = np.subtract(block, half_norms, order="C")
            best = block.argmax(axis=1)
            classes[rows] = prototypes.classes[best]
            scores[rows] = block[np.arange(len(best)), best]
        return classes, scores

    def _products(self, means: Floats) -> list[Floats]:
        """Of each query with each mean. Clients that hold the same prototype share them."""
        if len(self._remembered) * 4 * len(self._embeddings) > MAX_REMEMBERED_BYTES:
            self._remembered = {}
        remembered, keys = self._remembered, list(map(xxhash.xxh3_128_digest, means))
        row_of = {key: row for row, key in enumerate(keys) if key not in remembered}
        if new := list(row_of.values()):
            # One row alone would go to another BLAS routine, whose last bits differ.
            products = means[[*new, new[0]]] @ self._embeddings.T
            remembered.update(zip(row_of, products, strict=False))
        return [remembered[key] for key in keys]
