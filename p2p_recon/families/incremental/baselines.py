"""The gradient baselines of Federated Reconnaissance, which meet new classes at each mission."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import Field
from torch.nn import functional

from p2p_recon.core.arrays import Images, Integers
from p2p_recon.core.classifier import Classifier
from p2p_recon.core.learner import Deployment
from p2p_recon.core.model import Model
from p2p_recon.core.plugins import Traits, listed
from p2p_recon.core.scoring import Answers, Logits, Queries
from p2p_recon.core.workload import Mission
from p2p_recon.families.incremental.exemplars import ExemplarMemory, as_examples, exemplars_of
from p2p_recon.families.incremental.model_learner import InitialModel, ModelLearner
from p2p_recon.families.incremental.training import (
    TEMPERATURE,
    Penalty,
    SgdOptions,
    TrainingJob,
    logits_of,
    steps_in,
    train,
)
from p2p_recon.families.prototypes.table import Prototypes
from p2p_recon.scenario.data import HEAD
from p2p_recon.scenario.fields import Count, Epochs


class Lower(ModelLearner):
    """Each client trains on its mission alone, and the aggregator averages. So it forgets."""

    @dataclass(frozen=True)
    class Options(SgdOptions):
        epochs: Epochs = listed(50)

    may_diverge = True
    traits = Traits(
        needs=("classes", "trainable backbone"),
        gives=("weights",),
        defaults={"gossip.protocol": "central", "backbone.pretraining.loss": "classification"},
    )
    takes_images = True

    @classmethod
    def conflicts(cls, scenario: Any) -> Iterator[tuple[str, str]]:
        name, backbone, key = scenario.learner.name, scenario.backbone, "backbone.pretraining"
        if backbone.weights is not None:
            yield "backbone.weights", f"{name} starts from a head, which only pretraining leaves"
        if backbone.pretraining.loss != "classification":
            yield f"{key}.loss", f"{name} starts from a head, which only classification leaves"
        if backbone.pretraining.crop and backbone.name == "conv4" and not backbone.pooled:
            yield f"{key}.crop", f"leaves a head that {name} can use only with backbone.pooled"
        if backbone.pretraining.first_classes:
            yield f"{key}.first_classes", f"{name} needs a head for every base class"
        if scenario.data.has_embeddings:
            yield "learner.name", f"{name} trains on images, and the data holds embeddings"

    @classmethod
    def prepare(cls, deployment: Deployment) -> InitialModel:
        """Split the pretrained weights into layers and a head over the base classes, or all."""
        dataset, trained = deployment.dataset, deployment.weights or {}
        head = np.column_stack([trained[f"{HEAD}weight"], trained[f"{HEAD}bias"]])
        head = head[:: 4 if dataset.quarter_turns else 1]
        classes = np.arange(len(dataset.class_names))[-len(head) :]
        weights = {name: each for name, each in trained.items() if not name.startswith(HEAD)}
        model = Model(weights, classes, head, np.zeros_like(classes))
        return InitialModel(model, dataset.inputs.shape[1:], backbone=deployment.scenario.backbone)

    @cached_property
    def initial_model(self) -> InitialModel:
        return replace(cast(InitialModel, self.setup.prepared), device=self.setup.device)

    def train(self, model: Model, mission: Mission, seed: int) -> Model:
        job = self._job(cast(Images, mission.images), mission.classes, seed)
        return train(model, job, self.setup.options, self.initial_model)

    def _job(self, images: Images, labels: Integers, seed: int) -> TrainingJob:
        steps = steps_in(self.setup.options.epochs, len(labels), self.setup.options)
        return TrainingJob(images, labels, steps, seed)

    def predict(self, known: Prototypes, queries: Queries) -> Answers:
        work_out = partial(logits_of, self.model, cast(Images, queries.inputs), self.initial_model)
        return Logits(self.model.classes, queries.remembered(self.model.key, work_out))

    def final_classifier(self, known: Prototypes) -> Classifier:
        return Classifier([self.model])


class Icarl(Lower):
    """This is federated iCaRL (Rebuffi et al., 2017), as Federated Reconnaissance adapts it.

    A client trains on its mission and on the exemplars, while distillation holds the old classes'
    outputs near those of the model that it began with. The aggregator averages, then trains on the
    exemplars. The linear head predicts.
    """

    @dataclass(frozen=True)
    class Options(Lower.Options):
        epochs: Epochs = listed(30)
        exemplars: Count = listed(
            4000, "The number of images that `icarl` keeps, shared evenly among classes."
        )
        server_steps: Annotated[int, Field(ge=0, le=10**6)] = listed(
            50, "The training steps that `icarl`'s aggregator takes after each average."
        )

    @classmethod
    def prepare(cls, deployment: Deployment) -> InitialModel:
        dataset, rows = deployment.dataset, deployment.dataset.training_rows(field=False)
        offered = exemplars_of(dataset.labels[rows], dataset.ids[rows], dataset.inputs[rows])
        memory = ExemplarMemory(deployment.options.exemplars, deployment.scenario.seed)
        return replace(super().prepare(deployment), exemplars=memory.plus(offered))

    def train(self, model: Model, mission: Mission, seed: int) -> Model:
        kept_images, kept_labels = as_examples(self._exemplars.kept, self.initial_model.input_shape)
        images = np.concatenate([cast(Images, mission.images), kept_images])
        model = model.with_classes(labels := np.append(mission.classes, kept_labels))
        logits = logits_of(self.model, images, self.initial_model)
        taught = torch.tensor(logits, device=self.setup.device)
        penalty = distillation(taught, model.classes.searchsorted(self.model.classes))
        job = self._job(images, labels, seed)._replace(penalty=penalty)
        return train(model, job, self.setup.options, self.initial_model)

    def merge(self, updates: Sequence[Model], seed: int) -> Model:
        images, labels = as_examples(self._exemplars.kept, self.initial_model.input_shape)
        job = TrainingJob(images, labels, self.setup.options.server_steps, seed)
        return train(super().merge(updates, seed), job, self.setup.options, self.initial_model)


class Upper(Lower):
    """Every client starts with a network that was trained on all classes at once.

    No fleet could have that, so it is a bound and not a method. It learns and sends nothing.
    """

    Options: Any = None
    traits = Lower.traits._replace(
        gives=(), defaults={**Lower.traits.defaults, "gossip.protocol": "isolated"}
    )
    pretrains_on_all_classes = True

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission:
        return mission


def distillation(taught: torch.Tensor, columns: Integers) -> Penalty:
    """Return a penalty that holds these `columns` of the logits near the old model's, `taught`."""
    targets = (taught / TEMPERATURE).softmax(dim=1)
    return lambda batch: functional.cross_entropy(
        batch.logits[:, columns] / TEMPERATURE, targets[batch.rows]
    )
