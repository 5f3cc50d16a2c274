"""Covariances within classes, shrunk towards a sphere since there are few examples a dimension."""

import numpy as np

from p2p_recon.basics.arrays import Floats, Integers
from p2p_recon.prototypes.means import Prototypes

LEAST_SHRINKAGE = 0.2
WHITE_VARIANCE = 0.5
"""So that a negative squared distance is a Gaussian's log density."""
_BLOCK_ROWS = 4096


def shrinkage(dimension: int, freedom: int) -> float:
    """The sphere's share. It counts for as many examples as there are dimensions."""
    return max(LEAST_SHRINKAGE, dimension / (dimension + freedom))


def whitening(examples: Floats, labels: Integers) -> Floats | None:
    """It gives classes `WHITE_VARIANCE` in every direction. None if no class has a spread."""
    table, dimension = Prototypes.of_examples(labels, examples), examples.shape[1]
    rows, scatter = table.classes.searchsorted(labels), np.zeros((dimension, dimension))
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        offsets = examples[block] - table.means[rows[block]]
        scatter += offsets.T @ offsets
    if not scatter.any():
        return None
    freedom = len(labels) - len(table.classes)
    variances, axes = np.linalg.eigh(scatter / freedom)
    share = shrinkage(dimension, freedom)
    variances = (1 - share) * variances + share * variances.mean()
    return np.asarray(axes * np.sqrt(WHITE_VARIANCE / variances), dtype=np.float32)


def shrunk_solve(offsets: Floats, freedom: int, variance: float, vectors: Floats) -> Floats:
    """Each vector times the inverse of the offsets' covariance, shrunk towards this variance."""
    if not freedom:
        return vectors / variance
    count, dimension = offsets.shape
    share = shrinkage(dimension, freedom)
    sphere, rows = share * variance, offsets * ((1 - share) / freedom) ** 0.5
    if count >= dimension:
        return np.linalg.solve(rows.T @ rows + sphere * np.eye(dimension), vectors.T).T
    inner = np.linalg.solve(rows @ rows.T + sphere * np.eye(count), rows @ vectors.T)
    solved: Floats = (vectors - inner.T @ rows) / sphere  # Woodbury's identity.
    return solved
