"""iCaRL's memory of images: an equal number of each class, drawn at random.

The draw is by a hash of each image's id, and a class keeps its lowest. So peers that have been
given the same images keep the same ones, in any order, and no message need say which to drop.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from p2p_recon.basics.arrays import Ids, Images, Integers
from p2p_recon.basics.streams import derive_seed


class Exemplar(NamedTuple):
    label: int
    id: int
    pixels: bytes


def exemplars_of(labels: Integers, ids: Ids, images: Images) -> list[Exemplar]:
    return list(map(Exemplar, labels.tolist(), ids.tolist(), map(np.ndarray.tobytes, images)))


def as_examples(exemplars: Sequence[Exemplar], shape: Sequence[int]) -> tuple[Images, Integers]:
    pixels = np.frombuffer(b"".join(each.pixels for each in exemplars), np.uint8)
    return pixels.reshape(-1, *shape), np.array([each.label for each in exemplars], np.int64)


class Memory:
    """It never changes."""

    def __init__(self, size: int, seed: int, offered: Iterable[Sequence[Any]] = ()) -> None:
        self._size, self._seed = size, seed
        by_class: dict[int, dict[int, Exemplar]] = {}
        for each in map(Exemplar._make, offered if size else ()):
            by_class.setdefault(each.label, {})[each.id] = each
        share = max(1, size // max(1, len(by_class)))
        self._kept = {
            (label, example): of_class[example]
            for label, of_class in sorted(by_class.items())
            for example in sorted(of_class, key=lambda each: derive_seed(seed, each))[:share]
        }

    def plus(self, offered: Iterable[Sequence[Any]]) -> "Memory":
        return Memory(self._size, self._seed, [*self, *offered])

    def beyond(self, other: "Memory") -> list[Exemplar]:
        return [each for key, each in self._kept.items() if key not in other._kept]

    def __iter__(self) -> Iterator[Exemplar]:
        return iter(self._kept.values())
