"""Embeddings for the benchmarks: a Gaussian blob for each class, overlapping as real ones do."""

from pathlib import Path

import numpy as np


def write_blobs(path: Path, classes: int, rows: int, dimension: int) -> Path:
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((classes, 1, dimension), dtype=np.float32)
    embeddings = rng.standard_normal((classes, rows, dimension), dtype=np.float32)
    embeddings += centres * 1.2 / dimension**0.25
    labels = np.repeat(np.arange(classes), rows)
    np.savez(path, embeddings=embeddings.reshape(-1, dimension), labels=labels)
    return path
