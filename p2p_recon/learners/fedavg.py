"""A client's examples of one domain, which it keeps until the next comes.

Every other method is this one with some of its steps changed.

A new model starts from the latest, as pFedDIL's starts from a match. From random weights it would
be no upper bound, since a short stage can't learn a hard domain.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from p2p_recon.core.arrays import Floats, Images, Integers
from p2p_recon.core.head import Queries
from p2p_recon.core.model import LOSSLESS, Model
from p2p_recon.core.peer import State
from p2p_recon.core.workload import Task
from p2p_recon.data.backbones.device import seeded_torch
from p2p_recon.data.backbones.networks import as_input, load_weights, weights_of
from p2p_recon.learners.decoys import decoys_of
from p2p_recon.learners.training import InitialModel, TrainingJob, features_of, steps_in, train
from p2p_recon.scenario.schema import LearnerSettings


@dataclass(frozen=True, eq=False)
class TaskData:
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


LONGEST_GRADIENT = 5.0
_PARTS = "parts."


class FedAvg:
    usual_rate: ClassVar[float] = 0.01
    """Both are tuned on the digits: see benchmarks/tuning."""
    usual_strength: ClassVar[float] = 0.0

    def __init__(self, settings: LearnerSettings, initial_model: InitialModel) -> None:
        self.settings, self.initial_model = settings, initial_model
        self.strength = self.usual_strength if settings.strength is None else settings.strength
        self.initial = initial_model.model
        self.width = self.initial.head.shape[1] - 1
        self.initial = self.with_parts(self.initial, self._new_parts())
        self.pool: dict[int, Model] = {}
        """By identity. Clients average the models that have the same one."""
        self.identity = 0
        """Of the model that is being trained."""
        self.is_carried_over = False
        """If that model had another identity, no average from before this task may replace it."""
        self.earlier: dict[int, Model] = {}
        """What a method keeps of the pool as it was when the task came."""

    @property
    def model(self) -> Model:
        return self.pool.get(self.identity, self.initial)

    def begin(self, work: TaskData) -> bool:
        """Choose the model for a task that has just come. False leaves the task out."""
        return True

    def adopt(self, model: Model) -> None:
        self.pool[self.identity] = model

    def learn(self, work: TaskData, seed: int, progress: float) -> Model:
        """One round's training. The rate falls along a cosine as `progress` goes from 0 to 1."""
        rate = (self.settings.learning_rate or self.usual_rate) * (1 + math.cos(math.pi * progress))
        steps = steps_in(self.settings.epochs or 1, len(work), self.settings)
        job = TrainingJob(work.inputs, work.labels, steps, seed, rate=rate / 2)
        return self.train(work, job._replace(longest_gradient=LONGEST_GRADIENT))

    def train(self, work: TaskData, job: TrainingJob) -> Model:
        return train(self.model, job, self.settings, self.initial_model)

    def finish(self, work: TaskData) -> None:
        """The task's last average has come."""

    def logits(self, queries: Queries) -> Floats:
        return self.model.logits(self.features(self.model, queries))

    def features(self, model: Model, queries: Queries) -> Floats:
        inputs = cast(Images, queries.inputs)
        return queries.remembered(model.key, lambda: features_of(model, inputs, self.initial_model))

    def some_decoys(self, work: TaskData, rows: Integers) -> torch.Tensor:
        """Half as many as the batch has, which trains nearly as well for less work."""
        return as_input(work.decoys[rows[: (len(rows) + 1) // 2]], self.initial_model.device)

    def parts(self) -> nn.ModuleDict:
        """Any other networks that travel with the model."""
        return nn.ModuleDict()

    def _new_parts(self) -> nn.ModuleDict:
        with seeded_torch(self.initial_model.backbone.pretraining.seed, "cpu"):
            return self.parts()

    def parts_of(self, model: Model) -> nn.ModuleDict:
        load_weights(parts := self._new_parts(), model.weights, _PARTS)
        return parts.to(self.initial_model.device)

    def with_parts(self, model: Model, parts: nn.ModuleDict) -> Model:
        return replace(model, weights=model.weights | weights_of(parts, _PARTS))

    def state(self) -> State:
        return {
            "identity": [self.identity, self.is_carried_over],
            "pool": packed(self.pool),
            "earlier": packed(self.earlier),
        }

    def restore(self, state: State) -> None:
        self.identity, self.is_carried_over = state["identity"]
        self.pool, self.earlier = (unpacked(state[at], self.initial) for at in ("pool", "earlier"))


def packed(models: dict[int, Model]) -> list[Any]:
    return [(identity, model.pack(LOSSLESS)) for identity, model in models.items()]


def unpacked(state: list[Any], like: Model) -> dict[int, Model]:
    return {identity: like.unpack(model, LOSSLESS) for identity, model in state}


class FedProx(FedAvg):
    usual_strength = 0.1

    def train(self, work: TaskData, job: TrainingJob) -> Model:
        return super().train(work, job._replace(pulls=[(self.strength / 2, self.model)]))


class SourceOnly(FedAvg):
    usual_rate = 0.03

    def begin(self, work: TaskData) -> bool:
        return work.task.stage == 0


class Disjoint(FedAvg):
    usual_rate = 0.03

    def begin(self, work: TaskData) -> bool:
        latest, self.identity = self.model, work.task.domain
        self.pool.setdefault(self.identity, latest)
        return True

    def logits(self, queries: Queries) -> Floats:
        """A domain that it hasn't met goes to the latest model."""
        logits = super().logits(queries)
        for domain, model in self.pool.items():
            rows = np.flatnonzero(queries.domains == domain)
            logits[rows] = model.logits(self.features(self.front_for(model), queries)[rows])
        return logits

    def front_for(self, model: Model) -> Model:
        """The model whose layers come before this one's head."""
        return model


class Sharing(Disjoint):
    usual_rate = 0.1

    def begin(self, work: TaskData) -> bool:
        front, self.identity = self.model, work.task.domain
        self.adopt(replace(front, head=self.model.head))
        return True

    def front_for(self, model: Model) -> Model:
        return self.model
