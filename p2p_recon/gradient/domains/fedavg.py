"""FedAvg (McMahan et al., 2017): one model, trained on whatever domain has come.

Every other method is this one with some of its steps changed.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from torch import nn

from p2p_recon.basics.arrays import Floats, Images, Integers
from p2p_recon.embedding.device import seeded_torch
from p2p_recon.embedding.networks import as_input, load_weights, weights_of
from p2p_recon.gossip.peer import State
from p2p_recon.gradient.classifier import LOSSLESS, Classifier
from p2p_recon.gradient.domains.work import Work
from p2p_recon.gradient.outfit import Outfit
from p2p_recon.gradient.training import Lesson, features_of, steps_in, train
from p2p_recon.prototypes.exam import Queries
from p2p_recon.scenario.learner import Learner

LONGEST_GRADIENT = 5.0
_PARTS = "parts."


class FedAvg:
    usual_rate: ClassVar[float] = 0.01
    """Both are tuned on the digits: see benchmarks/tuning."""
    usual_strength: ClassVar[float] = 0.0

    def __init__(self, settings: Learner, outfit: Outfit) -> None:
        self.settings, self.outfit = settings, outfit
        self.strength = self.usual_strength if settings.strength is None else settings.strength
        self.initial = outfit.model
        self.width = self.initial.head.shape[1] - 1
        self.initial = self.with_parts(self.initial, self._new_parts())
        self.pool: dict[int, Classifier] = {}
        """By identity. Clients average the models that have the same one."""
        self.identity = 0
        """Of the model that is being trained."""
        self.is_carried_over = False
        """If that model had another identity, no average from before this task may replace it."""
        self.earlier: dict[int, Classifier] = {}
        """What a method keeps of the pool as it was when the task came."""

    @property
    def model(self) -> Classifier:
        return self.pool.get(self.identity, self.initial)

    def begin(self, work: Work) -> bool:
        """Choose the model for a task that has just come. False leaves the task out."""
        return True

    def adopt(self, model: Classifier) -> None:
        self.pool[self.identity] = model

    def learn(self, work: Work, seed: int, progress: float) -> Classifier:
        """One round's training. The rate falls along a cosine as `progress` goes from 0 to 1."""
        rate = (self.settings.learning_rate or self.usual_rate) * (1 + math.cos(math.pi * progress))
        steps = steps_in(self.settings.epochs or 1, len(work), self.settings)
        lesson = Lesson(work.inputs, work.labels, steps, seed, rate=rate / 2)
        return self.train(work, lesson._replace(longest_gradient=LONGEST_GRADIENT))

    def train(self, work: Work, lesson: Lesson) -> Classifier:
        return train(self.model, lesson, self.settings, self.outfit)

    def finish(self, work: Work) -> None:
        """The task's last average has come."""

    def logits(self, queries: Queries) -> Floats:
        return self.model.logits(self.features(self.model, queries))

    def features(self, model: Classifier, queries: Queries) -> Floats:
        inputs = cast(Images, queries.inputs)
        return queries.remembered(model.key, lambda: features_of(model, inputs, self.outfit))

    def some_decoys(self, work: Work, rows: Integers) -> torch.Tensor:
        """Half as many as the batch has, which trains nearly as well for less work."""
        return as_input(work.decoys[rows[: (len(rows) + 1) // 2]], self.outfit.device)

    def parts(self) -> nn.ModuleDict:
        """Any other networks that travel with the model."""
        return nn.ModuleDict()

    def _new_parts(self) -> nn.ModuleDict:
        with seeded_torch(self.outfit.backbone.pretraining.seed, "cpu"):
            return self.parts()

    def parts_of(self, model: Classifier) -> nn.ModuleDict:
        load_weights(parts := self._new_parts(), model.weights, _PARTS)
        return parts.to(self.outfit.device)

    def with_parts(self, model: Classifier, parts: nn.ModuleDict) -> Classifier:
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


def packed(models: dict[int, Classifier]) -> list[Any]:
    return [(identity, model.pack(LOSSLESS)) for identity, model in models.items()]


def unpacked(state: list[Any], like: Classifier) -> dict[int, Classifier]:
    return {identity: like.unpack(model, LOSSLESS) for identity, model in state}
