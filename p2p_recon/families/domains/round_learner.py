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
    _initial: Model
    _pool: Saved[dict[int, Model]]
    _identity: Saved[int]
    """This is the identity of the model that is being trained."""
    _is_carried_over: Saved[bool]
    """If true, the model had another identity, so no average from before this task replaces it."""
    _counts: Saved[Integers]
    """This is the number of examples of each class that the client has seen for itself."""
    _work: Saved[TaskData | None]
    """This holds the current task's examples, and is None between tasks."""

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self._initial, self._pool, self._work = setup.prepared.model, {}, None
        self._identity, self._is_carried_over = 0, False
        self._counts = np.zeros(setup.classes, np.int64)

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
        return self._pool.get(self._identity, self._initial)

    def adopt(self, model: Model) -> None:
        self._pool[self._identity] = model

    def begin(self, work: TaskData) -> bool:
        """Choose the model for a task that has just come. Return False to skip the task."""
        return True

    @abstractmethod
    def learn(self, work: TaskData, seed: int, progress: float) -> Model:
        """Return the model after one round's training. `progress` goes from 0 to 1 in a task."""

    def finish(self, work: TaskData) -> None:
        """End a task, once its last average has come."""

    def close_task(self) -> None:
        if self._work is not None:
            self.finish(self._work)
        self._work = None

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission:
        assert mission.task is not None
        self.close_task()
        seed = derive_seed(self.setup.seed, "task", self.setup.address, mission.task.stage)
        inputs = mission.embeddings if mission.images is None else mission.images
        if self.begin(work := TaskData(mission.task, inputs, mission.classes, seed)):
            self._counts += np.bincount(work.labels, minlength=len(self._counts))
            self._work = work
        return mission

    def summarise(self, table: Prototypes) -> Prototypes:
        return without_means(np.arange(self.setup.classes), self._counts.copy())

    def pool_size(self, known: Prototypes) -> int:
        return max(1, len(self._pool))
