"""What a family does on a real device, which has no data set, plan or list of classes."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats, Ids, Integers
from p2p_recon.core.classifier import Prediction
from p2p_recon.core.learner import BaseLearner
from p2p_recon.core.peer import Peer
from p2p_recon.core.workload import Mission

CLASSES = 2**53
"""A class is a hash of its label, below this number."""


class Examples(NamedTuple):
    ids: Ids
    vectors: Floats
    """Each example has a row of float32, which the learner gets as its embedding."""


def content_ids(rows: NDArray[Any]) -> Ids:
    """Hash each row, so that an example has the same id on every node."""
    # Adding zero makes -0.0 the same as 0.0.
    digests = (hashlib.blake2b((row + 0).tobytes(), digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<u8")


class OnDevice(ABC):
    """This makes a node's learner and peer, reads its inputs, and answers from what it knows."""

    settings: Mapping[str, Any]
    """These are plain values by key. A folder or a record opens only with the same ones."""
    shared_settings: Mapping[str, Any]
    """Nodes that differ in one of these are kept apart. The width is checked by itself."""
    width: int | None = None
    """This is the length of a vector, if the scenario fixes it."""

    def class_of(self, label: str) -> int:
        """Return the class that a label has on every node, or raise InputError."""
        return int.from_bytes(hashlib.blake2b(label.encode(), digest_size=8).digest()) % CLASSES

    @abstractmethod
    def read(self, inputs: Any, width: int | None) -> Examples:
        """Read and embed a user's inputs, or raise InputError. Several threads may call this."""

    @abstractmethod
    def start(self, address: int, width: int) -> tuple[BaseLearner, Peer]:
        """Make a learner and a peer that know nothing. Equal arguments give equal ones."""

    def mission(self, classes: Integers, examples: Examples, time_us: int) -> Mission:
        """Return what the learner is given of some examples."""
        return Mission(classes, examples.ids, examples.vectors, time_us=time_us)

    @abstractmethod
    def check_can_retract(self) -> None:
        """Raise InputError, by key, if the learner or the protocol can't take examples back."""

    def counts(self, learner: BaseLearner, peer: Peer) -> dict[int, int]:
        """Return the number of examples of each class that has any."""
        known = learner.knowledge_of(peer)
        pairs = zip(known.classes.tolist(), known.counts.tolist(), strict=True)
        return {number: count for number, count in pairs if count}

    @abstractmethod
    def predict(
        self,
        learner: BaseLearner,
        peer: Peer,
        vectors: Floats,
        labels: Mapping[int, str],
        unknown: float | str | None,
    ) -> list[Prediction]:
        """Answer as `Result.predict` does, among the classes in `labels`, which isn't empty."""
