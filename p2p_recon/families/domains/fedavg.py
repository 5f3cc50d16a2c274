"""FedAvg on one domain after another, and the simple baselines of pFedDIL that build on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import nn

from p2p_recon.core.arrays import Floats, Images, Integers
from p2p_recon.core.classifier import Classifier
from p2p_recon.core.learner import Deployment, LearnerSetup
from p2p_recon.core.model import Model
from p2p_recon.core.plugins import listed
from p2p_recon.core.scoring import Answers, Logits, Queries
from p2p_recon.core.state import Saved
from p2p_recon.data.backbones.device import seeded_torch
from p2p_recon.data.backbones.networks import as_input, load_weights, weights_of
from p2p_recon.families.domains.decoys import decoys_of
from p2p_recon.families.domains.round_learner import RoundLearner, TaskData
from p2p_recon.families.incremental.model_learner import InitialModel
from p2p_recon.families.incremental.training import (
    SgdOptions,
    TrainingJob,
    features_of,
    steps_in,
    train,
)
from p2p_recon.families.prototypes.table import Prototypes
from p2p_recon.scenario.fields import LearningRate, Width

LONGEST_GRADIENT = 5.0
_PARTS = "parts."

Strength = Annotated[float, Field(ge=0, le=1000)]


def half(rows: Integers) -> Integers:
    return rows[: (len(rows) + 1) // 2]


class FedAvg(RoundLearner):
    """FedAvg (McMahan et al., 2017) trains one model on whatever domain has come.

    Every other method for domains is this one with some of its steps changed. Their default rates
    and strengths are tuned on the digits, by the sweeps in benchmarks/tuning.
    """

    @dataclass(frozen=True)
    class Options(SgdOptions):
        hidden: Width = listed(
            256, "The width of the hidden layer that is trained on a frozen backbone."
        )

    may_diverge = True
    traits = RoundLearner.traits._replace(gives=("rounds", "domain matching"))
    takes_images = True
    settings: Any
    initial_model: InitialModel
    width: int
    earlier: Saved[dict[int, Model]]
    """A method may keep here the pool as it was when the task came."""
    _decoys: tuple[TaskData, NDArray[Any]] | None = None

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self.settings = setup.options
        self.initial_model = replace(setup.prepared, device=setup.device)
        self.width, self.earlier = self._initial.head.shape[1] - 1, {}
        self._initial = self.with_parts(self._initial, self._new_parts())

    @classmethod
    def conflicts(cls, scenario: Any) -> Iterator[tuple[str, str]]:
        if scenario.learner.training_time_us >= scenario.missions.every_us:
            yield "learner.training_time", "must be less than missions.every, the length of a round"

    @classmethod
    def prepare(cls, deployment: Deployment) -> InitialModel:
        """Draw the layers as torch draws a linear layer's: evenly within ±1/√inputs."""
        dataset, weights = deployment.dataset, deployment.weights
        backbone = deployment.scenario.backbone
        rng = np.random.default_rng(backbone.pretraining.seed)

        def layer(outputs: int, inputs: int) -> Floats:
            bound = 1 / math.sqrt(inputs)
            return rng.uniform(-bound, bound, (outputs, inputs + 1)).astype(np.float32)

        width, classes = dataset.dimension(backbone), np.arange(dataset.field_classes)
        if weights is None or not dataset.has_images:
            hidden, width = layer(deployment.options.hidden, width), deployment.options.hidden
            weights = {"1.weight": hidden[:, :-1].copy(), "1.bias": hidden[:, -1].copy()}
        model = Model(weights, classes, layer(len(classes), width), np.zeros_like(classes))
        return InitialModel(model, dataset.inputs.shape[1:], backbone=backbone)

    def predict(self, known: Prototypes, queries: Queries) -> Answers:
        if self.setup.is_aggregator:  # It has no auxiliary heads, so it uses its latest average.
            return Logits(known.classes, FedAvg.logits(self, queries))
        return Logits(known.classes, self.logits(queries))

    def final_classifier(self, known: Prototypes) -> Classifier:
        weights = self.model.weights
        layers = {name: weights[name] for name in weights if not name.startswith(_PARTS)}
        return Classifier([replace(self.model, weights=layers)])

    def decoys(self, work: TaskData) -> NDArray[Any]:
        if self._decoys is None or self._decoys[0] is not work:
            self._decoys = work, decoys_of(work.inputs, work.seed)
        return self._decoys[1]

    def learn(self, work: TaskData, seed: int, progress: float) -> Model:
        """Train for one round. The rate falls along a cosine as `progress` goes from 0 to 1."""
        rate = self.settings.learning_rate * (1 + math.cos(math.pi * progress))
        steps = steps_in(self.settings.epochs, len(work), self.settings)
        job = TrainingJob(work.inputs, work.labels, steps, seed, rate=rate / 2)
        return self.train(work, job._replace(longest_gradient=LONGEST_GRADIENT))

    def train(self, work: TaskData, job: TrainingJob) -> Model:
        return train(self.model, job, self.settings, self.initial_model)

    def logits(self, queries: Queries) -> Floats:
        return self.model.logits(self.features(self.model, queries))

    def features(self, model: Model, queries: Queries) -> Floats:
        inputs = cast(Images, queries.inputs)
        return queries.remembered(model.key, lambda: features_of(model, inputs, self.initial_model))

    def with_decoys(self, work: TaskData, job: TrainingJob) -> TrainingJob:
        """Add decoys for half of each batch, which trains nearly as well for less work."""
        decoys, device = self.decoys(work), self.initial_model.device
        return job._replace(companions=lambda rows: as_input(decoys[half(rows)], device))

    def parts(self) -> nn.ModuleDict:
        """Build any other networks that travel with the model."""
        return nn.ModuleDict()

    def _new_parts(self) -> nn.ModuleDict:
        with seeded_torch(self.initial_model.backbone.pretraining.seed, "cpu"):
            return self.parts()

    def parts_of(self, model: Model) -> nn.ModuleDict:
        load_weights(parts := self._new_parts(), model.weights, _PARTS)
        return parts.to(self.initial_model.device)

    def with_parts(self, model: Model, parts: nn.ModuleDict) -> Model:
        return replace(model, weights=model.weights | weights_of(parts, _PARTS))


class FedProx(FedAvg):
    """FedProx (Li et al., 2020) adds μ/2 ‖w − g‖², which holds a client near the last average."""

    @dataclass(frozen=True)
    class Options(FedAvg.Options):
        strength: Strength = listed(
            0.1,
            "The weight of a method's own term of the loss, such as migration or FedProx's pull. "
            "`null` is the [method's own](domains.md#learners).",
        )

    def train(self, work: TaskData, job: TrainingJob) -> Model:
        return super().train(work, job._replace(pulls=[(self.settings.strength / 2, self.model)]))


class SourceOnly(FedAvg):
    """This learner trains on a client's first domain, and on nothing after it."""

    @dataclass(frozen=True)
    class Options(FedAvg.Options):
        learning_rate: LearningRate = listed(0.03)

    def begin(self, work: TaskData) -> bool:
        return work.task.stage == 0


class Disjoint(FedAvg):
    """This learner keeps a model for each domain, and is told every test example's domain.

    A new model starts from the latest, as pFedDIL's starts from a match. From random weights it
    would be no upper bound, since a short stage can't learn a hard domain.
    """

    @dataclass(frozen=True)
    class Options(FedAvg.Options):
        learning_rate: LearningRate = listed(0.03)

    def begin(self, work: TaskData) -> bool:
        latest, self._identity = self.model, work.task.domain
        self._pool.setdefault(self._identity, latest)
        return True

    def logits(self, queries: Queries) -> Floats:
        """Score each query with its domain's model, or the latest if that domain is unmet."""
        logits = super().logits(queries)
        for domain, model in self._pool.items():
            rows = np.flatnonzero(queries.domains == domain)
            logits[rows] = model.logits(self.features(self.front_for(model), queries)[rows])
        return logits

    def final_classifier(self, known: Prototypes) -> Classifier:
        by_domain = {
            domain: replace(model, weights=self.front_for(model).weights)
            for domain, model in self._pool.items()
        }
        return Classifier([self.model], by_domain=by_domain)

    def front_for(self, model: Model) -> Model:
        """Return the model whose layers come before this one's head."""
        return model


class Sharing(Disjoint):
    """This learner shares the front layers, and keeps a head for each domain, which it is told."""

    @dataclass(frozen=True)
    class Options(Disjoint.Options):
        learning_rate: LearningRate = listed(0.1)

    def begin(self, work: TaskData) -> bool:
        front, self._identity = self.model, work.task.domain
        self.adopt(replace(front, head=self.model.head))
        return True

    def front_for(self, model: Model) -> Model:
        return self.model
