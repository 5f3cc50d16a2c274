"""The `RoundLearner` interface, for models that are trained round by round."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.classifier import Classifier
from p2p_recon.core.learner import Deployment, LearnerSetup
from p2p_recon.core.model import Model
from p2p_recon.core.plugins import Traits
from p2p_recon.core.scoring import Answers, Logits, Queries
from p2p_recon.core.state import Saved
from p2p_recon.core.streams import derive_seed
from p2p_recon.core.workload import Mission, Task
from p2p_recon.families.incremental.model_learner import InitialModel, without_means
from p2p_recon.families.prototypes.learner import Learner
from p2p_recon.families.prototypes.table import Prototypes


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
