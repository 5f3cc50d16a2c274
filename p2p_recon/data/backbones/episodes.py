"""What each step of pretraining sees."""

import math
import statistics
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from p2p_recon.core.arrays import Images, Integers
from p2p_recon.core.streams import Stream, derive_seed
from p2p_recon.scenario.data import Pretraining


class Episode(NamedTuple):
    images: Images
    """Class after class, each with its support and then its queries."""
    labels: Integers
    """Of each image, among all the classes that pretraining draws from."""
    support: int = 0
    queries: int = 0
    """Both are 0 in a shuffled batch."""


class Episodes:
    """With `quarter_turns`, each turn of a class is a class of its own."""

    def __init__(
        self, images: Images, labels: Integers, settings: Pretraining, *, quarter_turns: bool
    ) -> None:
        self._images, self._labels, self._settings = images, labels, settings
        self._rows_of = [
            np.flatnonzero(labels == each).tolist() for each in range(labels.max() + 1)
        ]
        self.turns = 4 if quarter_turns else 1
        self.classes = len(self._rows_of) * self.turns
        self.channels, self.side = images.shape[1:3]
        self.rng = Stream(settings.seed, "episodes")

    def draw(self, step: int) -> Episode:
        """Steps are drawn in order, or else `luck.draws` is put back first."""
        return self._batch(step, size) if (size := self._settings.batch) else self._episode()

    def _episode(self) -> Episode:
        """k-shot augmentation: each draws its own numbers of support and query examples."""
        settings, rng = self._settings, self.rng
        usual = max(2, statistics.median_low(map(len, self._rows_of)))
        choices = settings.max_shots - settings.min_shots + 1
        support = min(settings.min_shots + rng.below(choices), usual - 1)
        queries = min(settings.min_shots + rng.below(choices), usual - support)
        unused_classes, drawn, blocks = list(range(self.classes)), [], []
        for _ in range(min(settings.classes, self.classes)):
            drawn.append(rng.take(unused_classes))
            label, turns = divmod(drawn[-1], self.turns)
            rows = self._rows_of[label]
            unused_rows = rows * math.ceil((support + queries) / len(rows))  # A tiny class repeats.
            chosen = [rng.take(unused_rows) for _ in range(support + queries)]
            blocks.append(np.rot90(self._images[chosen], turns, axes=(2, 3)))
        labels = np.repeat(drawn, support + queries)
        return Episode(np.concatenate(blocks), labels, support, queries)

    def _batch(self, step: int, size: int) -> Episode:
        count = len(self._images) * self.turns
        epoch, place = divmod(step, max(1, count // size))
        order = _shuffled(count, derive_seed(self._settings.seed, "epoch", epoch))
        rows, turns = np.divmod(order[place * size : (place + 1) * size], self.turns)
        images = self._images[rows]
        for turn in range(1, self.turns):
            images[turns == turn] = np.rot90(images[turns == turn], turn, axes=(2, 3))
        return Episode(images, self._labels[rows] * self.turns + turns)


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int) -> Integers:
    return np.random.default_rng(seed).permutation(count)
