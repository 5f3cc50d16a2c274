"""The `ModelLearner` interface, for a model that is trained at each mission."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.classifier import Classifier
from p2p_recon.core.errors import RunError
from p2p_recon.core.learner import Deployment, LearnerSetup
from p2p_recon.core.model import Model
from p2p_recon.core.plugins import Traits
from p2p_recon.core.scoring import Answers, Logits, Queries
from p2p_recon.core.state import Saved
from p2p_recon.core.streams import derive_seed
from p2p_recon.core.workload import Mission
from p2p_recon.families.incremental.averaging import average
from p2p_recon.families.incremental.exemplars import Exemplar, ExemplarMemory, exemplars_of
from p2p_recon.families.prototypes.learner import Learner
from p2p_recon.families.prototypes.table import Prototypes


@dataclass(frozen=True, eq=False)
class InitialModel:
    """The clients of a learner with a model are given this before deployment, for no bytes."""

    model: Model
    input_shape: tuple[int, ...]
    """This is the shape of one image, or of one embedding."""
    exemplars: ExemplarMemory = field(default_factory=ExemplarMemory)
    backbone: Any = None
    """This is the scenario's `backbone` section, if the model's layers are that network's."""
    device: str = "cpu"

    @property
    def has_images(self) -> bool:
        return len(self.input_shape) > 1


def without_means(classes: Integers, counts: Integers) -> Prototypes:
    """Return the table of a learner that keeps no means, which tells only what it can predict."""
    return Prototypes(classes, np.empty((len(classes), 0)), counts)


def _shapes(model: Model) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(array) for name, array in model.weights.items()}


def check_trained(model: object, start: Model, learner: Learner, method: str) -> None:
    """Refuse a model that peers couldn't exchange, which may come from a user's code."""
    who = f"{type(learner).__name__}.{method}"
    if not isinstance(model, Model):
        raise RunError(f"{who} must give a Model, not {type(model).__name__}")
    if np.shape(model.head) != (shape := (len(model.classes), *start.head.shape[1:])):
        raise RunError(f"{who} must give a Model whose head has the shape {shape}")
    if (found := _shapes(model)) != (wanted := _shapes(start)):
        cause = f"a Model whose weights have the shapes {wanted}, as the one from prepare has"
        raise RunError(f"{who} must give {cause}, not {found}")


class ModelLearner(Learner):
    """This is a learner that trains a model at each mission, and shares its weights.

    By default the model is a linear head over embeddings, which starts as the nearest mean of the
    base classes.
    """

    traits = Traits(("classes",), ("weights", "embeddings"), {"gossip.protocol": "central"})
    model: Saved[Model]
    """The learner predicts with this model. A protocol replaces it with a merged one."""
    _exemplars: Saved[ExemplarMemory]
    _missions: Saved[int]
    _update: tuple[Model, list[Exemplar]]
    """The latest mission gave this to share: a model that counts only it, and new exemplars."""

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self.model, self._exemplars = setup.prepared.model, setup.prepared.exemplars
        self._missions = 0

    @classmethod
    def prepare(cls, deployment: Deployment) -> InitialModel:
        rows = deployment.dataset.training_rows(field=False)
        base = Prototypes.of_examples(deployment.dataset.labels[rows], deployment.embeddings[rows])
        head = np.column_stack([base.means, -np.square(base.means).sum(axis=1) / 2])
        model = Model({}, base.classes, head.astype(np.float32), 0 * base.counts)
        return InitialModel(model, deployment.embeddings.shape[1:])

    @abstractmethod
    def train(self, model: Model, mission: Mission, seed: int) -> Model:
        """Return a new model, trained on a mission. `model` has a row for each of its classes."""

    def merge(self, updates: Sequence[Model], seed: int) -> Model:
        """Return the aggregator's next model, given its clients' updates."""
        return average(updates, self.model)

    def _seed_of(self, number: int) -> int:
        setup = self.setup
        return derive_seed(setup.seed, "training", setup.address, setup.incarnation, number)

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission | None:
        if not len(mission.ids):
            return None
        self._missions += 1
        start, before = self.model.with_classes(mission.classes), self._exemplars
        model = self.train(start, mission, self._seed_of(self._missions))
        check_trained(model, start, self, "train")
        seen = np.bincount(model.classes.searchsorted(mission.classes), None, len(model.classes))
        self.model = replace(model, counts=model.counts + seen)
        if mission.images is not None:
            offered = exemplars_of(mission.classes, mission.ids, mission.images)
            self._exemplars = before.plus(offered)
        self._update = replace(model, counts=seen), self._exemplars.beyond(before)
        return mission

    def summarise(self, table: Prototypes) -> Prototypes:
        is_field = self.model.classes < self.setup.classes
        return without_means(self.model.classes[is_field], self.model.counts[is_field])

    def predict(self, known: Prototypes, queries: Queries) -> Answers:
        return Logits(self.model.classes, self.model.logits(cast(Floats, queries.inputs)))

    def final_classifier(self, known: Prototypes) -> Classifier | None:
        return Classifier([replace(self.model, weights={})])
