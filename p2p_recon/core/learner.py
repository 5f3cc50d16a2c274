"""The `Learner` interface: what a client makes of examples, what it shares, and what it predicts.

A learner shares one of four things, and works with any protocol that carries that thing:
- `means`, a mean vector for each row of a table, which is what `Learner` itself shares;
- `weights`, a model that is trained at each mission, which is a `ModelLearner`;
- `rounds`, models that are trained round by round on a timetable, which is a `RoundLearner`;
- `gradients`, a model that the protocol has it train, which is a `GradientLearner`.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Arrays, Floats, Integers
from p2p_recon.core.classifier import Classifier
from p2p_recon.core.errors import RunError
from p2p_recon.core.model import (
    Exemplar,
    ExemplarMemory,
    InitialModel,
    Model,
    average,
    exemplars_of,
)
from p2p_recon.core.plugins import Plugin, Traits
from p2p_recon.core.scoring import Answers, Logits, Queries
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.core.streams import derive_seed
from p2p_recon.core.workload import Dataset, Mission, Task, TaskSchedule
from p2p_recon.families.prototypes.table import Prototypes


class LearnerSetup(NamedTuple):
    """This holds what a learner knows before anything has happened."""

    address: int
    seed: int
    classes: int
    """This is the number of field classes. They count from 0, and base classes follow them."""
    dimension: int
    incarnation: int = 0
    options: Any = None
    prepared: Any = None
    """This is whatever the learner's `prepare` returned."""
    device: str = "cpu"
    schedule: TaskSchedule | None = None
    is_aggregator: bool = False
    host_cache: dict[object, Any] | None = None
    """The learners of one Host share this, to save work. It must tell none of them any news."""


class Deployment(NamedTuple):
    """This holds what there is before deployment, for a learner to `prepare` from."""

    dataset: Dataset
    embeddings: Floats
    """Every row of the data set has an embedding. A fair learner reads only the base classes'."""
    weights: Arrays | None
    """These are the backbone's weights, if the data has images."""
    options: Any
    scenario: Any
    device: str = "cpu"
    """This is the device that `prepare` may train on."""


class Learner(Plugin, Stateful):
    """A learner turns one client's examples into knowledge. By default it keeps class means."""

    setup: LearnerSetup
    traits = Traits(gives=("means", "batch means", "embeddings"))
    takes_images: ClassVar[bool] = False
    """If true, the learner runs its own network, and its missions and queries aren't embedded."""
    pretrains_on_all_classes: ClassVar[bool] = False
    """If true, `prepare` gets weights that no real fleet could have, for an upper bound."""

    @classmethod
    def conflicts(cls, scenario: Any) -> Iterator[tuple[str, str]]:
        """Give each scenario key that it can't work with, and the reason."""
        yield from ()

    @classmethod
    def prepare(cls, deployment: Deployment) -> Any:
        """Make, once, what every client gets for no bytes as `setup.prepared`."""

    @property
    def table_size(self) -> int:
        """Return the number of means that the protocol carries, each as if it were a class."""
        return self.setup.classes

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission | None:
        """Learn from a mission, and return what the peer is told of it, if anything.

        `known` gives the table that the peer has now.
        """
        return mission if len(mission.ids) else None

    def batches(self, ids: list[int]) -> list[list[int]]:
        """Group one class's new examples into the batches whose means are sent."""
        return [ids]

    def merge_mean(self, label: int, old: Floats, count: int, mean: Floats, added: int) -> Floats:
        """Return a class's mean at an aggregator, by Eq. 11 of Federated Reconnaissance."""
        return old + np.float64(added / (count + added)) * (mean - old)

    def summarise(self, table: Prototypes) -> Prototypes:
        """Return what the client knows of each field class, given its peer's table."""
        return table

    def predict(self, known: Prototypes, queries: Queries) -> Answers:
        """Classify the test set, given what `summarise` has just returned."""
        return queries.classify(known)

    def final_classifier(self, known: Prototypes) -> Classifier | None:
        """Return the models that answer as `predict` does, for the run to store at its end.

        A class that overrides `predict` must override this too, or none is stored. Means need
        none, since the run stores their table and the head's rule.
        """
        return None

    def pool_size(self, known: Prototypes) -> int:
        """Return how many models, or tables of prototypes, it keeps apart."""
        return 1

    def counters(self) -> Mapping[str, float]:
        """Return numbers by name, which the results give summed over all clients."""
        return {}


def without_means(classes: Integers, counts: Integers) -> Prototypes:
    """Return the table of a learner that keeps no means, which tells only what it can predict."""
    return Prototypes(classes, np.empty((len(classes), 0)), counts)


def check_trained(model: object, start: Model, learner: Learner, method: str) -> None:
    """Refuse a model that peers couldn't exchange, which may come from a user's code."""
    who = f"{type(learner).__name__}.{method}"
    if not isinstance(model, Model):
        raise RunError(f"{who} must give a Model, not {type(model).__name__}")
    if np.shape(model.head) != (shape := (len(model.classes), *start.head.shape[1:])):
        raise RunError(f"{who} must give a Model whose head has the shape {shape}")
    found, wanted = ({at: np.shape(it.weights[at]) for at in it.weights} for it in (model, start))
    if found != wanted:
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
    exemplars: Saved[ExemplarMemory]
    missions: Saved[int]
    update: tuple[Model, list[Exemplar]]
    """The latest mission gave this to share: a model that counts only it, and new exemplars."""

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self.model, self.exemplars = setup.prepared.model, setup.prepared.exemplars
        self.missions = 0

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

    def seed_of(self, number: int) -> int:
        setup = self.setup
        return derive_seed(setup.seed, "training", setup.address, setup.incarnation, number)

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission | None:
        if not len(mission.ids):
            return None
        self.missions += 1
        start, before = self.model.with_classes(mission.classes), self.exemplars
        model = self.train(start, mission, self.seed_of(self.missions))
        check_trained(model, start, self, "train")
        seen = np.bincount(model.classes.searchsorted(mission.classes), None, len(model.classes))
        self.model = replace(model, counts=model.counts + seen)
        if mission.images is not None:
            self.exemplars = before.plus(exemplars_of(mission.classes, mission.ids, mission.images))
        self.update = replace(model, counts=seen), self.exemplars.beyond(before)
        return mission

    def summarise(self, table: Prototypes) -> Prototypes:
        is_field = self.model.classes < self.setup.classes
        return without_means(self.model.classes[is_field], self.model.counts[is_field])

    def predict(self, known: Prototypes, queries: Queries) -> Answers:
        return Logits(self.model.classes, self.model.logits(cast(Floats, queries.inputs)))

    def final_classifier(self, known: Prototypes) -> Classifier | None:
        return Classifier([replace(self.model, weights={})])


@dataclass(frozen=True, eq=False)
class TaskData:
    """This holds a client's examples of one domain, which it keeps until the next comes."""

    task: Task
    inputs: NDArray[Any]
    labels: Integers
    seed: int

    def __len__(self) -> int:
        return len(self.labels)


class RoundLearner(Learner):
    """This learner meets one domain after another, and trains on each for some rounds.

    It keeps a pool of models by identity, and clients average those that have the same one.
    """

    traits = Traits(
        needs=("domains",),
        gives=("rounds", "domain matching", "embeddings"),
        defaults={
            "gossip.protocol": "central",
            "missions.mode": "domains",
            "head": "own-covariance",
        },
    )
    initial: Model
    pool: Saved[dict[int, Model]]
    identity: Saved[int]
    """This is the identity of the model that is being trained."""
    is_carried_over: Saved[bool]
    """If true, the model had another identity, so no average from before this task replaces it."""
    counts: Saved[Integers]
    """This is the number of examples of each class that the client has seen for itself."""
    work: Saved[TaskData | None]
    """This holds the current task's examples, and is None between tasks."""

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self.initial, self.pool, self.work = setup.prepared.model, {}, None
        self.identity, self.is_carried_over = 0, False
        self.counts = np.zeros(setup.classes, np.int64)

    @classmethod
    def prepare(cls, deployment: Deployment) -> InitialModel:
        classes, width = np.arange(deployment.dataset.field_classes), deployment.embeddings.shape[1]
        head = np.zeros((len(classes), width + 1), np.float32)
        return InitialModel(Model({}, classes, head, 0 * classes), (width,))

    def predict(self, known: Prototypes, queries: Queries) -> Answers:
        return Logits(known.classes, self.model.logits(cast(Floats, queries.inputs)))

    def final_classifier(self, known: Prototypes) -> Classifier | None:
        return Classifier([replace(self.model, weights={})])

    @property
    def model(self) -> Model:
        return self.pool.get(self.identity, self.initial)

    def adopt(self, model: Model) -> None:
        self.pool[self.identity] = model

    def begin(self, work: TaskData) -> bool:
        """Choose the model for a task that has just come. Return False to skip the task."""
        return True

    @abstractmethod
    def learn(self, work: TaskData, seed: int, progress: float) -> Model:
        """Return the model after one round's training. `progress` goes from 0 to 1 in a task."""

    def finish(self, work: TaskData) -> None:
        """End a task, once its last average has come."""

    def close_task(self) -> None:
        if self.work is not None:
            self.finish(self.work)
        self.work = None

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission:
        assert mission.task is not None
        self.close_task()
        seed = derive_seed(self.setup.seed, "task", self.setup.address, mission.task.stage)
        inputs = mission.embeddings if mission.images is None else mission.images
        if self.begin(work := TaskData(mission.task, inputs, mission.classes, seed)):
            self.counts += np.bincount(work.labels, minlength=len(self.counts))
            self.work = work
        return mission

    def summarise(self, table: Prototypes) -> Prototypes:
        return without_means(np.arange(self.setup.classes), self.counts.copy())

    def pool_size(self, known: Prototypes) -> int:
        return max(1, len(self.pool))
