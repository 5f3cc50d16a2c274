"""A client's examples of one domain, which it keeps until the next comes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from p2p_recon.basics.arrays import Integers
from p2p_recon.data.domains.course import Task
from p2p_recon.gradient.domains.decoys import decoys_of


@dataclass(frozen=True, eq=False)
class Work:
    task: Task
    inputs: NDArray[Any]
    labels: Integers
    seed: int

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def decoys(self) -> NDArray[Any]:
        return decoys_of(self.inputs, self.seed)

    def state(self) -> list[Any]:
        inputs = self.inputs.tobytes(), self.inputs.dtype.str, self.inputs.shape
        return [self.task, inputs, self.labels.tolist(), self.seed]

    @classmethod
    def restored(cls, state: list[Any]) -> Self:
        (stage, domain, active), (content, kind, shape), labels, seed = state
        inputs = np.frombuffer(content, kind).reshape(shape)
        return cls(Task(stage, domain, tuple(active)), inputs, np.array(labels, np.int64), seed)
