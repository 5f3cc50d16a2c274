"""A network and its linear head as plain arrays: what gradient methods hold, send and average.

The draw is by a hash of each image's id, and a class keeps its lowest. So peers that have been
given the same images keep the same ones, in any order, and no message need say which to drop.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_recon.core.arrays import Floats, Ids, Images, Integers
from p2p_recon.core.cache import Arrays, digest
from p2p_recon.core.codec import codec_of
from p2p_recon.core.streams import derive_seed
from p2p_recon.protocols import wire

LOSSLESS = "float32"


@dataclass(frozen=True, eq=False)
class Model:
    weights: Arrays
    """The backbone's, and those of any other part that a method sends."""
    classes: Integers
    """In rising order."""
    head: Floats
    """A row a class: its weights, then its bias."""
    counts: Integers
    """Of each class, the observations in missions that it was trained on."""

    @cached_property
    def key(self) -> bytes:
        return digest(self.weights | {"classes": self.classes, "head": self.head}).encode()

    def logits(self, features: Floats) -> Floats:
        return features @ self.head[:, :-1].T + self.head[:, -1]

    def with_classes(self, labels: Integers) -> Self:
        """A class that is new gets a row of zeros."""
        classes = np.union1d(self.classes, labels)
        head = np.zeros((len(classes), self.head.shape[1]), dtype=np.float32)
        counts, old = np.zeros(len(classes), dtype=np.int64), classes.searchsorted(self.classes)
        head[old], counts[old] = self.head, self.counts
        return replace(self, classes=classes, head=head, counts=counts)

    def pack(self, codec: str) -> tuple[list[int], list[int], list[bytes]]:
        """Each tensor is one vector to the codec, in the order of their names; the head is last."""
        tensors = [*(self.weights[name] for name in self._learnt), self.head]
        packed = [codec_of(codec, tensor.size).encode(tensor) for tensor in tensors]
        return self.classes.tolist(), self.counts.tolist(), packed

    def unpack(self, packed: Sequence[Any], codec: str) -> Self:
        """One that has the same layers as this."""
        classes, counts, tensors = packed
        shapes = [self.weights[name].shape for name in self._learnt]
        shapes.append((len(classes), self.head.shape[1]))
        *arrays, head = (
            codec_of(codec, int(np.prod(shape))).decode(tensor).reshape(shape)
            for shape, tensor in zip(shapes, tensors, strict=True)
        )
        weights = self.weights | dict(zip(self._learnt, arrays, strict=True))
        return type(self)(weights, np.array(classes, np.int64), head, np.array(counts, np.int64))

    def is_packed(self, packed: Any, codec: str, classes: int) -> bool:
        """Whether a message's field is a finite model with the same layers as this."""
        labels, counts = wire.rising_labels(classes), wire.array_of(wire.number)
        if not wire.fields(labels, counts, lambda _: True)(packed):
            return False
        sizes = [self.weights[name].size for name in self._learnt]
        sizes.append(len(packed[0]) * self.head.shape[1])
        tensors = wire.fields(*(wire.vectors(codec_of(codec, size)) for size in sizes))
        return 0 < len(packed[0]) == len(packed[1]) and tensors(packed[2])

    @property
    def _learnt(self) -> list[str]:
        """All but batch norm's counters, which nothing reads."""
        return sorted(name for name, array in self.weights.items() if array.dtype.kind == "f")


def weighted_mean(parts: Sequence[tuple[float, Model]]) -> Model:
    """Of models that have the same classes."""
    total, (_, first) = sum(weight for weight, _ in parts), parts[0]
    if len(parts) == 1:
        return first

    def mean(arrays: list[Floats]) -> Floats:
        terms = (
            np.float32(weight / total) * at for (weight, _), at in zip(parts, arrays, strict=True)
        )
        return reduce(operator.iadd, terms)

    weights = {name: mean([model.weights[name] for _, model in parts]) for name in first._learnt}
    return replace(first, weights=first.weights | weights, head=mean([at.head for _, at in parts]))


def average(updates: Sequence[Model], old: Model) -> Model:
    """The updates' plain mean. A row of the head is that of those that have it, or else the old."""
    classes = np.unique(np.concatenate([model.classes for model in (old, *updates)]))
    old, *whole = (model.with_classes(classes) for model in (old, *updates))
    holders = np.sum([np.isin(classes, model.classes) for model in updates], axis=0)[:, None]
    weights = {
        name: np.asarray(np.mean([model.weights[name] for model in updates], axis=0), array.dtype)
        for name, array in old.weights.items()
    }
    means = np.sum([model.head for model in whole], axis=0) / np.maximum(1, holders)
    head = np.where(holders > 0, means, old.head).astype(np.float32)
    return Model(weights, classes, head, old.counts + sum(model.counts for model in whole))


class Exemplar(NamedTuple):
    label: int
    id: int
    pixels: bytes


def exemplars_of(labels: Integers, ids: Ids, images: Images) -> list[Exemplar]:
    return list(map(Exemplar, labels.tolist(), ids.tolist(), map(np.ndarray.tobytes, images)))


def as_examples(exemplars: Sequence[Exemplar], shape: Sequence[int]) -> tuple[Images, Integers]:
    pixels = np.frombuffer(b"".join(each.pixels for each in exemplars), np.uint8)
    return pixels.reshape(-1, *shape), np.array([each.label for each in exemplars], np.int64)


class ExemplarMemory:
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

    def plus(self, offered: Iterable[Sequence[Any]]) -> "ExemplarMemory":
        return ExemplarMemory(self._size, self._seed, [*self, *offered])

    def beyond(self, other: "ExemplarMemory") -> list[Exemplar]:
        return [each for key, each in self._kept.items() if key not in other._kept]

    def __iter__(self) -> Iterator[Exemplar]:
        return iter(self._kept.values())
