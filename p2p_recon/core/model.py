"""A model as plain arrays, which learners hold and send, and which a run stores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from p2p_recon.core.arrays import Arrays, Floats, Integers
from p2p_recon.core.codec import Codecs
from p2p_recon.core.streams import digest


@dataclass(frozen=True, eq=False)
class Model:
    """A model is a linear head and the layers under it, as arrays that can be sent and averaged."""

    weights: Arrays
    """These are the tensors of the layers under the head, and of any other part, by name."""
    classes: Integers
    """These are the classes that the head has a row for, in rising order."""
    head: Floats
    """Each class's row holds its weights and then its bias."""
    counts: Integers
    """This counts the observations of each class that the model was trained on."""

    @cached_property
    def key(self) -> bytes:
        return digest(self.weights | {"classes": self.classes, "head": self.head}).encode()

    def logits(self, features: Floats) -> Floats:
        return features @ self.head[:, :-1].T + self.head[:, -1]

    def with_classes(self, labels: Integers) -> Self:
        """Return a model that also has these classes. Each new class gets a row of zeros."""
        classes = np.union1d(self.classes, labels)
        head = np.zeros((len(classes), self.head.shape[1]), dtype=np.float32)
        counts, old = np.zeros(len(classes), dtype=np.int64), classes.searchsorted(self.classes)
        head[old], counts[old] = self.head, self.counts
        return replace(self, classes=classes, head=head, counts=counts)

    def pack(self, codecs: Codecs) -> tuple[list[int], list[int], list[bytes]]:
        """Return the classes, counts and encoded tensors, in order of name with the head last."""
        tensors = [*(self.weights[name] for name in self.learnt), self.head]
        packed = [codecs[tensor.size].encode(tensor) for tensor in tensors]
        return self.classes.tolist(), self.counts.tolist(), packed

    def unpack(self, packed: Sequence[Any], codecs: Codecs) -> Self:
        """Return the packed model, which has the same layers as this one."""
        classes, counts, tensors = packed
        shapes = [self.weights[name].shape for name in self.learnt]
        shapes.append((len(classes), self.head.shape[1]))
        *arrays, head = (
            codecs[int(np.prod(shape))].decode(tensor).reshape(shape)
            for shape, tensor in zip(shapes, tensors, strict=True)
        )
        weights = self.weights | dict(zip(self.learnt, arrays, strict=True))
        return type(self)(weights, np.array(classes, np.int64), head, np.array(counts, np.int64))

    @property
    def learnt(self) -> list[str]:
        """List the names of the tensors that travel: all but batch norm's counters."""
        return sorted(name for name, array in self.weights.items() if array.dtype.kind == "f")
