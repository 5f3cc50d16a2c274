"""The test set, and the accuracy of a predictor on it."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from p2p_recon.arrays import Floats, Integers
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.prototypes.nearest_mean import Predictor, Queries

Marks: TypeAlias = NDArray[np.bool_]
"""For each test example, whether it was classified rightly."""


class Score(NamedTuple):
    """Accuracy on base and on field classes; NaN where there is nothing to test."""

    base: float
    field: float

    @property
    def accuracy(self) -> float:
        parts = [part for part in self if not np.isnan(part)]
        return sum(parts) / len(parts) if parts else np.nan


class Exam:
    def __init__(
        self, embeddings: Floats, labels: Integers, base: Prototypes, first_seen_us: Floats
    ) -> None:
        """`first_seen_us` tells when anyone first sees each field class: infinity for never."""
        self._queries = Queries(embeddings, base)
        self._labels = labels
        self._is_base = labels >= len(first_seen_us)
        self._due_us = np.full(len(labels), np.inf)
        self._due_us[~self._is_base] = first_seen_us[labels[~self._is_base]]

    def score(self, predictor: Predictor, time_us: int) -> Score:
        return self.score_marks(self.mark(predictor), time_us)

    def mark(self, predictor: Predictor) -> Marks:
        is_right: Marks = predictor(self._queries) == self._labels
        return is_right

    def score_marks(self, is_right: Marks, time_us: int) -> Score:
        """Over the base classes, and the field classes that anyone has seen by this time."""
        base, field = is_right[self._is_base], is_right[self._due_us <= time_us]
        return Score(*(float(part.mean()) if len(part) else np.nan for part in (base, field)))
