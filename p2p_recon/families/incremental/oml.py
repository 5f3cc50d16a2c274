"""OML (Javed and White, 2019): one pass of SGD on a linear head, over a frozen encoder.

The encoder was meta-trained so that this pass forgets little. The backbone's loss `oml` does that.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from scipy.special import softmax

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.classifier import Classifier
from p2p_recon.core.learner import LearnerSetup
from p2p_recon.core.model import Model
from p2p_recon.core.plugins import Traits, listed
from p2p_recon.core.scoring import Answers, Logits, Queries
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission
from p2p_recon.families.incremental.model_learner import without_means
from p2p_recon.families.prototypes.learner import Learner
from p2p_recon.families.prototypes.table import Prototypes
from p2p_recon.scenario.fields import LearningRate

OML_RATE, OML_OUTPUTS = 0.03, 1000


class Oml(Learner):
    @dataclass(frozen=True)
    class Options:
        learning_rate: LearningRate = listed(OML_RATE)

    traits = Traits(
        needs=("classes", "trainable backbone"),
        gives=("embeddings",),
        defaults={
            "gossip.protocol": "isolated",
            "backbone.pretraining.loss": "oml",
            "evaluation.base": False,
        },
    )
    _head: Saved[Floats]
    _counts: Saved[Integers]

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self._head = np.zeros((max(OML_OUTPUTS, setup.classes), setup.dimension), np.float32)
        self._counts = np.zeros(setup.classes, np.int64)

    @classmethod
    def conflicts(cls, scenario: Any) -> Iterator[tuple[str, str]]:
        if scenario.evaluation.base:
            yield "evaluation.base", "must be false, since oml has no outputs for base classes"

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission | None:
        for label, embedding in zip(mission.classes.tolist(), mission.embeddings, strict=True):
            error = softmax(self._head @ embedding)
            error[label] -= 1
            self._head -= np.outer(self.setup.options.learning_rate * error, embedding)
            self._counts[label] += 1
        return super().observe(mission, known)

    def summarise(self, table: Prototypes) -> Prototypes:
        return without_means(known := np.flatnonzero(self._counts), self._counts[known])

    def predict(self, known: Prototypes, queries: Queries) -> Answers:
        return Logits(known.classes, cast(Floats, queries.inputs) @ self._head[known.classes].T)

    def final_classifier(self, known: Prototypes) -> Classifier:
        head = np.pad(self._head[known.classes], ((0, 0), (0, 1)))
        return Classifier([Model({}, known.classes, head, known.counts)])
