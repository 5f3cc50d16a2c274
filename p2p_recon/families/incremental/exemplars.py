"""The labelled images that iCaRL keeps for replay."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from p2p_recon.core.arrays import Ids, Images, Integers
from p2p_recon.core.messages import Number, within
from p2p_recon.core.peer import PeerSetup
from p2p_recon.core.streams import derive_seed


class Exemplar(NamedTuple):
    label: Number
    id: Annotated[int, within(0, 2**64 - 1)]
    pixels: bytes

    def is_consistent(self, setup: PeerSetup) -> bool:
        classes = max(setup.classes, setup.learner.model.classes.max(initial=0) + 1)
        shape = setup.learner.setup.prepared.input_shape
        return bool(self.label < classes and len(self.pixels) == math.prod(shape))


def exemplars_of(labels: Integers, ids: Ids, images: Images) -> list[Exemplar]:
    return list(map(Exemplar, labels.tolist(), ids.tolist(), map(np.ndarray.tobytes, images)))


def as_examples(exemplars: Sequence[Exemplar], shape: Sequence[int]) -> tuple[Images, Integers]:
    pixels = np.frombuffer(b"".join(each.pixels for each in exemplars), np.uint8)
    return pixels.reshape(-1, *shape), np.array([each.label for each in exemplars], np.int64)


@dataclass(frozen=True, eq=False)
class ExemplarMemory:
    """This is iCaRL's immutable memory of images, with an equal number of each class.

    A class keeps the images whose ids have the lowest hashes. So peers that have been given the
    same images keep the same ones, in any order, and no message need say which to drop.
    """

    size: int = 0
    seed: int = 0
    kept: tuple[Exemplar, ...] = ()

    def plus(self, offered: Iterable[Sequence[Any]]) -> Self:
        by_class: dict[int, dict[int, Exemplar]] = {}
        for each in map(Exemplar._make, (*self.kept, *offered) if self.size else ()):
            by_class.setdefault(each.label, {})[each.id] = each
        share = max(1, self.size // max(1, len(by_class)))
        kept = (
            of_class[example]
            for _, of_class in sorted(by_class.items())
            for example in sorted(of_class, key=lambda each: derive_seed(self.seed, each))[:share]
        )
        return replace(self, kept=tuple(kept))

    def beyond(self, other: Self) -> list[Exemplar]:
        theirs = {each[:2] for each in other.kept}
        return [each for each in self.kept if each[:2] not in theirs]
